"""Keeps a named phase or a compilation from reading as a stall, also on the ranks that wait."""

import math

from perfd.accounting._state.process import Process
from perfd.protocol import TimeSpent


class LongPhaseExcuse:
    """Ranks step together, so one rank in such a phase is enough."""

    def __init__(self) -> None:
        self._seen_at = -math.inf
        self._seconds = self._stalled_seconds = 0.0  # of the rank with the most time in them

    def note(self, process: Process) -> None:
        """Take a process's latest snapshot, and clear its `is_halted` if it has an excuse."""
        if (long := process.snapshot.long_phases) is not None:
            self._seen_at = max(self._seen_at, process.in_long_phase_at)
            if long.seconds >= self._seconds and process.times is not None:
                self._seconds, self._stalled_seconds = long.seconds, process.times.stalled
        is_overdue = long is not None and long.open_seconds is not None and long.seconds_since > 0
        if process.is_halted and not is_overdue:
            process.is_halted = process.last_seen - self._seen_at > process.stall_limit_seconds

    def without_false_stall(self, process: Process, times: TimeSpent) -> TimeSpent:
        """Count as steps what only this rank took for a stall, while a peer was in such a phase."""
        if not (self._seconds and times.stalled and process.times):
            return times
        long = process.snapshot.long_phases
        unshared = min(times.stalled, process.times.stalled) - self._stalled_seconds
        excused = min(unshared, self._seconds - (long.seconds if long else 0))
        return times.moved(excused, "stalled", "step") if excused > 0 else times
