"""Counts any PyTorch loop, also with Accelerate or DeepSpeed. `perfd run` does it automatically.

perfd.integrations.torch.attach()    # before the loop, and before torch.compile's first call
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from perfd.client import _default
from perfd.client._session import timed
from perfd.integrations._auto import prepare_torch
from perfd.integrations._counting import WorkOf
from perfd.integrations._guards import Patches
from perfd.integrations._torch import brackets, hooks, watching
from perfd.integrations._torch.libraries import learn_from
from perfd.integrations._torch.loop import Loop, key_of
from perfd.integrations._torch.untraced import untraced
from perfd.integrations._tracking import Request

__all__ = ["attach"]


def attach(
    model: Any = None,
    optimizer: Any = None,
    loader: Any = None,
    *,
    work: WorkOf | None = None,
    **init_options: Any,
) -> None:
    """Count the training loop that follows, and report it to the daemon.

    Call it before a compiled model first runs. With Megatron, call it before
    `get_forward_backward_func()`. With torchtitan, call it before you make the trainer.
    Each call starts a new run, whose first step is in the totals but in no rate.

    Args:
        model: The model. Without it, perfd finds the modules that train. Pass it if you have
            already made a DeepSpeed engine, or if you pass `work` and the script calls several
            modules.
        optimizer: The optimizer whose `step()` ends a step. It may be any object with that method.
            Without it, perfd watches all of torch's optimizers.
        loader: A loader whose waits perfd should time. Every DataLoader is timed even without this.
        work: A function from the model's input to a dict of `report`'s arguments, for a model
            that perfd cannot count.
        init_options: The arguments of `perfd.client.init`.

    Raises:
        TypeError, ValueError: An argument is wrong. Nothing raises after that.
    """
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"perfd: model must be a torch.nn.Module, not {type(model).__name__}")
    if optimizer is not None and not callable(getattr(optimizer, "step", None)):
        raise TypeError(
            f"perfd: optimizer must have a step() method, but {type(optimizer).__name__} has none"
        )
    request = Request(init_options.pop("run", None), work, init_options)
    with _default.current_log().guard("attach()"):
        prepare_torch(sys.modules)
        if watching.loop is not None:
            watching.loop.end()
        if request.options:  # they also apply to the script's own reports
            _default.init_for_script(request.options)
        watching.replace(loop := Loop(request, model, was_asked_for=True))
        learn_from(model)
        if optimizer is not None:
            loop.only_optimizer = key_of(optimizer)
            if not isinstance(optimizer, torch.optim.Optimizer):
                Patches().wrap(optimizer, "step", _stepping(loop, optimizer))
        if loader is not None:
            _time_waits(loader)


def _stepping(loop: Loop, optimizer: Any) -> Callable[..., Any]:
    def around(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = brackets.optimizing(step, *args, **kwargs)
        if loop.probe.has_backward:  # or an optimizer of torch's inside it has ended the step
            untraced(loop.on_optimizer_step, optimizer)
        return result

    return around


def _time_waits(loader: Any) -> None:
    """Time the loader's class, since the loop holds the loader itself."""
    kind = type(loader)
    if isinstance(loader, torch.utils.data.DataLoader | list | tuple | range):
        return
    if inspect.isfunction(getattr(kind, "__next__", None)):
        hooks.wrap(kind, "__next__", watching.waiting_for_data)
    elif inspect.isfunction(getattr(kind, "__iter__", None)):
        hooks.wrap(kind, "__iter__", _timed_iterator)
    else:
        _default.current_log().warn(
            "loader",
            f"attach() cannot time a {kind.__name__}. Loop over perfd.client.timed(loader) instead",
        )


def _timed_iterator(iterate: Callable[..., Any], loader: Any) -> Any:
    return timed(watching.waiting_for_data(iterate, loader), watching.begin_wait)
