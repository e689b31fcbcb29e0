"""Describes a model from Megatron's own config. Its modules have Megatron's names.

Megatron's own formula is causal too, and also has the padded vocabulary. But it leaves out the
router, ignores windows, and counts linear attention a little differently.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from perfd.flops._config import Config
from perfd.flops._feed_forward import active_experts, branch
from perfd.flops._layers import latent_attention, layer_count, lm_head
from perfd.flops._linear_attention import gated_delta_rule, mamba2
from perfd.flops._shapes import (
    BlockShape,
    Language,
    Linear,
    Matmul,
    Part,
    Scores,
    Sublayer,
    mlp,
)
from perfd.flops._training import Recompute

# Each of these keys changes the work in a way that has no formula here. Those after the first
# line are from mcore-bridge, Megatron-Bridge and NeMo. These choose the windows of Gemma and the
# chunks of Llama 4 in code.
_WITHOUT_A_FORMULA = (
    *("heterogeneous_block_specs", "enable_mhc_connections", "wide_residual"),
    *("enable_hyper_connections", "hc_count", "ple_layer_ids", "engram_enabled"),
    *("indexer_n_heads", "swa_num_key_value_heads", "num_kv_shared_layers"),
    *("interleaved_attn_pattern", "attention_chunk_size"),
    *("sliding_windows", "sliding_attention_setting"),
)
_DEFAULTS = {
    "moe_router_topk": 2,
    "linear_conv_kernel_dim": 4,
    "mamba_state_dim": 128,
    "mamba_head_dim": 64,
    "mamba_num_groups": 8,
}
# Parts of the names of the modules that each name in `recompute_modules` runs again.
_RECOMPUTED = {
    "mlp": (".mlp.linear_fc",),
    "moe": (".mlp.experts.", ".mlp.shared_experts.", ".mlp.router", "_latent_proj"),
    "shared_experts": (".mlp.shared_experts.",),
    "mla_up_proj": ("_up_proj",),
    "gdn": (".self_attention.in_proj", ".self_attention.conv1d", ".self_attention.out_proj"),
}
_LATENT_NAMES = {
    "kv_a_proj_with_mqa": "linear_kv_down_proj",
    "kv_b_proj": "linear_kv_up_proj",
    "q_a_proj": "linear_q_down_proj",
    "q_b_proj": "linear_q_up_proj",
    "q_proj": "linear_q_proj",
    "o_proj": "linear_proj",
}
_GATES = ("gated_linear_unit", "swiglu", "quick_geglu")  # the last two are arguments
_MOST_MTP_LAYERS = 100
_FC = ("linear_fc1", "linear_fc2")
_PROJECTIONS: Part = "attention_projections"


def load(whole: Config, vocab_size: int | None = None) -> Config | None:
    """Read Megatron's config, or its arguments. Return None for any other kind of config."""
    inner = whole.get("transformer")  # a model's config holds its TransformerConfig here
    given = whole.with_defaults(
        inner if isinstance(inner, Mapping) else getattr(inner, "__dict__", {})
    )
    has_its_keys = given.has("num_layers") and any(map(given.has, _GATES))
    if not has_its_keys or isinstance(given.get("model_type"), str):
        return None
    if vocab_size is not None:
        given = given.with_values(padded_vocab_size=vocab_size)
    config = given.with_defaults({**_DEFAULTS, "num_moe_experts": given.get("num_experts")})
    is_gated = (
        given.switch("gated_linear_unit")
        if given.has(_GATES[0])
        else any(map(given.switch, _GATES))
    )
    config = config.with_values(model_type="megatron", gated_linear_unit=is_gated)
    if given.get("group_query_attention") is False:  # the arguments then still have one group
        config = config.with_values(num_query_groups=None)
    return config


