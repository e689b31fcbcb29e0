import json
import os
import pty
import signal
import subprocess

import pytest

from perfd.server.openapi import EXAMPLE
from tests.support.processes import PERFD, environment, free_port, python_command, run
from tests.support.stubs import Stub
from tests.support.trainers import TEN_STEPS, rate_of

TRAINER = f"""
import perfd
perfd.client.init("job", peak_tflops=500, devices=2)
{TEN_STEPS}
perfd.client.finish()
"""
# Names each signal that it gets, and ends on SIGTERM.
LISTENER = """
    import signal, sys
    awaited = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    print("ready", flush=True)
    while (number := signal.sigwait(awaited)) != signal.SIGTERM:
        print(number.name, flush=True)
    sys.exit(9)
"""


@pytest.fixture(autouse=True)
def no_daemon(monkeypatch):
    """A real daemon may be listening at the default address."""
    with Stub("down") as stub:
        monkeypatch.setenv("PERFD_URL", stub.url)
        yield


@pytest.fixture
def perfd_run(tmp_path):
    def call(code, *flags, env=None, **options):
        path = tmp_path / "summary.json"
        command = [*PERFD, "run", "--summary", path, *flags, "--", *python_command(code)]
        result = run(command, env, **options)
        result.summary = json.loads(path.read_text())
        return result

    return call


def test_the_summary_and_the_log_agree_with_the_trainers_own_clock(perfd_run, tmp_path):
    (log := tmp_path / "log.jsonl").write_text('{"earlier": true}\n')
    result = perfd_run(TRAINER, "--log", log, env={"PERFD_INTERVAL": 0.1})
    (figures,) = result.summary["runs"]
    assert (result.summary["version"], result.summary["exit_code"]) == (1, 0)
    assert (figures["state"], figures["complete"], figures["step"]) == ("finished", True, 10)
    assert (figures["trained_tokens"], figures["trained_estimated"]) == (10_000, False)
    assert 1 / figures["step_seconds"] == rate_of(1, result.stdout)
    assert figures["mfu_ratio"] == rate_of(2e13 / 1e15, result.stdout)
    assert figures["tokens_per_second"] == rate_of(1000, result.stdout)
    assert figures["tokens_per_second_per_device"] == rate_of(500, result.stdout)

    assert "perfd: job finished at step 10" in result.stderr
    assert f"MFU        {100 * figures['mfu_ratio']:.3g}%" in result.stderr
    assert f"{figures['tokens_per_second']:,.0f} in all" in result.stderr
    assert "tokens     10,000, at " in result.stderr
    assert "2 x 500 TFLOP/s" in result.stderr

    earlier, *lines = map(json.loads, log.read_text().splitlines())
    assert earlier == {"earlier": True}
    assert any(line["state"] == "running" and line["mfu_ratio"] for line in lines)
    assert (lines[-1]["version"], lines[-1]["trained_tokens"]) == (1, 10_000)


def test_streams_and_the_exit_code_are_the_commands(perfd_run):
    code = "import sys; print(input().upper()); print('oops', file=sys.stderr); sys.exit(42)"
    result = perfd_run(code, input="hello\n")
    assert (result.returncode, result.stdout, result.summary["runs"]) == (42, "HELLO\n", [])
    assert "\noops\n" in result.stderr
    assert "nothing was reported, and the command exited with code 42" in result.stderr


def test_a_killed_command_still_gets_a_summary_that_says_what_is_missing(perfd_run):
    code = """
        import os, time, perfd
        perfd.client.init("\\x1b[2Jjob", device_name="Future X1")
        for step in range(3):
            time.sleep(0.02)
            perfd.client.report(step, 5, 1e9)
        while perfd.client.stats().get("step") != 2:
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    """
    result = perfd_run(code, env={"PERFD_INTERVAL": 0.1})
    (figures,) = result.summary["runs"]
    assert (result.returncode, figures["complete"], figures["trained_tokens"]) == (137, False, 15)
    assert figures["mfu_ratio"] is None
    assert "MFU        unknown" in result.stderr
    assert 'note       No bf16 peak is known for "Future X1"' in result.stderr
    assert "\x1b" not in result.stderr


def test_a_daemon_that_answers_is_used_and_its_other_runs_are_left_out(perfd_run, serve):
    daemon = serve("--token", "secret")
    daemon.post(EXAMPLE, Authorization="Bearer secret")
    for _ in range(2):
        result = perfd_run(TRAINER, "--token", "secret", "--window", "5", env=daemon.env)
        assert [(r["run"], r["trained_tokens"]) for r in result.summary["runs"]] == [
            ("job", 10_000)
        ]
    assert (
        f"using the daemon at {daemon.url}. It keeps its own settings, so perfd ignores --window"
        in result.stderr
    )
    assert daemon.runs()["job"]["trained_tokens"] == 20_000


def test_a_daemon_that_would_refuse_the_job_is_passed_over(perfd_run, serve):
    daemon = serve("--token", "secret")
    result = perfd_run(TRAINER, env=daemon.env)
    assert "would refuse this job" in result.stderr
    assert (result.summary["runs"][0]["trained_tokens"], daemon.runs()) == (10_000, {})


def test_the_private_daemon_listens_where_it_is_told(perfd_run):
    port = free_port()
    code = f"""
        import http.client
        connection = http.client.HTTPConnection("127.0.0.1", {port})
        connection.request("GET", "/metrics")
        print(connection.getresponse().read().decode())
    """
    assert "perfd_build_info" in perfd_run(code, "--listen", f"127.0.0.1:{port}").stdout


def test_signals_are_passed_on():
    command = [*PERFD, "run", "--", *python_command(LISTENER)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT):
            process.send_signal(number)
            assert process.stdout.readline() == f"{number.name}\n"
        process.terminate()
        assert process.wait(30) == 9


def test_ctrl_c_reaches_the_command_once():
    keyboard, terminal = pty.openpty()
    take_terminal = """
        import fcntl, os, sys, termios
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        os.execv(sys.argv[1], sys.argv[1:])
    """
    with subprocess.Popen(
        [*python_command(take_terminal), *PERFD, "run", "--", *python_command(LISTENER)],
        env=environment(),
        stdin=terminal,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGSTOP)  # so that a second one could not merge with the first
        os.write(keyboard, b"\x03")
        assert process.stdout.readline() == "SIGINT\n"
        process.send_signal(signal.SIGCONT)
        process.terminate()
        assert process.stdout.read() == ""
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "returncode", "cause"),
    [
        ("", 2, "name a command"),
        ("-- no-such-trainer", 127, "command not found: no-such-trainer"),
        ("-- /dev/null", 126, "cannot run /dev/null"),
        ("--summary missing/s.json -- touch ran", 2, "there is no folder missing"),
        ("--log . -- touch ran", 2, "it is a folder"),
        ("--log a --summary ./a -- touch ran", 2, "different files"),
        ("--window soon -- touch ran", 2, "--window"),
    ],
)
def test_a_mistake_is_named_before_training_starts(tmp_path, arguments, returncode, cause):
    result = run([*PERFD, "run", *arguments.split()], cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (returncode, [])
    assert cause in result.stderr.splitlines()[-1]


def test_files_that_cannot_be_written_cost_neither_the_command_nor_the_summary():
    flags = ["--summary", "/dev/full", "--log", "/dev/full"]
    result = run([*PERFD, "run", *flags, "--", *python_command(TRAINER)])
    assert result.returncode == 0
    assert result.stderr.count("No space left on device") == 2
    assert json.loads(result.stderr.splitlines()[-1])["runs"][0]["trained_tokens"] == 10_000
