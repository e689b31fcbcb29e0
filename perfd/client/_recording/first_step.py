"""Decides whether the first step after warm-up is still warm-up.

`torch.compile` often compiles again in the second step, when shapes first change. Only the steps
that follow can tell such a step from an ordinary long one.

Adding that step to warm-up corrects the rates and the goodput. It does not correct the FLOPs
counters, which must never fall. For later compilations, the user must raise `warmup_steps`.
"""

from typing import NamedTuple

from perfd.protocol import TimeSpent

_LONG_SECONDS = 5.0  # a shorter step is taken as it is
_SLOWER = 4.0  # than the steps that follow
_ENOUGH_SECONDS = 1.0  # of those steps
_BURST_SECONDS = 0.01  # steps that took less than this together were only reported at once


class FirstStep(NamedTuple):
    """The first step after warm-up, and the steps since. All times are outside pauses."""

    until: float  # the time in steps at the latest step's end
    seconds: float = 0
    steps: int = 0  # more than 1 if the trainer reports only every few steps
    later_seconds: float = 0
    later_steps: int = 0
    longest_later: float = 0

    @classmethod
    def beginning_at(cls, spent: TimeSpent) -> "FirstStep":
        return cls(spent.step + spent.stalled)

    def after(self, spent: TimeSpent, rise: int) -> "FirstStep":
        """Add the step that has just ended."""
        until, steps = spent.step + spent.stalled, max(rise, 1)
        seconds = until - self.until
        if not self.steps:
            return FirstStep(until, seconds, steps)
        return self._replace(
            until=until,
            later_seconds=self.later_seconds + seconds,
            later_steps=self.later_steps + steps,
            longest_later=max(self.longest_later, seconds),
        )

    @property
    def is_decided(self) -> bool:
        return self.seconds < _LONG_SECONDS or self.later_seconds >= _ENOUGH_SECONDS

    @property
    def is_warmup(self) -> bool:
        return (
            self.later_seconds >= _BURST_SECONDS
            and self.seconds > _SLOWER * self.longest_later
            and self.seconds / self.steps > _SLOWER * self.later_seconds / self.later_steps
        )
