"""Defines the work in an interval of time, and the window that live rates are taken over."""

import operator
from array import array
from typing import NamedTuple

from perfd.protocol import TimedWork, TimeSpent

# Less time than this is a burst of reports or the clock's grain, and gives no rate.
SHORTEST_RATE_SECONDS = 0.01
_NEARLY = 0.999
_FINEST = 64  # a window with more points than this keeps them that part of it apart


class WorkInterval(NamedTuple):
    """The work and time in an interval: protocol.TimedWork, with its defaults filled in."""

    seconds: float = 0
    tokens: float = 0
    flops: float = 0
    padding_tokens: float = 0
    padding_flops: float = 0
    recompute_flops: float = 0
    samples: float = 0
    steps: float = 0
    token_seconds: float = 0
    flops_seconds: float = 0
    step_seconds: float = 0
    data_seconds: float = 0
    eval_seconds: float = 0
    checkpoint_seconds: float = 0
    other_seconds: float = 0
    stalled_seconds: float = 0

    @classmethod
    def of(cls, work: TimedWork | None) -> "WorkInterval":
        if work is None:
            return cls()

        span = tuple.__new__(cls, _FIELDS_OF(work))
        if work.flops and None not in span:
            return span

        def part(seconds: float | None) -> float:
            return work.seconds if seconds is None else seconds

        # No FLOPs for no tokens is an idle rank, if it says so. For some tokens, it is a blank.
        is_idle = work.flops_seconds is not None and not work.tokens
        return span._replace(
            token_seconds=part(work.token_seconds),
            flops_seconds=part(work.flops_seconds) if work.flops or is_idle else 0,
            step_seconds=part(work.step_seconds),
        )

    @property
    def paused_seconds(self) -> float:
        return self.eval_seconds + self.checkpoint_seconds + self.other_seconds

    @property
    def working_seconds(self) -> float:
        """The time outside pauses and stalls. Waits for data are a part of a step."""
        return max(self.seconds - self.paused_seconds - self.stalled_seconds, 0)

    @property
    def sample_seconds(self) -> float:
        """The time that samples are divided by. If the run has tokens, it is their time."""
        return self.token_seconds or (self.seconds if self.samples else 0)

    @property
    def has_all_flops(self) -> bool:
        return self.flops > 0 and self.flops_seconds >= self.seconds * _NEARLY

    @property
    def has_all_tokens(self) -> bool:
        return self.token_seconds >= self.seconds * _NEARLY

    @property
    def time_spent(self) -> TimeSpent:
        marked = TimeSpent(
            data=self.data_seconds,
            eval=self.eval_seconds,
            checkpoint=self.checkpoint_seconds,
            other=self.other_seconds,
            stalled=self.stalled_seconds,
        )
        return marked.plus("step", max(self.seconds - marked.since_warmup, 0))

    def since(self, earlier: "WorkInterval") -> "WorkInterval":
        return tuple.__new__(WorkInterval, rises(self, earlier))


_FIELDS_OF = operator.attrgetter(*WorkInterval._fields)
_WIDTH = len(WorkInterval._fields)
_NOTHING = WorkInterval()


def rises(now: tuple[float, ...], before: tuple[float, ...]) -> list[float]:
    """Subtract two rows of totals. A fall, such as by rounding, counts as 0."""
    return [rise if rise > 0.0 else 0.0 for rise in map(operator.sub, now, before)]


def per_second(amount: float, seconds: float) -> float | None:
    return amount / seconds if seconds >= SHORTEST_RATE_SECONDS else None


class Window:
    """Keeps the latest whole intervals that together cover `seconds`."""

    __slots__ = ("_points", "_seconds", "latest", "span")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._points = array("d")  # WorkIntervals, one after another: a fifth of the size
        self.latest = _NOTHING  # everything from the end of warm-up to the window's end
        self.span = _NOTHING

    @property
    def is_empty(self) -> bool:
        return not self._points

    @property
    def ends(self) -> tuple[WorkInterval, WorkInterval]:
        return WorkInterval(*self._points[:_WIDTH]), self.latest

    def restore(self, start: WorkInterval, end: WorkInterval) -> None:
        self._points = array("d", (*start, *end))
        self.latest, self.span = end, end.since(start)

    @property
    def latest_gap(self) -> float:
        points = self._points
        return points[-_WIDTH] - points[-2 * _WIDTH] if len(points) > _WIDTH else 0

    def extend(self, start: WorkInterval, end: WorkInterval) -> None:
        """Move the window's end. `start` is only needed by a window that has none yet."""
        points = self._points
        if not points:
            points.fromlist(list(start))
            self.latest = start
        if end.seconds <= self.latest.seconds:
            return
        if len(points) > _FINEST * _WIDTH and self.latest_gap < self._seconds / _FINEST:
            del points[-_WIDTH:]
        points.fromlist(list(end))
        while len(points) > 2 * _WIDTH and end.seconds - points[_WIDTH] >= self._seconds:
            del points[:_WIDTH]
        self.latest, self.span = end, end.since(tuple.__new__(WorkInterval, points[:_WIDTH]))
