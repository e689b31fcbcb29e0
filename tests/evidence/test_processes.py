"""Evidence from real processes that report to a real daemon: what is sent, logged and shown."""

import json
import re
import subprocess

import pytest

from perfd.client._notices import StallLog
from tests.support.processes import (
    PERFD,
    environment,
    python_command,
    run,
    run_python,
    wait_for,
)
from tests.support.snapshots import post, snapshot
from tests.support.stubs import Stub

# It trains for as long as the file of its first argument exists.
TRAINER = """
    import itertools, os, sys, time, perfd

    def read_shard():
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.05)

    for step in itertools.count(1):
        read_shard()
        time.sleep(0.02)
        perfd.client.report(step, 1000)
"""


@pytest.fixture
def start(tmp_path):
    started = []
    (tmp_path / "go").touch()

    def start(env, code=TRAINER, **variables):
        with (tmp_path / "log").open("a") as log:
            command = [*python_command(code), tmp_path / "go"]
            started.append(subprocess.Popen(command, env=environment(env, **variables), stderr=log))

    yield start
    for process in started:
        process.kill()
        process.wait()


def stacks(*arguments, returncode=0):
    result = run([*PERFD, "stacks", *arguments])
    assert result.returncode == returncode, result.stderr
    return result


def has_steps(daemon, name, steps=5):
    return wait_for(lambda: (daemon.runs().get(name, {}).get("step") or 0) > steps)


def test_a_single_process_logs_its_stall_and_the_end_of_it(serve, start, tmp_path):
    daemon, log = serve("--stall-after", 2), tmp_path / "log"
    start(daemon.env, PERFD_RUN="job", PERFD_PEAK_TFLOPS=1)
    has_steps(daemon, "job")
    (tmp_path / "go").unlink()
    wait_for(lambda: "is stalled" in log.read_text())
    (tmp_path / "go").touch()
    wait_for(lambda: "running again" in log.read_text())
    stalled, again = log.read_text().splitlines()
    assert re.search(r"job is stalled\. No step has come for \d+ s .* in `read_shard`", stalled)
    assert re.search(r"job is running again, after a stall of \d+ s", again)
    view = daemon.runs()["job"]
    assert (view["findings"], view["stall"], view["evidence"]["earlier"]) == ([], None, True)


def test_a_stall_is_logged_ever_more_rarely_and_also_with_an_older_daemon():
    log, figures = StallLog(), {"run": "job", "state": "stalled"}
    lines = {now: line for now in range(4000) if (line := log.line(figures, now, 30 + now))}
    assert list(lines) == [0, 60, 180, 420, 900, 1860, 3780]
    assert lines[60] == "job is stalled. No step has come for 90 s."


def test_a_cause_that_is_found_after_the_first_line_is_logged_at_once():
    def figures(*messages):
        findings = [{"kind": "hung_rank", "rank": 1, "message": each} for each in messages]
        stall = {"seconds": 31, "message": " ".join(("No step.", *messages))}
        return {"run": "job", "state": "stalled", "stall": stall, "findings": findings}

    log = StallLog()
    assert log.line(figures(), 0) == "job is stalled. No step."
    assert log.line(figures("Silent for 30 s."), 2) == "job is stalled. No step. Silent for 30 s."
    assert log.line(figures("Silent for 32 s."), 4) is None


def test_perfd_stacks_shows_a_healthy_run_and_names_the_ranks_that_cannot_answer(serve, start):
    daemon = serve()
    for rank in range(2):
        start(daemon.env, PERFD_RUN="job", RANK=rank, WORLD_SIZE=3, PERFD_EVIDENCE=1 - rank)
    post(daemon.address, snapshot("job", 1, rank=2, world=3))
    wait_for(lambda: len(daemon.runs()["job"]["ranks"]) == 3)
    text = stacks(daemon.url).stdout
    assert re.search(r"\nRank 0 \(.*pid \d+\) is in .*\n  <string>:\d+ in <module>\n", text)
    assert "No stack from ranks 1-2. Such a process has PERFD_EVIDENCE=0" in text
    (shown,) = json.loads(stacks(daemon.url, "--json").stdout)["runs"]
    assert (shown["evidence"], shown["stacks"]["unable_ranks"]) == (None, [1, 2])
    missed = stacks(daemon.url, "--run", "other", returncode=1)
    assert "no run named other has a live rank" in missed.stderr


def test_perfd_stacks_names_a_rank_that_does_not_answer_in_time(serve):
    daemon = serve()
    post(daemon.address, snapshot("job", 1, gives_stacks=True))
    assert (
        "No stack from rank 0. Such a process is stopped"
        in stacks(daemon.url, "--timeout", "0.3").stdout
    )


