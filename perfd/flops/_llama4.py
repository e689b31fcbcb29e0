"""Llama 4's language model.

Chunks start at each document's first token. transformers starts them at the row's first token, so a
packed row that is longer than a chunk has a slightly different number of pairs.
"""

from perfd.flops._config import Config
from perfd.flops._feed_forward import GATED, active_experts, as_parameters, branch
from perfd.flops._layers import grouped_attention, has_rope, layer_kinds, lm_head, require_causal
from perfd.flops._shapes import BlockShape, Language, Linear, Scores, SparsePattern, Sublayer, mlp


def _experts(config: Config, prefix: str) -> list[Sublayer]:
    """Describe the active experts and the shared one. The router's weight scales their input."""
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    active, total = active_experts(config, "num_local_experts"), config.size("num_local_experts")
    routed_up, routed_down = as_parameters(
        mlp(f"{prefix}experts.0.", GATED, hidden, inner, part="experts", uses=active)
    )
    up, down = branch("s", mlp(f"{prefix}shared_expert.", GATED, hidden, inner, part="experts"))
    router = Linear(f"{prefix}router", hidden, total, "experts", takes_lora=False)
    return [[router, *routed_up, *up], routed_down + down]


def _has_experts(config: Config, number: int) -> bool:
    if config.get("moe_layers") is not None:
        return number in config.indices("moe_layers")
    return (number + 1) % config.size("interleave_moe_layer_step") == 0


def llama4(config: Config, root: str) -> Language:
    """Describe Llama 4. Its layers with rotary embeddings attend only within chunks."""
    require_causal(config)
    choices = ("full_attention", "chunked_attention")
    has_chunks = config.get("attention_chunk_size") is not None
    kinds = layer_kinds(config, choices, lambda n: choices[has_chunks and has_rope(config, n)])
    hidden, layers = config.size("hidden_size"), []
    for number, kind in enumerate(kinds):
        prefix = f"{root}layers.{number}."
        sublayers = grouped_attention(config, prefix)
        if kind == "chunked_attention":
            pattern = SparsePattern(chunk=config.size("attention_chunk_size"))
            sublayers = [
                each._replace(pattern=pattern) if isinstance(each, Scores) else each
                for each in sublayers
            ]
        prefix += "feed_forward."
        if _has_experts(config, number):
            sublayers += _experts(config, prefix)
        else:
            sublayers += mlp(prefix, GATED, hidden, config.size("intermediate_size_mlp"))
        layers.append(BlockShape(sublayers, number, ends_bare=True))
    return Language(hidden, layers, lm_head(config, f"{root.removesuffix('model.')}lm_head"))
