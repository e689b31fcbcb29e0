"""Adds up the FLOPs of torch's operators while they run, with the formulas of torch's counter.

`FlopCounterMode` itself is not used. It splits operators and hooks every module, which can change
the results. This mode runs each operator just as it was called.
"""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from perfd._interrupts import reraise_interrupt
from perfd.flops._operators import FORMULAS, looks_like_a_matmul
from perfd.integrations._torch import kernels

# torch's formulas for these read the lengths of documents, which would wait for the device.
_READS_LENGTHS = re.compile(r"varlen|^aten::_(flash|efficient)_attention_")


@dataclass
class Tally:
    """What a part of a step has run."""

    flops: int = 0
    recompute_flops: int = 0
    operators: int = 0
    by_dtype: Counter[Any] = field(default_factory=Counter)  # FLOPs
    problem: str | None = None  # why the FLOPs are too low

    def add(self, other: "Tally", *, is_recomputed: bool = False) -> None:
        self.flops += 0 if is_recomputed else other.flops
        self.recompute_flops += other.recompute_flops + (other.flops if is_recomputed else 0)
        self.operators += other.operators
        self.by_dtype.update(other.by_dtype)
        self.problem = self.problem or other.problem

    def hide(self, kernel: str) -> None:
        """Note a kernel that may multiply matrices, and that has no formula."""
        self.problem = self.problem or f"torch's counter cannot see the matmuls of {kernel}"


class _Operator(NamedTuple):
    name: str
    formula: Callable[..., int] | None
    is_suspect: bool  # it has no formula, and may multiply matrices


@functools.cache
def _describe(function: Any) -> _Operator:
    packet = getattr(function, "overloadpacket", function)
    name = getattr(packet, "_qualified_op_name", None) or f"higher_order::{function.name()}"
    if name in FORMULAS:
        return _Operator(name, flop_counter.shape_wrapper(FORMULAS[name]), False)
    if packet in flop_counter.flop_registry and not _READS_LENGTHS.search(name):
        return _Operator(name, flop_counter.flop_registry[packet], False)
    space, _, short = name.partition("::")
    if space in ("aten", "prim", "prims"):
        return _Operator(name, None, looks_like_a_matmul(short))
    return _Operator(name, None, not kernels.is_harmless(name))


class OperatorCounter(TorchDispatchMode):  # type: ignore[misc]
    """Counts the operators of one thread into `tally`, from `start` to `stop`."""

    supports_higher_order_operators = True

    def __init__(self, *, is_recomputing: bool = False) -> None:
        super().__init__()
        self.tally = Tally()
        self.is_recomputing = is_recomputing
        self.writes: kernels.Writes | None = None
        self.largest_forward = 0  # in a backward pass: the FLOPs of the matmul that it is for

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, torch.compile would run the model uncompiled from now on."""
        return True

    def start(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def stop(self) -> None:
        if _get_current_dispatch_mode_stack()[-1:] == [self]:
            torch._C._pop_torch_dispatch_stack(None)
        else:  # the model has left a mode of its own on, or `start` was interrupted
            _replace_modes(lambda modes: [each for each in modes if each is not self])

    def __torch_dispatch__(self, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        problem = self.tally.problem
        output = function(*args, **kwargs)
        try:
            self._count(function, args, kwargs, output, problem)
        except Exception as error:
            reraise_interrupt(error)
            self.tally.hide(f"{function} ({error})")
        return output

    def _count(self, function: Any, args: Any, kwargs: Any, output: Any, problem: Any) -> None:
        tally = self.tally
        tally.operators += 1
        if self.writes is not None:
            self.writes.note(function, args, kwargs, output)
        name, formula, is_suspect = _describe(function)
        if formula is None:
            if is_suspect and (kernel := kernels.suspect_in(name, kwargs)):
                tally.hide(kernel)
            return
        tally.problem = problem  # a Triton kernel inside this operator is counted with it
        flops = int(formula(*args, **kwargs, out_val=output)) // _shards_of(output)
        tally.by_dtype[next((a.dtype for a in args[1::-1] if hasattr(a, "dtype")), None)] += flops
        if self.is_recomputing:
            tally.recompute_flops += flops
            return
        tally.flops += flops
        gradients = 2 if name.endswith("backward") else 1
        if name in ("aten::convolution_backward", "aten::linear_backward"):
            gradients = sum(args[-1][:2]) or 1
        self.largest_forward = max(self.largest_forward, flops // gradients)


def _shards_of(output: Any) -> int:
    """Return how many ranks share the work for a DTensor, whose shape is that of the whole."""
    first = output[0] if isinstance(output, tuple | list) else output
    shards = 1
    for dimension, placement in enumerate(getattr(first, "placements", ())):
        shards *= 1 if placement.is_replicate() else first.device_mesh.size(dimension)
    return shards


def active_counter() -> OperatorCounter | None:
    """Return the counter that gets this thread's operators now."""
    if not torch._C._len_torch_dispatch_stack():
        return None
    modes = reversed(_get_current_dispatch_mode_stack())
    return next((each for each in modes if isinstance(each, OperatorCounter)), None)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Turn this thread's counters off, and leave other modes on."""
    before = _replace_modes(lambda modes: [m for m in modes if not isinstance(m, OperatorCounter)])
    try:
        yield
    finally:
        _replace_modes(lambda _: before)


def _replace_modes(choose: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Put the chosen dispatch modes in the place of the present ones, and return those."""
    modes = [each for each in _get_current_dispatch_mode_stack() if not hasattr(each, "_mode_key")]
    for _ in modes:
        torch._C._pop_torch_dispatch_stack(None)
    for mode in choose(modes):
        torch._C._push_on_torch_dispatch_stack(mode)
    return modes
