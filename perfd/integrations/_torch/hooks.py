"""Wraps the places in torch at which training shows, and tells one listener about them.

It also times the forward and the backward pass, which needs no listener.

Modules get no hooks, which torch.compile, TorchScript and pickle would see. `Module.__call__` is
wrapped instead. No wrapper is ever removed, because torch.compile would then compile again.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch

from perfd.client._default import current_log
from perfd.integrations._torch import phases
from perfd.integrations._torch.graphs import Graph
from perfd.integrations._torch.measuring import has_compiled_autograd
from perfd.integrations._torch.operators import active_counter, uncounted
from perfd.integrations._torch.untraced import untraced

Around = Callable[..., Any]  # takes the function, and its arguments

is_compiling = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
_Module = torch.nn.Module
_RAISED = object()
_is_tracing, _dispatch_mode = torch._C._is_tracing, torch._C._get_dispatch_mode
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_skipped: set[Any] = set()  # code that waits for the import of torch.compile


class Listener(Protocol):
    """Each `begin` returns the function to call with the result, or None to be left out."""

    def begin_call(self, module: Any, args: Any, kwargs: Any) -> Callable[..., None] | None: ...
    def begin_backward(self, *args: Any, **kwargs: Any) -> Callable[..., None] | None: ...
    def begin_inner_backward(self, *args: Any, **kwargs: Any) -> Callable[..., None] | None: ...
    def begin_inner_graph(self, graph: Graph, args: Any) -> Callable[..., None] | None: ...


class _State:
    listener: Listener | None = None
    is_inside = False  # a module's call or a backward pass, on any thread
    module_call: Any = None  # torch's own
    has_prepared = False
    on_first_backward: Callable[[], object] | None = None  # it may set a listener
    looks_for_autocast = False
    autocast: Any = None  # the dtype in which a module has run


state = _State()


def skip_frames(*functions: Any) -> None:
    """Keep torch.compile from compiling these functions. It still compiles what they call."""
    _skipped.update(function.__code__ for function in functions)
    if state.has_prepared:
        while _skipped:
            sys.modules["torch._dynamo.eval_frame"].skip_code(_skipped.pop())


def is_recording() -> bool:
    """Return whether this call is traced, or captured in a CUDA graph. It then does no work."""
    is_captured = torch.cuda._initialized and torch.cuda.is_current_stream_capturing()
    return bool(is_captured or _is_tracing() or _dispatch_mode(_FAKE))


def is_compiled_in_place(module: Any) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None


def is_compiled(module: Any) -> bool:
    return "_orig_mod" in module._modules or is_compiled_in_place(module)


def _call_module(call: Any, module: Any, args: Any, kwargs: Any) -> Any:
    listener = state.listener
    if state.looks_for_autocast and torch._C._is_any_autocast_enabled():
        untraced(_note_autocast)
    if state.is_inside:
        return call(*args, **kwargs)
    end, end_phase, output = None, None, _RAISED
    try:
        if listener is not None:
            end = untraced(listener.begin_call, module, args, kwargs)
        if name := "forward" if torch.is_grad_enabled() else phases.state.without_gradients:
            end_phase = untraced(phases.enter, name)
        if end is not None or (end_phase is not None and listener is None):
            state.is_inside = True
        output = call(*args, **kwargs)
        return output
    finally:
        if end is not None or (end_phase is not None and listener is None):
            state.is_inside = False
        if end_phase is not None:
            untraced(end_phase)
        if end is not None:
            untraced(end, None if output is _RAISED else output, output is not _RAISED)


def _note_autocast() -> None:
    if not torch.is_grad_enabled():
        return
    if not hasattr(torch, "get_autocast_dtype"):  # before torch 2.4
        is_gpu = torch.is_autocast_enabled()
        state.autocast = (
            torch.get_autocast_gpu_dtype() if is_gpu else torch.get_autocast_cpu_dtype()
        )
        return
    for device in ("cuda", "xpu", "cpu"):
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != torch.float32:
            state.autocast = torch.get_autocast_dtype(device)


def watch_modules() -> None:
    if state.module_call is not None:
        return
    prepare()
    state.module_call = call = _Module.__call__

    @functools.wraps(call)
    def watched(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (state.is_inside and not state.looks_for_autocast):
            return call(self, *args, **kwargs)
        return _call_module(call.__get__(self), self, args, kwargs)

    skip_frames(watched)
    _Module.__call__ = watched
    # torch.compile goes straight to `forward` only if `__call__` is the one that it knows.
    for name in ("utils", "variables.nn_module"):
        module = importlib.import_module(f"torch._dynamo.{name}")
        if getattr(module, "unpatched_nn_module_call", None) is call:
            vars(module)["unpatched_nn_module_call"] = watched


def prepare(_: object = None) -> None:
    """Get ready for torch.compile. A graph that was compiled before this cannot be counted."""
    if state.has_prepared:
        return
    importlib.import_module("torch._dynamo")  # every optimizer imports it too
    state.has_prepared = True
    skip_frames(untraced, _call_module, _run_backward, _run_graph, wrapping(None, _run_graph))
    graphs = importlib.import_module("torch._dynamo.output_graph")
    wrap(graphs.OutputGraph, "call_user_compiler", _compile)
    wrap(importlib.import_module("torch._dynamo.convert_frame"), "_compile", _without_counters)


def _without_counters(function: Any, *args: Any, **kwargs: Any) -> Any:
    with uncounted():
        return function(*args, **kwargs)


def wrapping(function: Any, around: Around) -> Any:
    """Return a function that looks like this one, and calls `around(function, ...)`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(function, *args, **kwargs)

    wrapper.perfd_around = around  # type: ignore[attr-defined]
    return wrapper


