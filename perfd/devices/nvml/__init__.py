"""Reads NVML. The only package that imports pynvml. Any call to it may block for good."""

import contextlib
import logging
import time
from collections.abc import Callable

import pynvml

from perfd.devices.nvml._binding import BINDING_FIX, binding_problem
from perfd.devices.nvml.calls import text
from perfd.devices.nvml.events import Xids
from perfd.devices.nvml.probe import Probe
from perfd.devices.nvml.table import THROTTLE_REASONS
from perfd.devices.readings import Gpu

__all__ = ["BINDING_FIX", "THROTTLE_REASONS", "Nvml", "NvmlError", "binding_problem"]

_logger = logging.getLogger("perfd.devices")

_HEAD_START_SECONDS = 0.02
_LATE_AFTER_POLLS = 1.5  # so that it is down at the next poll, and within three


class NvmlError(Exception):
    """NVML as a whole does not answer. `code` is NVML's name for the error."""

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        self.code = code


class Nvml:
    """Initialises once, and again only after NVML as a whole has failed.

    Without `everything`, it reads only the GPUs' identity, energy and throttling. It then
    leaves GPM and Xid events to another exporter. `clock` decides when the error counters are due.

    A poll of 8 GPUs with GPM and without MIG makes 129 calls, or 169 with the error counters.
    """

    def __init__(
        self,
        interval_seconds: float = 2.0,
        *,
        everything: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.xids = Xids()
        self._interval_seconds = interval_seconds
        self._everything = everything
        self._clock = clock
        self._is_initialised = False
        self._driver = ""  # its version, which cannot change while NVML answers
        self._binding_problem = binding_problem()  # until it is logged
        self._probes: list[Probe] = []
        self._retired: list[Probe] = []  # whose GPUs have left the count, until they are idle

    def read(self) -> tuple[str, tuple[Gpu, ...]]:
        """The driver's version and every GPU. Raises NvmlError."""
        try:
            if not self._is_initialised:
                pynvml.nvmlInit()
                self._is_initialised = True
            driver = self._driver = self._driver or text(pynvml.nvmlSystemGetDriverVersion())
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self._driver = ""
            self._shut_down()
            # Not str(error), which calls into the library for some codes.
            name = type(error).__name__.removeprefix("NVMLError_")
            raise NvmlError(f"{name}, code {error.value}", code=name) from None
        if self._binding_problem:
            _logger.warning("%s %s", self._binding_problem, BINDING_FIX)
            self._binding_problem = None
        if self._everything:
            self.xids.open()
        self._resize(count)

        deadline = time.monotonic() + self._interval_seconds
        started = []
        for probe in self._probes:  # all at once, their threads would fight for the interpreter
            if probe.start(driver, count):
                started.append(probe)
                probe.worker.idle.wait(min(_HEAD_START_SECONDS, self._interval_seconds / 4 / count))
        for probe in started:
            probe.worker.idle.wait(deadline - time.monotonic())
        return driver, tuple(filter(None, map(self._latest, self._probes)))

    def _latest(self, probe: Probe) -> Gpu | None:
        is_late = time.monotonic() - probe.asked_at > _LATE_AFTER_POLLS * self._interval_seconds
        if is_late and not probe.worker.idle.is_set():
            return probe.down
        return probe.gpu if probe.has_answered else None  # waking a GPU can take seconds

    def _resize(self, count: int) -> None:
        for probe in self._probes[count:]:
            probe.end()
        self._retired = [p for p in (*self._retired, *self._probes[count:]) if not p.is_idle]
        del self._probes[count:]
        xids = self.xids if self._everything else None
        self._probes += [
            Probe(index, xids, self._clock) for index in range(len(self._probes), count)
        ]

    def _shut_down(self) -> None:
        """Not under a call that is stuck, which would come back to freed memory."""
        is_idle = all(probe.is_idle for probe in (*self._probes, *self._retired))
        if self._is_initialised and is_idle and self.xids.close():
            self._is_initialised = False
            for probe in self._probes:
                probe.forget_the_driver()
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
