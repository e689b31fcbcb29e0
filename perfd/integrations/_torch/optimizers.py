"""Times each optimizer's `step()`, without the closure that it calls.

The optimizer gets a wrapper around its closure. It gets none under torch.compile, or if the closure
is an object of the script's own class. The closure's code outside the passes then counts as
`optimizer`.
"""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch

from perfd.client._session import End
from perfd.integrations._torch import hooks, phases
from perfd.integrations._torch.untraced import is_under_the_compiler, may_break_the_graph, untraced

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# An object of another class may have methods that the optimizer uses, so it is left alone.
_PLAIN_CLOSURES = (FunctionType, MethodType, functools.partial)

_steps: list[End | None] = []  # one optimizer's step may call another's


def watch_optimizers() -> None:
    hooks.skip_frames(_before_step, _after_step, _outside_the_step, is_under_the_compiler)
    module = sys.modules["torch.optim.optimizer"]
    module.register_optimizer_step_pre_hook(_before_step)
    module.register_optimizer_step_post_hook(_after_step)


def _before_step(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    if hooks.is_compiling():  # torch's own optimizers have a graph break here anyway
        if not may_break_the_graph():
            return None
        torch._dynamo.graph_break()
    _steps.append(untraced(phases.enter, "optimizer"))
    # A compiled step would see another closure after the first report, and compile again.
    if _steps[-1] is None or (len(args) < 2 and not kwargs) or is_under_the_compiler():
        return None
    arguments: Arguments | None = untraced(_with_a_timed_closure, args, kwargs)
    return arguments


def _with_a_timed_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if type(closure) not in _PLAIN_CLOSURES:
        return None
    timed = hooks.wrapping(closure, _outside_the_step)
    return (
        ((args[0], timed, *args[2:]), kwargs) if args[1:] else (args, kwargs | {"closure": timed})
    )


def _outside_the_step(closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if hooks.is_compiling() or not _steps or (end_phase := _steps[-1]) is None:
        return closure(*args, **kwargs)
    untraced(end_phase)
    _steps[-1] = None
    result = closure(*args, **kwargs)
    _steps[-1:] = [untraced(phases.enter, "optimizer")]
    return result


def _after_step(*_: Any) -> None:
    if hooks.is_compiling():
        if not may_break_the_graph():
            return
        torch._dynamo.graph_break()
    if _steps and (end_phase := _steps.pop()):
        untraced(end_phase)
