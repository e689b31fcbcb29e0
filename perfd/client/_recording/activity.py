"""Assigns each moment of a process's time to one activity. Time is an argument."""

from perfd.protocol import STALL_AFTER_SECONDS, START_LIMIT_SECONDS, Activity, TimeSpent

_NAMED: dict[str, Activity] = {"data": "data", "eval": "eval", "checkpoint": "checkpoint"}


def activity_of(name: object) -> Activity:
    """Return the activity that a pause with this name is counted under."""
    return _NAMED.get(name, "other") if isinstance(name, str) else "other"


class ActivityTimer:
    """Adds up the seconds of each activity since the client started.

    Of nested pauses, the innermost counts. A wait for data counts only outside all other pauses,
    because an evaluation's loader is a part of the evaluation. Time outside any pause is
    `undecided` until the next report shows it to be a step or a stall.
    """

    def __init__(self, now: float) -> None:
        self.stall_after = STALL_AFTER_SECONDS
        self.start_limit = START_LIMIT_SECONDS
        self.activity: Activity | None = None  # of the open pause that counts
        self.since = now  # when `activity` was last worked out
        self.interval_began_at = now
        self.paused_at: float | None = None  # both leave out waits for data
        self.resumed_at: float | None = None
        self._spent = TimeSpent()  # up to `since`
        self._open: tuple[Activity, ...] = ()

    def begin(self, activity: Activity, now: float) -> None:
        self._switch((*self._open, activity), now)

    def end(self, activity: Activity, now: float) -> None:
        """End the latest pause of this kind. Threads may end their pauses in any order."""
        latest = max((n for n, each in enumerate(self._open) if each == activity), default=None)
        self._switch(tuple(each for n, each in enumerate(self._open) if n != latest), now)

    def end_interval(self, now: float, usual_gap: float) -> TimeSpent:
        """Turn the undecided time into a step or a stall. Return the totals up to now."""
        spent = self._up_to(now)
        if now - self.interval_began_at > self.stall_after:
            spent = spent.moved(self._stall_in(spent.undecided, usual_gap), "undecided", "stalled")
        self._spent = spent.moved(spent.undecided, "undecided", "step")
        self.since = self.interval_began_at = now
        return self._spent

    def spent(self, now: float, usual_gap: float, *, is_final: bool) -> TimeSpent:
        """Return the totals up to now. With `is_final`, no report follows to decide the rest."""
        spent = self._up_to(now)
        stall = self._stall_in(spent.undecided, usual_gap)
        if is_final:
            return spent.moved(spent.undecided, "undecided", "stalled" if stall else "other")
        return spent.moved(stall, "undecided", "stalled")

    def _up_to(self, now: float) -> TimeSpent:
        return self._spent.plus(self.activity or "undecided", now - self.since)

    def _switch(self, open_pauses: tuple[Activity, ...], now: float) -> None:
        self._spent, self.since, self._open = self._up_to(now), now, open_pauses
        pauses = [each for each in open_pauses if each != "data"]
        self.activity = next(reversed(pauses or open_pauses), None)
        if pauses and self.paused_at is None:
            self.paused_at = now
        elif not pauses and self.paused_at is not None:
            self.resumed_at, self.paused_at = now, None

    def _stall_in(self, gap: float, usual_gap: float) -> float:
        """Return the part of a gap that is a stall, by the daemon's rule for `stalled`."""
        limit = max(self.stall_after, 3 * usual_gap) if usual_gap else self.start_limit
        return gap - usual_gap if gap > limit else 0.0
