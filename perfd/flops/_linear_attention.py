"""Models that mix softmax attention with linear attention: the gated delta rule, or Mamba-2.

A recurrence is charged for the matmuls of its recurrent form. The chunked kernels that really run
do other arithmetic, which depends on the kernel and on its chunk size.
"""

from perfd.flops._config import Config
from perfd.flops._feed_forward import (
    FeedForward,
    active_experts,
    as_parameters,
    branch,
    ends_bare,
    gated,
    routed_count_key,
)
from perfd.flops._layers import (
    grouped_attention,
    layer_kinds,
    lm_head,
    require_causal,
    with_inputs,
)
from perfd.flops._shapes import BlockShape, Language, Linear, Part, Product, Sublayer, mlp

_PROJECTIONS: Part = "attention_projections"
# For each token, a head's state is read for the key, updated, and read for the query.
_DELTA_RULE_MATMULS = 3
_MAMBA2_MATMULS = 2  # its state is updated, and read
_NEMOTRON_KINDS = {"M": "linear_attention", "*": "full_attention", "E": "moe", "-": "mlp"}
_UNGATED = ("up_proj", "down_proj")


def _convolution(prefix: str, kernel: int, channels: int) -> list[Linear]:
    """Describe a depthwise convolution. transformers uses its weights without calling it."""
    return [Linear(f"{prefix}conv1d", kernel, channels, _PROJECTIONS, is_module=False)]


def gated_delta_rule(config: Config, prefix: str, is_fused: bool) -> list[Sublayer]:
    hidden, heads = config.size("hidden_size"), config.size("linear_num_value_heads")
    key_width = config.size("linear_key_head_dim")
    keys = config.size("linear_num_key_heads") * key_width
    values = heads * config.size("linear_value_head_dim")
    mixed = 2 * keys + values
    # "z" is the output's gate, and "g" is the decay and the step size.
    outputs = {"qkv": (mixed, "qkv"), "z": (values, "z"), "b": (heads, "g"), "a": (heads, "g")}
    if is_fused:
        outputs = {"qkvz": (mixed + values, "qkv"), "ba": (2 * heads, "g")}
    return [
        [
            Linear(f"{prefix}in_proj_{name}", hidden, width, _PROJECTIONS, feeds=feeds, reads="qkv")
            for name, (width, feeds) in outputs.items()
        ],
        _convolution(prefix, config.size("linear_conv_kernel_dim"), mixed),
        Product(_DELTA_RULE_MATMULS * key_width * values, "linear_attention", "qkvg"),
        [Linear(f"{prefix}out_proj", values, hidden, _PROJECTIONS, reads="qkvz")],
    ]


def _gated_attention(config: Config, prefix: str) -> list[Sublayer]:
    """Describe attention whose query projection also gives a gate for the output."""
    return with_inputs(
        grouped_attention(config, prefix),
        lambda inputs: [inputs[0]._replace(outputs=2 * inputs[0].outputs), *inputs[1:]],
    )


def qwen(
    config: Config, root: str, *, feed_forward: FeedForward = gated, is_fused: bool = False
) -> Language:
    """Describe Qwen3.5, or Qwen3-Next, which fuses the delta rule's projections."""
    require_causal(config)
    config.expect(attn_output_gate=True, use_sliding_window=False)
    choices = ("full_attention", "linear_attention")
    kinds = layer_kinds(
        config, choices, lambda n: choices[(n + 1) % config.size("full_attention_interval") > 0]
    )
    layers = []
    for number, kind in enumerate(kinds):
        prefix = f"{root}layers.{number}."
        if kind == "linear_attention":
            sublayers = gated_delta_rule(config, f"{prefix}linear_attn.", is_fused)
        else:
            sublayers = _gated_attention(config, prefix)
        up, down = feed_forward(config, prefix, number)
        layers.append(BlockShape([*sublayers, up, down], number, ends_bare=ends_bare(down)))
    hidden, head = config.size("hidden_size"), lm_head(config, "lm_head")
    return Language(hidden, layers, head, mtp_is_last_layer=kinds[-1] == "full_attention")


def mamba2(config: Config, prefix: str) -> list[Sublayer]:
    hidden, heads = config.size("hidden_size"), config.size("mamba_num_heads")
    inner, state = heads * config.size("mamba_head_dim"), config.size("ssm_state_size")
    # In transformers, the older names win.
    mixed = inner + 2 * state * config.size("mamba_n_groups", config.size("n_groups"))
    return [
        [Linear(f"{prefix}in_proj", hidden, inner + mixed + heads, _PROJECTIONS)],
        _convolution(prefix, config.size("mamba_d_conv", config.size("conv_kernel")), mixed),
        Product(_MAMBA2_MATMULS * inner * state, "linear_attention"),
        [Linear(f"{prefix}out_proj", inner, hidden, _PROJECTIONS)],
    ]


def _nemotron_experts(config: Config, prefix: str) -> list[Sublayer]:
    """Describe experts without a gate, which may work in a narrower space than the hidden size."""
    config.expect(n_shared_experts=1)
    hidden, count_key = config.size("hidden_size"), routed_count_key(config)
    latent, inner = config.size("moe_latent_size", 0), config.size("moe_intermediate_size")
    active = active_experts(config, count_key)
    routed = mlp(
        f"{prefix}experts.0.", _UNGATED, latent or hidden, inner, part="experts", uses=active
    )
    routed = as_parameters(routed)
    if latent:
        routed.insert(0, [Linear(f"{prefix}fc1_latent_proj", hidden, latent, "experts")])
        routed.append([Linear(f"{prefix}fc2_latent_proj", latent, hidden, "experts")])
    shared = config.size("moe_shared_expert_intermediate_size")
    beside = mlp(f"{prefix}shared_experts.", _UNGATED, hidden, shared, part="experts")
    up, down = branch("s", beside)
    router = Linear(f"{prefix}gate", hidden, config.size(count_key), "experts", is_module=False)
    return [[*routed[0], router, *up], *routed[1:-1], routed[-1] + down]


def _nemotron_kinds(config: Config) -> list[str]:
    """Return the kind of each layer. The list or the pattern says how many layers there are."""
    key = "layer_types" if config.get("layer_types") else "layers_block_type"
    if not (kinds := config.texts(key)):
        key = "hybrid_override_pattern"
        kinds = [_NEMOTRON_KINDS.get(letter, letter) for letter in config.text(key)]
    if not kinds:
        raise config.error(key, "is empty")
    listed = config.with_values(num_hidden_layers=len(kinds), **{key: kinds})
    return layer_kinds(listed, tuple(_NEMOTRON_KINDS.values()), str, key)


def nemotron_h(config: Config, root: str) -> Language:
    """Describe Nemotron-H, whose layers have one part each: Mamba-2, attention, MLP or experts."""
    require_causal(config)
    config.expect(sliding_window=None, block_configs=None)
    hidden, layers = config.size("hidden_size"), []
    for number, kind in enumerate(_nemotron_kinds(config)):
        prefix = f"{root}layers.{number}.mixer."
        if kind == "linear_attention":
            sublayers = mamba2(config, prefix)
        elif kind == "full_attention":
            sublayers = grouped_attention(config, prefix, names=[f"{x}_proj" for x in "qkvo"])
        elif kind == "moe":
            sublayers = _nemotron_experts(config, prefix)
        else:
            sublayers = [*mlp(prefix, _UNGATED, hidden, config.size("intermediate_size"))]
        layers.append(BlockShape(sublayers, number, ends_bare=True))
    return Language(hidden, layers, lm_head(config, "lm_head"), mtp_is_last_layer=False)