def test_perfd_stacks_says_that_a_daemon_is_too_old():
    with Stub("no route") as stub:
        assert "too old for `perfd stacks`" in stacks(stub.url, returncode=1).stderr


FAILING = """
    import multiprocessing, sys, threading, time, perfd

    def train():
        perfd.client.report(1, 1000)
        raise KeyError("label")
"""


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("plain", "train()"),
        ("hook", "sys.excepthook = lambda *_: None; train()"),
    ],
)
def test_an_uncaught_exception_is_the_evidence_and_still_ends_the_process(daemon, name, ending):
    result = run_python(f"{FAILING}\n    {ending}", {**daemon.env, "PERFD_RUN": name}, 1)
    assert ("\nKeyError: 'label'\n" in result.stderr) == (name != "hook")
    view = daemon.runs()[name]
    assert view["state"] == "failed"
    assert (
        "failed after step 1, in `train`, <string>:6, with KeyError: 'label'."
        in (view["evidence"]["message"])
    )


def test_the_exception_arrives_also_if_a_thread_keeps_the_process_alive(daemon, start):
    ending = "threading.Thread(target=time.sleep, args=[600]).start(); train()"
    start(daemon.env, f"{FAILING}\n    {ending}", PERFD_RUN="kept")
    evidence = wait_for(lambda: daemon.runs().get("kept", {}).get("evidence"))
    assert evidence["failures"][0]["exception"] == "KeyError: 'label'"


@pytest.mark.parametrize(("name", "is_named"), [("SIGCHLD", 1), ("SIGALRM", 1), ("SIGTERM", 0)])
def test_a_handlers_exception_is_a_fault_unless_it_is_a_request_to_stop(daemon, name, is_named):
    """torch raises in its handler of SIGCHLD when a loader's worker is killed."""
    code = f"""
        import signal, perfd

        def handler(number, frame):
            raise RuntimeError("from the handler")

        signal.signal(signal.{name}, handler)
        perfd.client.report(1, 1000)
        signal.raise_signal(signal.{name})
    """
    run_python(code, {**daemon.env, "PERFD_RUN": name}, 1)
    assert ("from the handler" in json.dumps(daemon.runs()[name])) == is_named


def test_an_exception_in_whose_except_block_the_script_trains_is_not_the_cause(daemon):
    code = """
        import perfd
        try:
            open("no checkpoint")
        except FileNotFoundError:
            for step in (1, 2):
                perfd.client.report(step, 1000)
            raise RuntimeError("gloo: Connection closed by peer")
    """
    run_python(code, {**daemon.env, "PERFD_RUN": "resumed"}, 1)
    evidence = daemon.runs()["resumed"]["evidence"]
    assert (evidence["ranks"], "FileNotFoundError" in json.dumps(evidence)) == ([], False)


def test_a_worker_of_multiprocessing_is_named(daemon):
    ending = "multiprocessing.get_context('fork').Process(target=train).start()"
    run_python(f"{FAILING}\n    {ending}", {**daemon.env, "PERFD_RUN": "worker"})
    assert daemon.runs()["worker"]["evidence"]["ranks"] == [0]


@pytest.mark.parametrize("where", ["client", "typo", "daemon"])
def test_perfd_evidence_0_keeps_the_rank_and_drops_the_text(serve, where):
    daemon = serve(env={"PERFD_EVIDENCE": int(where != "daemon")})
    value = {"client": "0", "typo": "of", "daemon": "1"}[where]
    env = {**daemon.env, "PERFD_EVIDENCE": value, "PERFD_STRICT": 0}
    run_python(f"{FAILING}\n    train()", env, 1)
    reply = daemon.get("/api/v1/runs?sources=true")
    assert "failed_rank" in [each["kind"] for each in reply["runs"][0]["findings"]]
    assert not re.search("KeyError|label'|<string>|`train`", json.dumps(reply))
    if where == "daemon":
        assert "PERFD_EVIDENCE=0" in stacks(daemon.url, returncode=1).stderr


@pytest.mark.parametrize(
    ("then", "names"),
    [
        ("pass", []),
        ("perfd.client.report(1, 5)", ["given"]),
        ("perfd.client.init('own'); perfd.client.report(1, 5)", ["own"]),
        ("perfd.client.Client('own').report(1, 5)", ["own"]),
    ],
)
def test_a_process_that_was_only_announced_leaves_no_run_of_its_own(serve, then, names):
    daemon = serve()
    code = f"""
        import time, perfd
        from perfd.client._default import announce
        announce({{}})
        time.sleep(0.3)
        {then}
    """
    run_python(code, {**daemon.env, "PERFD_RUN": "given"})
    assert [(name, len(view["ranks"])) for name, view in daemon.runs().items()] == [
        (name, 1) for name in names
    ]
    assert daemon.scrape()("snapshots_total", result="accepted") > 1
