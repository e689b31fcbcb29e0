"""Hangs and crashes in real torchrun jobs on gloo. Rank 1 has the fault."""

import json
import re
from types import SimpleNamespace

import pytest

from tests.evidence.places import HANGS, JOB, line
from tests.evidence.watching import causes, is_explained, started
from tests.support.processes import (
    PERFD,
    Served,
    free_port,
    run,
    torchrun,
    wait_for,
)

ON_ONE_DAEMON = [
    *((fault, ranks) for fault in (*HANGS, "barrier", "skip") for ranks in (2, 4)),
    *(("exception", 4), ("kill", 2), ("memory", 2)),
]
ON_TWO_DAEMONS = ["loader", "exception"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    daemons = [Served(folder / f"daemon{n}.log", "--stall-after", 6) for n in (0, 1)]
    try:
        one, other = (daemon.wait_until_listening() for daemon in daemons)
        plan = [(f"{f}-{n}", f, n, free_port(), [one.url] * n) for f, n in ON_ONE_DAEMON]
        urls = [one.url, one.url, other.url, other.url]
        plan += [(f"{fault}-split", fault, 4, free_port(), urls) for fault in ON_TWO_DAEMONS]
        command = torchrun(JOB.with_name("launch.py"), json.dumps(plan), ranks=4)
        env = {"PERFD_URL": one.url, "PERFD_STRICT": 1, "PERFD_PEAK_TFLOPS": 1}

        def views():
            runs, others = one.runs(), other.runs()
            found = [runs.get(name) for name, *_ in plan]
            found += [others.get(f"{fault}-split") for fault in ON_TWO_DAEMONS]
            return all(view and is_explained(view) for view in found) and (runs, others)

        with started([*PERFD, "run", "--", *command], folder / "log", env):
            runs, others = wait_for(views, 180, every=0.5)
            stacks = run([*PERFD, "stacks", one.url, other.url, "--run", "loader-split"])
            merged = json.loads(run([*PERFD, "top", "--json", one.url, other.url]).stdout)["runs"]
            wait_for(lambda: (folder / "log").read_text().count("lock-4 is stalled") >= 2)
        yield SimpleNamespace(
            runs=runs,
            others=others,
            merged={view["run"]: view for view in merged},
            stacks=stacks,
            log=(folder / "log").read_text(),
            daemon=one,
        )
    finally:
        for daemon in daemons:
            daemon.kill()


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("fault", HANGS)
def test_a_hang_names_the_rank_and_its_function(jobs, fault, ranks):
    view = jobs.runs[f"{fault}-{ranks}"]
    assert causes(view) == [("hung_rank", 1)]
    culprit, peers = view["evidence"]["stacks"]
    assert (culprit["ranks"], peers["ranks"]) == ([1], [0, 2, 3][: ranks - 1])
    assert re.match(
        r"(Rank 0 \(.+\) waits|3 ranks \(0, 2-3\) wait) in all-reduce \d+ "
        rf"at {line('gradients')}\. "
        rf"Rank 1 \(.+, pid {culprit['pid']}\) has not entered it, and is in `{HANGS[fault]}`, "
        rf"{line(fault)}\. ",
        view["evidence"]["message"],
    )
    assert ("data loader" in view["evidence"]["message"]) == (fault == "loader")
    assert "Xid" not in view["evidence"]["message"]


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    ("fault", "all_reduce", "barrier"),
    [("barrier", "gradients", "stray"), ("skip", "mean", "together")],
)
def test_a_mismatch_shows_both_sides_and_names_only_a_minority(
    jobs, fault, all_reduce, barrier, ranks
):
    view = jobs.runs[f"{fault}-{ranks}"]
    assert causes(view) == [("hung_rank", 1 if ranks == 4 else None)]
    assert re.match(
        rf"Mismatch: .* in all-reduce (\d+) at {line(all_reduce)}\. "
        rf"Rank 1 \(.+\) waits in barrier \1 at {line(barrier)}\.",
        view["evidence"]["message"],
    )


def test_an_exception_is_told_from_the_peers_that_it_took_along(jobs):
    view = jobs.runs["exception-4"]
    assert causes(view) == [("failed_rank", 1)]
    assert view["evidence"]["message"].endswith(
        f"failed first, after step 5, in `attend`, {line('exception')}, with ValueError: a NaN in "
        "the logits. 3 ranks (0, 2-3) then failed in a collective as a result."
    )
    assert "private" not in json.dumps(view)


