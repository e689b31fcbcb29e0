"""Keeps the counts that were measured, by shape, and decides when to measure again.

FLOPs are nearly always a polynomial in a batch's sizes. Once the measurements confirm one, it gives
the count for each shape between them. This is pure arithmetic, with time as an argument.

If the count varies for one shape, as with dropped layers or experts, the mean of the latest
measurements is used. A change that is in neither the shapes nor the autograd graph is missed until
`Budget.is_due`. An example is an image size that the model gets as a number.
"""

import importlib
import itertools
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

Sizes = tuple[int, ...]

_TOLERANCE = 0.005  # between two counts that should be equal
_CONFIRMATIONS = 2  # measurements beyond those that a polynomial needs
_MOST_SAMPLES = 16  # for one shape, if its count varies
_MOST_FITTED = 128  # shapes
_MOST_SHAPES = 4096
_MOST_VARIABLES = 4


class Flops(NamedTuple):
    model: float
    recompute: float


class Series:
    """Holds the counts of micro-batches that differ only in their sizes.

    `nodes` is the size of a micro-batch's autograd graph. It changes if layers are skipped, frozen
    or thawed, which the sizes do not show.
    """

    def __init__(self) -> None:
        self.problem: str | None = None  # why there can be no count
        self.measurements = 0
        self._samples: dict[Sizes, dict[int, deque[Flops]]] = {}
        self._fit: _Polynomial | None = None
        self._fitted: dict[Sizes, Flops | None] = {}
        self._fitted_nodes = range(0)  # from the fit's smallest graph to its largest
        self._varies = self._has_missed = False
        self._doubts: dict[int, int] = {}  # for new numbers of nodes: the measurements to try

    def add(self, sizes: Sizes, nodes: int, flops: Flops) -> None:
        self.measurements += 1
        if self.measurements == 1:
            return  # a first call may fill caches
        by_nodes = self._samples.get(sizes, {})
        expected = self.estimate(sizes, nodes, is_needed=False)
        differs = expected and abs(expected.model - flops.model) > _TOLERANCE * flops.model
        if differs and not self._varies:  # the model may have changed, so earlier counts are old
            self._samples.clear()
            if nodes in by_nodes:
                self._varies, by_nodes = True, {}
        by_nodes.setdefault(nodes, deque(maxlen=_MOST_SAMPLES)).append(flops)
        self._samples.pop(sizes, None)
        self._samples[sizes] = by_nodes
        if len(self._samples) > _MOST_SHAPES:
            del self._samples[next(iter(self._samples))]
        recent = list(self._samples.items())[-_MOST_FITTED:]
        points = [(each, samples[next(reversed(samples))][-1]) for each, samples in recent]
        self._fit = None if self._varies else _Polynomial.through(points)
        graphs = [each for _, samples in recent for each in samples]
        self._fitted, self._fitted_nodes = {}, range(min(graphs), max(graphs) + 1)
        self._doubts = {
            n: 0 if n == nodes else max(left - 1, 0) for n, left in self._doubts.items()
        }

    def estimate(self, sizes: Sizes, nodes: int, *, is_needed: bool = True) -> Flops | None:
        """Return the count for a micro-batch that was not measured, if it is known."""
        if (by_nodes := self._samples.get(sizes)) is None:
            flops = self._from_the_fit(sizes)
            if flops and is_needed and nodes not in self._fitted_nodes:
                self._doubt(nodes)
                return None
            self._has_missed |= is_needed and flops is None
            return flops
        if (samples := by_nodes.get(nodes)) is None:
            if is_needed:
                self._doubt(nodes)
            return _between(by_nodes, nodes)
        return _mean(samples) if self._varies else samples[-1]

    def wants(self, first: Sizes, *, is_whole: bool) -> bool:
        """Return whether to measure a micro-batch whose first call has these sizes."""
        if self.problem:
            return False
        # The third measurement shows whether counts vary.
        if self.measurements < 3 or any(self._doubts.values()):
            return True
        if self._varies:
            samples = self._samples.get(first, {}).values() if is_whole else ()
            return sum(map(len, samples)) < _MOST_SAMPLES
        if is_whole:
            return first not in self._samples and self._from_the_fit(first) is None
        if self._fit:  # the later calls' sizes are not known yet
            return not self._fit.covers(first)
        return self._has_missed or {each[: len(first)] for each in self._samples} != {first}

    def _doubt(self, nodes: int) -> None:
        if len(self._doubts) < _MOST_FITTED:
            self._doubts.setdefault(nodes, _MOST_SAMPLES)

    def _from_the_fit(self, sizes: Sizes) -> Flops | None:
        if self._fit and sizes not in self._fitted:
            if len(self._fitted) >= _MOST_SHAPES:
                self._fitted.clear()
            self._fitted[sizes] = self._fit.at(sizes)
        return self._fitted.get(sizes)


