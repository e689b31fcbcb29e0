"""Real trainers, and daemons that work, refuse, misbehave or are not there."""

import json
import subprocess
import sys

import pytest

from perfd.client._notices import Backoff, Notices
from tests.support.processes import (
    ROOT,
    environment,
    free_port,
    python_command,
    run,
    run_python,
    wait_for,
)
from tests.support.stubs import REPLIES, Stub

# Reports for as long as its standard input is open, and prints how often.
UNTIL_TOLD = """
    import itertools, select, sys, perfd
    for step in itertools.count(1):
        perfd.client.report(step, 10)
        if select.select([sys.stdin], [], [], 0.002)[0]:
            break
    print(step)
    sys.exit(7)
"""


def start(env, log):
    with log.open("w") as stderr:
        return subprocess.Popen(
            python_command(UNTIL_TOLD),
            env=environment(env, PERFD_INTERVAL=0.02, PERFD_PEAK_TFLOPS=1),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
        )


@pytest.mark.parametrize("behaviour", ["down", *REPLIES])
def test_a_broken_daemon_costs_one_warning_and_not_the_exit_code(tmp_path, behaviour):
    log = tmp_path / "stderr"
    with Stub(behaviour) as stub, start({"PERFD_URL": stub.url}, log) as trainer:
        attempts = {"down": 0, "hang": 1}.get(behaviour, 3)
        wait_for(lambda: len(stub.connections) >= attempts)
        wait_for(lambda: behaviour == "hang" or log.read_text())
        trainer.communicate(timeout=30)
    assert trainer.returncode == 7
    lines = log.read_text().splitlines()
    assert len(lines) <= 1
    assert all(line.startswith("perfd: ") and line.isprintable() for line in lines)


@pytest.mark.parametrize("ending", ["", "perfd.client.finish()"])
def test_the_only_wait_is_one_second_at_the_end_however_many_clients_there_are(ending):
    """Counts what the trainer's thread asks to wait for, which a busy machine does not change."""
    code = f"""
        import atexit, sys, threading, time
        waits = []
        atexit.register(lambda: print(sum(waits)))
        from perfd.client._sender import Sender
        def noted(sender, seconds, wait=Sender.wait):
            waits.append(max(seconds, 0))
            return wait(sender, seconds)
        Sender.wait = noted
        sys.addaudithook(
            lambda event, _: event in ("socket.connect", "socket.getaddrinfo", "http.client.send")
            and threading.current_thread() is threading.main_thread()
            and waits.append(1000)
        )
        import perfd
        others = [perfd.client.Client(name) for name in "abc" if not {ending!r}]
        for step in range(1000):
            perfd.client.report(step, 10)
            with perfd.client.pause("eval"):
                perfd.client.stats()
        assert not any(waits)
        {ending}
    """
    with Stub("hang") as stub:
        waited = float(run_python(code, {"PERFD_URL": stub.url}).stdout)
    assert 0 < waited <= 1


def test_delivery_resumes_by_itself_and_the_totals_are_exact(serve, tmp_path):
    address, log = f"127.0.0.1:{free_port()}", tmp_path / "stderr"
    with start({"PERFD_URL": address, "PERFD_RUN": "job"}, log) as trainer:
        wait_for(lambda: "no daemon answers" in log.read_text())
        first = serve(listen=address)
        first.scrape_when(lambda series: series("run_tokens_per_second"))
        first.kill()
        second = serve(listen=address)
        second.scrape_when(lambda series: series("run_tokens_per_second"))
        steps = int(trainer.communicate(timeout=30)[0])
    series = second.scrape()
    assert series("run_trained_tokens") == 10 * steps
    assert 0 <= series("local_tokens_total") < 10 * steps  # its first snapshot was a baseline
    assert len(log.read_text().splitlines()) == 1


def test_warnings_come_once_a_minute_at_most():
    backoff = Backoff()
    allowed = [second for second in range(10_000) if backoff.allows(second)]
    assert allowed == [0, 60, 180, 420, 900, 1860, 3780, 7380]


