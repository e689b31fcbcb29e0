"""Keeps statistics of a rank's recent steps, so that a real difference can be told from chance."""

import math
import statistics
from array import array
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from perfd.accounting._windows.window import WorkInterval
from perfd.protocol import Compute, Phases

FEWEST_BLOCKS = 4
_BLOCKS_PER_WINDOW = 16
_RECENT_BLOCKS = 8  # at least, however long a step is
_MOST_BLOCKS = 32
_NO_COMPUTE = Compute(seconds=0)
HOST_PHASES = ("gc", "optimizer", "rest")


class _Columns(NamedTuple):
    """Blocks of whole steps, oldest first. A measure that is unknown is NaN."""

    seconds: Sequence[float]  # outside pauses and stalls
    paused_seconds: Sequence[float]
    data_seconds: Sequence[float]
    steps: Sequence[float]
    host_seconds: Sequence[float]  # in HOST_PHASES
    communication_seconds: Sequence[float]
    compute_ratio: Sequence[float]
    # Logarithms. FLOPs are with padding and recomputation, and positions are tokens and padding.
    flops_per_step: Sequence[float]
    positions_per_step: Sequence[float]
    seconds_per_flop: Sequence[float]  # in the passes, or else inside compute()


_WIDTH = len(_Columns._fields)


def _log(value: float) -> float:
    return math.log(value) if 1e-100 < value < 1e100 else math.nan


def _known(values: Sequence[float]) -> Sequence[float]:
    return [v for v in values if not math.isnan(v)] if math.isnan(sum(values)) else values


class Level(NamedTuple):
    """The mean and variance of one measure's logarithm, over some blocks of steps."""

    mean: float
    variance: float
    blocks: int

    @classmethod
    def of(cls, logs: Sequence[float]) -> "Level | None":
        known = _known(logs)
        count = len(known)
        if count < FEWEST_BLOCKS or 2 * count < len(logs):
            return None
        mean = sum(known) / count
        return cls(mean, math.dist(known, (mean,) * count) ** 2 / (count - 1), count)


class StepSummary(NamedTuple):
    flops_per_step: Level | None
    positions_per_step: Level | None
    seconds_per_flop: Level | None
    compute_ratio: float | None  # of the time outside pauses and stalls, as are the next two
    data_ratio: float
    steady_data_ratio: float  # with its worst blocks left out
    steady_pause_ratio: float  # likewise, and of all the time
    # Seconds in a step:
    step_seconds: float = 0
    host_seconds: float = 0
    steady_host_seconds: float = 0
    communication_seconds: float = 0


