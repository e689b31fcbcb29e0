"""Sees the batches that a torch model really runs, and times its forward pass."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from perfd.client._session import End
from perfd.integrations._guards import guarded
from perfd.integrations._tracking import Tracker

_is_compiling = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._dynamo.is_compiling


def _is_compiled_in_place(module: Any) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None


class _Hook:
    """In a copy or a pickle of the model, it is a standard function that does nothing."""

    def __init__(self, call: Callable[..., None]) -> None:
        self._call = call

    def __call__(self, module: Any, args: Any, kwargs_or_output: Any) -> None:
        # A trainer may compile its call to the model. Then this adds nothing, not even a break.
        if not _is_compiling():
            self._call(args, kwargs_or_output)

    def __reduce_ex__(self, _: object) -> Any:
        return getattr, (contextlib.nullcontext, "__exit__")


class ForwardWatch:
    """Its hooks are there only during a step.

    They sit outside whatever torch.compile traces, and inside DDP, which broadcasts buffers.
    """

    def __init__(self, model: Any, tracker: Tracker, *, counts: bool) -> None:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            is_traced = _is_compiled_in_place(model) or _is_compiled_in_place(model.module)
            model = model if is_traced else model.module
        self._tracker = tracker
        self._counts = counts
        self._ends: list[End | None] = []
        self._entries: list[tuple[Any, int, object]] = []
        if _is_compiled_in_place(model):
            return
        handles = (
            model.register_forward_pre_hook(_Hook(self._begin), with_kwargs=True),
            model.register_forward_hook(_Hook(self._end), always_call=True),
        )
        # Putting these entries back at each step takes a tenth of the time of registering.
        for handle in handles:
            tables = [table() for table in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
            self._entries += [(t, handle.id, t[handle.id]) for t in tables if handle.id in t]
        self.stop()

    def start(self) -> None:
        for table, key, value in self._entries:
            table[key] = value
        # First, since ms-swift's own hook replaces a batch's images with their features.
        for table, key, _ in self._entries[:1]:
            table.move_to_end(key, last=False)

    def stop(self) -> None:
        for table, key, _ in self._entries:
            table.pop(key, None)

    def _end(self, *_: object) -> None:
        if self._ends and (end := self._ends.pop()):
            end()

    @guarded
    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Not generation, nor a reference model that is this one without its adapters.
        if not torch.is_grad_enabled():
            self._ends.append(None)
            return
        if self._counts:
            self._tracker.count(as_batch(args[0], kwargs) if args else kwargs)
        self._ends.append(self._tracker.session.begin_compute())


def as_batch(first: Any, rest: Mapping[str, Any]) -> Any:
    """A table of whole numbers that comes without a name is taken for input_ids."""
    is_ids = isinstance(first, torch.Tensor) and first.ndim == 2
    if is_ids and first.dtype in (torch.int32, torch.int64):
        return {"input_ids": first, **rest}
    return first
