"""DeepSeek's sparse attention: an indexer chooses the keys, which V4 also compresses.

No gradient of the model's loss reaches an indexer, so it is charged for its forward pass alone.
"""

from perfd.flops._config import Config
from perfd.flops._feed_forward import (
    as_parameters,
    ends_bare,
    experts,
    listed_experts,
    routed_count_key,
)
from perfd.flops._layers import latent_attention, layer_count, layer_kinds, lm_head, require_causal
from perfd.flops._shapes import (
    BlockShape,
    Language,
    Linear,
    Part,
    Product,
    Scores,
    SparsePattern,
    Sublayer,
)

_PROJECTIONS: Part = "attention_projections"
_MIXING: Part = "hyper_connections"
_WINDOW_ALONE = "sliding_attention"
_INDEXED = "compressed_sparse_attention"
_COMPRESSED = "heavily_compressed_attention"
_KINDS_BY_RATIO = {0: _WINDOW_ALONE, 4: _INDEXED, 128: _COMPRESSED}


def _indexer(prefix: str, sizes: dict[str, tuple[int, int]], scores: Scores) -> list[Sublayer]:
    """Describe an indexer, from the inputs and outputs of each of its linears."""
    return [
        [
            Linear(f"{prefix}indexer.{name}", *size, _PROJECTIONS, has_backward=False)
            for name, size in sizes.items()
        ],
        scores._replace(has_backward=False),
    ]


def _indexed_layers(config: Config) -> list[bool]:
    """Return which layers have an indexer. In GLM, the others use an earlier layer's choice."""
    choices, key = ("shared", "full"), "indexer_types"
    if not config.get(key) and (pattern := config.get("index_topk_pattern")):
        key, letters = "index_topk_pattern", {"F": "full", "S": "shared"}
        if isinstance(pattern, str):
            config = config.with_values(**{key: [letters.get(each, each) for each in pattern]})
    every = max(config.size("index_topk_freq", 1, least=0), 1)
    offset = config.size("index_skip_topk_offset", 2, least=0)
    kinds = layer_kinds(
        config, choices, lambda n: choices[max(n - offset + 1, 0) % every == 0], key
    )
    return [kind == "full" for kind in kinds]


def deepseek_v32(config: Config, root: str, *, shares_indexers: bool = False) -> Language:
    """Describe DeepSeek-V3.2 or GLM-5. The top k keys are as many as a window of k leaves."""
    require_causal(config)
    kinds = layer_kinds(config, ("indexed_attention",), lambda _: "indexed_attention")
    if not shares_indexers:
        config.expect(index_topk_pattern=None, index_topk_freq=1)
    is_indexed = _indexed_layers(config) if shares_indexers else [True] * len(kinds)
    hidden, heads = config.size("hidden_size"), config.size("index_n_heads")
    width = config.size("index_head_dim")
    sizes = {
        "wq_b": (config.size("q_lora_rank"), heads * width),
        "wk": (hidden, width),
        "weights_proj": (hidden, heads),
    }
    scores = Scores(heads * width, heads)  # its second matmul adds up the heads
    layers = []
    for number, has_indexer in enumerate(is_indexed):
        prefix = f"{root}layers.{number}."
        sublayers = _indexer(f"{prefix}self_attn.", sizes, scores) if has_indexer else []
        sublayers += latent_attention(config, prefix, is_windowed=True)
        up, down = listed_experts(config, prefix, number)
        layers.append(BlockShape([*sublayers, up, down], number, ends_bare=ends_bare(down)))
    head, top_k = lm_head(config, "lm_head"), config.size("index_topk")
    return Language(hidden, layers, head, top_k, mtp_is_last_layer=is_indexed[-1])


def _v4_kinds(config: Config) -> list[str]:
    """Return each layer's kind of attention. A list may go on, for multi-token prediction."""
    key, kinds = "layer_types", config.texts("layer_types")
    if not kinds and (ratios := config.indices("compress_ratios")):
        if set(ratios) - _KINDS_BY_RATIO.keys():
            raise config.error("compress_ratios", "must hold only 0, 4 and 128")
        key, kinds = "compress_ratios", [_KINDS_BY_RATIO[ratio] for ratio in ratios]
    return layer_kinds(
        config.with_values(**{key: kinds[: layer_count(config)]}),
        tuple(_KINDS_BY_RATIO.values()),
        lambda number: _INDEXED if number > 2 and number % 2 else _COMPRESSED,
        key,
    )


