"""Gives the FLOPs of each micro-batch of a model without a formula: measured, or from earlier ones.

A micro-batch is a backward pass with the calls before it. It is measured as a whole, or not at all.

A step with a micro-batch that is neither measured nor estimated has no FLOPs. MFU then comes from
the other steps, and `trained_flops` is absent.
"""

import contextlib
import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch

from perfd.integrations._torch.estimates import Budget, Flops, Series, Sizes
from perfd.integrations._torch.graphs import Graph
from perfd.integrations._torch.measuring import (
    NOT_SEEN_COMPILING,
    BackwardCount,
    History,
    NodeCounter,
    next_node_number,
    seeing_all_kernels,
)
from perfd.integrations._torch.operators import OperatorCounter, Tally, active_counter, uncounted

Stop = Callable[..., None]

# What measuring adds. benchmarks/plain_loop.py checks that this is enough.
SECONDS_PER_OPERATOR = 50e-6
_FREE_MEASUREMENTS = 12  # without these there would be no figure at all
_MOST_SERIES = 256
_IN_A_ROW = 8  # micro-batches, if a backward pass goes into an earlier one's compiled graph
_COUNTS_BESIDE_COMPILE = hasattr(
    _python_dispatch, "set_is_in_mode_without_ignore_compile_internals"
)


class Shape(NamedTuple):
    """What a call's FLOPs depend on."""

    kind: tuple[Any, ...]
    sizes: Sizes


class Meter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.history = History()
        self.is_measuring = False
        self.step, self.ranks = 0, 1  # the number of steps that this process has seen
        self.problem: str | None = None  # why the last micro-batch had no FLOPs, if for good
        self.by_dtype: Counter[Any] = Counter()
        self.extra_nodes = 0  # that counting has made
        self._clock = clock
        self._series: dict[object, Series] = {}
        self._begun_with: dict[object, dict[Series, bool]] = {}  # True if it has only that call
        self._last = Shape((), ())
        self.measurements = self._forced = 0
        self._skipped_lately = 0
        self._graph_seconds = Graph.seconds_spent

    def begin(self, first: Shape | None) -> None:
        """Decide whether to measure a micro-batch. Without a first call, it continues the last."""
        self.is_measuring = self._wants(first or self._continued()) and self._may_measure()

    def start_call(self, tally: Tally) -> Stop:
        stack, counter = contextlib.ExitStack(), OperatorCounter()
        counter.tally = tally
        with stack:
            stack.enter_context(seeing_all_kernels(tally))
            stack.callback(counter.stop)
            counter.start()
            return stack.pop_all().close

    def start_backward(self, tensors: Any, tally: Tally) -> Stop:
        self.history.reached.clear()
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeing_all_kernels(tally))
            stack.callback(BackwardCount(tensors, self.history, tally).stop)
            return stack.pop_all().close

    def start_inner_backward(self, tensors: Any) -> Stop | None:
        """Count a pass that a call or a node starts, as reentrant checkpointing does."""
        if (counter := active_counter()) is None:
            return None
        is_node = isinstance(counter, NodeCounter)
        tally = counter.total if isinstance(counter, NodeCounter) else counter.tally
        is_outside = is_node and counter.is_recomputing and getattr(counter, "is_outside", False)
        counter.writes = None  # its gradients come from that pass
        with contextlib.ExitStack() as stack:
            stack.enter_context(uncounted())
            stack.callback(BackwardCount(tensors, self.history, tally, is_outside).stop)
            close = stack.pop_all().close
        return lambda _: close()

    def start_graph(self, graph: Graph, args: Any) -> Stop | None:
        if (counter := active_counter()) is None:
            return None
        before = next_node_number()
        count = graph.count(args)
        counter.tally.add(count.forward, is_recomputed=counter.is_recomputing)
        first = next_node_number()
        self.extra_nodes += first - before
        with contextlib.ExitStack() as stack:
            stack.enter_context(uncounted())
            made = self.history.graphs.append
            stack.callback(lambda: made((range(first, next_node_number()), count.backward)))
            return stack.pop_all().close

    def end(
        self, shapes: Sequence[Shape], how: object, nodes: int, tally: Tally | None
    ) -> Flops | None:
        """Return a micro-batch's FLOPs. `how` describes its backward pass."""
        if len(shapes) == 1:
            first = whole = shapes[0]
        elif shapes:
            times = Counter(shapes)  # a loop over time steps repeats its calls
            sizes = tuple(size for shape, n in times.items() for size in (*shape.sizes, n))
            first, whole = shapes[0], Shape(tuple(shape.kind for shape in times), sizes)
        else:
            first = whole = self._continued()
        self._last, self.is_measuring = whole, False
        if (series := self._series.get((whole.kind, how))) is None:
            if len(self._series) >= _MOST_SERIES:
                self._series, self._begun_with = {}, {}
            series = self._series[whole.kind, how] = Series()
            self._begun_with.setdefault(first.kind, {})[series] = first is whole
        if tally is None:
            self._skipped_lately = _IN_A_ROW
            self.problem = series.problem or self.problem
            return None if series.problem else series.estimate(whole.sizes, nodes)
        return self._keep(series, whole.sizes, nodes, tally)

    def _keep(self, series: Series, sizes: Sizes, nodes: int, tally: Tally) -> Flops | None:
        seconds = SECONDS_PER_OPERATOR * tally.operators + Graph.seconds_spent - self._graph_seconds
        self._graph_seconds = Graph.seconds_spent
        self.measurements += 1
        self.budget.charge(seconds, self.step, self.ranks, self._clock())
        self._forced, self._skipped_lately = self._forced - 1, self._skipped_lately - 1
        if tally.problem == NOT_SEEN_COMPILING and self._skipped_lately > 0:
            self._forced = 2 * _IN_A_ROW
            return series.estimate(sizes, nodes)
        if tally.problem:
            self.problem = series.problem = tally.problem
            return None
        self.by_dtype.update(tally.by_dtype)
        series.add(sizes, nodes, flops := Flops(tally.flops, tally.recompute_flops))
        return flops

    def _continued(self) -> Shape:
        """A second backward pass has the sizes of the calls before the first."""
        kind, sizes = self._last
        return Shape(
            ("again", kind[1], kind[2] + 1) if kind[:1] == ("again",) else ("again", kind, 1), sizes
        )

    def _wants(self, first: Shape) -> bool:
        if (known := self._begun_with.get(first.kind)) is None or self._forced > 0:
            return True
        for series, is_whole in known.items():
            if series.wants(first.sizes, is_whole=is_whole):
                return True
        is_due = self.budget.is_due(self.step, self._clock())
        return is_due and not all(series.problem for series in known)

    def _may_measure(self) -> bool:
        if not _COUNTS_BESIDE_COMPILE:  # there, a model that is first run under a mode stays eager
            if getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0):
                self.problem = (
                    f"with torch {torch.__version__}, perfd cannot count FLOPs while torch.compile "
                    "is in use"
                )
                return False
            if not self._series:
                return False
        is_free = self.measurements < _FREE_MEASUREMENTS
        return is_free or self.budget.allows(self.step, self.ranks, self._clock())

    @functools.cached_property
    def budget(self) -> Budget:
        """Its time begins with the first micro-batch."""
        return Budget(self._clock())
