"""Gemma 4's language model."""

from perfd.flops._config import Config
from perfd.flops._feed_forward import GATED, active_experts, as_parameters, branch
from perfd.flops._layers import (
    grouped_attention,
    lm_head,
    require_causal,
    windowed_layers,
    with_inputs,
)
from perfd.flops._shapes import BlockShape, Language, Linear, Scores, Sublayer, mlp

_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


def _layer_configs(config: Config, windowed: list[bool]) -> list[Config]:
    """Return each layer's config. A layer without the window has wider heads."""
    if not config.has("per_layer_config"):
        wide = config.with_values(head_dim=config.size("global_head_dim"))
        if config.switch("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            wide = wide.with_values(num_key_value_heads=config.size("num_global_key_value_heads"))
        return [config if is_windowed else wide for is_windowed in windowed]
    configs = [config] * len(windowed)
    if (listed := config.part("per_layer_config")) is None:
        return configs
    for key in listed.to_dict():
        if not str(key).isdecimal() or int(key) >= len(configs):
            raise config.error(
                "per_layer_config", f"has {key!r:.60}, which is not the number of a layer"
            )
        if changes := listed.part(key):
            if others := changes.to_dict().keys() - _PER_LAYER_KEYS:
                raise changes.unsupported(min(others), "set")
            configs[int(key)] = config.with_values(**changes.to_dict())
    return configs


def _key_sources(config: Config, windowed: list[bool]) -> list[int | None]:
    """Return, for each of the last layers, the earlier one whose keys and values it uses."""
    own = max(len(windowed) - config.size("num_kv_shared_layers", 0, least=0), 0)
    latest = {is_windowed: number for number, is_windowed in enumerate(windowed[:own])}
    if set(windowed) - latest.keys():
        raise config.error("num_kv_shared_layers", "must leave a layer of each type unshared")
    return [None if number < own else latest[each] for number, each in enumerate(windowed)]


def _attention(
    config: Config, prefix: str, is_windowed: bool, source: int | None
) -> list[Sublayer]:
    sublayers = grouped_attention(config, prefix, is_windowed)
    if source is not None:
        return [
            each._replace(keys_from=source) if isinstance(each, Scores) else each
            for each in with_inputs(sublayers, lambda inputs: inputs[:1])
        ]
    if config.switch("attention_k_eq_v") and not is_windowed:  # one projection gives both
        return with_inputs(sublayers, lambda inputs: [inputs[0], inputs[1]._replace(feeds="kv")])
    return sublayers


def _feed_forward(config: Config, prefix: str, shares_keys: bool) -> list[list[Linear]]:
    """Describe the MLP, and the experts that may run beside it."""
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    is_double = shares_keys and config.switch("use_double_wide_mlp")
    up, down = mlp(f"{prefix}mlp.", GATED, hidden, inner * (1 + is_double))
    if config.switch("enable_moe_block"):
        active = active_experts(config, "num_experts", "top_k_experts")
        inner = config.size("moe_intermediate_size")
        routed = mlp(f"{prefix}experts.0.", GATED, hidden, inner, part="experts", uses=active)
        routed_up, routed_down = branch("e", as_parameters(routed))
        router = Linear(f"{prefix}router.proj", hidden, config.size("num_experts"), "experts")
        return [[*up, router, *routed_up], down + routed_down]
    return [up, down]


def gemma4(config: Config, root: str) -> Language:
    """Describe Gemma 4. In the small models, each layer also gets an embedding of its own."""
    if (mode := config.get("use_bidirectional_attention")) not in (None, "vision"):
        raise config.unsupported("use_bidirectional_attention", f"{mode!r:.60}")
    require_causal(config)
    windowed = windowed_layers(config, lambda _, number: (number + 1) % 6 > 0)
    windowed[-1] = False  # transformers changes the last layer's type
    hidden, extra = config.size("hidden_size"), config.size("hidden_size_per_layer_input", 0, 0)
    configs, sources = _layer_configs(config, windowed), _key_sources(config, windowed)
    layers, before = [], []
    for number, (own, source) in enumerate(zip(configs, sources, strict=True)):
        prefix = f"{root}layers.{number}."
        sublayers = _attention(own, prefix, windowed[number], source)
        sublayers += _feed_forward(config, prefix, source is not None)
        if extra:  # "p" is the layers' embeddings
            gate = Linear(f"{prefix}per_layer_input_gate", hidden, extra, "mlp")
            output = Linear(f"{prefix}per_layer_projection", extra, hidden, "mlp", reads="qkvp")
            sublayers += [[gate], [output]]
        layers.append(BlockShape(sublayers, number))
    if extra:
        name = f"{root}per_layer_model_projection"
        projection = Linear(name, hidden, len(layers) * extra, "embeddings", follows_a_norm=False)
        before.append(BlockShape([[projection._replace(feeds="p", reads="qkv")]]))
    head, window = (
        lm_head(config, "lm_head"),
        config.size("sliding_window") if any(windowed) else None,
    )
    return Language(hidden, layers, head, window, before=before, mtp_is_last_layer=False)
