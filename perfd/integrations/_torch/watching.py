"""Starts a `Loop` when training begins, and tells it of optimizers, loaders and checkpoints."""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from perfd.client import _default
from perfd.client._session import End, Session
from perfd.integrations._guards import guarded
from perfd.integrations._torch import brackets, frameworks, hooks, phases
from perfd.integrations._torch.loop import Loop
from perfd.integrations._torch.untraced import may_break_the_graph, untraced
from perfd.integrations._tracking import Request

# The functions that write a checkpoint. Each is wrapped under all the names that torch gives it.
SAVERS = {
    "torch": ("save",),
    "torch.distributed.checkpoint": ("save", "save_state_dict", "async_save"),
    "safetensors.torch": ("save_file",),
}

loop: Loop | None = None
_has_hook = _is_suspended = False


def watch_torch(_: object) -> None:
    """Wait for the first optimizer or backward pass. A script that does not train pays nothing."""
    hooks.wrap(torch.optim.Optimizer, "__init__", _on_optimizer)
    hooks.watch_backward_passes()
    hooks.state.on_first_backward = begin
    hooks.wrap(torch.utils.data.DataLoader, "__iter__", waiting_for_data)
    hooks.wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", waiting_for_data)
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    hooks.wrap(scaler, "update", _on_scaler_update)
    hooks.skip_frames(
        _on_optimizer,
        _after_step,
        waiting_for_data,
        _on_scaler_update,
        saving,
        _in_a_pause,
        _saving_to_a_file,
    )
    watch_saves(torch)
    _wrap_everywhere(torch.distributed, "init_process_group", _joining)
    _default.announce_a_rank()


def watch_saves(module: Any) -> None:
    for name in SAVERS[module.__name__]:
        _wrap_everywhere(module, name, _saving_to_a_file if module is torch else saving)


def _wrap_everywhere(module: Any, name: str, around: hooks.Around) -> None:
    """pickle and `from ... import` find a function in the module that defines it."""
    function = getattr(module, name, None)
    hooks.wrap(module, name, around)
    home = sys.modules.get(getattr(function, "__module__", ""))
    if function is not None and getattr(home, name, None) is function:
        setattr(home, name, getattr(module, name))


def _joining(init_process_group: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _announce_a_member(init_process_group, args, kwargs)
    Session.note_joining(True)
    try:
        return init_process_group(*args, **kwargs)
    finally:
        Session.note_joining(False)


@guarded
def _announce_a_member(init_process_group: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Without a launcher's variables, only the arguments give the rank."""
    given = dict(zip(inspect.signature(init_process_group).parameters, args, strict=False)) | kwargs
    rank, world_size = given.get("rank"), given.get("world_size")
    is_given = type(rank) is int and type(world_size) is int and 0 <= rank < world_size
    _default.announce({}, (rank, world_size) if is_given else None)


def begin() -> Loop | None:
    """Return the loop that counts now. The first call outside a trainer starts one."""
    if loop is None and hooks.state.listener is None and not _is_suspended:
        replace(Loop(Request(None, None, {})))
    elif _is_suspended:  # the trainer may report by itself
        brackets.start()
    return active()


def replace(new: Loop) -> None:
    global loop, _has_hook
    loop = new
    if not _has_hook:
        _has_hook = True
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(_after_step)


def suspend() -> Callable[[], None]:
    """Leave the counting to a trainer, until the result is called."""
    global _is_suspended
    was_suspended, _is_suspended, running = _is_suspended, True, active()
    if running:
        running.probe.stop()
        hooks.state.looks_for_autocast = False

    def resume() -> None:
        global _is_suspended
        _is_suspended = was_suspended
        if running:
            running.probe.start()
            hooks.state.looks_for_autocast = running.tracker is None

    return resume


def active() -> Loop | None:
    return loop if loop is not None and loop.is_active else None


def counts_given_work() -> bool:
    """Return whether the script has given `attach()` a function that counts its batches."""
    return loop is not None and loop.has_given_work


def _on_optimizer(create: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    create(*args, **kwargs)
    if not hooks.is_compiling():
        untraced(begin)


def _after_step(optimizer: Any, *_: Any) -> None:
    if hooks.is_compiling():  # torch's own optimizers have a graph break here anyway
        if not may_break_the_graph():
            return
        torch._dynamo.graph_break()
    if loop is not None:
        untraced(loop.on_optimizer_step, optimizer)


def _on_scaler_update(update: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
    result = update(scaler, *args, **kwargs)
    if loop is not None and not hooks.is_compiling() and getattr(scaler, "_enabled", False):
        untraced(loop.on_scaler_update)
    return result


def _begin_pause(name: str) -> End | None:
    found, session = active(), Session.reporting
    if tracker := frameworks.MEGATRON.counting or frameworks.TORCHTITAN.counting:
        is_timed = tracker.session.recorder.device_clock.is_on_its_thread
        return tracker.session.begin_pause(name) if is_timed else None
    if found is None and name == "data" and session and not session.owned_by_callback:
        is_timed = phases.state.is_on and session.recorder.device_clock.is_on_its_thread
        return session.begin_pause(name) if is_timed else None  # the script reports by itself
    if found is None or found.tracker is None or not found.probe.is_on_its_thread:
        return None  # a thread that prefetches or saves keeps nobody waiting
    return found.tracker.session.begin_pause(name)


def _in_a_pause(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if hooks.is_compiling() or (loop is None and not phases.state.is_on):
        return function(*args, **kwargs)
    end = untraced(_begin_pause, name)
    try:
        return function(*args, **kwargs)
    finally:
        if end is not None:
            untraced(end)


def waiting_for_data(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _in_a_pause("data", function, args, kwargs)


def begin_wait() -> End:
    """Begin a wait for data, and return the function that ends it."""
    end = None if hooks.is_compiling() else untraced(_begin_pause, "data")
    return lambda: untraced(end) if end else None


def saving(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _in_a_pause("checkpoint", function, args, kwargs)


def _saving_to_a_file(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch also pickles each tensor with `save`, into memory."""
    target = args[1] if len(args) > 1 else kwargs.get("f")
    if type(target).__name__ == "BytesIO":
        return save(*args, **kwargs)
    return saving(save, *args, **kwargs)


def _forget() -> None:
    """A loader's forked worker is no rank. A forked rank starts a loop of its own."""
    global loop
    loop, hooks.state.listener, hooks.state.is_inside = None, None, False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
