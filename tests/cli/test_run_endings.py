"""What `perfd run` tells the daemon about its command, with real processes and signals."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from perfd._records.secrets import Secrets
from perfd.cli import _watcher
from perfd.cli._launch import Launch
from perfd.cli.run import _report_ending
from perfd.client._transport import Connection
from tests.support.processes import PERFD, environment, python_command, request, wait_for
from tests.support.snapshots import snapshot
from tests.support.stubs import Stub

# Prints its pid once the daemon has its steps, and then does what follows.
TRAINER = """
import os, signal, sys, time, perfd
perfd.client.init(sys.argv[1], peak_tflops=500)
for step in range(1, 4):
    time.sleep(0.02)
    perfd.client.report(step, 1000, 1e12)
while perfd.client.stats().get("step") != 3:
    time.sleep(0.01)
"""
WAIT = "print(os.getpid(), flush=True); time.sleep(60)"


@pytest.fixture
def start(daemon, tmp_path, request):
    """Starts a trainer under `perfd run`. Its run has the name of the test."""

    @contextlib.contextmanager
    def start(code, *flags):
        summary = tmp_path / "summary.json"
        trainer = [*python_command(TRAINER + code), request.node.name]
        with subprocess.Popen(
            [*PERFD, "run", "--summary", summary, *flags, "--", *trainer],
            env=environment(daemon.env),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            yield process
            process.out, process.err = process.communicate(timeout=60)
        (process.run,) = json.loads(summary.read_text())["runs"]
        assert daemon.runs()[request.node.name]["state"] == process.run["state"]

    return start


@pytest.mark.parametrize(("name", "exit_code"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_a_signal_to_a_healthy_job_is_a_cancel(start, daemon, name, exit_code):
    daemon.post(snapshot("bystander", 5, client_id="bystander", tag="another"))
    with start(WAIT) as process:
        process.stdout.readline()
        process.send_signal(getattr(signal, name))
    assert (process.returncode, process.run["state"]) == (exit_code, "cancelled")
    assert process.run["complete"] == (name == "SIGINT")  # only then does Python run atexit
    assert "was cancelled at step 3" in process.err
    assert daemon.runs()["bystander"]["state"] == "running"


def test_a_script_that_catches_an_error_and_exits_with_1_has_failed(start):
    with start("try: 1 / 0\nexcept ZeroDivisionError: sys.exit(1)") as process:
        pass
    assert (process.returncode, process.run["state"]) == (1, "failed")


def test_a_scheduler_signals_both_and_each_handler_runs_once(start):
    names = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGTERM"]
    code = f"""
for name in {names}:
    signal.signal(getattr(signal, name), lambda n, _: os.write(1, b"%d\\n" % n))
print(os.getpid(), flush=True)
time.sleep(2)
"""
    with start(code, "--no-forward-signals") as process:
        trainer = int(process.stdout.readline())
        for number in (getattr(signal, name) for name in names):
            os.kill(trainer, number)
            assert int(process.stdout.readline()) == number  # so a second one could not merge
            process.send_signal(number)
    assert (process.out, process.returncode, process.run["state"]) == ("", 0, "cancelled")


@pytest.mark.parametrize("behaviour", ["down", "not found", "reset"])
def test_a_daemon_that_does_not_take_the_ending_costs_nothing(behaviour, daemon, capsys):
    with Stub("reset" if behaviour == "reset" else "down") as stub:
        url = f"{daemon.url}/older" if behaviour == "not found" else stub.url
        _report_ending(url, None, "tag", 1, None)
    assert capsys.readouterr() == ("", "")


def test_an_ending_is_under_the_write_rule_and_is_checked(serve):
    daemon, token = serve("--token", "secret"), {"Authorization": "Bearer secret"}
    daemon.post(snapshot("job", 5, tag="t"), **token)

    def post(ending, **headers):
        headers = {"Content-Type": "application/json", **headers}
        status, text, _ = request(daemon.address, "/api/v1/endings", json.dumps(ending), headers)
        return status, json.loads(text)

    assert post({"tag": "t", "exit_code": 1})[0] == 401
    assert post({"tag": "", "exit_code": 1}, **token)[1]["field"] == "tag"
    assert post({"tag": "t", "exit_code": "1"}, **token)[1]["field"] == "exit_code"
    assert daemon.runs()["job"]["state"] == "running"
    assert post({"tag": "t", "exit_code": 1}, **token) == (200, {"runs": ["job"]})
    assert daemon.runs()["job"]["state"] == "failed"


def test_200_finished_trials_add_nothing_to_the_log(serve, tmp_path):
    daemon, log = serve(), tmp_path / "log.jsonl"
    with contextlib.closing(Connection(daemon.url, None, 30, 1 << 28)) as connection:
        launch = Launch(["sweep"], None)
        watcher = _watcher.Watcher(connection, "t", launch, 2.0, log, Secrets((), {}))
        for trial in range(200):
            daemon.post(snapshot(f"trial-{trial}", 5, tag="t", status="finished"))
        daemon.post(snapshot("live", 5, tag="t"))
        watcher._look()
        size = log.stat().st_size
        for _ in range(5):
            watcher._look()
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(line["version"], line["run"]) for line in lines[201:]] == [(1, "live")] * 5
    assert len(launch.journals) == len({line["run"] for line in lines}) == 201
    assert (log.stat().st_size - size) / (5 * 2.0) < 2000  # bytes in a second, at the default
    wait_for(lambda: len(daemon.get("/api/v1/runs?ended_within=0.01")["runs"]) == 1)