def wrap(owner: Any, name: str, around: Around) -> None:
    """Have `around(function, *args, **kwargs)` called in a function's place, for good."""
    function = getattr(owner, name, None)
    if function is not None and getattr(function, "perfd_around", None) is not around:
        setattr(owner, name, wrapping(function, around))


def watch_backward_passes() -> None:
    """torch has one private function behind `backward` and `grad` since 2.3."""
    is_newer = hasattr(torch.autograd, "_engine_run_backward")
    wrap(torch.autograd, "_engine_run_backward" if is_newer else "backward", _run_backward)


def _run_backward(run: Any, *args: Any, **kwargs: Any) -> Any:
    if is_compiling():
        return run(*args, **kwargs)
    if state.listener is None and state.on_first_backward:
        untraced(state.on_first_backward)
    listener, was_inside = state.listener, state.is_inside
    end, leave, has_returned = None, None, False
    try:
        if listener is not None:
            begin = listener.begin_inner_backward if was_inside else listener.begin_backward
            if (end := untraced(begin, *args, **kwargs)) is not None:
                state.is_inside = True
        leave = untraced(_time_backward, args[0] if args else None)
        result = run(*args, **kwargs)
        has_returned = True
        return result
    finally:
        if end is not None:
            state.is_inside = was_inside
        if leave is not None:
            untraced(leave)
        if end is not None:
            untraced(end, has_returned)


def _time_backward(tensors: Any) -> Callable[[], None]:
    """Begin the phase of a backward pass, and return the function that ends it.

    DDP waits for its all-reduces in a callback, which autograd runs after the last node. The first
    node queues a callback ahead of that one. From there to the end, the pass only waits.
    """
    ends = [phases.enter("backward")]  # None inside another one, as in reentrant checkpointing
    first = tensors[0] if isinstance(tensors, tuple | list) and tensors else tensors
    node, hook = getattr(first, "grad_fn", None), None

    def begin_waiting() -> None:
        ends.append(untraced(phases.enter, "communication"))

    def queue(_: Any) -> None:
        untraced(torch.autograd.Variable._execution_engine.queue_callback, begin_waiting)

    def leave() -> None:
        if hook is not None:
            hook.remove()
        if outermost := next(filter(None, ends), None):
            outermost()

    is_watched = phases.state.has_ddp and not has_compiled_autograd()
    if is_watched and node is not None and phases.times_a_wait_on():
        with current_log().guard("timing DDP's wait"):
            skip_frames(begin_waiting, queue)
            hook = node.register_prehook(queue)
    return leave


def _compile(call_compiler: Any, output: Any, module: Any, inputs: Any) -> Any:
    """Keep each graph that trains, to count it when it runs. Other graphs stay untouched."""
    compiled = call_compiler(output, module, inputs)
    is_saved = getattr(output, "export", False) or getattr(output, "package", None) is not None
    if is_saved or not any(getattr(each, "requires_grad", False) for each in inputs):
        return compiled
    return functools.partial(_run_graph, Graph(module), compiled)


def _run_graph(graph: Graph, compiled: Any, *args: Any) -> Any:
    if not state.is_inside and torch._C._len_torch_dispatch_stack() == 0:
        # A compiled function calls the model, so this is the outermost call that can be seen.
        return _call_module(functools.partial(_run_graph_inside, graph, compiled), graph, args, {})
    return _run_graph_inside(graph, compiled, *args)


def _run_graph_inside(graph: Graph, compiled: Any, *args: Any) -> Any:
    end = None
    try:
        if state.listener and active_counter():
            end = untraced(state.listener.begin_inner_graph, graph, args)
        return compiled(*args)
    finally:
        if end is not None:
            untraced(end)