def _mean(samples: Sequence[Flops]) -> Flops:
    return Flops(*map(fmean, zip(*samples, strict=True)))


def _between(by_nodes: dict[int, deque[Flops]], nodes: int) -> Flops:
    """Interpolate between the nearest graphs that were measured, as for dropped layers."""
    low = max((each for each in by_nodes if each < nodes), default=min(by_nodes))
    high = min((each for each in by_nodes if each > nodes), default=max(by_nodes))
    share = (nodes - low) / (high - low) if high > low else 0
    ends = zip(_mean(by_nodes[low]), _mean(by_nodes[high]), strict=True)
    return Flops(*(first + share * (last - first) for first, last in ends))


class _Polynomial:
    """A least-squares fit. It answers only where the measurements decide its value."""

    def __init__(self, points: Sequence[tuple[Sizes, Flops]], degree: int) -> None:
        self._numpy = numpy = importlib.import_module("numpy")
        columns = list(zip(*(sizes for sizes, _ in points), strict=True))
        self._bounds = [(min(each), max(each)) for each in columns]
        # Sizes that are always equal, such as those of the ids and of the mask, are one variable.
        self._same_as = [columns.index(each) for each in columns]
        self._variables = sorted({n for n in self._same_as if len(set(columns[n])) > 1})
        self.is_confirmed = False
        if len(self._variables) > _MOST_VARIABLES:
            return
        powers = itertools.product(range(3), repeat=len(self._variables))
        self._powers = numpy.array([each for each in powers if sum(each) <= degree])
        terms = numpy.array([self._terms(sizes) for sizes, _ in points])
        counts = numpy.array([flops for _, flops in points], float)
        inverse = numpy.linalg.pinv(terms, 1e-9)
        self._factors, self._known = inverse @ counts, inverse @ terms
        errors = abs(terms @ self._factors - counts).max(1)
        spare = len(points) - round(self._known.trace())
        # A polynomial that is only close needs more evidence than an exact one.
        is_exact = bool((errors <= 1e-6 * counts[:, 0]).all())
        is_close = bool((errors <= _TOLERANCE * counts[:, 0]).all())
        self.is_confirmed = is_close and spare >= _CONFIRMATIONS * (1 if is_exact else 4)

    @classmethod
    def through(cls, points: Sequence[tuple[Sizes, Flops]]) -> "_Polynomial | None":
        """Return the simplest polynomial that fits. Attention over an image has degree 4."""
        fits = (cls(points, degree) for degree in range(1, 6) if len(points) > _CONFIRMATIONS)
        return next((each for each in fits if each.is_confirmed), None)

    def covers(self, sizes: Sizes) -> bool:
        return all(
            low <= size <= high and size == sizes[same]
            for size, (low, high), same in zip(sizes, self._bounds, self._same_as, strict=False)
        )

    def at(self, sizes: Sizes) -> Flops | None:
        if not self.covers(sizes):
            return None
        terms = self._terms(sizes)
        if abs(terms @ self._known - terms).max() > 1e-6:
            return None
        return Flops(*(max(round(each), 0) for each in terms @ self._factors))

    def _terms(self, sizes: Sizes) -> Any:
        bounds = self._bounds
        scaled = [
            (sizes[n] - bounds[n][0]) / (bounds[n][1] - bounds[n][0]) for n in self._variables
        ]
        return (self._numpy.array(scaled) ** self._powers).prod(1)


class Budget:
    """Keeps the time for measuring under 1% of a run's time.

    All ranks wait for one that measures. So they prefer the same steps, and a measurement in any
    other step is charged once for each rank.
    """

    SHARE = 0.01
    SHORTEST_RUN_SECONDS = 200.0  # a run may spend its share of these at once
    SHARED_STEPS = 64  # all ranks may measure in this many first steps, and then once in as many
    CHECK_SECONDS = 60.0

    def __init__(self, now: float) -> None:
        self.spent_seconds = self._cost_seconds = 0.0
        self._began_at = self._measured_at = now
        self._checked_step = -1

    def allows(self, step: int, ranks: int, now: float) -> bool:
        limit = self.SHARE * max(now - self._began_at, self.SHORTEST_RUN_SECONDS)
        return self.spent_seconds + self._cost_seconds * self._weight(step, ranks) <= limit

    def is_due(self, step: int, now: float) -> bool:
        """Return whether to measure in this step even what is known, to see if it still holds."""
        if step % self.SHARED_STEPS == 0 and now - self._measured_at >= self.CHECK_SECONDS:
            self._checked_step = step
        return step == self._checked_step

    def charge(self, seconds: float, step: int, ranks: int, now: float) -> None:
        self.spent_seconds += seconds * self._weight(step, ranks)
        self._cost_seconds, self._measured_at = seconds, now

    def _weight(self, step: int, ranks: int) -> int:
        return 1 if step < self.SHARED_STEPS or step % self.SHARED_STEPS == 0 else ranks
