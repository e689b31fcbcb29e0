"""Vision towers, with the projectors that turn their patches into the language model's tokens.

A tower's attention is counted as it runs, under both conventions. transformers also runs the layers
after llava's feature layer, so their forward pass counts.

In Gemma 3 and Gemma 4, image tokens also attend to later tokens of the same image, inside the
language model. The "causal" convention does not count those pairs.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from perfd.flops._config import Config
from perfd.flops._defaults import LLAMA4_VISION
from perfd.flops._layers import layer_count
from perfd.flops._shapes import BlockShape, Linear, Product, Scores, Sublayer, attention, mlp

_VIT = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_channels": 3,
    "image_size": 224,
}
_VIT_KINDS = {
    "clip_vision_model": {**_VIT, "patch_size": 32},
    "siglip_vision_model": {**_VIT, "patch_size": 16, "vision_use_head": True},
}
_LLAVA_VIT = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "image_size": 336,
    "patch_size": 14,
}
_OLDER_LLAVA = {
    "model.language_model.": "language_model.model.",
    "model.vision_tower.": "vision_tower.vision_model.",
    "model.multi_modal_projector.": "multi_modal_projector.",
    "lm_head": "language_model.lm_head",
}
_OLDER_QWEN = {"model.language_model.": "model.", "model.visual.": "visual."}
_QWEN = {"in_channels": 3, "temporal_patch_size": 2, "spatial_merge_size": 2}
_QWEN_2 = {**_QWEN, "depth": 32, "patch_size": 14, "hidden_size": 3584}


class Tower(NamedTuple):
    """Its linears' uses are per unit: an image of fixed size, or a merged token of a grid."""

    blocks: Sequence[BlockShape]
    older_prefixes: Mapping[str, str]  # of the whole model's modules, before transformers 4.52
    positions: int = 0  # of an image of fixed size; 0 if images come as grids
    tokens: int = 1  # that the language model gets for each unit
    merge: int = 1  # patches along the side of a merged token
    window: int = 1  # patches along the side of a window


def _layer(
    sublayers: Sequence[Sublayer], number: int, uses: int, is_unused: bool = False
) -> BlockShape:
    def of_the_tower(sublayer: Sublayer) -> Sublayer:
        if isinstance(sublayer, Scores | Product):
            return sublayer
        return [linear._replace(part="vision", uses=uses) for linear in sublayer]

    return BlockShape(
        [of_the_tower(sublayer) for sublayer in sublayers], number, is_unused, ends_bare=True
    )


def _embedding(name: str, pixels: int, hidden: int, uses: int) -> BlockShape:
    patches = Linear(name, pixels, hidden, "vision", uses, takes_lora=False, follows_a_norm=False)
    return BlockShape([[patches]])


