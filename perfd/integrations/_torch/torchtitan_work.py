"""Counts torchtitan's batches, and finds the FLOPs and the precision of its model."""

import collections
import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from perfd._interrupts import reraise_interrupt
from perfd.flops import Model, from_config
from perfd.integrations._batches import IGNORED_LABEL, samples_in
from perfd.integrations._counting import BatchCounts, Counter, why
from perfd.integrations._freezing import frozen_parts
from perfd.integrations._guards import UncountableError
from perfd.integrations._staging import Staged
from perfd.integrations._torch.models import hardware_of
from perfd.integrations._torch.precision import LEAST_SHARE
from perfd.integrations._torch.torchtitan_trainer import TrainerView
from perfd.integrations._tracking import Tracker

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_FP4 = re.compile("NVFP4")
_FP8 = re.compile("Float8|MXFP8|MXLinear|ScaledGroupedMMTensor")
_HEAD_IN_0_2 = re.compile(r"^(_orig_mod\.)?output\.")
_QUANTISING = "quantize."  # the converters of 0.2 that keep the model's shape


class WorkCounter:
    """Counts a batch with the whole model's FLOPs, before the trainer splits it among ranks."""

    def __init__(self, view: TrainerView, tracker: Tracker) -> None:
        self._view, self._tracker = view, tracker
        self._weights = [each for part in view.model_parts for each in part.parameters()]
        self._end_id = _end_of_a_document(view)
        self._follows_positions = not view.is_version_0_2 and _masks_documents(view.model_config)
        # With the labels as its ids, a counter takes a row's end without labels for padding.
        self._without_flops = Counter(None, IGNORED_LABEL, 1, self._complain)
        self._learn()

    def notice_freezing(self) -> None:
        if [each.requires_grad for each in self._weights] != self._training:
            self._learn()

    def count(self, batch: Any) -> BatchCounts | Staged:
        inputs, labels = _split(batch)
        if not _holds_tokens(inputs, labels):
            self._complain("a batch does not hold token ids, with a label and a position for each")
            return {"samples": samples_in(labels) or samples_in(batch)}
        counter = self._counter
        if any("pixel" in name and each is not None for name, each in inputs.items()):
            self._complain("perfd has no formula for the vision tower of torchtitan's models")
            counter = self._without_flops
        return counter.count(self._as_rows(inputs, labels))

    def _as_rows(self, inputs: Mapping[str, Any], labels: Any) -> dict[str, Any]:
        """Return a batch under Hugging Face's names. Since 0.4, a batch is one flat row."""
        shape = (-1, labels.shape[-1])
        rows = {"input_ids": labels.reshape(shape), "labels": labels.reshape(shape)}
        if (padding := inputs.get("padding_mask")) is not None:
            rows["input_ids"] = inputs["input"].reshape(shape)
            rows["attention_mask"] = ~padding.reshape(shape)
        if self._end_id is not None:
            goes_on = inputs["input"].roll(1, -1) != self._end_id
        elif self._follows_positions and (positions := inputs.get("positions")) is not None:
            goes_on = positions.reshape(shape) != 0
        else:
            return rows
        # These numbers are 0 where the mask starts a document, and rise everywhere else.
        rows["position_ids"] = goes_on * torch.arange(shape[1], device=goes_on.device)
        return rows

    def _learn(self) -> None:
        self._training = [each.requires_grad for each in self._weights]
        self._problem: str | None = None
        try:
            self._counter = Counter(self._costs(), IGNORED_LABEL, 1, self._complain)
        except Exception as error:
            reraise_interrupt(error)
            self._counter, self._problem = self._without_flops, why(error)
            self._complain(self._problem)

    def _complain(self, reason: str) -> None:
        """A problem with the model comes first, because it explains those with the batches."""
        self._tracker.complain(self._problem or reason)

    def _costs(self) -> Model:
        view, options = self._view, self._tracker.session.options
        attention: Any = options.attention
        plain = from_config(view.model_config, "full")  # its reason comes before the others
        if view.is_version_0_2:
            _check_against_the_weights(view, plain)
        if options.precision is None and options.peak_tflops is None:
            raise UncountableError(
                "perfd does not know which peak fits the model's weights, so set PERFD_PRECISION "
                "or PERFD_PEAK_TFLOPS"
            )
        return from_config(view.model_config, attention, **_recomputation(view), **_frozen(view))


def _check_against_the_weights(view: TrainerView, plain: Model) -> None:
    """In 0.2, a changed model may keep its arguments. torchtitan's own figure shows its weights."""
    for name in view.config.model.converters:
        if not name.startswith(_QUANTISING):
            raise UncountableError(f"perfd does not know what the converter {name} changes")
    args, length = view.model_config, view.config.training.seq_len
    parts = plain.by_part(length)
    # That figure leaves out a tied head. In 0.2.0, it takes each head to be dim / n_heads wide.
    scores = (parts.pop("attention_scores"), 12 * args.n_layers * args.dim * length)
    ours = sum(parts.values()) - parts["head"] * getattr(args, "enable_weight_tying", False)
    theirs = view.trainer.metrics_processor.num_flops_per_token
    if not any(math.isclose(theirs - each, ours, rel_tol=0.01) for each in scores):
        raise UncountableError(f"the model's weights do not match its {type(args).__name__}")


