"""Compares the ranks' waits in single steps, to tell the transfer from waiting for a slower peer.

The last rank to reach a collective waits only for the transfer. Sums over many steps cannot show
that, because another rank may be the last in each step.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable
from operator import add

from perfd.protocol import MAX_STEP_TIMES, StepTimes

_MOST_OPEN = 4 * MAX_STEP_TIMES


class _Step:
    __slots__ = ("last", "ranks", "sums")

    def __init__(self, first: StepTimes) -> None:
        self.ranks, self.last = 0, first  # `last` is the rank that waited least
        self.sums: tuple[float, ...] = (0,) * len(first)


class Waits:
    """Holds what the steps of one attempt have shown. Only steps that all ranks sent count."""

    def __init__(self) -> None:
        self._open: OrderedDict[tuple[int, int], _Step] = OrderedDict()
        self._start(ranks=0)

    def _start(self, ranks: int) -> None:
        self._ranks = ranks
        self._latest_step: int | None = None
        self._steps = self._transfer = self._recent_steps = self._recent_transfer = 0.0
        # Recent seconds by which the last rank of a step was behind the mean, by the reason.
        self.delays = dict.fromkeys(("lengths", "passes", "data", "gc", "host"), 0.0)

    @property
    def transfer_seconds(self) -> float | None:
        """The mean transfer in a step. None until the ranks have sent a step in common."""
        return self._transfer / self._steps if self._steps else None

    @property
    def recent_transfer_seconds(self) -> float | None:
        return self._recent_transfer / self._recent_steps if self._recent_steps else None

    @property
    def main_delay(self) -> str:
        return max(self.delays, key=self.delays.__getitem__)

    def share_of(self, reason: str) -> float:
        """Return the share of the recent waiting that has this reason."""
        whole = sum(max(delay, 0) for delay in self.delays.values())
        return max(self.delays[reason], 0) / whole if whole else 0

    def add(self, steps: Iterable[StepTimes], ranks: int, fading_steps: float) -> None:
        """Add one rank's new steps. `ranks` is the number of ranks that report."""
        if ranks > self._ranks:  # the earlier figures lacked a rank
            self._start(ranks)
        for times in steps:
            if (step := self._open.get(times[:2])) is None or step.ranks >= ranks:
                step = self._open[times[:2]] = _Step(times)
                if len(self._open) > _MOST_OPEN:
                    self._open.popitem(last=False)
            step.ranks, step.sums = step.ranks + 1, tuple(map(add, step.sums, times))
            if times.communication_seconds < step.last.communication_seconds:
                step.last = times
            if step.ranks == ranks:
                mean = StepTimes._make(each / ranks for each in step.sums)
                self._count(step.last, mean, fading_steps)

    def _count(self, last: StepTimes, mean: StepTimes, fading_steps: float) -> None:
        """Count a step for itself, and for the steps before it that were not sent."""
        end, earlier = last.after_step + last.steps, self._latest_step
        steps = max(end - earlier, last.steps) if earlier is not None else last.steps
        self._latest_step = end
        weight, kept = steps / last.steps, math.exp(-steps / fading_steps)
        self._steps += steps
        self._transfer += weight * last.communication_seconds
        self._recent_steps = kept * self._recent_steps + steps
        self._recent_transfer = kept * self._recent_transfer + weight * last.communication_seconds

        passes = last.pass_seconds - mean.pass_seconds
        # Time grows less than in proportion to the work, so more work explains twice its share.
        more_work = (last.flops - mean.flops) / mean.flops if mean.flops else 0
        lengths = min(max(passes, 0), max(2 * more_work * mean.pass_seconds, 0))
        data, gc = last.data_seconds - mean.data_seconds, last.gc_seconds - mean.gc_seconds
        host = mean.communication_seconds - last.communication_seconds - passes - data - gc
        for reason, delay in zip(
            self.delays, (lengths, passes - lengths, data, gc, host), strict=True
        ):
            self.delays[reason] = kept * self.delays[reason] + weight * delay