def test_the_proxy_gets_nothing(daemon):
    with Stub("error") as proxy:
        names = ("HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "ALL_PROXY")
        env = {**daemon.env, **dict.fromkeys(names, proxy.url), "NO_PROXY": "", "no_proxy": ""}
        run_python("import perfd; perfd.client.report(1, 5)", {**env, "PERFD_RUN": "proxied"})
    assert daemon.runs()["proxied"]["trained_tokens"] == 5
    assert proxy.connections == []


def test_a_refusal_says_how_to_be_let_in_and_raises_only_if_strict(serve):
    daemon = serve("--token", "secret")
    code = "import perfd; perfd.client.report(1, 5); perfd.client.finish()"
    assert "PERFD_TOKEN" in run_python(code, {"PERFD_URL": daemon.url}).stderr
    assert "HTTP 401" in run_python(code, daemon.env, returncode=1).stderr
    assert daemon.runs() == {}
    run_python(code, {**daemon.env, "PERFD_TOKEN": "secret\n"})
    assert daemon.scrape()("run_trained_tokens") == 5


def test_a_url_with_a_path_gets_a_hint(daemon):
    env = {"PERFD_URL": f"{daemon.url}/metrics"}
    assert "without a path" in run_python("import perfd; perfd.client.report(1, 5)", env).stderr


def test_a_disabled_client_has_no_thread_and_sends_nothing():
    code = """
        import threading, perfd
        perfd.client.init("off")
        with perfd.client.pause("eval"):
            perfd.client.report(1, "nonsense")
        assert threading.active_count() == 1 and perfd.client.stats() == {}
        perfd.client.finish()
    """
    with Stub("error") as stub:
        result = run_python(code, {"PERFD_URL": stub.url, "PERFD_DISABLED": "1"})
    assert (stub.connections, result.stderr) == ([], "")


def test_stats_are_the_daemons_last_reply_and_a_finding_is_logged_once(daemon):
    code = """
        import json, time, perfd
        assert perfd.client.stats() == {}
        perfd.client.init("asking", device_name="Future X1")
        step = 0
        while (perfd.client.stats().get("step") or 0) < 30:
            time.sleep(0.01)
            perfd.client.report(step := step + 1, 10, 1e9)
        perfd.client.stats().clear()
        print(json.dumps(perfd.client.stats()))
    """
    result = run_python(code, daemon.env)
    stats = json.loads(result.stdout)
    assert (stats["run"], stats["state"], stats["mfu_ratio"]) == ("asking", "running", None)
    assert stats["trained_tokens"] == 10 * stats["step"]
    assert "Future X1" in stats["absent"]["mfu_ratio"]
    assert result.stderr.count("No bf16 peak is known") == 1


def test_the_client_needs_the_standard_library_alone(daemon):
    code = "import perfd; perfd.client.report(1, 5); perfd.client.finish()"
    env = {**daemon.env, "PERFD_RUN": "bare", "PERFD_PEAK_TFLOPS": 1, "PYTHONPATH": ROOT}
    result = run([sys.executable, "-S", "-c", code], env)  # without site-packages
    assert (result.returncode, result.stderr) == (0, "")
    assert daemon.runs()["bare"]["trained_tokens"] == 5


def test_the_client_imports_no_torch_and_installs_no_handler(daemon):
    code = """
        import logging, signal, sys, threading
        def hooks():
            handlers = [signal.getsignal(number) for number in signal.Signals]
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            return handlers, mask, sys.excepthook, threading.excepthook, logging.root.handlers[:]
        before = hooks()
        import perfd
        perfd.client.report(1, 5)
        perfd.client.finish()
        print(hooks() == before, {"torch", "numpy", "fastapi", "pynvml"} & set(sys.modules))
    """
    assert run_python(code, daemon.env).stdout == "True set()\n"


def test_a_finding_is_logged_once_but_hides_no_later_death_or_advice(sim, caplog):
    findings = [
        ("hung_rank", 1, "Rank 1 hangs"),
        ("hung_rank", 2, "Rank 2 fell silent"),
        ("implausible_mfu", None, "So far, MFU is 600%"),
        ("implausible_mfu", None, "MFU is 300%"),
        ("implausible_mfu", None, "MFU is 310%"),
    ]
    recorder = sim.rank().recorder
    notices = Notices()
    for each in findings * 2:
        finding = dict(zip(("kind", "rank", "message"), each, strict=True))
        notices.log(recorder.snapshot(), {"findings": [finding]}, 0)
    assert caplog.messages == [f"perfd: {message}" for *_, message in findings[:4]]
