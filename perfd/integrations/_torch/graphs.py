"""Counts a graph of torch.compile on fake tensors, which have shapes and take no memory.

The compiled code itself runs as always. Its kernels are not visible to a counter.
"""

import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from perfd._interrupts import reraise_interrupt
from perfd.integrations._torch.measuring import (
    COMPILED_AUTOGRAD,
    BackwardCount,
    History,
    has_compiled_autograd,
    seeing_all_kernels,
)
from perfd.integrations._torch.operators import OperatorCounter, Tally

_MOST_SHAPES = 8


class GraphCount(NamedTuple):
    forward: Tally
    backward: Tally


class Graph:
    """One graph that torch.compile has captured. It holds no real tensor."""

    seconds_spent = 0.0  # on counting, by all graphs
    training = True  # as a module has it

    def __init__(self, module: Any) -> None:
        self.module = module
        self._counts: dict[object, GraphCount] = {}  # layers that are compiled apart share a graph

    @functools.cached_property
    def position_of_ids(self) -> int | None:
        """Return which argument goes into the first embedding, if one does."""
        nodes = list(self.module.graph.nodes)
        inputs = [node for node in nodes if node.op == "placeholder"]
        for node in nodes:
            if getattr(node.target, "__name__", "") == "embedding" and node.args[0] in inputs:
                return inputs.index(node.args[0])
        return None

    def count(self, args: Sequence[Any]) -> GraphCount:
        if has_compiled_autograd():
            return GraphCount(Tally(problem=COMPILED_AUTOGRAD), Tally())
        sizes = (each if isinstance(each, int) else getattr(each, "shape", None) for each in args)
        if (key := tuple(sizes)) not in self._counts:
            if len(self._counts) >= _MOST_SHAPES:
                self._counts.clear()
            began_at, count = time.perf_counter(), GraphCount(Tally(), Tally())
            try:
                self._run(args, count)
            except Exception as error:
                reraise_interrupt(error)
                cause = f"{type(error).__name__}: {error}".partition("\n")[0][:120]
                count.forward.problem = f"a compiled graph does not run on fake tensors ({cause})"
            count.forward.operators = count.backward.operators = 0  # the clock has their cost
            self._counts[key] = count
            Graph.seconds_spent += time.perf_counter() - began_at
        return self._counts[key]

    def _run(self, args: Sequence[Any], count: GraphCount) -> None:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        fakes = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
        with (
            _disable_current_modes(),
            torch.set_grad_enabled(torch.is_grad_enabled()),  # a graph may change it for good
            torch.autograd.set_multithreading_enabled(False),
            # Checkpointing around the graph must not get these tensors.
            torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach(), lambda each: each),
        ):
            inputs = [fakes.from_tensor(a) if isinstance(a, torch.Tensor) else a for a in args]
            with fakes, seeing_all_kernels(count.backward):
                counter = OperatorCounter()
                try:
                    counter.start()
                    outputs = self.module.forward(*inputs)
                finally:
                    counter.stop()
                count.forward.add(counter.tally)
                if (ends := _with_gradients(outputs)) and (starts := _with_gradients(inputs)):
                    gradients = [torch.empty_like(each) for each in ends]
                    BackwardCount(ends, History(), count.backward, is_outside=False)
                    torch.autograd.grad(ends, starts, gradients, allow_unused=True)


def _with_gradients(values: Any) -> list[Any]:
    return [v for v in tree_leaves(values) if isinstance(v, torch.Tensor) and v.requires_grad]
