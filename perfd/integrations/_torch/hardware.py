"""Finds the device and the precision of a plain loop, from what its first step has run."""

from typing import Any

import torch

from perfd.integrations._torch import hooks
from perfd.integrations._torch.models import hardware_of
from perfd.integrations._torch.precision import fastest_of, name_of
from perfd.integrations._torch.probe import Probe


def hardware_in_use(probe: Probe, autocast: str | None) -> dict[str, Any]:
    """Return arguments for `init`. `autocast` is the mixed precision, if a library has said it."""
    subjects = [each for each in probe.subjects.all() if each.module() is not None]
    # A table's look-up is no matmul, so it does not show the precision.
    main = max(subjects, key=lambda s: (s.has_trained, not s.is_table, s.size), default=None)
    if main is None:
        return {}
    seen = fastest_of(probe.meter.by_dtype)
    model = main.module()
    if not isinstance(model, torch.nn.Module):  # a compiled function's graph
        model = torch.nn.ParameterList(main.weights())
    if (weight := next(model.parameters(), None)) is None:
        return {"precision": seen}
    mixed = autocast or seen or _of_fsdp(model) or name_of(hooks.state.autocast)
    if mixed == "fp32" and not main.is_table:  # the weights decide
        mixed = None
    found = hardware_of(model, _device_of(model, weight), mixed)
    if main.is_threaded:
        found["devices"] = len(model.device_ids)
    return found


def _device_of(model: Any, weight: Any) -> Any:
    """FSDP and DeepSpeed may keep all weights on the CPU between their uses."""
    devices = (each.device for each in model.parameters() if each.device.type != "cpu")
    is_offloaded = torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 0
    return next(devices, torch.device("cuda") if is_offloaded else weight.device)


def _of_fsdp(model: Any) -> str | None:
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            policy = module._get_fsdp_state()._mp_policy
        else:
            policy = vars(module).get("mixed_precision")
        if name := name_of(getattr(policy, "param_dtype", None)):
            return name
    return None