def _split(batch: Any) -> tuple[Mapping[str, Any], Any]:
    """Return a batch's inputs by name, and its labels."""
    if hasattr(batch, "as_input_dict"):  # since 0.4
        return batch.as_input_dict(), getattr(batch, "labels", None)
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    return (batch[0], batch[1]) if is_pair and isinstance(batch[0], Mapping) else ({}, None)


def _holds_tokens(inputs: Mapping[str, Any], labels: Any) -> bool:
    """It takes no subclass of Tensor, because an operation on one may be a collective."""
    optional = [inputs.get(name) for name in ("positions", "padding_mask")]
    tensors: list[Any] = [labels, inputs.get("input")]
    tensors += [each for each in optional if each is not None]
    are_alike = all(type(each) is torch.Tensor and each.shape == labels.shape for each in tensors)
    return are_alike and labels.ndim in (1, 2)


def _end_of_a_document(view: TrainerView) -> int | None:
    """Return the token after which 0.2 starts a new document, if its mask has documents."""
    args = view.model_config
    is_masked = (
        getattr(args, "use_flex_attn", False) or getattr(args, "attn_type", "sdpa") != "sdpa"
    )
    if is_masked and getattr(args, "attn_mask_type", None) == "block_causal":
        return int(view.trainer.tokenizer.eos_id)
    return None


def _masks_documents(config: Any) -> bool:
    """Since 0.3, each kind of attention but SDPA starts a new document at position 0."""
    inner = getattr(getattr(config, "first_attention", None), "inner_attention", None)
    return "ScaledDotProduct" not in type(inner).__qualname__


def _recomputation(view: TrainerView) -> dict[str, Any]:
    """Return `from_config`'s arguments. They are empty if a policy picks single operators."""
    config = view.config
    policy = getattr(config, "activation_checkpoint", getattr(config, "activation_remat", None))
    if not view.is_version_0_2:
        is_full = type(policy).__qualname__ == "FullAC.Config"
        saves_nothing = getattr(policy, "save_regions", None) == []  # since 0.4
        return {"recompute": "full"} if is_full or saves_nothing else {}
    mode, option = getattr(policy, "mode", None), str(getattr(policy, "selective_ac_option", ""))
    if mode != "full" and not (mode == "selective" and option.isdigit()):
        return {}
    every = 1 if mode == "full" else int(option) or 1
    return {
        "recompute": "full",
        "early_stop": bool(getattr(policy, "early_stop", False)),
        "no_recompute_layers": [n for n in range(view.model_config.n_layers) if (n + 1) % every],
    }


def _frozen(view: TrainerView) -> dict[str, Any]:
    """Return `from_config`'s arguments for the weights that do not train."""
    weights = [
        (_HEAD_IN_0_2.sub("lm_head.", name), each.requires_grad)
        for part in view.model_parts
        for name, each in part.named_parameters(remove_duplicate=False)
        if "vision" not in name
    ]
    # A frozen router or norm saves next to nothing.
    idle = [name for name, trains in weights if not trains and not re.search("router|norm", name)]
    if idle and view.is_pipeline:
        raise UncountableError(
            f"{idle[0]} is frozen, and a pipeline stage cannot see the weights of the other stages"
        )
    return frozen_parts(weights, has_lora=False) if idle else {}


def hardware_in_use(view: TrainerView) -> dict[str, Any]:
    """Return `init`'s arguments for the device and the precision."""
    model = torch.nn.ModuleList(view.model_parts)
    found = hardware_of(model, view.device, _PRECISIONS.get(view.dtype))
    sizes: collections.Counter[str | None] = collections.Counter()
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            sizes[_quantised_precision(module, weight)] += weight.numel()
    used = (name for name in ("fp4", "fp8") if sizes[name] > LEAST_SHARE * sizes.total())
    return {**found, "precision": next(used, found["precision"])}


def _quantised_precision(module: Any, weight: Any) -> str | None:
    """The converters replace the class of a layer, or in 0.2 the class of the experts' weights."""
    kinds = (*type(module).__mro__, type(getattr(weight, "_local_tensor", weight)))
    names, config = " ".join(kind.__name__ for kind in kinds), getattr(module, "config", None)
    if _FP4.search(names) or "float4" in str(getattr(config, "elem_dtype", None)):
        return "fp4"
    return "fp8" if _FP8.search(names) and not getattr(config, "emulate", False) else None
