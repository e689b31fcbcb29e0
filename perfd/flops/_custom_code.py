"""Models whose code comes with their checkpoints, and is not in transformers."""

from perfd.flops._config import Config
from perfd.flops._layers import grouped_attention, layer_count, lm_head
from perfd.flops._shapes import BlockShape, Language, attention, mlp


def qwen1(config: Config, root: str) -> Language:
    """Its intermediate_size is that of the gate and the up projection together."""
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size") // 2
    width = config.size("num_attention_heads") * config.size("kv_channels")
    layers = []
    for number in range(layer_count(config)):
        prefix = f"transformer.h.{number}."
        sublayers = attention(prefix, ("attn.c_attn", "attn.c_proj"), hidden, width, width, False)
        sublayers += mlp(f"{prefix}mlp.", ("w1", "w2", "c_proj"), hidden, inner)
        layers.append(BlockShape(sublayers, number, ends_bare=True))
    return Language(hidden, layers, lm_head(config, "lm_head"))


def internlm2(config: Config, root: str) -> Language:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    layers = []
    for number in range(layer_count(config)):
        prefix = f"{root}layers.{number}."
        sublayers = grouped_attention(config, prefix, names=("attention.wqkv", "attention.wo"))
        sublayers += mlp(f"{prefix}feed_forward.", ("w1", "w3", "w2"), hidden, inner)
        layers.append(BlockShape(sublayers, number, ends_bare=True))
    return Language(hidden, layers, lm_head(config, "output"))


def chatglm(config: Config, root: str) -> Language:
    """Describe ChatGLM2, ChatGLM3 and the first GLM-4. The first ChatGLM lacks these keys."""
    config.refuse("pre_seq_len")  # prefix tuning
    hidden, inner = config.size("hidden_size"), config.size("ffn_hidden_size")
    heads, width = config.size("num_attention_heads"), config.size("kv_channels")
    is_grouped = config.switch("multi_query_attention")
    groups = config.size("multi_query_group_num") if is_grouped else heads
    names = ("self_attention.query_key_value", "self_attention.dense")
    mlp_names = ("dense_h_to_4h", "dense_4h_to_h")
    layers = []
    for number in range(layer_count(config, "num_layers")):
        prefix = f"transformer.encoder.layers.{number}."
        sublayers = attention(prefix, names, hidden, heads * width, groups * width, False)
        sublayers += mlp(f"{prefix}mlp.", mlp_names, hidden, inner, fused_gate=True)
        layers.append(BlockShape(sublayers, number, ends_bare=not config.get("hidden_dropout")))
    config = config.with_values(vocab_size=config.size("padded_vocab_size"))
    return Language(hidden, layers, lm_head(config, "transformer.output_layer"))
