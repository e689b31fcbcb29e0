"""Counts the real forward and backward pass of a micro-batch, while they run.

No code of the model runs twice, so its state and the random numbers stay as they are. In the
backward pass, only the nodes that can multiply matrices run under the counter. torch gives other
nodes a different algorithm under any dispatch mode, which can change bits or take more memory.
"""

import contextlib
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint

from perfd.integrations._guards import guarded
from perfd.integrations._torch import kernels
from perfd.integrations._torch.operators import OperatorCounter, Tally, active_counter, uncounted
from perfd.integrations._torch.untraced import untraced

next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr

_MAY_MULTIPLY = re.compile(
    r"mm|mv|dot|conv|attention|rnn|lstm|linear|matmul|solve|slices|cppnode|jit::", re.I
)
_COMPILED = "CompiledFunctionBackward"
_MOST_RANGES = 1024
NOT_SEEN_COMPILING = "a part of the model was compiled before perfd was attached"
COMPILED_AUTOGRAD = "perfd cannot count a backward pass under compiled autograd"


def has_compiled_autograd() -> bool:
    """It would compile the hooks that count, and the backward pass of a graph's fake copy."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


class History:
    """Remembers which of autograd's nodes the recent calls have made."""

    def __init__(self) -> None:
        self.calls: deque[range] = deque(maxlen=_MOST_RANGES)
        self.graphs: deque[tuple[range, Tally]] = deque(maxlen=_MOST_RANGES)  # compiled ones
        # Set from a backward pass with create_graph to the next one without. Its nodes are new,
        # and their forward work has been counted.
        self.has_second_order = False
        self.reached: set[range] = set()  # the calls into which a counted backward pass went


class BackwardCount:
    """Counts one backward pass from these tensors into `tally`, until `stop`.

    A node from outside any module's call, as in a loss, also adds the FLOPs of its forward matmul.
    `is_outside` gives that for all nodes, in the pass that reentrant checkpointing starts.
    """

    def __init__(
        self, tensors: Iterable[Any], history: History, tally: Tally, is_outside: bool | None = None
    ) -> None:
        self._history, self._tally, self._is_outside = history, tally, is_outside
        self._handles: list[Any] = []
        self._graphs_added: set[range] = set()
        if has_compiled_autograd():
            tally.problem = COMPILED_AUTOGRAD
            return
        for node in nodes_behind(tensors):
            tally.operators += 1
            name = node.name()
            if name == _COMPILED:
                self._handles.append(
                    node.register_prehook(partial(untraced, self._adding_graph(node)))
                )
            elif hasattr(node, "_forward_cls") or _MAY_MULTIPLY.search(name):
                count = NodeCounter(node, tally, self._came_from_outside(node))
                self._handles.append(node.register_prehook(partial(untraced, count.begin)))
                self._handles.append(node.register_hook(partial(untraced, count.end)))

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _came_from_outside(self, node: Any) -> bool:
        if self._is_outside is not None or self._history.has_second_order:
            return bool(self._is_outside)
        number = node._sequence_nr()
        if made := next((each for each in reversed(self._history.calls) if number in each), None):
            self._history.reached.add(made)
        return made is None

    def _adding_graph(self, node: Any) -> Callable[[Any], None]:
        number = node._sequence_nr()
        found = next((each for each in reversed(self._history.graphs) if number in each[0]), None)

        def add(_: Any) -> None:
            if found is None:
                self._tally.problem = self._tally.problem or NOT_SEEN_COMPILING
            elif found[0] not in self._graphs_added:  # under DDP, a graph has several nodes
                self._graphs_added.add(found[0])
                self._tally.add(found[1])

        return add


class NodeCounter(OperatorCounter):
    """Counts one node. If the node raises, autograd itself turns the mode off."""

    def __init__(self, node: Any, total: Tally, is_outside: bool) -> None:
        kind = getattr(node, "_forward_cls", None)
        self.name = f"{kind.__module__}.{kind.__name__}" if kind else node.name()
        # Reentrant checkpointing runs its forward pass again, and then a backward pass of its own.
        super().__init__(is_recomputing="checkpoint" in self.name.rpartition(".")[2].lower())
        self.total, self.is_outside = total, is_outside
        self._is_custom = kind is not None or "CppNode" in self.name

    def begin(self, gradients: Any) -> None:
        if self._is_custom and not kernels.is_harmless(self.name.rstrip(">")):
            self.writes = kernels.Writes(gradients)
        self.start()

    def end(self, gradients: Any, _: Any) -> None:
        self.stop()
        tally, writes, self.writes = self.tally, self.writes, None
        # A fused loss does all of its work in its forward pass.
        is_fused = self._is_custom and not tally.flops and kernels.names_a_matmul(self.name)
        if (writes and writes.were_hidden(gradients)) or (self.is_outside and is_fused):
            tally.hide(self.name)
        if self.is_outside:
            tally.flops += self.largest_forward
        self.total.add(tally)


def nodes_behind(tensors: Iterable[Any]) -> Iterator[Any]:
    waiting = [getattr(each, "grad_fn", None) or getattr(each, "node", None) for each in tensors]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            yield node


@contextlib.contextmanager
def seeing_all_kernels(tally: Tally) -> Iterator[None]:
    """Notice Triton's launches, and count what non-reentrant checkpointing runs again."""
    with contextlib.ExitStack() as stack:
        if triton := sys.modules.get("triton.runtime.jit"):
            _replace(stack, triton.KernelInterface, "__getitem__", _noticing_launches(tally))
        _replace(
            stack, torch.utils.checkpoint, "_recomputation_hook", _counting_recomputation(tally)
        )
        yield


def _replace(stack: contextlib.ExitStack, owner: Any, name: str, wrap: Callable[..., Any]) -> None:
    if (original := getattr(owner, name, None)) is not None:
        stack.callback(setattr, owner, name, original)
        setattr(owner, name, wrap(original))


def _noticing_launches(tally: Tally) -> Callable[..., Any]:
    @guarded
    def notice(kernel: Any) -> None:
        counter = active_counter()
        if counter and counter.writes:
            counter.writes.is_explained = True
        if name := kernels.triton_matmul(kernel):
            (counter.tally if counter else tally).hide(name)

    def wrap(launcher: Any) -> Any:
        def launching(kernel: Any, grid: Any) -> Any:
            if not torch.compiler.is_compiling():
                notice(kernel)
            return launcher(kernel, grid)

        return launching

    return wrap


def _counting_recomputation(tally: Tally) -> Callable[..., Any]:
    def wrap(hook: Any) -> Any:
        @contextlib.contextmanager
        def recomputing(*args: Any, **kwargs: Any) -> Iterator[None]:
            counter = OperatorCounter(is_recomputing=True)
            with uncounted(), hook(*args, **kwargs):
                try:
                    counter.start()
                    yield
                finally:
                    counter.stop()
                    tally.add(counter.tally)

        return recomputing

    return wrap
