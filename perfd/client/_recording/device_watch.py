"""Keeps what is known of the trainer's device up to date, on the training thread."""

import math
from collections.abc import Callable

from perfd.calibration import Measurement
from perfd.client._environment.device import CPU, Device
from perfd.client._log import WarnOnce

ReadAllocator = Callable[[Device], dict[str, float]]

_SEARCH_SECONDS = 1.0


class DeviceWatch:
    """Looks for the device, and reads its allocator's figures once in each interval."""

    def __init__(
        self,
        find_device: Callable[[], Device],
        read_allocator: ReadAllocator,
        measurement: Measurement | None,
        interval_seconds: float,
        log: WarnOnce,
    ) -> None:
        self.device = Device()
        self.allocator_bytes: dict[str, float] = {}
        self.read_allocator = read_allocator
        self._find_device = find_device
        self._measurement = measurement
        self._interval_seconds = interval_seconds
        self._log = log
        self._search_at = self._read_at = -math.inf

    def update(self, now: float) -> Device:
        if now >= self._search_at:
            self._search(now)
        if now >= self._read_at:
            self._read_at = now + self._interval_seconds
            try:
                self.allocator_bytes = self.read_allocator(self.device)
            except Exception:  # a pluggable allocator has no figures
                self.allocator_bytes = {}
        return self.device

    @property
    def measurement(self) -> Measurement | None:
        """The measured peak, unless the trainer uses another device than the measured one."""
        measured = self._measurement
        return measured if measured and self.device.name in (None, measured.device_name) else None

    def _search(self, now: float) -> None:
        """Look for the device. An accelerator may come up after the first report."""
        self._search_at = now + _SEARCH_SECONDS
        try:
            self.device = self._find_device()
        except Exception as error:
            # Named, so that the daemon does not guess instead.
            self.device, self._search_at = Device("unknown"), math.inf
            self._log.unexpected("finding the device", error)
        if self.device.name not in (None, CPU.name):
            self._search_at = math.inf
        if self._measurement and not self.measurement:
            self._log.warn(
                "measured",
                f"the peak was measured on {self._measurement.device_name}, and is not used while "
                f'this rank trains on {self.device.name}. For the CPU, say device_name="cpu"',
            )