class StepStats:
    """Groups a rank's steps into blocks, and keeps the latest blocks."""

    def __init__(self, window_seconds: float) -> None:
        self._window_seconds = window_seconds
        self._cells = array("d")  # a row of _Columns for each block
        # The latest known seconds_per_flop of passes. Few blocks may hold a sampled step.
        self._sampled_speeds = array("d")
        self._start: tuple[WorkInterval, Compute, float, float] | None = None
        self._cached: tuple[StepSummary, StepSummary] | None = None
        self._has_news = False

    def extend(
        self, end: WorkInterval, compute: Compute | None, phases: Phases | None, shared_by: int
    ) -> None:
        """Add a block if enough time has passed. The first three arguments are running totals."""
        host = waited = 0.0
        if phases and phases.passes:
            compute, waited = phases.passes, phases.seconds.get("communication", 0)
            host = sum(phases.seconds.get(name, 0) for name in HOST_PHASES)
        compute = compute or _NO_COMPUTE
        if self._start is None:
            self._start = (end, compute, host, waited)
        start, compute_start, host_start, waited_start = self._start
        if (
            end.seconds - start.seconds < self._window_seconds / _BLOCKS_PER_WINDOW
            or end.steps - start.steps < 1
        ):
            return
        span, self._start = end.since(start), (end, compute, host, waited)
        computed = (compute.flops - compute_start.flops) / shared_by
        computing = compute.flops_seconds - compute_start.flops_seconds
        flops = span.flops + span.padding_flops + span.recompute_flops
        flops = flops / shared_by if span.has_all_flops else 0
        positions = (span.tokens + span.padding_tokens) / shared_by if span.has_all_tokens else 0
        speed, seconds = computing / computed if computed > 0 else 0, span.working_seconds
        if phases and phases.passes:
            speeds = self._sampled_speeds
            speeds.extend(_known([_log(speed)]))
            del speeds[:-_MOST_BLOCKS]
            speed = math.exp(speeds[-1]) if speeds else 0
        if seconds > 0:
            compute_ratio = speed * flops / seconds if speed else math.nan
            logs = (_log(flops / span.steps), _log(positions / span.steps), _log(speed))
            times = (seconds, span.paused_seconds, span.data_seconds)
            by_phase = (max(host - host_start, 0), max(waited - waited_start, 0))
            self._cells.fromlist([*times, span.steps, *by_phase, compute_ratio, *logs])
            del self._cells[: -_MOST_BLOCKS * _WIDTH]
            self._has_news = True

    def restore(self, summaries: tuple[StepSummary, StepSummary] | None) -> None:
        self._cached = summaries

    @property
    def summaries(self) -> tuple[StepSummary, StepSummary] | None:
        """A summary of the latest window, and one of all blocks, where noise counts for less."""
        if self._has_news and len(self._cells) >= FEWEST_BLOCKS * _WIDTH:
            self._has_news = False
            cells = tuple(self._cells)
            blocks, count, seconds = _columns(cells), 0, 0.0
            while count < len(blocks.seconds) and (
                count < _RECENT_BLOCKS or seconds < self._window_seconds
            ):
                count += 1
                seconds += blocks.seconds[-count] + blocks.paused_seconds[-count]
            speeds, latest = self._sampled_speeds, _columns(cells[-count * _WIDTH :])
            recent = _summarize(latest, max(count // 4, 2), speeds[-count:])
            is_all = count == len(blocks.seconds)
            self._cached = (recent, recent if is_all else _summarize(blocks, 3, speeds))
        return self._cached


def _columns(cells: Sequence[float]) -> _Columns:
    return _Columns._make([cells[column::_WIDTH] for column in range(_WIDTH)])


def _steady_sums(
    part: Sequence[float], seconds: Sequence[float], worst: int
) -> tuple[float, float]:
    """Sum `part` and `seconds`, without the `worst` blocks that have the most of `part`."""
    if not any(part):
        return 0, 1
    kept = itemgetter(*sorted(range(len(part)), key=part.__getitem__)[:-worst])
    return sum(kept(part)), sum(kept(seconds))


def _summarize(blocks: _Columns, spikes: int, sampled_speeds: Sequence[float]) -> StepSummary:
    speed = Level.of(sampled_speeds or blocks.seconds_per_flop)
    computing = _known(blocks.compute_ratio) if speed else ()
    # An epoch's end or one slow read is no slow loader.
    waited, steady_seconds = _steady_sums(blocks.data_seconds, blocks.seconds, spikes)
    # One block more, since a peer that waits for these pauses may have reported first.
    paused, calm_seconds = _steady_sums(blocks.paused_seconds, blocks.seconds, spikes - 1)
    host, steady_steps = _steady_sums(blocks.host_seconds, blocks.steps, spikes)
    steps = sum(blocks.steps)
    return StepSummary(
        flops_per_step=Level.of(blocks.flops_per_step),
        positions_per_step=Level.of(blocks.positions_per_step),
        seconds_per_flop=speed,
        compute_ratio=min(statistics.median(computing), 1) if computing else None,
        data_ratio=min(sum(blocks.data_seconds) / sum(blocks.seconds), 1),
        steady_data_ratio=min(waited / steady_seconds, 1),
        steady_pause_ratio=paused / (paused + calm_seconds),
        step_seconds=sum(blocks.seconds) / steps,
        host_seconds=sum(blocks.host_seconds) / steps,
        steady_host_seconds=host / steady_steps,
        communication_seconds=sum(blocks.communication_seconds) / steps,
    )
