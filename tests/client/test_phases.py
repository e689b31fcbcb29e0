"""`phase()`, and the phases that the probe marks, on a clock that the test moves."""

import gc
import signal
import sys
import threading
import time

import pytest
from pytest import approx

from perfd.client import _default, _session, finish, pause, phase, report
from perfd.client._environment.device import CPU
from perfd.client._recording.gc_timer import GcTimer
from perfd.client._recording.sampling import is_chosen
from tests.support.simulation import PEAK


@pytest.fixture
def host(sim, device, monkeypatch):
    """A trainer on a CPU. Call it with a number of steps, and a function that runs one."""
    monkeypatch.setattr(_session, "find_device", lambda *_: CPU)

    def train(steps, step, flops=0.1 * PEAK):
        for _ in range(steps):
            step()
            report((_default.get_session().recorder.snapshot().step or 0) + 1, 1000, flops)
        sim.flush = lambda: sim.ranks[0].send()
        sim.flush()
        return sim.view()

    return train


def spend(sim, name, seconds):
    with phase(name):
        sim.wait(seconds)


class Collection:
    """Garbage that takes this long to collect, on the simulation's clock."""

    def __init__(self, sim, seconds):
        self.sim, self.seconds, self.cycle = sim, seconds, self

    def __del__(self):
        self.sim.now += self.seconds


def collect(sim, seconds):
    _default.get_session().recorder.phases.time_collections()
    Collection(sim, seconds)
    gc.collect(0)


def test_each_moment_belongs_to_the_innermost_phase(sim, host):
    def step():
        with pause("data"):
            sim.wait(0.1)
            collect(sim, 0.05)
        with phase("generation"):
            sim.wait(0.3)
            spend(sim, "communication", 0.1)
            spend(sim, "reward", 0.05)
        spend(sim, "forward", 0.1)
        spend(sim, "backward", 0.2)
        sim.wait(0.1)
        with pause("eval"):
            spend(sim, "generation", 1)

    view = host(11, step)
    by_phase = {"data": 0.1, "forward": 0.1, "backward": 0.2, "communication": 0.1, "gc": 0.05}
    assert view.phase_ratio == approx({**by_phase, "generation": 0.3, "reward": 0.05, "rest": 0.1})
    # A step and its evaluation take 2 s. The collection is in `data`, and the FLOPs need 0.1 s.
    lost = {"kernels": 0.2, "communication": 0.1, "generation": 0.3, "reward": 0.05, "rest": 0.1}
    assert view.unused_ratio == approx(
        {"gc": 0, "waiting": 0} | {k: s / 2 for k, s in lost.items()}
    )
    assert sum(view.unused_ratio.values()) == approx(view.peak_share_ratio["unused"])
    assert (view.overall.mfu_ratio, view.update_mfu_ratio) == approx((0.1 / 2, 0.1 / 0.55))
    assert sim.scrape()("rank_phase_seconds_total", phase="generation") == approx(3)


def test_a_decorated_function_is_timed_and_its_exception_passes(sim, host):
    @phase
    def rollout():
        sim.wait(0.25)
        raise KeyError

    def step():
        with pytest.raises(KeyError):
            rollout()
        phase("reward")(sim.wait)(0.25)
        sim.wait(0.5)

    view = host(5, step)
    assert view.phase_ratio == approx({"data": 0, "rollout": 0.25, "reward": 0.25, "rest": 0.5})
    assert view.unused_ratio == approx({"rollout": 0.25, "reward": 0.25, "rest": 0.4})


def test_a_phase_that_holds_the_training_is_a_part_of_the_update(sim, host):
    def step():
        spend(sim, "generation", 0.5)
        with phase("update"):
            spend(sim, "backward", 0.4)
            sim.wait(0.1)

    assert host(5, step).update_mfu_ratio == approx(0.1 / 0.5)


