"""Several nodes' records of one launch, against arithmetic and a daemon that had every rank."""

import json

import pytest
from pytest import approx

from perfd._records.launches import launches_of
from perfd._records.report import launch_report
from tests.support.recording import Recordings
from tests.support.snapshots import crashed


def report_of(records, price=None):
    (launch,) = launches_of(records)
    return launch_report(launch, price, max(record["update_time"] for record in records))


def end(ranks):
    for rank in ranks:
        rank.end()


@pytest.fixture
def daemons(sim):
    return Recordings(sim, by_node=True)


def test_nodes_with_unequal_work_give_the_exact_totals(sim, daemons):
    ranks = sim.job(6, per_node=4)
    for step in range(1, 101):
        sim.wait(1)
        for number, rank in enumerate(ranks):
            rank.report(step, 1000 + number, 1e14 * (1 + number))
    end(ranks)
    report = report_of(daemons.node_records(), price=3600)
    assert (report["trained_tokens"], report["trained_estimated"]) == (100 * 6015, False)
    assert (report["mfu_ratio"], report["tokens_per_second"]) == approx((0.35, 6015))
    assert (report["cost"], len(report["ranks"])) == (approx(600), 6)
    assert [p["mfu_ratio"] for p in report["history"]["points"][2:-1]] == approx([0.35] * 96)

    alone = report_of(daemons.node_records()[1:])
    assert (alone["mfu_ratio"], alone["trained_estimated"]) == (approx(0.55), True)
    assert any("2 of the run's 6 ranks" in note for note in alone["notes"])


def test_a_slow_node_and_rank_0s_save_are_told_from_communication_and_stalls(sim, daemons):
    ranks = sim.job(4, per_node=2)
    for _ in range(2):
        sim.steps(ranks, 100, lambda rank, _: {"forward": 0.6 if rank < 2 else 0.9}, transfer=0.1)
        with sim.pause(ranks[:1], "checkpoint"):
            sim.wait(50)
    sim.steps(ranks, 100, lambda rank, _: {"forward": 0.6 if rank < 2 else 0.9}, transfer=0.1)
    end(ranks)
    merged, central = report_of(daemons.node_records()), daemons.report()
    assert merged["peak_share_ratio"]["checkpoint"] == approx(100 / 400, abs=0.005)
    assert merged["unused_ratio"]["waiting"] == approx(300 * 0.15 / 400, abs=0.005)
    for key in ("peak_share_ratio", "unused_ratio", "goodput_ratio", "mfu_ratio"):
        assert merged[key] == approx(central[key], abs=0.005), key
    assert [x["cause"] for x in merged["losses"]] == [x["cause"] for x in central["losses"]]
    assert [e["kind"] for e in merged["events"] if e["kind"] in ("pause", "stall")] == ["pause"] * 2
    speeds = {r["rank"]: r["seconds_per_flop_to_median_ratio"] for r in merged["ranks"]}
    assert speeds == approx({0: 1, 1: 1, 2: 1.5, 3: 1.5}, abs=0.01)


def test_ranks_that_two_records_show_count_once(sim, daemons):
    sim.train(ranks := sim.job(4, per_node=2), 100)
    end(ranks)
    nodes, central = daemons.node_records(), daemons.central.records
    for records in ([*nodes, *central], [*nodes, nodes[0] | {"id": "again"}]):
        report = report_of(records)
        assert (report["trained_tokens"], report["device_hours"]) == (400_000, approx(400 / 3600))


def test_a_node_that_has_missed_half_of_the_launch_is_left_out(sim, daemons):
    ranks = sim.job(4, per_node=2)
    sim.train(ranks, 100)
    lost = daemons.nodes["node1"].records
    sim.train(ranks, 100, seconds=3)
    end(ranks)
    report = report_of([*lost, *daemons.nodes["node0"].records])
    assert (report["state"], report["mfu_ratio"]) == ("finished", approx(0.2, abs=0.001))
    assert (report["device_hours"], report["trained_estimated"]) == (approx(1600 / 3600), True)


def test_the_node_that_crashed_first_leads_although_its_record_is_short(sim, daemons):
    ranks = sim.job(2, per_node=1)
    sim.train(ranks, 40)
    timeout = {"exception": "DistBackendError", "message": "timed out", "from_a_peer": True}
    for rank, failure in ((ranks[1], crashed("", "disk quota")["failure"]), (ranks[0], timeout)):
        sim.deliver(json.dumps(json.loads(rank.wire("failed")) | {"failure": failure}).encode())
        rank.kill()
        sim.wait(200)
    report = report_of(daemons.node_records())
    assert [group["ranks"] for group in report["evidence"]["failures"]] == [[1], [0]]
    assert "disk quota" in report["findings"][0]["message"]
    assert report["device_hours"] == approx(2 * 240 / 3600)


def test_launches_at_other_times_or_on_other_hosts_stay_apart(sim, daemons):
    for _ in range(2):
        sim.train(ranks := sim.job(4, per_node=2), 50)
        end(ranks)
    records = daemons.node_records()
    assert [len(launch) for launch in launches_of(records)] == [2, 2]
    one = daemons.central.records[0]
    elsewhere = one | {"id": "twin", "rank_hosts": ["another"]}
    commands = [one | {"id": name, "command": ["train"]} for name in "ab"]
    assert len(launches_of([one, elsewhere])) == len(launches_of(commands)) == 2
