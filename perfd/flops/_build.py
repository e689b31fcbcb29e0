"""From a config, and how it is trained, to a Model."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from operator import index
from typing import get_args

from perfd.flops import _families, _megatron
from perfd.flops._config import Config
from perfd.flops._images import ImageCosts
from perfd.flops._lora import Lora
from perfd.flops._model import Attention, Model
from perfd.flops._shapes import BlockShape, Language, Linear, Matmul
from perfd.flops._training import FREEZABLE, Pass, Plan, Recompute

_WITH_LM_HEAD = re.compile(
    "CausalLM|MaskedLM|LMHead|Generation|PreTraining|DoubleHeads|ChatGLMModel"
)
_MTP_KEYS = ("mtp_num_hidden_layers", "num_mtp_modules", "num_mtp_layers")
_MOST_MTP_LAYERS = 100
_EMBEDDED_INPUTS = ("language", "vision")


def from_config(
    config: object,
    attention: Attention = "causal",
    recompute: Recompute = "none",
    *,
    early_stop: bool = False,
    lora: object = None,
    frozen: str | Collection[str] = (),
    frozen_layers: int = 0,
    mtp: bool | int = False,
    lm_head: bool | None = None,
    input_gradients: str | Collection[str] = (),
    no_recompute_layers: Collection[int] = (),
    no_recompute_vision_layers: Collection[int] = (),
    vocab_size: int | None = None,
) -> Model:
    """Return a `Model` that computes the training FLOPs of the model that a config describes.

    perfd ignores `quantization_config`, because quantisation changes the peak and not the FLOPs.

    Args:
        config: Hugging Face's config, as an object, a dict, or the path of a config.json or of its
            folder. From Megatron: a TransformerConfig, a GPTModelConfig or HybridModelConfig, a
            provider of Bridge's, or Megatron-LM's `args`, also as a dict or a JSON file. These
            also set `recompute` and `mtp`. You can change those, but not turn them off. From
            torchtitan: `trainer.model_config` (`model_args` in 0.2), a ModelSpec, or since 0.3 the
            trainer's config. Its multi-token prediction layers always count.
        attention: "causal" counts only the token pairs that the masks and windows allow. "full"
            counts every pair, so it is far above the work of sparse attention on long documents.
            An encoder attends in both directions under both.
        recompute: What runs again for the backward pass: "none", "core_attn" (the scores, and
            linear attention's recurrence), "full_attn" (also attention's projections) or "full"
            (every layer, but not the head). It raises HFU, never MFU.
        early_stop: With recompute="full", skip a layer's last projection if nothing needs its
            output. torch's checkpointing does that with use_reentrant=False, the default in
            transformers 5.
        lora: A LoRA rank for all linear layers, or PEFT's LoraConfig as an object, a dict, a file
            or a folder. The base model is frozen, except for `modules_to_save`. A rank leaves out
            the head, but adapts a vision tower. The targets are module names of transformers, or
            of Megatron for its configs. An adapter on experts counts as a plain adapter on each
            active expert. The routed experts of qwen3_5_moe, gemma4, llama4, deepseek_v4 and
            nemotron_h get none, because PEFT's `target_modules` do not reach them.
        frozen: The frozen parts: any of "embeddings", "head", "language", "vision" and "projector".
            They get no adapters. If a tower or its adapters train, every batch pays for a backward
            pass through all of the language model. To train on text alone, freeze the last two.
        frozen_layers: How many of the language model's first layers are frozen.
        mtp: The number of multi-token prediction layers that run. True uses the config's number.
            Each costs a projection, the model's last layer and the head.
        lm_head: Whether the LM head runs. The default follows `architectures` and LoRA's
            `task_type`. So pass False to train a classifier from a language model's checkpoint.
            A classifier's own head is too small to count.
        input_gradients: Any of "language" and "vision", if their embeddings are made to require
            gradients. transformers 5 does that to both for checkpointing. The backward pass that
            this adds counts as recomputation.
        no_recompute_layers: The numbers of the language model's layers that `recompute` skips.
        no_recompute_vision_layers: The same for the vision tower.
        vocab_size: The vocabulary size. Pass it with Megatron's TransformerConfig, which has none.

    Raises:
        ConfigError: The config is broken, or its model has no formula.
        ValueError: Another argument is wrong.
    """
    frozen, forced = _as_set(frozen), _as_set(input_gradients)
    _choose("attention", [attention], get_args(Attention))
    _choose("recompute", [recompute], get_args(Recompute))
    _choose("frozen", frozen, FREEZABLE)
    _choose("input_gradients", forced, _EMBEDDED_INPUTS)
    whole = _families.load(config)
    if megatrons := _megatron.load(whole, vocab_size):
        whole = text = megatrons
        language, tower = _megatron.language(text), None
    elif vocab_size is not None:
        raise ValueError("vocab_size is only for Megatron's configs")
    else:
        text, language, tower = _families.read(whole)
    recomputed: Recompute | Callable[[Matmul], bool] = recompute
    if megatrons and recompute == "none":
        recomputed, no_recompute_layers = _megatron.recomputation(text)
    if not 0 <= index(frozen_layers) <= len(language.layers):
        raise ValueError(f"frozen_layers must be from 0 to {len(language.layers)}")
    is_tied = whole.switch("tie_word_embeddings") or text.switch("tie_word_embeddings")
    if is_tied and frozen & {"embeddings", "head"}:
        frozen |= {"embeddings", "head"}
    plan = Plan(recomputed, early_stop, None if lora is None else Lora(lora), frozen, frozen_layers)

    if lm_head is None:
        names = whole.texts("architectures")
        is_ruled_out = plan.lora and plan.lora.rules_out_lm_head
        lm_head = not is_ruled_out and (not names or bool(_WITH_LM_HEAD.search(names[0])))
    blocks = [*language.before, *language.layers, *language.after, *[language.head] * bool(lm_head)]
    blocks += (
        language.mtp if language.mtp and mtp in (False, True) else _mtp_blocks(text, language, mtp)
    )

    spared = _layer_numbers("no_recompute_layers", no_recompute_layers, language.layers)
    tower_blocks = tower.blocks if tower else ()
    spared_in_tower = _layer_numbers(
        "no_recompute_vision_layers", no_recompute_vision_layers if tower else (), tower_blocks
    )

    def passes(plan: Plan, forced: Collection[str]) -> tuple[Pass, Pass]:
        start = 1 if "vision" in forced else None  # a tower's first block embeds the patches
        vision = Pass(plan, tower_blocks, gradient_from=start, spared=spared_in_tower)
        has_gradient = plan.trains_embeddings or vision.has_gradient or "language" in forced
        return vision, Pass(plan, blocks, gradient_from=0 if has_gradient else None, spared=spared)

    def walk(plan: Plan) -> tuple[Pass, Pass]:
        needed = passes(plan, ())
        for each, actual in zip(needed, passes(plan, forced) if forced else (), strict=False):
            each.add_overhead(actual)
        return needed

    vision_pass, text_pass = walk(plan)
    if plan.lora and tower:  # its targets may be written for the names before transformers 4.52
        older = walk(replace(plan, lora=Lora(lora, tower.older_prefixes)))
        now, then = vision_pass.adapters + text_pass.adapters, sum(each.adapters for each in older)
        if plan.lora.is_expression and now and then and now != then:
            raise plan.lora.config.error(
                "target_modules",
                "matches different modules before and after transformers 4.52. If it is meant only "
                'for the language model, pass frozen=("vision", "projector"). Otherwise, list the '
                "modules by name",
            )
        vision_pass, text_pass = older if then > now else (vision_pass, text_pass)
    if plan.lora and not vision_pass.adapters + text_pass.adapters:
        raise plan.lora.config.error(
            "target_modules", "matches no linear layer outside frozen parts"
        )
    image_costs = ImageCosts(tower, vision_pass) if tower else None
    return Model(whole.text("model_type"), attention, language, text_pass, image_costs)


def _as_set(names: str | Collection[str]) -> set[str]:
    return {names} if isinstance(names, str) else set(names or ())


def _layer_numbers(name: str, given: Collection[int], blocks: Iterable[BlockShape]) -> set[int]:
    numbers = set(map(index, given))
    if unknown := numbers - {block.layer for block in blocks}:
        raise ValueError(f"{name} contains {min(unknown)}, but the model has no such layer")
    return numbers


def _choose(name: str, given: Iterable[object], choices: Collection[str]) -> None:
    for value in given:
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _mtp_blocks(text: Config, language: Language, mtp: bool | int) -> list[BlockShape]:
    """Describe multi-token prediction as DeepSeek-V3 runs it.

    At each depth, the state and the next token's embedding go through a layer and the head.
    """
    if mtp and not language.mtp_is_last_layer:
        raise text.error(
            "model_type",
            f"is {text.get('model_type')!r}, and perfd has no formula for this model's multi-token "
            "prediction layers. Leave out mtp to count the rest",
        )
    usual = "mtp_num_layers" if text.get("model_type") == "megatron" else "num_nextn_predict_layers"
    key = next(filter(text.get, _MTP_KEYS), usual)
    depth = text.size(key) if mtp is True else index(mtp)
    if not 0 <= depth <= _MOST_MTP_LAYERS:
        raise ValueError(f"mtp must be true, or from 0 to {_MOST_MTP_LAYERS}")
    hidden = language.hidden_size
    joining = BlockShape([[Linear("eh_proj", 2 * hidden, hidden, "mlp")]])
    return [joining, language.layers[-1], language.head] * depth
