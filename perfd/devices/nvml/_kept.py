"""Keeps a GPU's constants and error counters between polls, to save calls to the driver."""

import math

from perfd.devices.nvml import gpm
from perfd.devices.nvml._poll import Poll
from perfd.devices.nvml.calls import text
from perfd.devices.nvml.table import readings_of, rows_read

_PERIOD_SECONDS = 30.0
_VGPU_GUEST = 2
_CONSTANTS, _ERROR_COUNTERS = rows_read("once"), rows_read("slowly")


class Kept:
    """The answers of one GPU that are not asked for at every poll.

    A constant is asked for until the driver gives it. Error counters are read in each period, and
    one that then fails is dropped. Without `everything`, only the GPU's identity is read.
    All is read again when the GPU comes back, its MIG mode or the number of GPUs changes, or NVML
    restarts.
    """

    def __init__(self, *, everything: bool) -> None:
        self.uuid = self.name = ""
        self.has_gpm = False
        self.readings: dict[str, float] = {}
        self._everything = everything
        self._virtualization: int | None = None
        self._constants: dict[str, float] = {}
        self._due_at = -math.inf
        self._xid_count = 0

    @property
    def is_virtual(self) -> bool:
        return self._virtualization == _VGPU_GUEST

    def refresh(self, poll: Poll, now: float, xid_count: int) -> None:
        """Read what is due. A new Xid ends the period early, since memory errors raise one."""
        self.uuid = self.uuid or text(poll.get("UUID"))
        self.name = self.name or text(poll.get("Name"))
        if now < self._due_at and xid_count == self._xid_count:
            return
        self._due_at, self._xid_count = now + _PERIOD_SECONDS, xid_count
        if self._virtualization is None:
            self._virtualization = poll.get("VirtualizationMode")
        if self._everything:
            self.has_gpm = self.has_gpm or gpm.is_supported(poll.handle)
            missing = tuple(row for row in _CONSTANTS if row.name not in self._constants)
            self._constants |= readings_of(missing, poll)
            self.readings = self._constants | readings_of(_ERROR_COUNTERS, poll)
