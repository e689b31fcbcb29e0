"""Gives the parts of a TRL trainer's step their names.

They are `generation`, `reward`, `reference` (also the old policy, or a teacher) and `weight_sync`
(sending the weights to vLLM).
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from perfd.integrations._torch import phases
from perfd.integrations._tracking import Tracker

# Each phase, and the methods that run it in TRL's trainers and versions.
_METHODS = {
    "generation": ("_generate", "_generate_vllm"),
    "reward": ("_calculate_rewards", "_calculate_rewards_from_functions"),
    "weight_sync": ("_move_model_to_vllm",),
}


def name_phases(trainer: Any, tracker: Tracker) -> None:
    """Do nothing unless the trainer is one of TRL's, or is built on one."""
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        return
    for name, methods in _METHODS.items():
        for method in methods:
            if not inspect.iscoroutinefunction(getattr(trainer, method, None)):
                tracker.patches.wrap(trainer, method, tracker.in_phase(name))
    engine = getattr(trainer, "vllm_generation", None)
    tracker.patches.wrap(engine, "sync_weights", tracker.in_phase("weight_sync"))
    # A model that runs without gradients in these is the reference, the old policy or a teacher.
    for method in ("_get_per_token_logps_and_entropies", "_get_last_hidden_state"):
        tracker.patches.wrap(trainer, method, partial(_scoring, tracker))
    tracker.patches.wrap(trainer, "compute_loss", _computing_the_loss)


def _scoring(tracker: Tracker, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled():
        return method(*args, **kwargs)
    return tracker.in_phase("reference")(method, *args, **kwargs)


def _computing_the_loss(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """DPO and KTO call their reference model here, with no method of its own."""
    earlier = phases.state.without_gradients
    try:
        phases.state.without_gradients = "reference"
        return method(*args, **kwargs)
    finally:
        phases.state.without_gradients = earlier
