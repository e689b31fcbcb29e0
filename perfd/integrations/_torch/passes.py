"""Decides which calls of a model are training work: those that a backward pass can still reach."""

import bisect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from perfd.integrations._torch.formula import Parts
from perfd.integrations._torch.inputs import Tokens
from perfd.integrations._torch.measuring import nodes_behind
from perfd.integrations._torch.meter import Shape
from perfd.integrations._torch.operators import Tally
from perfd.integrations._torch.subjects import Subject

_DEPTH, _MOST_OUTPUTS, _MOST_PATTERNS = 3, 16, 256


class _Mark:
    """Lives as long as one of the autograd nodes of a call's output."""

    __slots__ = ("__weakref__",)


class Call:
    """One call with gradients, from outside any other module."""

    shape: Shape | None = None  # if the meter has seen it
    tally: Tally | None = None  # if it was measured
    tokens: Tokens | None = None
    rows = 0
    nodes = range(0)  # the numbers of the autograd nodes that it made
    span = 0  # how many of those are its own
    _mark: Callable[[], object] | None = None

    def __init__(self, subject: Subject, in_training_mode: bool) -> None:
        self.subject, self.in_training_mode = subject, in_training_mode
        self.parts: Parts = []  # from a formula, or from a `work` function

    def follow(self, output: Any) -> bool:
        """Notice when the output's graph is freed. Return False if its tensors have no graph."""
        tensors: list[Any] = []
        _add_tensors(output, tensors, 0)
        mark = _Mark()
        for tensor in tensors:
            # A write to a view replaces the view's node, and keeps that of its base.
            for each in (tensor, tensor._base):
                if each is not None and (node := each.grad_fn) is not None:
                    node.metadata.setdefault("perfd", []).append(mark)
                    self._mark = weakref.ref(mark)
        return self._mark is not None or not any(each.is_floating_point() for each in tensors)

    @property
    def is_alive(self) -> bool:
        return self._mark is None or self._mark() is not None or self.subject.is_always_used


def _add_tensors(value: Any, tensors: list[Any], depth: int) -> None:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
    elif depth < _DEPTH and isinstance(value, tuple | list | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            if depth == 0 or len(tensors) < _MOST_OUTPUTS:
                _add_tensors(each, tensors, depth + 1)


def training_calls(calls: list[Call]) -> list[Call]:
    """Leave out an evaluation that has no `no_grad`. Only its last output is usually kept."""
    if len(calls) == 1:
        return calls
    training = {call.subject for call in calls if call.in_training_mode}
    kept = [c for c in calls if c.is_alive and (c.in_training_mode or c.subject not in training)]
    return kept or calls[-1:]


class Reach:
    """Holds back a call if a backward pass goes into another call of its module, and not into it.

    A later pass may still reach it, as in a pipeline. If none does, it was an evaluation whose
    losses the script has kept.
    """

    def __init__(self) -> None:
        self.waiting: list[Call] = []
        self._patterns: dict[object, set[int]] = {}  # following a graph is slow, and loops repeat

    def take(self, calls: list[Call], tensors: Any) -> list[Call]:
        """Return those of these calls, and of the waiting ones, that count from this pass on."""
        if not self.waiting and len({call.subject for call in calls}) == len(calls):
            return calls
        earlier, calls, self.waiting = len(self.waiting), self.waiting + calls, []
        reached = self._reached(calls, tensors)
        subjects, taken = {calls[n].subject for n in reached}, list[Call]()
        for n, call in enumerate(calls):
            counts = n in reached or (n >= earlier and call.subject not in subjects)
            (taken if counts else self.waiting).append(call)
        return taken

    def _reached(self, calls: list[Call], tensors: Any) -> set[int]:
        starts = [call.nodes.start for call in calls]
        numbers = (node._sequence_nr() for node in nodes_behind(tensors))
        first = next(numbers, -1)
        key = bisect.bisect(starts, first), *(call.subject.number for call in calls)
        if key not in self._patterns:
            if len(self._patterns) >= _MOST_PATTERNS:
                self._patterns.clear()
            places = ((bisect.bisect(starts, each) - 1, each) for each in (first, *numbers))
            self._patterns[key] = {n for n, each in places if each in calls[n].nodes}
        return self._patterns[key]