def test_with_no_phase_outside_the_update_its_mfu_is_absent_with_the_reason(sim, host):
    view = host(5, phase("generation")(lambda: spend(sim, "forward", 1)))
    assert (view.update_mfu_ratio, view.absent_codes["update_mfu_ratio"]) == (None, "all_is_update")


def test_flops_that_do_not_fit_outside_the_named_phases_give_no_update_mfu(sim, host):
    view = host(5, lambda: (spend(sim, "update", 0.95), sim.wait(0.05)))
    assert (view.update_mfu_ratio, view.absent_codes["update_mfu_ratio"]) == (None, "above_peak")


def test_a_phase_that_begins_in_the_middle_of_a_run_has_its_share_of_all_of_it(sim, host):
    assert host(9, lambda: sim.wait(1)).absent_codes["phase_ratio"] == "no_phases"
    assert host(2, lambda: spend(sim, "late", 1)).phase_ratio["late"] == approx(0.2)


@pytest.mark.parametrize("name", ["generation", "compile"])
def test_a_long_phase_is_goodput_and_no_stall_until_the_pause_limit(sim, host, name):
    host(40, lambda: sim.wait(1))
    with phase(name):
        sim.wait(800)
        assert (sim.view().state, sim.view().mfu_ratio) == ("running", approx(0.1))
    view = host(1, lambda: sim.wait(1))
    assert (view.lifetime_seconds["stalled"], view.lifetime_seconds["step"]) == approx((0, 840))
    host(200, lambda: sim.wait(1))
    with phase(name):
        sim.wait(910)
        assert (sim.view().state, sim.view().mfu_ratio) == ("stalled", 0)
        sim.wait(90)
    assert host(1, lambda: sim.wait(1)).lifetime_seconds["stalled"] == approx(100)


def test_a_phase_around_many_steps_never_passes_the_limit(sim, host):
    with phase("epoch"):
        view = host(100, lambda: sim.wait(20))
        assert (view.state, view.phase_ratio["epoch"]) == ("running", approx(1))


def test_a_stall_is_in_no_phase(sim, host):
    host(40, lambda: spend(sim, "forward", 1))
    host(1, lambda: (spend(sim, "forward", 1), spend(sim, "communication", 100)))
    view = host(1, lambda: spend(sim, "forward", 1))
    assert view.lifetime_seconds["stalled"] == approx(100)
    assert view.phase_ratio["forward"] == approx(1)


def test_a_compilation_in_the_second_step_is_still_warm_up(sim, host):
    host(1, lambda: sim.wait(1))
    host(1, lambda: spend(sim, "compile", 20))
    assert host(10, lambda: spend(sim, "forward", 1)).phase_ratio["forward"] == approx(1)


@pytest.mark.parametrize(
    ("name", "words"),
    [(None, "a string"), ("", "a string"), ("x" * 65, "64"), ("kernels", "uses the name")],
)
def test_a_wrong_name_is_logged_once_and_its_block_runs(
    sim, host, monkeypatch, caplog, name, words
):
    monkeypatch.setenv("PERFD_STRICT", "0")
    view = host(3, lambda: (spend(sim, name, 0.5), spend(sim, "good", 0.5)))
    assert view.phase_ratio == approx({"data": 0, "good": 0.5, "rest": 0.5})
    assert [words in message for message in caplog.messages] == [True]


def test_the_seventeenth_name_counts_as_the_rest(sim, host, monkeypatch, caplog):
    monkeypatch.setenv("PERFD_STRICT", "0")
    view = host(3, lambda: [spend(sim, f'"\n{n}\udc80', 0.05) for n in range(20)])
    assert (len(view.phase_ratio), view.phase_ratio["rest"]) == (18, approx(0.2))
    assert "16 phase names" in caplog.text
    assert sim.scrape()("run_phase_ratio", phase='"\n0\\udc80') == approx(0.05)


