"""Assigns each moment of a process's time to one activity. Time is an argument."""

from perfd.protocol import STALL_AFTER_SECONDS, START_LIMIT_SECONDS, Activity, TimeSpent


class ActivityTimer:
    """Adds up the seconds of each activity since the client started.

    Time outside any pause is `undecided` until the next report shows it to be a step or a stall.
    `long_seconds` is the running total of named phases and compilations. Stalls leave it out.
    """

    def __init__(self, now: float) -> None:
        self.stall_after = STALL_AFTER_SECONDS
        self.start_limit = START_LIMIT_SECONDS
        self.activity: Activity | None = None  # of the open pause that counts
        self.since = now  # when `activity` was last worked out
        self._interval_began_at = now
        self._spent = TimeSpent()  # up to `since`
        self._long_seconds = 0.0  # at the start of the interval

    @property
    def stalled_seconds(self) -> float:
        """The stalls up to the latest report."""
        return self._spent.stalled

    def switch(self, activity: Activity | None, now: float) -> None:
        if activity != self.activity:
            self._spent, self.since, self.activity = self._up_to(now), now, activity

    def end_interval(self, now: float, usual_gap: float, long_seconds: float) -> TimeSpent:
        """Turn the undecided time into a step or a stall. Return the totals up to now."""
        spent = self._up_to(now)
        if now - self._interval_began_at > self.stall_after:
            stall = self._stall_in(spent.undecided, usual_gap, long_seconds)
            spent = spent.moved(stall, "undecided", "stalled")
        self._long_seconds = long_seconds
        self._spent = spent.moved(spent.undecided, "undecided", "step")
        self.since = self._interval_began_at = now
        return self._spent

    def spent(
        self, now: float, usual_gap: float, long_seconds: float, *, is_final: bool
    ) -> TimeSpent:
        """Return the totals up to now. With `is_final`, no report follows to decide the rest."""
        spent = self._up_to(now)
        stall = self._stall_in(spent.undecided, usual_gap, long_seconds)
        if is_final:
            return spent.moved(spent.undecided, "undecided", "stalled" if stall else "other")
        return spent.moved(stall, "undecided", "stalled")

    def _up_to(self, now: float) -> TimeSpent:
        return self._spent.plus(self.activity or "undecided", now - self.since)

    def _stall_in(self, gap: float, usual_gap: float, long_seconds: float) -> float:
        """Return the part of a gap that is a stall, by the daemon's rule for `stalled`."""
        gap -= max(long_seconds - self._long_seconds, 0)
        limit = max(self.stall_after, 3 * usual_gap) if usual_gap else self.start_limit
        return gap - usual_gap if gap > limit else 0.0
