"""An exception from the trainer's signal handler must reach the trainer, and do no damage."""

import ast
import contextlib
import functools
import gc
import inspect
import random
import re
import signal
import sys

import numpy
import pytest
import torch

import perfd
from perfd._interrupts import suppress
from perfd.client import _default
from tests.support.processes import ROOT, run_python

PACKAGE = ROOT / "perfd"


class Preempted(Exception):
    pass


# The usual handler for SIGALRM raises TimeoutError, which is an OSError.
KINDS = [Preempted, TimeoutError, ValueError, RuntimeError, TypeError, KeyboardInterrupt]


def in_a_block(block):
    with block:
        pass


CALLS = {
    "init": lambda: perfd.client.init(total_steps=100, url="localhost"),
    "report": lambda: perfd.client.report(numpy.int64(7), torch.tensor(10), 1e9),
    "pause": lambda: in_a_block(perfd.client.pause("eval")),
    "phase": lambda: in_a_block(perfd.client.phase("generation")),
    "timed": lambda: [*iter(perfd.client.timed(n for n in (1, 2)))],
    "compute": lambda: in_a_block(perfd.client.compute()),
    "progress": lambda: perfd.client.progress("map", numpy.int64(3), 10),
    "state_dict": perfd.client.state_dict,
    "load_state_dict": lambda: perfd.client.load_state_dict(CALLS["state_dict"]()),
    "stats": perfd.client.stats,
    "finish": perfd.client.finish,
    "Client": lambda: perfd.client.Client("other").finish(),
}


def signalled_at(point, call):
    """Run `call`, with a real signal at one of its calls or returns. Return how many there were."""
    seen = 0

    def count(frame, event, _):
        nonlocal seen
        # Python runs no handler while it closes a generator, but it does call this function.
        if event != "c_call" and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            seen += 1
            if seen == point:
                signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(count)
    try:
        call()
    finally:
        sys.setprofile(None)
    return seen


@pytest.fixture
def on_signal():
    earlier = signal.getsignal(signal.SIGUSR1)
    gc.disable()  # or the signal may come in a finalizer, where Python drops every exception
    yield functools.partial(signal.signal, signal.SIGUSR1)
    gc.enable()
    signal.signal(signal.SIGUSR1, earlier)


def test_every_public_call_is_tried():
    assert sorted(CALLS) == sorted(perfd.client.__all__)


@pytest.mark.parametrize("steps", [0, 3], ids=["first", "later"])
@pytest.mark.parametrize("name", CALLS)
def test_no_exception_is_lost_and_no_snapshot_is_refused(
    sim, device, on_signal, monkeypatch, caplog, name, steps
):
    monkeypatch.setenv("PERFD_STRICT", "0")
    generator, raised, sessions = random.Random(15), [], []

    def handle(signum, frame):
        raised.append(generator.choice(KINDS)())
        raise raised[-1]

    def train(steps):
        for step in range(steps):
            device.run(0.5)
            sim.wait(0.6)
            perfd.client.report(step, 10, 1e9)

    def start():
        sim.ranks.clear()
        sim.restart_daemon()
        _default.session = None
        perfd.client.init()
        sessions.append(_default.session)
        train(steps)

    on_signal(handle)
    for _ in range(2):  # the first call fills caches
        start()
        points = signalled_at(0, CALLS[name])
    for point in generator.sample(range(1, points), min(points - 1, 120)):
        start()
        caught = None
        try:
            signalled_at(point, CALLS[name])
        except BaseException as error:
            caught = error
        assert caught is (raised.pop() if raised else None), f"at point {point}"
        del caught
        gc.collect(0)
        if name == "finish" and not _default.session.is_recording:
            continue
        before = _default.session.recorder.snapshot().spent
        train(4)
        sim.flush()  # raises if the daemon refuses a snapshot
        last = _default.session.recorder.snapshot()
        assert (last.pause_seconds, last.inside, last.dropped_counts) == (None, None, 0)
        assert last.long_phases is None or last.long_phases.open_seconds is None
        assert last.spent.eval + last.spent.data <= before.eval + before.data + 0.61
        assert last.total.tokens - 10 * (4 + steps * (name != "init")) in (0, 10, 10 * steps)
    assert caplog.messages == []