def test_another_threads_phase_is_left_out(sim, host, caplog):
    host(2, lambda: spend(sim, "mine", 1))
    block = phase("theirs")
    thread = threading.Thread(target=block.__enter__)
    thread.start(), thread.join()
    assert host(2, lambda: sim.wait(1)).phase_ratio.keys() == {"data", "mine", "rest"}
    assert "only on the thread" in caplog.text


def test_with_the_timing_off_a_phase_is_still_no_stall(sim, host, monkeypatch):
    monkeypatch.setenv("PERFD_PHASES", "0")
    host(40, lambda: sim.wait(1))
    view = host(1, lambda: spend(sim, "generation", 100))
    assert (view.phase_ratio, view.lifetime_seconds["stalled"]) == (None, 0)
    assert view.absent_codes["unused_ratio"] == "phases_off"


def test_marks_do_not_pile_up_without_a_report(sim, host):
    host(2, lambda: sim.wait(1))
    for _ in range(2000):
        spend(sim, "token", 0.001)
    assert len(_default.session.recorder.phases._marks) < 256
    assert host(1, lambda: sim.wait(1)).phase_ratio["token"] == approx(0.5)


def test_the_collectors_callback_runs_no_python_code_and_leaves_with_the_run(sim, host):
    """Python would run a signal handler in it, and swallow the handler's exception."""
    timer, calls = GcTimer(time.monotonic), []
    others, gc.callbacks[:] = gc.callbacks[:], []
    while gc.collect():  # or a finalizer of an earlier test would run
        pass
    timer.start()
    sys.setprofile(lambda frame, event, _: calls.append(event))
    began_at = time.monotonic()
    gc.collect()
    sys.setprofile(None)
    assert 0 < timer.total[0] <= time.monotonic() - began_at
    assert "call" not in calls
    timer.stop()
    host(2, lambda: collect(sim, 1))
    finish()
    left, gc.callbacks[:] = gc.callbacks[:], others
    assert left == []


def test_a_signal_during_a_collection_reaches_the_trainer():
    def interrupt(*_):
        raise KeyboardInterrupt

    timer, earlier = GcTimer(time.monotonic), signal.signal(signal.SIGALRM, interrupt)
    others, gc.callbacks[:] = gc.callbacks[:], []
    heap = [[] for _ in range(300_000)]
    gc.collect()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.001), gc.collect(), time.sleep(5)
    finally:
        gc.callbacks[:] = others
        signal.signal(signal.SIGALRM, earlier)
    del heap
    assert timer.total[0] > 0


@pytest.mark.parametrize("period", [1, 2, 8, 10, 100])
def test_sampled_steps_are_even_and_a_smaller_share_is_a_part_of_a_larger(period):
    steps = range(0, 2000 * period, period)
    few, many = ({n for n in steps if is_chosen(n, share)} for share in (1 / 8, 1 / 3))
    assert few < many
    assert len(few) == approx(250, abs=10)


