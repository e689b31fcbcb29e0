"""Turns the parameters that train into `from_config`'s arguments.

It goes by their names, because sharding changes their sizes and shapes.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from perfd.integrations._guards import UncountableError

LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks)\.(\d+)(?:\.|$)")
TOWER = re.compile(r"(?:^|\.)(?:visual|vision_tower|vision_model|audio_tower)\.")
_PROJECTOR = re.compile(r"merger|modal_projector|mm_projector|embed_vision|embed_audio")
_HEAD = re.compile(r"lm_head|embed_out|decoder\.weight|vocab_projector")
_EMBEDDINGS = re.compile(r"embed|wte|wpe|per_layer_model_projection")
# Whether these train makes little difference, or none: an indexer gets no gradient.
_NO_MATMUL = re.compile(
    r"norm|ln_|bias|sinks|router|\.gate\.weight|indexer|\.(A_log|D)$", re.IGNORECASE
)
_ADAPTER = re.compile(r"lora_|modules_to_save|trainable_tokens")

Part = str | int  # one of from_config's `frozen`, or a layer of the language model


def part_of(name: str) -> Part | None:
    layer = LAYER.search(name)
    if _PROJECTOR.search(name):
        return "projector"
    if TOWER.search(name):
        return "vision" if layer or "vision_adapter" in name else None
    if layer:
        return int(layer[1])
    if _HEAD.search(name):
        return "head"
    return "embeddings" if _EMBEDDINGS.search(name) else None


def frozen_parts(parameters: Iterable[tuple[str, bool]], *, has_lora: bool) -> dict[str, Any]:
    """Return `from_config`'s `frozen` and `frozen_layers` for pairs of a name and if it trains."""
    parts: defaultdict[Part, list[tuple[str, bool]]] = defaultdict(list)
    for name, trains in parameters:
        if (part := part_of(name)) is not None:
            parts[part].append((name, trains))
    idle = {part for part, members in parts.items() if not any(trains for _, trains in members)}
    has_projection = any("model_projection" in name for name, _ in parts.get("embeddings", ()))

    for part, members in parts.items():
        for name, trains in members:
            if part in idle or _NO_MATMUL.search(name) or _ADAPTER.search(name):
                continue
            if has_lora and trains:
                raise UncountableError(
                    f"{name} trains in addition to LoRA, but is not in modules_to_save"
                )
            # Embeddings are look-ups, but Gemma 4's include a projection.
            is_look_up = part == "embeddings" and not has_projection
            if not has_lora and not trains and not is_look_up:
                other = next(other for other, is_training in members if is_training)
                raise UncountableError(f"{name} is frozen, and {other} trains")
    if has_lora:  # its config says the rest
        training = [name for members in parts.values() for name, trains in members if trains]
        has_a, has_b = (any(half in name for name in training) for half in ("lora_A", "lora_B"))
        if has_a != has_b:
            raise UncountableError("LoRA's A and B do not both train")
        if not has_a:
            raise UncountableError("no LoRA adapter on a linear layer trains")
        return {"frozen": idle & {"vision", "projector"}}

    layers = sorted(part for part in idle if isinstance(part, int))
    if layers != list(range(len(layers))):
        raise UncountableError(f"layer {layers[-1]} is frozen, and an earlier one is not")
    if parts.keys() - idle == {"head"} and layers:
        raise UncountableError("the head is the only part of the language model that trains")
    return {"frozen": idle - set(layers), "frozen_layers": len(layers)}
