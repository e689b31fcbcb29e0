"""Timing on a device that runs behind the host. `tests/gpu/test_timing.py` runs LOOPS on CUDA."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pytest import approx

from perfd.client import (
    _default,
    _session,
    compute,
    finish,
    load_state_dict,
    pause,
    report,
    state_dict,
    timed,
)
from perfd.client._environment.device import Device
from perfd.client._recording.device_copies import MAX_WAITING
from tests.support.simulation import PEAK
from tests.support.timing_cases import LOOPS, STEPS

FLOPS = 0.4 * PEAK * 0.5  # of a step of 0.5 s


def queue(device, steps, seconds=0.5):
    for step in steps:
        device.run(seconds)
        device.sleep(0.03)
        report(step, 1000, 0.4 * PEAK * seconds)


def snapshot():
    return _default.session.recorder.snapshot()


def computed():
    total = snapshot().compute
    return total and (total.seconds, total.flops)


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_the_figures_are_the_devices(sim, device, loop):
    loop.train(device, unit=0.5)
    view = sim.view()
    shares = view.overall.peak_share_ratio
    assert (view.trained_tokens, view.trained_estimated) == (1000 * STEPS, False)
    assert view.overall.mfu_ratio == approx(loop.mfu)
    assert (shares["data"], shares["checkpoint"]) == approx((loop.data, loop.checkpoint), abs=1e-6)
    assert sim.scrape()("rank_compute_seconds_total") == approx((STEPS - 1) * 0.125)
    assert sim.findings() == ({("slow_input", None)} if loop.data else set())


@pytest.mark.parametrize("name", list(LOOPS)[:3])
def test_no_live_figure_is_ever_wrong_while_the_device_is_never_idle(sim, device, name):
    seen, deliver = [], sim.deliver
    sim.deliver = lambda wire: (deliver(wire), seen.append((sim.view(), sim.scrape())))
    LOOPS[name].train(device, unit=0.5)
    rates = [view.mfu_ratio for view, _ in seen if view.mfu_ratio is not None]
    assert len(rates) >= 9
    assert rates == approx([0.4] * len(rates))
    assert not any(view.findings for view, _ in seen)
    assert seen[-1][1]("local_device_seconds_total", activity="data") == approx(0, abs=1e-6)


def test_another_framework_can_bring_its_own_events(sim, device, monkeypatch):
    monkeypatch.setattr(_session, "find_device", lambda *_: Device())
    _default.get_session().use_device(lambda _: {}, device)
    LOOPS["a fast loader with a blocking copy"].train(device, unit=0.5)
    assert sim.view().overall.peak_share_ratio["data"] == approx(0, abs=1e-6)


def test_a_host_that_perfd_cannot_time_gets_no_advice_on_its_first_burst(sim):
    ranks = sim.job(1)
    sim.train(ranks, 10, seconds=0.03, flops=FLOPS)
    sim.wait(4.7)
    (finding,) = sim.view().findings
    assert "before the device ran them" in finding.message
    assert "Check" not in finding.message
    sim.train(ranks, 10, seconds=0.03, flops=FLOPS)
    assert sim.findings() == set()


def test_totals_and_states_hold_the_steps_that_the_device_has_not_reached(sim, device):
    queue(device, range(1, 11))
    state = state_dict()
    assert (state["step"], state["tokens"], state["estimated"]) == (10, 10_000, False)
    assert (snapshot().total.tokens, snapshot().timed) == (10_000, None)


def test_steps_that_are_still_queued_at_the_end_are_in_the_totals_and_in_no_rate(sim, device):
    queue(device, range(1, 11))
    device.synchronize()
    queue(device, range(11, 21))
    ended_at = sim.now
    finish()
    assert sim.now - ended_at < 0.51
    assert (sim.view().trained_tokens, sim.view().overall.mfu_ratio) == (20_000, approx(0.4))


def test_a_long_wait_for_the_queue_is_no_stall(sim, device):
    states = set()
    for burst in range(8):
        queue(device, range(10 * burst, 10 * burst + 10), seconds=5)
        while sim.now < device.busy_until:
            sim.wait(1)
            states.add(sim.view().state)
    assert states == {"starting", "running"}
    assert sim.scrape()("local_device_seconds_total", activity="stalled") == 0


def test_a_pause_and_a_hang_show_before_any_event_is_read(sim, device):
    queue(device, range(1, 11))
    device.synchronize()
    queue(device, [11, 12])

    def hanging():
        sim.wait(60)
        yield sim.view().state, snapshot().inside, snapshot().spent.data

    assert next(timed(hanging())) == ("stalled", "data", approx(60, abs=1))
    queue(device, [13])
    with pause("eval"):
        sim.wait(60)
        assert (sim.view().state, snapshot().spent.eval) == ("paused", approx(60))


@pytest.mark.parametrize("speed", [0.999, 1.001])
def test_clocks_that_drift_apart_cause_no_stall_and_no_refusal(sim, device, speed):
    device.clock_speed = speed
    for step in range(100):  # 60 s of drift
        queue(device, [step], seconds=600)
        sim.now = device.busy_until + 1e-6
        sim.flush()
    assert (sim.view().state, sim.view().mfu_ratio) == ("running", approx(0.4, rel=2e-3))
    assert snapshot().spent.undecided < 2 * 600 + 5.1


def test_another_threads_pause_leaves_the_device_alone(sim, device):
    queue(device, [1, 2])
    device.synchronize()
    thread = threading.Thread(target=pause("checkpoint")(sim.wait), args=(1.5,))
    thread.start()
    thread.join()
    queue(device, [3])
    assert snapshot().spent.checkpoint == approx(1.5)


def test_another_thread_may_save_and_load_and_its_waits_are_not_the_devices(sim, device):
    def save_and_prefetch():
        load_state_dict(state_dict())
        with pause("data"):
            sim.wait(0.4)

    queue(device, [1, 2])
    with ThreadPoolExecutor() as pool:
        pool.submit(save_and_prefetch).result()  # any CUDA call there fails the test
    device.synchronize()
    queue(device, [3])
    assert (snapshot().spent.data, snapshot().resumed.tokens) == (0, 3000)


def test_compute_is_the_devices_time_and_is_read_later(sim, device):
    report(1, 10, 100)
    for step, seconds in ((2, 0.3), (3, 0.5)):
        with compute():
            device.run(seconds)
            sim.wait(0.001)
        device.run(0.04)
        report(step, 10, 100 * step)
    assert computed() is None
    sim.wait(1)
    with compute():
        device.run(0.9)
    report(4, 10, 400)
    assert computed() == (approx(0.8), 500)


def test_compute_under_graph_capture_or_a_stuck_device_is_left_out(sim, device):
    report(1, 10, 100)
    with compute():
        device.run(0.005)
    device.capturing = True
    with compute(), pause("data"):
        pass
    device.capturing = False
    report(2, 10, 100)
    for _ in range(MAX_WAITING):
        with compute():
            device.run(0.001)
    report(3, 10, 100)
    assert len(_default.session.recorder.device_clock._waiting) <= MAX_WAITING
    with compute():
        device.run(0.007)
    report(4, 10, 100)
    sim.wait(2)
    report(5, 10, 100)
    assert computed() == (approx(0.007), 100)


def test_a_cuda_error_does_not_hide_the_trainers_and_stops_no_report(sim, device, caplog):
    queue(device, [1, 2])
    _default.session.log.strict = False

    def fail():
        with compute():
            device.Event = lambda **_: 1 / 0
            raise RuntimeError("device-side assert")

    with pytest.raises(RuntimeError, match="device-side assert"):
        fail()
    queue(device, [3, 4])
    (message,) = caplog.messages
    assert "timing with the device's events failed, and training goes on" in message
    assert snapshot().timed.tokens == 3000


def test_calls_behind_an_event_that_nobody_reads_take_bounded_memory(sim, device):
    queue(device, [1, 2])
    thread = threading.Thread(target=lambda: [*timed(range(3 * MAX_WAITING))])
    thread.start()
    thread.join()
    assert len(_default.session.recorder._events.fold()._waiting) <= 2 * MAX_WAITING
    assert snapshot().total.tokens == 2000
