"""What many language models have in common: their list of layers, attention and the head."""

from collections.abc import Callable, Sequence

from perfd.flops._config import Config
from perfd.flops._shapes import BlockShape, Linear, Part, Scores, Sublayer, attention

_MOST_LAYERS = 10_000
_QKVO = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
_OLDER_KINDS = {
    "mamba": "linear_attention",
    "attention": "full_attention",
    "deepseek_sparse_attention": "indexed_attention",
}

Slides = Callable[[Config, int], bool]  # whether a layer has the window, if layer_types is absent


def layer_count(config: Config, key: str = "num_hidden_layers") -> int:
    if (layers := config.size(key)) > _MOST_LAYERS:
        raise config.error(key, f"must not exceed {_MOST_LAYERS}")
    return layers


def layer_kinds(
    config: Config, choices: Sequence[str], default: Callable[[int], str], key: str = "layer_types"
) -> list[str]:
    """Return the kind of each layer. `default` gives it by number, if the config has no list."""
    layers = layer_count(config)
    if not (kinds := [_OLDER_KINDS.get(kind, kind) for kind in config.texts(key)]):
        return [default(number) for number in range(layers)]
    if len(kinds) != layers or set(kinds) - set(choices):
        raise config.error(key, f"must be {layers} of {' or '.join(choices)}")
    return kinds


def windowed_layers(config: Config, slides: Slides) -> list[bool]:
    choices = ("full_attention", "sliding_attention")
    kinds = layer_kinds(config, choices, lambda number: choices[slides(config, number)])
    return [kind == "sliding_attention" for kind in kinds]


def has_rope(config: Config, number: int) -> bool:
    """Return whether a layer has rotary embeddings. Despite its name, no_rope_layers has 1 then."""
    if not (flags := config.indices("no_rope_layers")):
        return (number + 1) % config.size("no_rope_layer_interval") > 0
    if number >= len(flags):
        raise config.error("no_rope_layers", "must have a number for each layer")
    return bool(flags[number])


def attends_both_ways(config: Config) -> bool:
    """Return whether `is_causal` is false. transformers 5 then gives a decoder no causal mask."""
    return config.get("is_causal") is not None and not config.switch("is_causal")


def require_causal(config: Config) -> None:
    """Raise if `is_causal` is false. In these models, only some of the layers would follow it."""
    if attends_both_ways(config):
        raise config.unsupported("is_causal", f"false in {config.get('model_type')}")


def head_width(config: Config) -> int:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if config.get("head_dim") is None and heads > hidden:
        raise config.error("num_attention_heads", "must not exceed hidden_size")
    return config.size("head_dim", hidden // heads)


def lm_head(config: Config, name: str, transform: str = "") -> BlockShape:
    """A tied head is a matmul all the same."""
    hidden = config.size("hidden_size")
    sublayers = [[Linear(transform, hidden, hidden, "head")]] if transform else []
    output = Linear(name, hidden, config.size("vocab_size"), "head", takes_lora=False)
    return BlockShape([*sublayers, [output]])


def grouped_attention(
    config: Config, prefix: str, is_windowed: bool = False, names: Sequence[str] = _QKVO
) -> list[Sublayer]:
    """Describe attention in which groups of heads may share their keys and values."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    width, groups = head_width(config), config.size("num_key_value_heads", heads)
    if groups > heads:
        raise config.error("num_key_value_heads", f"is {groups}, above num_attention_heads")
    return attention(prefix, names, hidden, heads * width, groups * width, is_windowed)


def with_inputs(
    sublayers: Sequence[Sublayer], change: Callable[[Sequence[Linear]], Sequence[Linear]]
) -> list[Sublayer]:
    """Return attention's sublayers, with `change` applied to the projections of its input."""
    first, *rest = sublayers
    assert isinstance(first, list)
    return [change(first), *rest]


def latent_attention(config: Config, prefix: str, is_windowed: bool = False) -> list[Sublayer]:
    """Describe DeepSeek's multi-head latent attention."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    plain, rotary = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    value, rank = config.size("v_head_dim"), config.size("kv_lora_rank")
    queries, query_rank = heads * (plain + rotary), config.size("q_lora_rank", 0, least=0)

    def linear(name: str, inputs: int, outputs: int) -> Linear:
        feeds = {"q": "q", "k": "kv", "o": "qkv"}[name[0]]
        part: Part = "attention_projections"
        return Linear(f"{prefix}self_attn.{name}", inputs, outputs, part, feeds=feeds)

    down = [linear("kv_a_proj_with_mqa", hidden, rank + rotary)]
    up = [linear("kv_b_proj", rank, heads * (plain + value))]
    if query_rank:
        down.append(linear("q_a_proj", hidden, query_rank))
        up.append(linear("q_b_proj", query_rank, queries))
    else:
        down.append(linear("q_proj", hidden, queries))
    scores = Scores(queries, heads * value, is_windowed)
    return [down, up, scores, [linear("o_proj", heads * value, hidden)]]