def _vit(config: Config, kind: str, last_used: Sequence[int]) -> tuple[list[BlockShape], int, int]:
    """CLIP's or SigLIP's: its blocks, its width and its positions.

    `last_used` index the hidden states that are read, the first of which is the embedding's.
    """
    config = config.with_defaults({"model_type": kind})
    if (kind := config.text("model_type")) not in _VIT_KINDS:
        raise config.unknown_type()
    config = config.with_defaults(_VIT_KINDS[kind])
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    patch, layers = config.size("patch_size"), layer_count(config)
    patches = (config.size("image_size", least=patch) // patch) ** 2
    positions = patches + (kind == "clip_vision_model")
    used = max(index % (layers + 1) for index in last_used)

    root, pixels = "model.vision_tower.", config.size("num_channels") * patch**2
    blocks = [_embedding(f"{root}embeddings.patch_embedding", pixels, hidden, patches)]
    for number in range(layers):
        prefix = f"{root}encoder.layers.{number}."
        names = [f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")]
        sublayers = attention(prefix, names, hidden, hidden, hidden, False)
        sublayers += mlp(f"{prefix}mlp.", ("fc1", "fc2"), hidden, inner)
        blocks.append(_layer(sublayers, number, positions, is_unused=number >= used))
    if config.switch("vision_use_head"):  # the keys and values of a pooling that nothing reads
        pooling = Linear(f"{root}head.in_proj", hidden, 2 * hidden, "vision", positions, False)
        blocks.append(BlockShape([[pooling]], is_unused=True))
    return blocks, hidden, positions


def _vision_config(config: Config, defaults: dict[str, Any]) -> Config:
    return config.part("vision_config") or Config(defaults, "the default vision_config")


def llava(config: Config, width: int) -> Tower:
    config = config.with_defaults({"vision_feature_layer": -2})
    if not (features := config.indices("vision_feature_layer")):
        raise config.error("vision_feature_layer", "is null or empty")
    vision = _vision_config(config, _LLAVA_VIT)
    blocks, hidden, positions = _vit(vision, "clip_vision_model", features)
    tokens = positions - (config.get("vision_feature_select_strategy") != "full")
    name = "model.multi_modal_projector.linear_"
    first = Linear(
        f"{name}1", hidden * len(features), width, "projector", tokens, follows_a_norm=False
    )
    second = Linear(f"{name}2", width, width, "projector", tokens)
    return Tower([*blocks, BlockShape([[first], [second]])], _OLDER_LLAVA, positions, tokens)


def gemma3(config: Config, width: int) -> Tower:
    blocks, hidden, positions = _vit(_vision_config(config, {}), "siglip_vision_model", [-1])
    tokens = config.size("mm_tokens_per_image", 256)
    name = "model.multi_modal_projector.mm_input_projection"
    projection = Linear(name, hidden, width, "projector", tokens, takes_lora=False)
    return Tower([*blocks, BlockShape([[projection]])], _OLDER_LLAVA, positions, tokens)


def llama4(config: Config, width: int) -> Tower | None:
    """Describe Llama 4's tower, whose unit is one tile of an image."""
    vision = _vision_config(config, {}).with_defaults(LLAMA4_VISION)
    hidden, inner = vision.size("hidden_size"), vision.size("intermediate_size")
    if vision.get("pixel_shuffle_ratio") != 0.5 or inner != 4 * hidden:
        return None  # no released tower is like that, and transformers' default cannot run
    patch = vision.size("patch_size")
    patches = (vision.size("image_size", least=patch) // patch) ** 2
    root, pixels, tokens = "vision_model.", vision.size("num_channels") * patch**2, patches // 4
    name = f"{root}patch_embedding.linear"
    blocks = [BlockShape([[Linear(name, pixels, hidden, "vision", patches, follows_a_norm=False)]])]
    for number in range(layer_count(vision)):
        prefix = f"{root}model.layers.{number}."
        names = [f"self_attn.{name}_proj" for name in "qkvo"]
        sublayers = attention(prefix, names, hidden, hidden, hidden, False)
        sublayers += mlp(f"{prefix}mlp.", ("fc1", "fc2"), hidden, inner)
        blocks.append(_layer(sublayers, number, patches + 1))
    adapter, outputs = f"{root}vision_adapter.mlp.", vision.size("projector_output_dim")
    last = "multi_modal_projector.linear_1", vision.size("vision_output_dim"), width
    merging = [
        [Linear(f"{adapter}fc1", inner, vision.size("projector_input_dim"), "vision", tokens)],
        [Linear(f"{adapter}fc2", outputs, outputs, "vision", tokens)],
        [Linear(*last, "projector", tokens, follows_a_norm=False)],
    ]
    return Tower([*blocks, BlockShape(merging)], {}, patches + 1, tokens)


def _qwen(
    config: Config,
    hidden: int,
    inner: int,
    width: int,
    *,
    mlp_names: Sequence[str],
    mergers: Sequence[str] = ("merger",),
    merger_names: Sequence[str] = ("mlp.0", "mlp.2"),
    window: int = 0,
) -> Tower:
    merge, patch = config.size("spatial_merge_size"), config.size("patch_size")
    pixels = config.size("in_channels") * config.size("temporal_patch_size") * patch**2
    root, uses = "model.visual.", merge**2
    blocks = [_embedding(f"{root}patch_embed.proj", pixels, hidden, uses)]
    for number in range(layer_count(config, "depth")):
        prefix = f"{root}blocks.{number}."
        is_windowed = window > 0 and number not in config.indices("fullatt_block_indexes")
        sublayers = attention(
            prefix, ("attn.qkv", "attn.proj"), hidden, hidden, hidden, is_windowed
        )
        blocks.append(
            _layer(sublayers + mlp(f"{prefix}mlp.", mlp_names, hidden, inner), number, uses)
        )
    merged = hidden * uses
    merging = [
        [Linear(f"{root}{merger}.{name}", merged, outputs, "projector") for merger in mergers]
        for name, outputs in zip(merger_names, (merged, width), strict=True)
    ]
    return Tower([*blocks, BlockShape(merging)], _OLDER_QWEN, merge=merge, window=window or 1)


def _qwen_config(config: Config, **defaults: Any) -> Config:
    return _vision_config(config, {}).renamed({"in_chans": "in_channels"}).with_defaults(defaults)


def qwen2_vl(config: Config, width: int) -> Tower:
    vision = _qwen_config(config, **_QWEN_2, embed_dim=1280, mlp_ratio=4)
    hidden = vision.size("embed_dim")
    return _qwen(vision, hidden, hidden * vision.size("mlp_ratio"), width, mlp_names=("fc1", "fc2"))


def qwen2_5_vl(config: Config, width: int) -> Tower:
    windows = {"window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]}
    vision = _qwen_config(config, **_QWEN_2, **windows, intermediate_size=3420)
    merge = vision.size("spatial_merge_size")
    token_pixels = merge * vision.size("patch_size")
    return _qwen(
        *(vision, vision.size("hidden_size"), vision.size("intermediate_size"), width),
        mlp_names=("gate_proj", "up_proj", "down_proj"),
        window=vision.size("window_size", least=token_pixels) // token_pixels * merge,
    )


def qwen3_vl(config: Config, width: int) -> Tower:
    sizes = {"depth": 27, "patch_size": 16, "hidden_size": 1152, "intermediate_size": 4304}
    vision = _qwen_config(config, **_QWEN, **sizes, deepstack_visual_indexes=[8, 16, 24])
    layers = vision.indices("deepstack_visual_indexes")
    taps = [tap for tap, layer in enumerate(layers) if layer < vision.size("depth")]
    names = ("linear_fc1", "linear_fc2")
    return _qwen(
        *(vision, vision.size("hidden_size"), vision.size("intermediate_size"), width),
        mlp_names=names,
        mergers=("merger", *(f"deepstack_merger_list.{tap}" for tap in taps)),
        merger_names=names,
    )


def qwen3_5(config: Config, width: int) -> Tower:
    """Describe Qwen3.5's tower: Qwen3-VL's, without the mergers of earlier layers."""
    vision = _vision_config(config, {})
    vision.expect(deepstack_visual_indexes=None)
    plain = {**vision.to_dict(), "deepstack_visual_indexes": None}
    return qwen3_vl(config.with_values(vision_config=plain), width)._replace(older_prefixes={})
