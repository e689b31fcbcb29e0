"""Wraps the places at which a compilation or a wait for other ranks begins and ends.

`hooks` has the passes. A place that this torch lacks costs only its phase.

These waits are the phase `communication`:
- DDP: from the last gradient to the end of `backward()`, and the broadcast of buffers.
- FSDP1, FSDP2 and ZeRO: on a GPU, the time for which the step's stream waits for their streams. On
  a CPU, their collectives.
- torch.distributed and DTensor: a blocking collective, or `wait()` on an asynchronous one.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from perfd.client._default import current_log
from perfd.client._session import End, Session
from perfd.integrations._torch import hooks, optimizers, phases
from perfd.integrations._torch.untraced import untraced

# Every collective of torch.distributed calls one of these. Its functions stay as they are, because
# scripts import them by name, and torch.compile knows them by identity.
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "monitored_barrier"),
    *("allgather", "_allgather_base", "allgather_coalesced", "allgather_into_tensor_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced", "all_to_all_single"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("alltoall", "alltoall_base", "gather", "scatter", "_end_coalescing"),
)
# These libraries run collectives on streams of their own, and then make the step's stream wait.
_COMMUNICATORS = ("torch.distributed.", "deepspeed.")
_DEVICES = ("cuda", "xpu")  # whose streams really wait
# This module waits for its own sends and receives, when they run beside the compute.
_MEGATRONS_SCHEDULES = "megatron.core.pipeline_parallel.schedules"

_has_started = False
_compilations: list[End | None] = []
_work_between_stages = 0  # the id of the latest collective's Work, if that collective spans stages


def start() -> None:
    """Time the phases of whichever run reports, from now on."""
    global _has_started
    phases.state.is_on = phases.is_wanted()
    if _has_started or not phases.state.is_on:
        return
    _has_started = True
    hooks.watch_backward_passes()
    hooks.watch_modules()
    hooks.skip_frames(_begin_compiling, _end_compiling, _inside)
    hooks.skip_frames(_Method.__get__, _in_a_collective, _in_a_stream_wait, _with_ddp)
    hooks.skip_frames(_in_a_groups_collective, _in_a_wait_for_work)
    for watch in (
        optimizers.watch_optimizers,
        _watch_compiler,
        _watch_collectives,
        _watch_ddp,
        _watch_streams,
    ):
        with current_log().guard(f"timing a phase with {watch.__name__}()"):
            watch()


def _inside(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    end_phase = None
    try:
        if not hooks.is_compiling():
            end_phase = untraced(phases.enter, name)
        return function(*args, **kwargs)
    finally:
        if end_phase is not None:
            untraced(end_phase)


optimizing = functools.partial(_inside, "optimizer")
in_a_bubble = functools.partial(_inside, "bubble")
in_the_forward_pass = functools.partial(_inside, "forward")
in_the_backward_pass = functools.partial(_inside, "backward")


def _watch_compiler() -> None:
    """The handler's own callbacks would be lost at `torch.compiler.reset()`."""
    handler = sys.modules["torch._dynamo.callback"].CompilationCallbackHandler
    hooks.wrap(handler, "run_start_callbacks", _begin_compiling)
    hooks.wrap(handler, "run_end_callbacks", _end_compiling)


def _begin_compiling(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _compilations.append(untraced(phases.enter, "compile"))
    return run(*args, **kwargs)


def _end_compiling(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _compilations and (end_phase := _compilations.pop()):
        untraced(end_phase)
    return run(*args, **kwargs)


class _Method:
    """Wraps a method of one of torch's C++ classes, for the instances of exactly that class.

    pybind11 would take a plain wrapper for an override in a Python subclass, and call it for ever.
    """

    def __init__(self, kind: type, method: Any, around: hooks.Around) -> None:
        self._kind, self._method = kind, method
        # A real function with the method's names: DeepSpeed reads them.
        self._wrapper = hooks.wrapping(method.__get__(None, kind), around)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        chosen = self._wrapper if type(instance) is self._kind else self._method
        return chosen.__get__(instance, owner)


def _wrap_methods(kind_name: str, names: tuple[str, ...], around: hooks.Around) -> None:
    kind: Any = getattr(torch.distributed, kind_name, None)
    for name in names if kind else ():
        if hasattr(method := vars(kind).get(name), "__get__"):
            setattr(kind, name, _Method(kind, method, around))


def _watch_collectives() -> None:
    _wrap_methods("ProcessGroup", _COLLECTIVES, _in_a_groups_collective)
    _wrap_methods("Work", ("wait",), _in_a_wait_for_work)
    functional = sys.modules.get("torch.distributed._functional_collectives")  # DTensor's
    hooks.wrap(functional, "wait_tensor", _in_a_collective)


def _in_a_collective(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    end_phase = None
    try:
        session = None if hooks.is_compiling() else Session.reporting
        if session and session.recorder.phases.times_a_wait:
            end_phase = untraced(phases.begin_waiting)
        return function(*args, **kwargs)
    finally:
        if end_phase is not None:
            untraced(end_phase)


def _in_a_groups_collective(
    function: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """A collective of several stages is a part of the bubble.

    The last stage ends its passes first. It then waits for the others in such a collective, as in
    that for the gradient's norm.
    """
    global _work_between_stages
    is_in_a_pipeline = not hooks.is_compiling() and phases.state.other_stages
    if is_in_a_pipeline and untraced(phases.state.spans_stages, group):
        work = in_a_bubble(function, group, *args, **kwargs)
        _work_between_stages = id(work)
        return work
    if is_in_a_pipeline:
        _work_between_stages = 0
    return _in_a_collective(function, group, *args, **kwargs)


def _in_a_wait_for_work(wait: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not hooks.is_compiling() and phases.state.other_stages:
        caller = sys._getframe(1).f_back  # that of the wrapper
        is_megatrons = caller and caller.f_globals.get("__name__") == _MEGATRONS_SCHEDULES
        if is_megatrons or id(work) == _work_between_stages:
            return in_a_bubble(wait, work, *args, **kwargs)
    return _in_a_collective(wait, work, *args, **kwargs)


def _watch_ddp() -> None:
    """DDP calls its collectives from C++. `hooks` times its wait at the end of a backward pass."""
    _wrap_methods("Reducer", ("prepare_for_backward",), _with_ddp)
    _wrap_methods("Reducer", ("_rebuild_buckets",), _in_a_collective)
    hooks.wrap(torch.distributed, "_broadcast_coalesced", _in_a_collective)  # of its buffers


def _with_ddp(prepare: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not phases.state.has_ddp:
        phases.state.has_ddp = untraced(torch.distributed.get_world_size) != 1
    return prepare(*args, **kwargs)


def _watch_streams() -> None:
    for name in _DEVICES:
        stream = getattr(getattr(torch, name, None), "Stream", None)
        for method in ("wait_event", "wait_stream"):
            hooks.wrap(stream, method, _in_a_stream_wait)


def _in_a_stream_wait(wait: Callable[..., Any], stream: Any, /, *args: Any, **kwargs: Any) -> Any:
    end_phase = None
    try:
        session = None if hooks.is_compiling() else Session.reporting
        if session and session.recorder.phases.times_a_wait:
            caller = sys._getframe(1).f_back  # that of the wrapper
            if str(caller and caller.f_globals.get("__name__")).startswith(_COMMUNICATORS):
                end_phase = untraced(phases.begin_waiting, stream)
        return wait(stream, *args, **kwargs)
    finally:
        if end_phase is not None:
            untraced(end_phase)
