"""What a daemon's record holds. Each rank does 1000 tokens a second, at an MFU of 0.4."""

import json

from pytest import approx

from perfd._records.encoding import encode
from perfd._records.history import MOST_POINTS
from perfd._records.journal import Header, Journal
from perfd._records.reading import read
from perfd._records.timeline import MOST_EVENTS
from tests.support.recording import Recordings, write
from tests.support.simulation import UNIX_OFFSET, Simulation
from tests.support.snapshots import crashed, snapshot

START = UNIX_OFFSET + 1000


def end(ranks, status="finished"):
    for rank in ranks:
        rank.end(status)


def mfu_at(report, seconds):
    """Return the chart's value this long after the start, or None where it has no point."""
    length = report["history"]["interval_seconds"]
    points = (p for p in report["history"]["points"] if 0 <= START + seconds - p["time"] < length)
    return next(points, {}).get("mfu_ratio")


def timeline(report):
    return [(event["kind"], round(event["time"] - START)) for event in report["events"]]


def test_the_history_has_each_rate_at_the_time_when_the_work_was_done(sim):
    daemons, ranks = Recordings(sim), sim.job(2)
    sim.train(ranks, 100)
    sim.train(ranks, 50, seconds=2)
    end(ranks)
    report = daemons.report()
    assert [mfu_at(report, at) for at in (5, 91, 109, 198, 202)] == [0.4, 0.4, 0.2, 0.2, None]
    assert report["history"]["points"][-1]["tokens_per_second"] == 1000
    assert timeline(report) == [("start", 0), ("slowdown", approx(150, abs=50)), ("end", 200)]
    assert (report["state"], report["ended"], report["trained_tokens"]) == (
        "finished",
        True,
        300_000,
    )
    assert report["device_hours"] == approx(2 * 200 / 3600)


def test_the_history_stops_where_a_killed_run_stopped(sim):
    daemons, ranks = Recordings(sim), sim.job(2)
    sim.train(ranks, 60)
    for rank in ranks:
        rank.kill()
    sim.wait(400)
    report = daemons.report()
    assert (mfu_at(report, 59), mfu_at(report, 61)) == (0.4, None)
    assert (report["state"], report["ended"], report["end_time"]) == ("silent", False, START + 60)
    assert timeline(report) == [("start", 0), ("silent", 60)]
    (past,) = daemons.central.recorder.past.briefs()
    assert (past["run"], past["wall_seconds"], past["trained_tokens"]) == ("job", 60, 120_000)


def test_a_hang_reads_zero_from_its_first_second_and_makes_no_peak_at_its_end(sim):
    daemons, ranks = Recordings(sim), sim.job(2)
    sim.train(ranks, 60)
    sim.wait(99)
    assert [mfu_at(daemons.report(), at) for at in (59, 61, 150)] == [0.4, 0, 0]
    sim.train(ranks, 60)
    report = daemons.report()
    assert [mfu_at(report, at) for at in (61, 150, 170)] == [0, 0, 0.4]
    assert sum(point["mfu_ratio"] for point in report["history"]["points"]) == approx(
        119 * 0.4, abs=0.1
    )
    assert max(point["mfu_ratio"] for point in report["history"]["points"]) == 0.4
    (stall,) = (event for event in report["events"] if event["kind"] == "stall")
    assert (stall["step"], stall["time"], stall["end_time"]) == (
        60,
        START + 60,
        approx(START + 159, abs=3),
    )


def test_a_long_pause_is_named_and_a_short_one_is_left_out(sim):
    daemons, ranks = Recordings(sim), sim.job(2)
    for seconds in (45, 5):
        sim.train(ranks, 20)
        with sim.pause(ranks, "checkpoint"):
            sim.wait(seconds)
    sim.train(ranks, 20)
    _, pause = daemons.report()["events"]
    assert (pause["time"], pause["message"]) == (START + 20, "The run paused to save a checkpoint.")


def test_a_finding_is_one_event_and_keeps_its_rank_and_its_figures(sim):
    daemons, ranks = Recordings(sim), sim.job(4)
    sim.lockstep(ranks, 60)
    sim.lockstep(ranks, 400, compute=[0.5, 0.5, 0.75, 0.5])
    slow = daemons.report()["ranks"][0]
    assert (slow["rank"], slow["seconds_per_flop_to_median_ratio"]) == (2, approx(1.5))
    sim.lockstep(ranks, 300)
    end(ranks)
    report = daemons.report()
    (event,) = (each for each in report["events"] if each["kind"] == "slow_device")
    assert (event["rank"], "1.50 x slower" in event["message"]) == (2, True)
    assert event["end_time"] - event["time"] == approx(400 * 0.85, abs=40)
    assert "slow_device" in {finding["kind"] for finding in report["earlier_findings"]}


def test_a_crash_and_its_restart_are_one_record_with_a_gap(sim):
    daemons, ranks = Recordings(sim, period=50), sim.job(2)
    sim.train(ranks, 60)
    daemons.send()
    failed = json.loads(ranks[1].wire("failed")) | {"failure": crashed("", "no memory")["failure"]}
    sim.deliver(json.dumps(failed).encode())
    for rank in ranks:
        rank.kill()
    sim.wait(20)  # no view is made in this time
    sim.train(ranks := sim.job(2, launch="second"), 60)
    end(ranks)
    report = daemons.report()
    assert timeline(report) == [("start", 0), ("failed_rank", 60), ("restart", 80), ("end", 140)]
    assert "no memory" in report["events"][1]["message"]
    assert [mfu_at(report, at) for at in (59, 70, 90)] == [0.4, None, 0.4]