def _compression(config: Config, kind: str) -> int:
    older, default = ("compress_rate_csa", 4) if kind == _INDEXED else ("compress_rate_hca", 128)
    rates = config.part("compress_rates")
    return config.size(older) if config.get(older) else rates.size(kind) if rates else default


def _v4_indexer(config: Config, prefix: str) -> list[Sublayer]:
    hidden, heads = config.size("hidden_size"), config.size("index_n_heads")
    width = config.size("index_head_dim")
    sizes = {
        "kv_proj": (hidden, 2 * width),
        "gate_proj": (hidden, 2 * width),
        "q_b_proj": (config.size("q_lora_rank"), heads * width),
        "scorer.weights_proj": (hidden, heads),
    }
    pattern = SparsePattern(compression=_compression(config, _INDEXED))
    return _indexer(prefix, sizes, Scores(heads * width, 0, pattern=pattern))


def _v4_attention(config: Config, prefix: str, kind: str) -> list[Sublayer]:
    """Describe attention to a window, and to compressed keys. Its keys are also its values."""
    hidden, width = config.size("hidden_size"), config.size("head_dim")
    queries, rank = config.size("num_attention_heads") * width, config.size("q_lora_rank")
    groups, output_rank = config.size("o_groups"), config.size("o_lora_rank")

    def linear(name: str, inputs: int, outputs: int, feeds: str = "qkv") -> Linear:
        return Linear(prefix + name, inputs, outputs, _PROJECTIONS, feeds=feeds)

    inputs = [linear("q_a_proj", hidden, rank, "q"), linear("kv_proj", hidden, width, "kv")]
    scores = Scores(queries, queries, is_windowed=True)
    if kind != _WINDOW_ALONE:
        is_indexed = kind == _INDEXED  # its groups of tokens overlap, which doubles the outputs
        for name in ("kv_proj", "gate_proj"):
            inputs.append(linear(f"compressor.{name}", hidden, width * (1 + is_indexed), "kv"))
        top_k = config.size("index_topk") if is_indexed else 0
        scores = scores._replace(pattern=SparsePattern(0, _compression(config, kind), top_k))
    return [
        *(_v4_indexer(config, f"{prefix}compressor.") if kind == _INDEXED else ()),
        inputs,
        [linear("q_b_proj", rank, queries, "q")],
        scores,
        [linear("o_a_proj", queries // groups, groups * output_rank)],
        [linear("o_b_proj", groups * output_rank, hidden)],
    ]


def _mixing_weights(name: str, inputs: int, outputs: int) -> list[Linear]:
    return [Linear(name, inputs, outputs, _MIXING, follows_a_norm=False, is_module=False)]


def deepseek_v4(config: Config, root: str) -> Language:
    """Describe DeepSeek-V4, whose hidden state is several streams that each sublayer mixes."""
    require_causal(config)
    config.expect(n_shared_experts=1, num_key_value_heads=1)
    hidden, streams = config.size("hidden_size"), config.size("hc_mult")
    sizes = streams * hidden, (2 + streams) * streams
    mixing = Product(streams * streams * hidden, _MIXING)
    # In transformers, intermediate_size is another name for it, and wins.
    inner_key = "intermediate_size" if config.get("intermediate_size") else "moe_intermediate_size"
    count_key, shared = routed_count_key(config), config.size(inner_key)
    layers = []
    for number, kind in enumerate(_v4_kinds(config)):
        prefix = f"{root}layers.{number}."
        sublayers: list[Sublayer] = [
            _mixing_weights(f"{prefix}attn_hc.fn", *sizes),
            mixing,
            *_v4_attention(config, f"{prefix}self_attn.", kind),
            _mixing_weights(f"{prefix}ffn_hc.fn", *sizes),
            *as_parameters(experts(config, prefix, count_key, inner_key, shared, "shared_experts")),
            mixing,
        ]
        layers.append(BlockShape(sublayers, number, ends_bare=True))
    joining = BlockShape([_mixing_weights(f"{root}hc_head.hc_fn", streams * hidden, streams)])
    head, window = lm_head(config, "lm_head"), config.size("sliding_window")
    return Language(hidden, layers, head, window, after=[joining], mtp_is_last_layer=False)
