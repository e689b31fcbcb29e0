"""A stand-in for an asynchronous device, on the simulation's clock.

Work joins a queue, and the host goes on. An event completes when the device reaches it. A blocking
copy makes the host wait for the whole queue. `tests/gpu` has the same interface over real CUDA.
"""

import sys
from types import SimpleNamespace

from perfd.client import _default, _lifecycle, _session
from perfd.client._environment.device import Device
from perfd.client._evidence.collector import Collector
from perfd.client._transport import encode
from tests.support.fake_torch import Cuda, forbid
from tests.support.processes import H100
from tests.support.simulation import PEAK

_DEVICE_EPOCH = 77_777.0  # its clock has nothing to do with the host's


class AsyncDevice(Cuda):
    def __init__(self, sim):
        super().__init__([H100])
        self.sim, self.sleep = sim, sim.wait
        self.busy_until = sim.now
        self.clock_speed = 1.0  # against the host's

    def run(self, seconds):
        self.busy_until = max(self.busy_until, self.sim.now) + seconds

    def blocking_copy(self):
        self.sleep(max(self.busy_until - self.sim.now, 0))
        self.sim.now = max(self.sim.now, self.busy_until)  # against rounding

    synchronize = blocking_copy

    def Event(self, enable_timing=False):
        return Event(self, enable_timing)


class Event:
    def __init__(self, device, is_timed):
        self.device, self.is_timed = device, is_timed

    def record(self, stream):
        if self.device.capturing:
            forbid("an event became a part of a graph")
        self.device.run(0)
        self.at = self.device.busy_until
        self.ms = (self.at + _DEVICE_EPOCH) * self.device.clock_speed * 1e3

    def query(self):
        self.device.touch()
        if self.device.capturing:
            forbid("an event was queried during graph capture")
        return self.device.sim.now > self.at  # never at once, not even on an idle device

    def elapsed_time(self, end):
        if not (self.query() and end.query() and self.is_timed and end.is_timed):
            forbid("events were read early, or were not made for timing")
        return end.ms - self.ms


def train_on(device, monkeypatch):
    """Put `perfd.client` on this device and on its simulation's clock and daemon."""
    sim = device.sim

    class Sender:
        has_started, error, reply = True, None, None

        def __init__(self, options, recorder):
            self.recorder, self.interval = recorder, options.interval
            self.due_at, self.status = sim.now, "running"
            self.evidence = Collector()
            sim.ranks.append(self)

        def send(self):
            profile = sys.getprofile()
            sys.setprofile(None)  # this is another thread's work
            self.due_at = sim.now + self.interval
            sim.deliver(encode(self.evidence.add_to(self.recorder.snapshot(self.status), None)))
            if self.status != "running":
                sim.ranks.remove(self)
            sys.setprofile(profile)

        def send_now(self, status="running", may_change=False):
            if self in sim.ranks:
                self.status = status
                self.send()

        def suits(self, options):
            return True

        def announce_pause(self):
            pass

        def wait(self, seconds):
            return self not in sim.ranks

    clock = SimpleNamespace(monotonic=lambda: sim.now, sleep=sim.wait)
    for module in (_session, _lifecycle):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(_lifecycle, "_sending", set())
    monkeypatch.setattr(_session, "Sender", Sender)
    monkeypatch.setattr(_session, "age_seconds", lambda: 0.0)
    monkeypatch.setattr(_session, "find_device", lambda *_: Device(H100, (), 132, device, (0,)))
    monkeypatch.setattr(_default, "session", None)
    monkeypatch.setattr(_default, "_init_arguments", {})
    for name, value in {"RUN": "job", "STRICT": 1, "PEAK_TFLOPS": PEAK / 1e12}.items():
        monkeypatch.setenv(f"PERFD_{name}", str(value))