def test_a_restart_that_never_trains_keeps_the_step_and_the_peak_of_the_work(sim):
    daemons, ranks = Recordings(sim), sim.job(1, precision="fp32", attention="causal")
    sim.train(ranks, 20)
    end(ranks, "failed")
    sim.wait(4)
    sim.job(1, launch="second", peak_tflops=1)
    sim.wait(100)
    report = daemons.report()
    assert (report["state"], report["step"], report["trained_tokens"]) == ("starting", 20, 20_000)
    assert (report["device_peak_flops_per_second"], report["attention"]) == (1e15, "causal")


def test_each_launch_under_one_name_has_its_own_record_and_totals(sim):
    daemons = Recordings(sim)
    for steps, flops in ((10, 4e14), (30, 1e14)):
        sim.train(ranks := sim.job(2), steps, flops=flops)
        end(ranks)
    first, second = (record["summary"] for record in daemons.central.records)
    assert (first["trained_tokens"], first["mfu_ratio"]) == (20_000, approx(0.4))
    assert (second["trained_tokens"], second["mfu_ratio"]) == (60_000, approx(0.1))
    assert {p["mfu_ratio"] for p in daemons.central.records[1]["history"]["points"]} == {0.1}


def test_a_record_keeps_the_ranks_that_expire_first(sim):
    daemons, ranks = Recordings(sim), sim.job(4)
    sim.train(ranks, 10)
    end(ranks[1:])
    with sim.pause(ranks[:1], "checkpoint"):
        sim.wait(400)
    end(ranks[:1])
    sim.wait(400)
    (record,) = daemons.central.records
    assert (record["reporting_ranks"], record["summary"]["trained_tokens"]) == ([[0, 3]], 40_000)
    assert (record["summary"]["state"], record["end_time"]) == ("finished", START + 410)


def test_a_run_that_changes_its_name_or_never_trains_leaves_no_record(sim):
    daemons, early = Recordings(sim), snapshot("early", 0, client_id="one")
    starting = {key: early[key] for key in ("run", "client_id", "age_seconds")} | {"sequence": 0}
    sim.deliver(json.dumps(starting).encode())
    sim.deliver(
        json.dumps(starting | {"run": "tool", "client_id": "two", "provisional": True}).encode()
    )
    assert [record["summary"]["run"] for record in daemons.central.records] == ["early"]
    sim.deliver(json.dumps(snapshot("job", 5, client_id="one")).encode())
    sim.wait(4)
    assert [record["summary"]["run"] for record in daemons.central.records] == ["job"]


def test_a_tool_that_takes_a_finished_runs_name_adds_no_record(sim):
    daemons = Recordings(sim)
    sim.train(ranks := sim.job(1), 10)
    end(ranks)
    tool = {"run": "job", "client_id": "tool", "age_seconds": 0, "provisional": True}
    for sequence, status in enumerate(("running", "exited")):
        sim.deliver(json.dumps(tool | {"sequence": sequence, "status": status}).encode())
        sim.wait(4)
    assert daemons.report()["trained_tokens"] == 10_000


def test_a_run_that_shrinks_counts_each_device_for_its_own_time(sim):
    daemons = Recordings(sim)
    sim.train(ranks := sim.job(4), 100)
    end(ranks, "failed")
    sim.train(ranks := sim.job(2, launch="second"), 50)
    end(ranks)
    assert daemons.report()["device_hours"] == approx((4 * 100 + 2 * 50) / 3600)


def test_a_month_with_a_stall_every_three_hours_stays_small_and_keeps_its_start_and_its_end():
    sim = Simulation(expire_after=3600)
    daemons, ranks = Recordings(sim, period=1200), sim.job(1, interval=1200)
    for _ in range(240):
        sim.train(ranks, 24, seconds=300, flops=12e16, flush=False)
        sim.wait(3600)
    end(ranks)
    report, (data,) = daemons.report(), daemons.central.files
    assert len(data) < 100_000
    points = report["history"]["points"]
    assert MOST_POINTS / 2 <= len(points) <= MOST_POINTS
    assert sum(p["mfu_ratio"] for p in points) / len(points) == approx(0.4 * 2 / 3, rel=0.01)
    stalls = [event["step"] for event in report["events"] if event["kind"] == "stall"]
    assert (stalls[0], stalls[-1], len(report["events"])) == (24, 240 * 24, MOST_EVENTS + 2)
    assert report["omitted_events"] >= 240 - MOST_EVENTS


def test_the_largest_evidence_and_names_still_fit_into_a_megabyte(sim, tmp_path):
    daemons = Recordings(sim)
    for rank in range(1100):
        text = f"{rank}".ljust(256, "\N{SNOWMAN}")
        failure = crashed("", text)["failure"]
        failure["traceback"]["frames"] *= 36
        fields = {"status": "failed", "failure": failure} if rank < 20 else {}
        sent = snapshot("job", 10, rank=rank, world=1100, host=text, **fields)
        sim.deliver(json.dumps(sent, ensure_ascii=False).encode())
    sim.wait(60)
    (data,) = daemons.central.files
    (record,) = read(write(tmp_path, [json.loads(data)])[0])
    assert 300_000 < len(data) < 10**6
    assert len(record["ranks"]) + record["omitted_ranks"] == 1100
    evidence = record["summary"]["evidence"]
    assert (
        sum(len(group["ranks"]) for group in evidence["failures"]) + evidence["omitted_ranks"] == 20
    )


def test_a_very_long_command_is_cut():
    record = Journal().record(Header(START, command=["sh", "-c", "x" * 10**7, "\udcff"]), START)
    assert json.loads(encode(record))["command"] == ["sh", "-c", "x" * 15_994 + "..."]
