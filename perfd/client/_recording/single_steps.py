"""Keeps the times of a rank's latest single steps, which the daemon compares between ranks.

At the default interval, it keeps up to about four steps a second. All ranks keep the same ones.
"""

from typing import NamedTuple

from perfd.client._recording.sampled_steps import Seconds
from perfd.client._recording.sampling import is_chosen, smoothed
from perfd.protocol import MAX_STEP_TIMES, StepTimes


class Times(NamedTuple):
    """The seconds and the FLOPs of StepTimes, after all the seconds."""

    seconds: float = 0
    communication: float = 0
    passes: float = 0
    data: float = 0
    gc: float = 0
    flops: float = 0

    @classmethod
    def of(cls, seconds: Seconds, flops: float = 0) -> "Times":
        row = [sum(seconds.values()), 0, 0, 0, 0, flops]
        for (_, name, _), part in seconds.items():
            if column := _COLUMNS.get(name):
                row[column] += part or _INSTANT
        return tuple.__new__(cls, row)


_INSTANT = 1e-9  # a device's events may give a wait of 0, which is still a wait
_COLUMNS = {"communication": 1, "forward": 2, "backward": 2, "data": 3, "gc": 4}


class SingleSteps(NamedTuple):
    """A step ends at the first report with a new number."""

    kept: tuple[StepTimes, ...] = ()
    usual_seconds: float = 0
    waited_steps: int = 0
    # The open step:
    after: int | None = None
    times: Times | None = None
    is_sampled: bool = True

    def plus(self, times: Times, *, is_sampled: bool) -> "SingleSteps":
        if self.times is not None:
            times = Times._make(map(sum, zip(self.times, times, strict=True)))
        return SingleSteps(*self[:4], times, self.is_sampled and is_sampled)

    def ended(
        self, number: int | None, interval_seconds: float, last: Times | None
    ) -> "SingleSteps":
        """End the open step. If it holds several, `last` has the times of the last one alone.

        So many steps are kept that a snapshot still has most of those of the one before.
        """
        kept, times = self.kept, self.times or Times()
        steps = 0 if number is None or self.after is None else number - self.after
        steps = max(steps, 0) if times.communication else 0
        share = self.usual_seconds * MAX_STEP_TIMES / (2 * interval_seconds) or 1
        if number and steps and self.is_sampled and is_chosen(number - steps, share):
            covered, (_, *seconds, flops) = (1, last) if last else (steps, times)
            rounded = [round(each, 6) for each in seconds]  # to keep the snapshot short
            latest = StepTimes._make((number - covered, covered, *rounded, flops))
            kept = (*kept, latest)[-MAX_STEP_TIMES:]
        usual = smoothed(self.usual_seconds, times.seconds)
        return SingleSteps(kept, usual, self.waited_steps + steps, number)
