"""Finds the FLOPs of a live torch model from its config, adapters and checkpointing."""

import contextlib
import sys
from typing import Any

import torch

from perfd.flops import ConfigError, Model, from_config
from perfd.flops._lora import Lora
from perfd.integrations._freezing import frozen_parts
from perfd.integrations._guards import UncountableError
from perfd.integrations._torch.checkpointing import Checkpointing
from perfd.integrations._torch.model_checks import WRAPPER, check_against_config, language_of
from perfd.integrations._torch.precision import LEAST_SHARE, precision_of, size_of


def find_model(root: Any) -> Any:
    """Return the one transformers model that trains inside `root`, which may be that model."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())

    def outermost(module: Any) -> list[Any]:
        if isinstance(module, kind):
            return [module]
        return [found for child in module.children() for found in outermost(child)]

    models = list(dict.fromkeys(outermost(root)))
    training = [m for m in models if any(p.requires_grad for p in m.parameters())]
    if len(training or models) != 1:
        amount = "several models" if training else "no model"
        raise UncountableError(f"{type(root).__name__} trains {amount} of transformers")
    return (training or models)[0]


def _setting(root: Any, name: str) -> Any:
    try:
        return getattr(find_model(root).config, name, None)
    except UncountableError:  # costs_of gives the reason
        return None


def pad_id_of(root: Any) -> int | None:
    pad_id = _setting(root, "pad_token_id")
    return pad_id if isinstance(pad_id, int) else None


def is_encoder_decoder(root: Any) -> bool:
    return bool(_setting(root, "is_encoder_decoder"))


def costs_of(root: Any, attention: Any) -> Model:
    """Return the FLOPs of the model that trains inside `root`, or raise with the reason."""
    model = find_model(root)
    # The family and the kind of adapter come first: the later checks assume that perfd knows both.
    language = language_of(model)
    adapter, lora = _active_adapter(root)
    if lora is not None:
        Lora(lora)
    check_against_config(root, model, language, attention)

    named = model.named_parameters(remove_duplicate=False)
    checkpointing = Checkpointing(model)
    parameters = checkpointing.with_gradients(
        [(WRAPPER.sub("", name), each.requires_grad) for name, each in named]
    )
    options = {
        "lm_head": model.get_output_embeddings() is not None,
        **checkpointing.options(),
        **frozen_parts(parameters, has_lora=lora is not None),
    }
    if lora is not None:  # PEFT ignores a name in modules_to_save that matches nothing
        names = " ".join(name for name, _ in parameters)
        saved = [each for each in lora.modules_to_save or () if f"{each}.modules_to_save" in names]
        lora = {**lora.to_dict(), "modules_to_save": saved}
    try:
        return from_config(model.config, attention, lora=lora, **options)
    except ConfigError:
        if lora is None or not isinstance(lora["target_modules"], str):
            raise
    # An expression may be written for other names than perfd's. The adapters say what it matched.
    ending = f".lora_A.{adapter}.weight"
    adapted = {name.removesuffix(ending) for name, _ in parameters if name.endswith(ending)}
    lora = {**lora, "target_modules": adapted}
    return from_config(model.config, attention, lora=lora, **options)


def _active_adapter(root: Any) -> tuple[str, Any]:
    """Return the name and the config of PEFT's active adapter. The config is None without one."""
    modules = list(root.modules())
    configs = next(filter(None, (getattr(each, "peft_config", None) for each in modules)), None)
    # PEFT's models and layers have a list. A model that has only a config has been merged.
    actives = (getattr(each, "active_adapters", None) for each in modules) if configs else ()
    names = next((each for each in actives if isinstance(each, list)), None)
    if configs is None or names is None:
        return "", None
    if len(names) != 1:
        raise UncountableError(f"{len(names)} adapters are active")
    return names[0], configs[names[0]]


def hardware_of(model: Any, device: Any, autocast: str | None) -> dict[str, Any]:
    """Return `init`'s arguments for where a model trains. `autocast` is the mixed precision."""
    if device.type == "cpu":
        found: dict[str, Any] = {"device_name": "cpu"}
    else:  # a device map spreads one process over several
        places = {each.device for each in model.parameters() if each.device.type == device.type}
        found = {"devices": len(places) or 1}
    try:
        precision = precision_of(_without_a_teacher(model), autocast)
    except UncountableError:  # why_no_peak_fits gives the reason
        precision = None
    if precision == "fp32" and device.type == "cuda" and _uses_tf32(model, device):
        precision = "tf32"
    return {**found, "precision": precision}


def why_no_peak_fits(model: Any) -> str | None:
    """Return the reason if the model's precision is unknown. The daemon would take bf16."""
    try:
        precision_of(_without_a_teacher(model), None)
    except UncountableError as error:
        return str(error)
    return None


def _without_a_teacher(root: Any) -> Any:
    with contextlib.suppress(UncountableError):
        return find_model(root)
    return root


def _uses_tf32(model: Any, device: Any) -> bool:
    """By default, cuDNN runs convolutions and RNNs in TF32, and cuBLAS runs matmuls in fp32."""
    if _allows_tf32(torch.backends.cuda.matmul):
        return True
    kinds = (torch.nn.modules.conv._ConvNd, torch.nn.RNNBase)
    layers = [each for each in model.modules() if isinstance(each, kinds)]
    size = sum(size_of(weight) for each in layers for weight in each.parameters())
    return (
        size > LEAST_SHARE * sum(map(size_of, model.parameters()))
        and _allows_tf32(getattr(torch.backends.cudnn, "conv", torch.backends.cudnn))
        and not torch.version.hip
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def _allows_tf32(settings: Any) -> bool:
    if (newer := getattr(settings, "fp32_precision", "none")) != "none":  # the two may not be mixed
        return bool(newer == "tf32")
    return bool(getattr(settings, "allow_tf32", False))