def _vocabulary(config: Config) -> int:
    """Return the size that the head really has, which is the padded one."""
    if size := config.size("padded_vocab_size", 0):
        return size
    if config.get("vocab_size") is None:
        problem = "is missing. Add it to the config, or pass vocab_size to from_config()"
        raise config.error("vocab_size", problem)
    size, multiple = config.size("vocab_size"), 1
    if config.switch("should_pad_vocab") or config.has("group_query_attention"):
        multiple = config.size("make_vocab_size_divisible_by", 128)
        multiple *= config.size("tensor_model_parallel_size", 1)
    return -(-size // multiple) * multiple


def language(config: Config) -> Language:
    config.refuse(*_WITHOUT_A_FORMULA)
    hidden = config.size("hidden_size")
    main, *extra = _patterns(config)
    if len(main) != _layers(config):
        raise config.error("num_layers", f"must be {len(main)}, as in the pattern of layers")
    # The window is the distance to the oldest key, or -1.
    window = next(iter(config.indices("window_size")), -1) + 1
    windowed = _flags(config, "window_attn_skip_freq", lambda n, every: (n + 1) % every > 0)
    if window and config.indices("window_size")[1:] not in ([], [0]):
        raise config.unsupported("window_size", "open to later tokens")
    if window and config.get("window_attn_skip_freq") is None:
        config.refuse("query_pre_attn_scalar")  # Gemma 2, whose code chooses the window's layers

    def block(kinds: str, number: int, root: str) -> BlockShape:
        prefix, is_windowed = f"{root}.layers.{number}.", window > 0 and windowed[number]
        sublayers = [each for kind in kinds for each in _part(config, kind, prefix, is_windowed)]
        return BlockShape(sublayers, number)

    layers = [block(kinds, number, "decoder") for number, kinds in enumerate(main)]
    head = lm_head(config.with_values(vocab_size=_vocabulary(config)), "output_layer")
    last = len(layers) - 1
    joining = BlockShape([[Linear("mtp.eh_proj", 2 * hidden, hidden, "mlp")]], last)
    mtp = [each for kinds in extra for each in (joining, block("".join(kinds), last, "mtp"), head)]
    return Language(hidden, layers, head, window if window and any(windowed) else None, mtp=mtp)


def _patterns(config: Config) -> list[list[str]]:
    """Return the parts of each layer as letters, and then those of each MTP depth.

    The letters are those of Megatron's hybrid patterns.
    """
    if (depth := config.size("mtp_num_layers", 0, least=0)) > _MOST_MTP_LAYERS:
        raise config.error("mtp_num_layers", f"must not exceed {_MOST_MTP_LAYERS}")
    for key in ("hybrid_layer_pattern", "hybrid_override_pattern"):
        if config.get(key):
            main, *mtp = config.text(key).replace("|", "").split("/")
            if unknown := set(main).union(*mtp) - set("M*+G-E"):
                raise config.unsupported(key, f"a pattern with {min(unknown)!r}")
            return [list(main), *(list(each) for each in mtp if each)]
    if config.switch("is_hybrid_model") or config.get("hybrid_attention_ratio"):
        raise config.error("hybrid_layer_pattern", "is missing, and a hybrid model needs it")
    attention = ["+" if config.switch("multi_latent_attention") else "*"] * _layers(config)
    if variant := config.get("experimental_attention_variant"):
        if variant not in ("gated_delta_net", "gdn"):
            raise config.unsupported("experimental_attention_variant", f"{variant!r:.60}")
        linear = _flags(config, "linear_attention_freq", lambda n, every: (n + 1) % every > 0)
        attention = ["G" if each else kind for each, kind in zip(linear, attention, strict=True)]
    sparse = [False] * _layers(config)
    if config.size("num_moe_experts", 0, least=0):
        sparse = _flags(config, "moe_layer_freq", lambda n, every: n % every == 0)
    layers = [kind + "-E"[each] for kind, each in zip(attention, sparse, strict=True)]
    return [layers, *[layers[-1:]] * depth]


def _layers(config: Config) -> int:
    return layer_count(config, "num_layers")


def _flags(config: Config, key: str, rule: Callable[[int, int], bool]) -> list[bool]:
    """Read a key that has a period, or a flag for each layer. Null sets all flags."""
    count = _layers(config)
    if config.get(key) is None:
        return [True] * count
    if not isinstance(config.get(key), list | tuple):
        return [rule(number, config.size(key)) for number in range(count)]
    if len(flags := config.get(key)) != count or any(each not in (0, 1) for each in flags):
        raise config.error(key, f"must be a number, or a 0 or 1 for each of the {count} layers")
    return list(map(bool, flags))


def _part(config: Config, kind: str, prefix: str, is_windowed: bool) -> list[Sublayer]:
    if kind == "*":
        return _attention(config, f"{prefix}self_attention.", is_windowed)
    if kind == "+":
        return _latent_attention(config, prefix, is_windowed)
    if kind == "G":
        return gated_delta_rule(config, f"{prefix}self_attention.", is_fused=True)
    if kind == "M":
        return _mamba(config, f"{prefix}mixer.")
    if kind == "E":
        return _experts(config, f"{prefix}mlp.")
    return [*_mlp(config, f"{prefix}mlp.", config.size("hidden_size"), _inner(config))]


def _attention(config: Config, prefix: str, is_windowed: bool) -> list[Sublayer]:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    width = config.size("kv_channels", hidden // heads)
    queries, keys = heads * width, config.size("num_query_groups", heads) * width
    gate = queries * config.switch("attention_output_gate")
    return [
        [Linear(f"{prefix}linear_qkv", hidden, queries + gate + 2 * keys, _PROJECTIONS)],
        Scores(queries, queries, is_windowed),
        [Linear(f"{prefix}linear_proj", queries, hidden, _PROJECTIONS)],
    ]


def _latent_attention(config: Config, prefix: str, is_windowed: bool) -> list[Sublayer]:
    config.refuse("attention_output_gate")
    sizes = config.with_values(
        qk_nope_head_dim=config.size("qk_head_dim"),
        qk_rope_head_dim=config.size("qk_pos_emb_head_dim"),
    )

    def renamed(linear: Linear) -> Linear:
        name = _LATENT_NAMES[linear.name.rpartition(".")[2]]
        return linear._replace(name=f"{prefix}self_attention.{name}")

    sublayers = latent_attention(sizes, prefix, is_windowed)
    return [list(map(renamed, each)) if isinstance(each, list) else each for each in sublayers]


def _mamba(config: Config, prefix: str) -> list[Sublayer]:
    heads = 2 * config.size("hidden_size") // config.size("mamba_head_dim")
    sizes = config.with_values(
        mamba_num_heads=config.size("mamba_num_heads", heads),
        ssm_state_size=config.size("mamba_state_dim"),
        n_groups=config.size("mamba_num_groups"),
        conv_kernel=4,
    )
    return mamba2(sizes, prefix)


def _inner(config: Config) -> int:
    usual = None if config.get("swiglu") else 4 * config.size("hidden_size")
    return config.size("ffn_hidden_size", usual)


def _mlp(config: Config, prefix: str, hidden: int, inner: int, **more: Any) -> list[list[Linear]]:
    return mlp(prefix, _FC, hidden, inner, fused_gate=config.switch("gated_linear_unit"), **more)


def _experts(config: Config, prefix: str) -> list[Sublayer]:
    """The routed experts may work in a narrower space than the hidden size."""
    hidden, latent = config.size("hidden_size"), config.size("moe_latent_size", 0)
    active = active_experts(config, "num_moe_experts", "moe_router_topk")
    inner, expert = config.size("moe_ffn_hidden_size", _inner(config)), partial(_mlp, config)
    routed = expert(f"{prefix}experts.", latent or hidden, inner, part="experts", uses=active)
    if latent:
        routed.insert(0, [Linear(f"{prefix}fc1_latent_proj", hidden, latent, "experts")])
        routed.append([Linear(f"{prefix}fc2_latent_proj", latent, hidden, "experts")])
    count = config.size("num_moe_experts")
    routed[0].append(Linear(f"{prefix}router", hidden, count, "experts", takes_lora=False))
    if shared := config.size("moe_shared_expert_intermediate_size", 0, least=0):
        up, down = branch("s", expert(f"{prefix}shared_experts.", hidden, shared, part="experts"))
        routed[0], routed[-1] = routed[0] + up, routed[-1] + down
    return [*routed]


def recomputation(config: Config) -> tuple[Recompute | Callable[[Matmul], bool], set[int]]:
    """Return what runs again for the backward pass, and the layers in which nothing does."""
    if (granularity := config.get("recompute_granularity")) == "selective":
        modules = config.get("recompute_modules")
        names = ["core_attn"] if modules is None else config.texts("recompute_modules")
        return partial(_is_selected, names), set()
    if granularity != "full":
        return "none", set()
    if config.get("recompute_method") != "block":
        return "full", set()
    # Each chunk of the pipeline recomputes its first layers. This assumes chunks of equal size.
    chunks = config.size("pipeline_model_parallel_size", 1)
    chunks *= config.size("virtual_pipeline_model_parallel_size", 1)
    size, first = -(-_layers(config) // chunks), config.size("recompute_num_layers", least=0)
    return "full", {number for number in range(_layers(config)) if number % size >= first}


def _is_selected(names: list[str], matmul: Matmul) -> bool:
    if isinstance(matmul, Linear):
        return any(part in matmul.name for name in names for part in _RECOMPUTED.get(name, ()))
    return ("core_attn" if isinstance(matmul, Scores) else "gdn") in names