def test_a_kill_is_named_by_its_peers_error(jobs):
    assert causes(jobs.runs["kill-2"]) == [("failed_rank", 1)]
    assert "died first, with no exception" in jobs.runs["kill-2"]["evidence"]["message"]


def test_an_out_of_memory_error_comes_with_the_memory(jobs):
    evidence = jobs.runs["memory-2"]["evidence"]
    assert (evidence["ranks"], list(evidence["memory_bytes"])) == ([1], ["resident"])
    assert f"{line('memory')}, with RuntimeError" in evidence["message"]


def test_across_two_daemons_only_the_culprits_names_a_rank(jobs):
    assert causes(jobs.runs["loader-split"]) == [("hung_rank", 1)]
    assert causes(jobs.others["loader-split"]) == []
    assert (
        "do not report to this daemon (2 of 4: 0-1)"
        in jobs.others["loader-split"]["stall"]["message"]
    )
    assert causes(jobs.others["exception-split"]) == [("failed_rank", None)]
    for name, kind in (("loader-split", "hung_rank"), ("exception-split", "failed_rank")):
        assert causes(jobs.merged[name]) == [(kind, 1)]
        assert "3 ranks (0, 2-3)" in jobs.merged[name]["evidence"]["message"]


def test_perfd_stacks_groups_the_ranks_of_both_daemons(jobs):
    assert (jobs.stacks.returncode, jobs.stacks.stderr) == (0, "")
    head, culprit, peers = jobs.stacks.stdout.strip().split("\n\n")
    assert head.startswith("loader-split: stalled at step 5\nNo step has come for ")
    assert culprit.endswith(f"{line('loader')} in decode_image")
    assert peers.startswith("3 ranks (0, 2-3) wait in all-reduce")


def test_rank_0_and_perfd_run_log_the_stall_and_the_summary_keeps_the_evidence(jobs):
    logged = re.findall(r"perfd: lock-4 is stalled\. No step has come for \d+ s.*", jobs.log)
    assert [line("lock") in each for each in logged[:2]] == [True, True]
    summary = jobs.log.partition("perfd: lock-4 was cancelled")[2]
    assert re.search(rf"\n  evidence   Rank 1 .* is in `write_log`, {line('lock')}\n", summary)


def test_the_evidence_stays_after_the_processes_and_is_never_in_the_metrics(jobs):
    view = jobs.daemon.runs()["forward-4"]
    assert (view["state"], view["evidence"]["ranks"]) == ("cancelled", [1])
    scrape = jobs.daemon.scrape()
    assert scrape("run_finding", run="exception-4", kind="failed_rank", rank="1") == 1
    assert not re.search(r"job\.py|attend|NaN in", scrape.text)


@pytest.mark.parametrize(("fault", "ranks"), [("kill", 4), ("exception", 2)])
def test_the_first_rank_is_named_when_torchrun_stops_the_others(tmp_path, fault, ranks):
    command = [*PERFD, "run", "--summary", tmp_path / "summary.json", "--"]
    env = {"PERFD_URL": f"http://127.0.0.1:{free_port()}", "PERFD_STRICT": 1}
    result = run([*command, *torchrun(JOB, fault, 1, ranks=ranks)], env, timeout=180)
    (summary,) = json.loads((tmp_path / "summary.json").read_text())["runs"]
    assert (summary["state"], causes(summary)) == ("failed", [("failed_rank", 1)])
    assert f"  note       {summary['evidence']['message']}\n" in result.stderr


def test_a_hang_before_the_process_group_is_logged_and_stays_out_of_the_metrics(serve, tmp_path):
    daemon, log = serve("--start-limit", 4, "--stall-after", 2), tmp_path / "log"
    told = f"waits in init_process_group() at {line('join')}. Rank 1 "
    with started([*PERFD, "run", "--", *torchrun(JOB, "start", 1)], log, daemon.env):
        wait_for(lambda: told in log.read_text() and "is stalled" in log.read_text(), 90)
        (view,) = daemon.runs().values()
        assert "run=" not in daemon.scrape().text
    assert causes(view) == [("hung_rank", 1)]
    assert view["stall"]["message"].startswith("The first step has not come after ")
    assert f"is in `read_settings`, {line('start')}" in view["stall"]["message"]
