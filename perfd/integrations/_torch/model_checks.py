"""Checks that a live torch model is the one that its config describes.

If it is not, the probe counts the FLOPs in place of the formula.
"""

import re
from typing import Any

import torch

from perfd.flops import _families
from perfd.flops._lora import Lora
from perfd.flops._shapes import Language, linears
from perfd.integrations._freezing import LAYER, TOWER, part_of
from perfd.integrations._guards import UncountableError
from perfd.integrations._torch.precision import features_of, is_quantised, packed_size, size_of

WRAPPER = re.compile(r"(_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)\.")
_PEFT_WRAPPER = re.compile(r"(base_layer|original_module|modules_to_save\.[^.]+)\.")
# Not compared: adapters, and experts and routers, whose names change with transformers' version.
_UNLIKE = re.compile(r"lora_|expert|router|\.gate\.$")
_ROOT = re.compile(r"^((model|language_model)\.)+")
# Their code comes with each checkpoint, and may name or run its modules in another way.
_UNCHECKED = ("chatglm", "internlm2", "mimo")
_MOST_EXTRA_RATIO = 0.05  # of the model's size, for weights that its config lacks: mostly heads


def language_of(model: Any) -> Language:
    """Return the shape of the model's language model. Raise if its config has no formula."""
    if (model_type := getattr(model.config, "model_type", None)) in _UNCHECKED:
        raise UncountableError(f"perfd cannot check its formula against the code of {model_type}")
    return _families.read(_families.load(model.config))[1]


def check_against_config(root: Any, model: Any, language: Language, attention: str) -> None:
    """Raise if `model`, which trains inside `root`, does other work than `language` says."""
    modules = {WRAPPER.sub("", f"{name}."): module for name, module in model.named_modules()}
    size = sum(
        packed_size(module)
        if is_quantised(module)
        else sum(map(size_of, module.parameters(recurse=False)))
        for module in model.modules()
    )
    _check_what_is_outside(root, model, size)
    layers = {part for name in modules if isinstance(part := part_of(name), int)}
    if layers and len(layers) != len(language.layers):
        raise UncountableError(
            f"the model has {len(layers)} layers, and its config says {len(language.layers)}"
        )
    # Some versions of transformers change a layer's features under tensor parallelism.
    _check_linears(modules, language, size, is_split=bool(getattr(model, "_tp_size", None)))
    _check_adapters_on_experts(root, modules, language)
    _check_tied_head(model)
    if attention == "causal" and not language.is_bidirectional:
        for name, module in modules.items():
            if isinstance(part_of(name), int) and getattr(module, "is_causal", True) is False:
                raise UncountableError(f"{name}is_causal is false, and the config does not say so")


def _check_what_is_outside(root: Any, model: Any, size: int) -> None:
    inside = set(model.parameters())
    # Frozen weights beside a model that trains are a teacher. Beside a frozen one they may be work.
    trains = any(each.requires_grad for each in inside)
    outside = [p for p in root.parameters() if p not in inside and (p.requires_grad or not trains)]
    if sum(map(size_of, outside)) > _MOST_EXTRA_RATIO * size:
        verb = "trains" if any(each.requires_grad for each in outside) else "holds"
        raise UncountableError(f"{type(root).__name__} {verb} more than its {type(model).__name__}")


def _check_linears(
    modules: dict[str, Any], language: Language, size: int, *, is_split: bool
) -> None:
    expected = {
        _short_name(f"{linear.name}."): (linear.inputs, linear.outputs)
        for linear, _ in linears((*language.before, *language.layers, language.head))
    }
    sizes, extra = {}, {}
    for name, module in modules.items():
        is_linear = isinstance(module, torch.nn.Linear) or is_quantised(module)
        if not (is_linear and (features := features_of(module))):
            continue
        name = _PEFT_WRAPPER.sub("", name)
        part, sizes[name] = part_of(f"{name}weight"), features[0] * features[1]
        if part == "projector" or TOWER.search(name) or (part is not None and _UNLIKE.search(name)):
            continue
        if (told := expected.get(_short_name(name))) is None:
            if part != "head":  # which has another name in some versions
                extra[name] = sizes[name]
        elif told != features and not is_split:
            raise UncountableError(
                f"{name[:-1]} has {features[0]} inputs and {features[1]} outputs, "
                f"and the config says {told[0]} and {told[1]}"
            )
    if sum(extra.values()) > _MOST_EXTRA_RATIO * max(size, sum(sizes.values())):
        largest = max(extra, key=extra.__getitem__)
        raise UncountableError(f"{largest}weight is not in the model's config")


def _check_adapters_on_experts(root: Any, modules: dict[str, Any], language: Language) -> None:
    """Raise unless routed experts have adapters just where the formula charges for them.

    Whether LoRA's targets reach them depends on the family, and on the versions of the libraries.
    """
    adapted = {
        (name, adapter)
        for name, module in modules.items()
        if hasattr(module, "lora_A")
        for adapter in getattr(module, "active_adapters", ())
        if adapter in module.lora_A
    }
    found = (getattr(module, "peft_config", None) for module in root.modules())
    configs: dict[str, Any] = next(filter(None, found), {})
    for adapter in {adapter for _, adapter in adapted} & configs.keys():
        lora = Lora(configs[adapter])
        is_charged = any(
            ".experts." in linear.name and lora.rank(linear, layer)
            for linear, layer in linears(language.layers)
        )
        if is_charged != any(".experts." in name for name, _ in adapted):
            has = "no adapters" if is_charged else "adapters"
            raise UncountableError(f"the routed experts have {has}, unlike in perfd's formula")


def _check_tied_head(model: Any) -> None:
    """Raise if only one of two tied weights trains. Checkpoints may untie them, despite the key."""
    configs = model.config, model.config.get_text_config()
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear or not any(
        getattr(each, "tie_word_embeddings", False) for each in configs
    ):
        return
    embeddings = model.get_input_embeddings()
    if isinstance(embeddings, torch.nn.Embedding) and (
        embeddings.weight.requires_grad != head.weight.requires_grad
    ):
        raise UncountableError("the config ties the head to the embeddings, and only one trains")


def _short_name(name: str) -> str:
    """Return a name such as "3.mlp.up_proj.". What comes before it depends on the model's class."""
    found = LAYER.search(name)
    return name[found.start(1) :] if found else _ROOT.sub("", name)
