"""The feed-forward part of a layer: an MLP, or experts."""

import re
from collections.abc import Callable, Sequence

from perfd.flops._config import Config
from perfd.flops._layers import layer_kinds
from perfd.flops._shapes import Linear, mlp

GATED = ("gate_proj", "up_proj", "down_proj")
_PARAMETER = re.compile(r"\.experts\.|\.gate$")

# From a layer's prefix and number, to the linears before the activation and those after it.
FeedForward = Callable[[Config, str, int], list[list[Linear]]]


def gated(config: Config, prefix: str, number: int) -> list[list[Linear]]:
    return mlp(f"{prefix}mlp.", GATED, config.size("hidden_size"), config.size("intermediate_size"))


def fused_gated(config: Config, prefix: str, number: int) -> list[list[Linear]]:
    sizes = config.size("hidden_size"), config.size("intermediate_size")
    return mlp(f"{prefix}mlp.", ("gate_up_proj", "down_proj"), *sizes, fused_gate=True)


def active_experts(config: Config, count_key: str, key: str = "num_experts_per_tok") -> int:
    if (active := config.size(key)) > (total := config.size(count_key)):
        raise config.error(key, f"must not exceed {count_key}, {total}")
    return active


def routed_count_key(config: Config) -> str:
    """Return the key for the number of routed experts. In transformers, the alias wins."""
    return "num_local_experts" if config.get("num_local_experts") else "n_routed_experts"


def as_parameters(sublayers: Sequence[Sequence[Linear]]) -> list[list[Linear]]:
    """Mark the routed experts and `gate`, their router, as weights that LoRA's targets miss."""
    return [
        [each._replace(is_module=not _PARAMETER.search(each.name)) for each in sublayer]
        for sublayer in sublayers
    ]


def branch(letter: str, sublayers: Sequence[Sequence[Linear]]) -> list[list[Linear]]:
    """Mark an MLP that runs beside another one, so that it needs no gradient of that one's."""
    up, down = sublayers
    return [
        [each._replace(feeds=letter, reads="qkv") for each in up],
        [each._replace(reads=letter) for each in down],
    ]


def experts(
    config: Config, prefix: str, count_key: str, inner_key: str, shared: int = 0, name: str = ""
) -> list[list[Linear]]:
    """Describe a router, the active experts, and a shared one that is `shared` wide."""
    hidden, total = config.size("hidden_size"), config.size(count_key)
    active, inner = active_experts(config, count_key), config.size(inner_key)
    routed = mlp(f"{prefix}mlp.experts.0.", GATED, hidden, inner, part="experts", uses=active)
    up, down = branch("e", routed)
    up.append(Linear(f"{prefix}mlp.gate", hidden, total, "experts", takes_lora=False))
    if shared:
        beside = mlp(f"{prefix}mlp.{name}.", GATED, hidden, shared, part="experts")
        shared_up, shared_down = branch("s", beside)
        return [up + shared_up, down + shared_down]
    return [up, down]


def ends_bare(down: Sequence[Linear]) -> bool:
    """Return whether nothing multiplies the last output. A routed expert's gets its weight."""
    return down[-1].part != "experts" or ".shared_experts." in down[-1].name


def mixtral_experts(config: Config, prefix: str, number: int) -> list[list[Linear]]:
    return experts(config, prefix, "num_local_experts", "intermediate_size")


def minimax_experts(config: Config, prefix: str, number: int) -> list[list[Linear]]:
    config.expect(shared_intermediate_size=0, sliding_window=None)
    if not all(config.indices("attn_type_list")):  # 0 is MiniMax-M1's linear attention
        config.expect(attn_type_list=None)
    return mixtral_experts(config, prefix, number)


def gpt_oss_experts(config: Config, prefix: str, number: int) -> list[list[Linear]]:
    """They were never linear modules, so "all-linear" passes them over."""
    sublayers = mixtral_experts(config, prefix, number)
    return [[linear._replace(takes_lora=False) for linear in sublayer] for sublayer in sublayers]


def qwen_experts(config: Config, prefix: str, number: int) -> list[list[Linear]]:
    is_dense = number in config.indices("mlp_only_layers") or not config.size(
        "num_experts", least=0
    )
    if is_dense or (number + 1) % config.size("decoder_sparse_step"):
        return gated(config, prefix, number)
    shared = 0
    if config.get("model_type") in ("qwen2_moe", "qwen3_next", "qwen3_5_moe_text"):
        shared = config.size("shared_expert_intermediate_size", 0, least=0)
    up, down = experts(
        config, prefix, "num_experts", "moe_intermediate_size", shared, "shared_expert"
    )
    if shared:
        up.append(
            Linear(f"{prefix}mlp.shared_expert_gate", config.size("hidden_size"), 1, "experts")
        )
    return [up, down]


def qwen3_5_experts(config: Config, prefix: str, number: int) -> list[list[Linear]]:
    config.expect(mlp_only_layers=None, decoder_sparse_step=1)
    config.size("num_experts")  # there is no dense MLP for 0
    config = config.with_values(model_type="qwen3_5_moe_text", decoder_sparse_step=1)
    return as_parameters(qwen_experts(config, prefix, number))


def deepseek_experts(config: Config, prefix: str, number: int) -> list[list[Linear]]:
    is_dense = number < config.size("first_k_dense_replace", 0, least=0)
    if is_dense or number % config.size("moe_layer_freq", 1):
        return gated(config, prefix, number)
    shared = config.size("n_shared_experts", 0, least=0) * config.size("moe_intermediate_size")
    count_key = routed_count_key(config)
    return experts(config, prefix, count_key, "moe_intermediate_size", shared, "shared_experts")


def listed_experts(config: Config, prefix: str, number: int) -> list[list[Linear]]:
    """Describe DeepSeek's experts, in the layers that `mlp_layer_types` names if it is set."""
    if kind := layer_kinds(config, ("dense", "sparse"), lambda _: "", "mlp_layer_types")[number]:
        dense_layers = number + 1 if kind == "dense" else 0
        config = config.with_values(first_k_dense_replace=dense_layers, moe_layer_freq=1)
    return deepseek_experts(config, prefix, number)
