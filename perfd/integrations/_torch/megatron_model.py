"""Finds the FLOPs and the precision of a live Megatron model, from one rank's part of it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from perfd.flops import Model, _megatron, from_config
from perfd.flops._config import Config
from perfd.flops._shapes import linears
from perfd.integrations._guards import UncountableError
from perfd.integrations._torch.models import hardware_of
from perfd.integrations._torch.precision import LEAST_SHARE, name_of

_LANGUAGE_MODELS = {"GPTModel", "HybridModel", "MambaModel"}
# PEFT's adapters, which ms-swift uses, and those of Bridge and NeMo.
_ADAPTER = re.compile(r"\.(lora_[AB]|adapter|linear_in|linear_out)\.")
_ONE_EXPERT = re.compile(r"local_experts\.\d+\.")
_TOLERANCE = 0.02  # for weights that no formula has, such as a gate's


def unwrapped(chunk: Any) -> Any:
    """Return the model inside the wrappers for DDP and for 16-bit floats."""
    while isinstance(inner := getattr(chunk, "module", None), torch.nn.Module):
        chunk = inner
    return chunk


def language_model_of(chunk: Any) -> Any:
    """NeMo's wrapper is also named GPTModel, so the class must be megatron-core's."""
    for module in chunk.modules():
        for kind in type(module).__mro__:
            if kind.__name__ in _LANGUAGE_MODELS and kind.__module__.startswith("megatron.core."):
                return module
    return None


def hardware_in_use(chunk: Any) -> dict[str, Any]:
    """Return `init`'s arguments for the device and the precision."""
    config = unwrapped(chunk).config
    named = (name for name in ("fp4", "fp8", "bf16", "fp16") if getattr(config, name, None))
    mixed = next(named, name_of(config.autocast_dtype) if config.enable_autocast else None)
    weight = next(chunk.parameters(), None)  # a stage may have no layer
    found = hardware_of(chunk, torch.device("cuda") if weight is None else weight.device, mixed)
    return found | {"precision": mixed or found["precision"]}


def costs_of(chunks: Sequence[Any], attention: Any, tensor: int) -> Model:
    """Return the FLOPs of the whole model, or raise with the reason. `tensor` is its degree."""
    models = [language_model_of(chunk) for chunk in chunks]
    model, outer = models[0], unwrapped(chunks[0])
    if hasattr(outer, "language_model") and not getattr(model.config, "language_model_only", False):
        raise UncountableError(f"{type(outer).__name__} has more than a language model")
    values = vars(model.config) | {"padded_vocab_size": model.vocab_size}
    for key in ("hybrid_layer_pattern", "hybrid_override_pattern"):
        values[key] = getattr(model, key, None)
    has_head = values.get("task_type") in (None, "causal_lm")  # ms-swift also trains classifiers
    layers = [layer for each in models for layer in each.decoder.layers]
    if not layers and not all(each.requires_grad for each in model.parameters()):
        raise UncountableError(
            "this pipeline stage has frozen weights, and no layer that shows why"
        )
    costs = from_config(values, attention, lora=_lora_of(layers), lm_head=has_head)
    _check_sizes(values, layers, tensor)
    heads = (getattr(each, "output_layer", None) for each in models) if has_head else ()
    for head in filter(None, heads):
        _check_head(head, model.vocab_size, next(_weights(layers), None))
    return costs


def _weights(layers: Sequence[Any]) -> Iterator[Any]:
    """Yield the matrices of these layers, without their adapters."""
    for layer in layers:
        for name, weight in layer.named_parameters():
            if weight.ndim > 1 and not _ADAPTER.search(name):
                yield weight


def _lora_of(layers: Sequence[Any]) -> dict[str, Any] | None:
    """Return a LoRA config for the adapters of these layers. Other stages have the same kinds."""
    ranks: dict[str, int] = {}
    for layer in layers:
        for name, module in layer.named_modules():
            if _ADAPTER.search(f".{name}.") is None and (rank := _rank_of(module)):
                ranks[_ONE_EXPERT.sub("", name)] = rank
    sizes: Counter[bool] = Counter()
    for weight in _weights(layers):
        sizes[weight.requires_grad] += weight.numel()
    if sizes[bool(ranks)] > LEAST_SHARE * sizes.total():
        kind = "trains other weights in addition to its adapters" if ranks else "has frozen weights"
        raise UncountableError(f"the model {kind}")
    if not ranks:
        return None
    patterns = {re.escape(name): rank for name, rank in ranks.items()}
    return {"r": max(ranks.values()), "target_modules": list(ranks), "rank_pattern": patterns}


def _rank_of(module: Any) -> int | None:
    if hasattr(module, "lora_A"):
        return max(module.r.values(), default=None)
    adapter = getattr(module, "adapter", module)
    return getattr(adapter, "dim", None) if hasattr(adapter, "linear_in") else None


def _check_sizes(values: dict[str, Any], layers: Sequence[Any], tensor: int) -> None:
    """Raise if the layers have other weights than the config says, as with a custom layer spec.

    A rank holds all of a matrix, or its tensor-parallel part. It holds only some of the experts.
    """
    config = _megatron.load(Config(values, "Megatron's config"))
    if config is None or config.size("gtp_weight_remat_size", 1) > 1:
        return
    numbers, held = set(), 0
    for layer in layers:
        numbers.add(getattr(layer, "layer_number", 0) - 1)
        for name, weight in layer.named_parameters():
            if hasattr(weight, "device_mesh") or hasattr(weight, "__fsdp_param__"):
                return  # FSDP has divided them further
            if weight.ndim > 1 and not _ADAPTER.search(name) and ".experts." not in name:
                held += weight.numel()
    expected = sum(
        linear.inputs * linear.outputs
        for linear, number in linears(_megatron.language(config).layers)
        if number in numbers and ".experts." not in linear.name
    )
    fits = held * (1 - _TOLERANCE) <= expected <= held * tensor * (1 + _TOLERANCE)
    if not fits and -1 not in numbers:
        raise UncountableError("the weights of the model's layers do not match its config")


def _check_head(head: Any, vocabulary: int, of_a_layer: Any) -> None:
    if getattr(head, "output_size", getattr(head, "out_features", vocabulary)) != vocabulary:
        raise UncountableError("the size of the model's head does not match its vocabulary")
    weight = getattr(head, "weight", None)  # a tied head has none
    if len({each.requires_grad for each in (weight, of_a_layer) if each is not None}) > 1:
        raise UncountableError("either the model's head or its layers are frozen, but not both")