def deleting(signum, frame):
    del signum, frame
    raise ValueError


def uninstalling(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise ValueError


class Deleting:
    def __call__(self, signum, frame):
        deleting(signum, frame := None)
        return frame


@pytest.mark.parametrize(
    "handler",
    [deleting, uninstalling, functools.partial(deleting), Deleting(), Deleting().__call__],
)
def test_every_kind_of_handler_is_recognised(on_signal, handler):
    on_signal(handler)
    with pytest.raises(ValueError, match=r"^$"), suppress(ValueError):
        signal.raise_signal(signal.SIGUSR1)


def test_perfds_own_errors_stay_caught_while_the_trainer_handles_a_signal(device, on_signal):
    on_signal(deleting)
    _default.get_session().log.strict = False
    with contextlib.suppress(ValueError):
        try:
            signal.raise_signal(signal.SIGUSR1)
        finally:
            perfd.client.report(1, "ten")
            perfd.client.report(2, 10)
    assert perfd.client.state_dict()["tokens"] == 10


def test_a_trainer_catches_all_of_1500_alarms(daemon):
    code = """
        import random, signal, time, numpy, perfd
        from perfd.client import *
        class Alarm(Exception):
            pass
        def handle(signum, frame):
            global raised
            raised += 1
            raise (Alarm, TimeoutError)[raised % 2]
        signal.signal(signal.SIGALRM, handle)
        raised = caught = step = 0
        generator = random.Random(15)
        init("alarms", peak_tflops=1)
        while raised < 1500:
            try:
                before = raised
                signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-5, 1e-3))
                while raised == before:
                    for _ in timed([0]):
                        step += 1
                        with compute():
                            time.sleep(0.001 * (raised % 4 == 0))
                        report(step, numpy.int64(10), 1e3)
                    with pause("eval"):
                        step % 5 or state_dict(), stats(), progress("eval", step)
            except (Alarm, TimeoutError):
                caught += 1
        for step in range(step + 1, step + 4):
            report(step, 10, 1e3)
        snapshot = perfd.client._default.session.recorder.snapshot()
        print(caught, step, snapshot.pause_seconds, snapshot.inside)
        finish()
    """
    result = run_python(code, {**daemon.env, "PERFD_STRICT": 0, "PERFD_INTERVAL": 0.02})
    caught, steps, *open_blocks = result.stdout.split()
    assert (caught, open_blocks) == ("1500", ["None", "None"])
    assert "Exception" not in result.stderr
    view = daemon.runs()["alarms"]
    assert (view["state"], view["step"]) == ("finished", int(steps))
    assert 10 * (int(steps) - 1500) <= view["trained_tokens"] <= 10 * int(steps)
    assert daemon.scrape()("snapshots_total", result="invalid") == 0


# These run on the sender's thread, where Python runs no signal handler.
NOT_ON_THE_TRAINING_THREAD = {
    *("_transport.py", "collectives.py", "collector.py"),
    *("_send", "_run", "resident_bytes", "notice_changes"),
}
LETS_IT_THROUGH = ("reraise_interrupt(", ".unexpected(", "self._drop(", "self._fail(")


def catches(function):
    for node in ast.walk(function):
        if isinstance(node, ast.ExceptHandler):
            if ast.unparse(node.body[-1]) != "raise":
                yield node.type, ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "contextlib.suppress":
            yield node, ast.unparse(node)


def test_every_except_in_the_trainers_process_lets_a_handlers_exception_through():
    paths = [
        p for name in ("client", "flops", "integrations") for p in PACKAGE.glob(f"{name}/**/*.py")
    ]
    usual = {"Exception", *(kind.__name__ for kind in KINDS[1:-1]), "OSError", "BaseException"}
    swallowing = {
        f"{path.name}:{kinds.lineno}"
        for path in [*paths, PACKAGE / "protocol.py"]
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        and NOT_ON_THE_TRAINING_THREAD.isdisjoint((path.name, function.name))
        for kinds, code in catches(function)
        if usual & set(re.findall(r"\w+", ast.unparse(kinds)))
        and not any(call in code for call in LETS_IT_THROUGH)
    }
    assert len(paths) > 50
    assert swallowing == set()
