"""Keeps what is known of the trainer's device up to date, on the training thread."""

import contextlib
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from perfd._interrupts import reraise_interrupt
from perfd.calibration import Measurement
from perfd.client._environment.device import CPU, Device, active_accelerator
from perfd.client._log import WarnOnce

ReadAllocator = Callable[[Device], dict[str, float]]

_IDLE_SECONDS = 30.0  # between updates while there is no allocator to read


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
        self.due_at = -math.inf  # call `update` at the first report from this time on
        self.device = Device()
        self.allocator_bytes: dict[str, float] = {}
        self.read_allocator = read_allocator
        self.backend: Any = None  # the events of a framework other than torch
        self._find_device = find_device
        self._measurement = measurement
        self._interval_seconds = interval_seconds
        self._log = log
        self._had_torch = False  # at the latest search

    def update(self, now: float) -> Device:
        if not self._is_final:
            self._search()
        try:
            self.allocator_bytes = self.read_allocator(self.device)
        except Exception as error:  # a pluggable allocator has no figures
            reraise_interrupt(error)
            self.allocator_bytes = {}
        self.due_at = now + (self._interval_seconds if self.allocator_bytes else _IDLE_SECONDS)
        return self.device

    def notice_changes(self) -> None:
        """Ask for a new search if torch or an accelerator has come up. Any thread may call this."""
        if self._is_final:
            return
        with contextlib.suppress(Exception):  # the search will meet this error too, and log it
            if active_accelerator() is None and self._had_torch == ("torch" in sys.modules):
                return
        self.due_at = -math.inf

    @property
    def measurement(self) -> Measurement | None:
        """The measured peak, unless the trainer uses another device than the measured one."""
        measured = self._measurement
        return measured if measured and self.device.name in (None, measured.device_name) else None

    def _search(self) -> None:
        """Look for the device. An accelerator may still come up after the first report."""
        self._had_torch = "torch" in sys.modules
        try:
            found = self._find_device()
            self.device = replace(found, backend=self.backend) if self.backend else found
        except Exception as error:
            reraise_interrupt(error)
            self.device = Device("unknown")  # named, so that the daemon does not guess instead
            self._log.unexpected("finding the device", error)
        if self._measurement and not self.measurement:
            self._log.warn(
                "measured",
                f"the peak was measured on {self._measurement.device_name}, and is not used while "
                f"this rank trains on {self.device.name}. To measure the CPU, pass "
                'device_name="cpu"',
            )

    @property
    def _is_final(self) -> bool:
        return self.device.name not in (None, CPU.name)
