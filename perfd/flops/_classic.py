"""Models that are not shaped like Llama: GPT-2, GPT-NeoX and the BERTs."""

from collections.abc import Sequence

from perfd.flops._config import Config
from perfd.flops._layers import attends_both_ways, layer_count, lm_head, windowed_layers
from perfd.flops._shapes import BlockShape, Language, attention, mlp


def _refuse_causal_encoder(config: Config) -> None:
    """Raise if `is_causal` is true. The mask ignores it there, and only some kernels follow it."""
    if config.switch("is_causal"):
        raise config.unsupported("is_causal", "true in an encoder")


def classic(
    config: Config,
    root: str,
    *,
    stack: str,
    attention_names: Sequence[str],
    mlp_names: Sequence[str],
    head: tuple[str, ...],
    is_encoder: bool = False,
    has_decoder_mode: bool = True,
) -> Language:
    """GPT-2 and BERT: each head has its own keys, and the heads fill the hidden size."""
    config.refuse("add_cross_attention", "pruned_heads")
    if str(positions := config.get("position_embedding_type")).startswith("relative"):
        raise config.unsupported("position_embedding_type", f"{positions!r:.60}")
    hidden = config.size("hidden_size")
    inner = config.size("intermediate_size", 4 * hidden)
    ends_bare = not (is_encoder or config.get("resid_pdrop") or config.get("hidden_dropout"))
    layers = []
    for number in range(layer_count(config)):
        prefix = f"{stack}.{number}."
        first, *rest = attention(prefix, attention_names, hidden, hidden, hidden, False)
        up, down = mlp(prefix, mlp_names, hidden, inner)
        if config.switch("use_parallel_residual") and isinstance(first, list):
            layers.append(BlockShape([[*first, *up], *rest, down], number, ends_bare=ends_bare))
        else:
            layers.append(BlockShape([first, *rest, up, down], number, ends_bare=ends_bare))
    if is_encoder and not (has_decoder_mode and config.switch("is_decoder")):
        _refuse_causal_encoder(config)
        is_bidirectional = True
    else:
        is_bidirectional = attends_both_ways(config)
    return Language(hidden, layers, lm_head(config, *head), None, is_bidirectional)


def modernbert(config: Config, root: str) -> Language:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    config.refuse("sparse_prediction")
    _refuse_causal_encoder(config)
    windowed = windowed_layers(config, lambda c, n: n % c.size("global_attn_every_n_layers") > 0)
    layers = []
    for number, is_windowed in enumerate(windowed):
        prefix = f"{root}layers.{number}."
        sublayers = attention(prefix, ("attn.Wqkv", "attn.Wo"), hidden, hidden, hidden, is_windowed)
        sublayers += mlp(f"{prefix}mlp.", ("Wi", "Wo"), hidden, inner, fused_gate=True)
        layers.append(BlockShape(sublayers, number, ends_bare=True))
    radius = None
    if any(windowed):
        radius = config.size("sliding_window", config.size("local_attention", least=2) // 2)
    return Language(hidden, layers, lm_head(config, "decoder", "head.dense"), radius, True)