class TestOnAnAsynchronousDevice:
    """The host needs 0.01 s to queue each piece of work."""

    @staticmethod
    def run(device, name, seconds):
        with phase(name):
            device.run(seconds)
            device.sleep(0.01)

    def train(self, sim, device, step, steps=60, syncs_every=10):
        for number in range(1, steps + 1):
            step(number)
            report(number, 1000, 0.1 * PEAK)
            if number % syncs_every == 0:
                device.synchronize()
        device.synchronize()
        finish()
        return sim.view()

    def test_the_phases_are_the_devices_and_not_the_hosts(self, sim, device):
        shares = {"forward": 0.2, "backward": 0.4, "communication": 0.3, "optimizer": 0.1}
        view = self.train(sim, device, lambda _: [self.run(device, *e) for e in shares.items()])
        assert view.phase_ratio == approx({**shares, "data": 0, "rest": 0}, abs=1e-6)
        assert view.unused_ratio["kernels"] == approx(0.5)

    def test_a_step_with_many_marks_is_sampled_and_a_rare_phase_is_not_missed(self, sim, device):
        events, make = [], device.Event
        device.Event = lambda **options: events.append(0) or make(**options)

        def step(number):
            if number == 77:
                device.synchronize()
                with phase("compile"):
                    device.sleep(100)
            if number % 4 == 0:
                self.run(device, "generation", 2)
            with phase("forward"):
                for _ in range(200):
                    device.run(0.003)
                    with phase("communication"):
                        device.run(0.002)
            device.sleep(0.3)

        view = self.train(sim, device, step, steps=201, syncs_every=1)
        shares = {"forward": 0.3, "communication": 0.2, "generation": 0.25, "compile": 0.25}
        assert view.phase_ratio == approx({**shares, "data": 0, "rest": 0}, abs=1e-6)
        assert len(events) < (50 + 151 / 4) * 400  # the first 50 steps are all sampled

    @pytest.mark.parametrize(
        ("scale", "where"),
        [(1, "rest"), (1, "communication"), (1, "gc"), (0.01, "rest"), (0.01, "gc")],
    )
    @pytest.mark.parametrize("period", [10, 50, 151])
    def test_a_rare_long_step_keeps_its_cause_whether_it_is_sampled_or_not(
        self, sim, device, scale, where, period
    ):
        """Steps of 1 s have their passes timed each time. Steps of 10 ms have nothing timed."""

        def step(number):
            is_long = number % period == 0
            with phase("backward"):
                for layer in range(32):
                    with phase("communication"):
                        device.run(0.2 * scale / 32)
                        device.run(
                            10 * scale * (is_long and where == "communication" and not layer)
                        )
                    device.run(0.8 * scale / 32)
            device.synchronize()
            if is_long and where == "gc":
                collect(sim, 10 * scale)
            device.sleep(10 * scale * (is_long and where == "rest"))

        view = self.train(sim, device, step, steps=301)
        seconds = {"backward": 240, "communication": 60, "gc": 0, "rest": 0, "data": 0}
        seconds[where] += 10 * (301 // period)
        shares = {name: part / sum(seconds.values()) for name, part in seconds.items()}
        assert {"gc": 0, **view.phase_ratio} == approx(shares, abs=0.002)

    def test_a_long_batch_is_no_wait(self, sim, device):
        for number in range(1, 302):
            length = 5 if number % 7 == 0 else 1
            with phase("backward"):
                for _ in range(32):
                    with phase("communication"):
                        device.run(0.2 * length / 32)
                    device.run(0.8 * length / 32)
            device.synchronize()
            report(number, 1000, 0.1 * PEAK * length)
        finish()
        assert sim.view().phase_ratio["communication"] == approx(0.2, abs=0.002)

    @pytest.mark.parametrize(
        ("where", "syncs", "lost"),
        [("rest", True, 0.3), ("rest", False, 0), ("forward", True, 0.3), ("forward", False, 0)],
    )
    def test_a_collection_costs_only_the_devices_idle_time(self, sim, device, where, syncs, lost):
        def step(number):
            if syncs:
                device.synchronize()
            if where == "rest" and number % 2:
                collect(sim, 0.3)
            with phase("forward"):
                if where == "forward" and number % 2:
                    collect(sim, 0.3)
                device.run(1)
            device.sleep(0.01)

        view = self.train(sim, device, step, steps=41, syncs_every=99)
        assert view.phase_ratio.get("gc", 0) == approx(lost / (2 + lost), abs=1e-6)

    def test_nothing_touches_the_device_during_graph_capture(self, sim, device):
        def step(number):
            device.capturing = number == 20  # the stand-in fails the test on any event
            self.run(device, "forward", 0.75)
            self.run(device, "optimizer", 0.25)
            device.capturing = False

        view = self.train(sim, device, step)
        assert view.phase_ratio["forward"] == approx(0.75)
