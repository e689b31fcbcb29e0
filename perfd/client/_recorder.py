"""Reports in, snapshots out: the client without its thread and its network."""

import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from perfd.calibration import Measurement
from perfd.client._complaints import Complaints
from perfd.client._counts import FLOPS, NAMES, Counts, Differences, TotalsDetector, to_number
from perfd.client._deferred import DeferredReports, Unread, on_accelerator
from perfd.client._device import CPU, Device
from perfd.client._identity import Identity
from perfd.client._options import Options
from perfd.client._tally import Tally
from perfd.protocol import Snapshot, Status

_DEVICE_CHECK_SECONDS = 1.0


def _convention_of(flops: object) -> str | None:
    """perfd.flops returns integers of a class that names it."""
    convention = getattr(type(flops), "attention", None)
    return convention if isinstance(convention, str) else None


class Recorder:
    """Safe under threads. `snapshot` takes no lock, so the sender never holds up a trainer."""

    def __init__(
        self,
        options: Options,
        identity: Identity,
        find_device: Callable[[], Device],
        clock: Callable[[], float],
        measurement: Measurement | None = None,
    ) -> None:
        self.identity = identity  # may be replaced until the first report
        self.dropped_counts = 0
        self._options = options
        self._find_device = find_device
        self._clock = clock
        self._measurement = measurement
        self._attention = options.attention
        self._complaints = Complaints(options.strict)
        self._lock = threading.RLock()  # re-entrant: a signal handler may call the client

        self._client_id = os.urandom(12).hex()  # not `random`: trainers seed it alike
        self._sequence = itertools.count()
        self._started_at = clock()
        self._reported_at: float | None = None
        self._device = Device()
        self._device_check_at = self._started_at

        self._tally = Tally(options.warmup_steps, self._started_at)
        self._deferred = DeferredReports()
        self._differences = Differences() if options.cumulative else None
        self._detector = TotalsDetector()

        self._open_pauses = 0
        self._paused_at: float | None = None
        self._resumed_at: float | None = None

    def report(self, values: Sequence[Any]) -> None:
        """Record one report. `values` are the caller's, in the order of NAMES."""
        with self._lock:
            now = self._clock()
            if now >= self._device_check_at:
                self._check_device(now)
            if self._reported_at is None and self._attention is None:
                self._attention = _convention_of(values[FLOPS])
            counts = self._read(values)
            self._reported_at = now
            if self._deferred.waiting or any(map(on_accelerator, counts)):
                self._deferred.add(now, counts)
                self.collect()
            else:
                self._add(now, counts)

    def collect(self, *, give_up: bool = False) -> bool:
        """Count the reports whose tensors have arrived. Return whether that was all of them."""
        with self._lock:
            for at, values in self._deferred.take(give_up=give_up):
                self._add(at, self._read(values, second_time=True))
            return not self._deferred.waiting

    def _read(self, values: Sequence[Any], *, second_time: bool = False) -> list[Any]:
        """Numbers, None for what is unknown, and tensors that are still on an accelerator."""
        counts: list[Any] = []
        for index, value in enumerate(values):
            if (value is None and (index >= FLOPS or second_time)) or on_accelerator(value):
                counts.append(value)
                continue
            try:
                if isinstance(value, Unread):
                    raise ValueError(value.reason)
                counts.append(to_number(index, value))
            except Exception as error:
                self.dropped_counts += 1
                counts.append(None)
                name = NAMES[index]
                self._complaints.bad_input(name, f"dropped report()'s {name}: {error}")
        return counts

    def _add(self, at: float, counts: Counts) -> None:
        if self._differences is not None:
            counts = self._differences.of(counts)
        elif self._detector.watching and (name := self._detector.suspect(counts)):
            self._complaints.once(
                "totals",
                f"{name} has risen with every report. report() takes the work since the "
                "previous call; for running totals use init(cumulative=True)",
            )
        self._tally.add(at, counts)

    def _check_device(self, now: float) -> None:
        """Keep looking until an accelerator is found: it may come up after the first report."""
        self._device_check_at = float("inf")
        try:
            self._device = self._find_device()
        except Exception as error:
            self._device = Device("unknown")  # not None: the daemon must not guess instead
            self._complaints.unexpected("finding the device", error)
        if self._measurement and not self._measured_here(self._device):
            self._complaints.once(
                "measured",
                f"the peak was measured on {self._measurement.device_name}, and is not used while "
                f'this rank trains on {self._device.name}. For the CPU, say device_name="cpu"',
            )
        if self._device.name in (None, CPU.name):
            self._device_check_at = now + _DEVICE_CHECK_SECONDS

    def _measured_here(self, device: Device) -> Measurement | None:
        measurement = self._measurement
        return (
            measurement if measurement and device.name in (None, measurement.device_name) else None
        )

    def begin_pause(self) -> None:
        with self._lock:
            self._open_pauses += 1
            if self._open_pauses == 1:
                self._paused_at = self._clock()

    def end_pause(self) -> None:
        with self._lock:
            self._open_pauses -= 1
            if self._open_pauses == 0:
                self._resumed_at, self._paused_at = self._clock(), None

    def snapshot(self, status: Status = "running") -> Snapshot:
        # Read in the reverse order of writing: whatever has work then also has a report time,
        # its device and its final identity, and no time lies after `now`.
        reading = self._tally.read()
        moments = (self._reported_at, self._paused_at, self._resumed_at)
        device, identity, options = self._device, self.identity, self._options
        now = self._clock()
        since_report, in_pause, since_pause = (None if at is None else now - at for at in moments)
        given = None if isinstance(options.peak_tflops, str) else options.peak_tflops
        measured = self._measured_here(device)
        return Snapshot(
            run=identity.run,
            client_id=self._client_id,
            sequence=next(self._sequence),
            age_seconds=now - self._started_at,
            interval_seconds=options.interval,
            status=status,
            rank=identity.place.rank,
            world_size=identity.place.world_size,
            local_world_size=identity.place.local_world_size,
            host=identity.host,
            boot_id=identity.boot_id,
            launch_id=identity.launch_id,
            tag=options.tag,
            simulated=options.simulated,
            scope=options.scope,
            shared_by=options.shared_by,
            devices=options.devices,
            device_name=options.device_name or device.name,
            device_uuids=device.uuids,
            device_units=device.units,
            precision=measured.precision if measured else options.precision,
            peak_tflops=measured.tflops if measured else given,
            peak_measured=measured is not None,
            attention=self._attention,
            total_steps=options.total_steps,
            seconds_since_report=since_report,
            pause_seconds=in_pause,
            seconds_since_pause=since_pause,
            dropped_counts=self.dropped_counts,
            **reading._asdict(),
        )
