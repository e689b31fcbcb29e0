"""Gives the parts of a TRL trainer's step their names."""

import inspect
from collections.abc import Callable
from typing import Any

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
    # DPO, KTO and distillation call their second model in the middle of the loss.
    for method in ("_get_per_token_logps_and_entropies", "compute_loss"):
        tracker.patches.wrap(trainer, method, _scoring)


def _scoring(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A model that runs here without gradients is the reference, the old policy or a teacher."""
    earlier = phases.state.without_gradients
    try:
        phases.state.without_gradients = "reference"
        return method(*args, **kwargs)
    finally:
        phases.state.without_gradients = earlier
