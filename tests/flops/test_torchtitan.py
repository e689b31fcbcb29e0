"""torchtitan's configs, imitated. tests/trainers compares the real ones with its own formula."""

import dataclasses

import pytest

from perfd.flops import ConfigError, from_config


def node(name, folder="torchtitan.models.common", **values):
    kind = dataclasses.make_dataclass(name, list(values))
    kind.__module__ = f"{folder}.model"
    return kind(**values)


def linear(inputs, outputs, name="Linear", **more):
    return node(name, in_features=inputs, out_features=outputs, **more)


def layer(inner=None, **more):
    """A layer of Llama 3 8B, as 0.4 describes it."""
    attention = node(
        "GQAttention",
        **{
            "n_heads": 32,
            "qkv_linear": node("QKVLinear", wqkv=linear(4096, 6144)),
            "wo": linear(4096, 4096),
            "inner_attention": inner or node("FlexInnerAttention"),
            **more,
        },
    )
    mlp = node("FeedForward", w13=linear(4096, 14336, num_linears=2), w2=linear(14336, 4096))
    return node("Block", attention=attention, feed_forward=mlp)


def model(*layers, folder="torchtitan.models.llama3"):
    return node("Model", folder, layers=list(layers), lm_head=linear(4096, 128256))


def args(folder="llama3", **more):
    sizes = {"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 128256}
    sizes |= {"multiple_of": 1024, "ffn_dim_multiplier": 1.3}
    return node("TransformerModelArgs", f"torchtitan.models.{folder}", **sizes | more)


LLAMA = model(*[layer()] * 32)
SPEC = node("ModelSpec", "torchtitan.protocols", model=LLAMA)


@pytest.mark.parametrize(
    "config", [args(), LLAMA, SPEC, node("Config", "torchtitan.trainer", model_spec=SPEC)]
)
def test_llama_3_8b_has_its_known_flops(config):
    per_token = [from_config(config, each).per_token(8192) for each in ("full", "causal")]
    assert per_token == pytest.approx([57.91e9, 51.47e9], rel=1e-4)


@pytest.mark.parametrize("inner", [{"window_size": (127, 0)}, {"window_size": 128}])
def test_a_window_is_read_from_each_kind_of_attention(inner):
    assert from_config(model(layer(node("Inner", **inner)), layer())).window == 128


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (model(layer(), folder="torchtitan.models.flux"), "class is torchtitan.models.flux"),
        (args("flux"), "class is torchtitan.models.flux"),
        (model(layer(indexer=linear(8, 8))), r"layers\.0\.attention\.indexer is a further matmul"),
        (model(layer(node("Sparse", "my_kernels"))), r"inner_attention\.class is my_kernels"),
        (model(layer(wo=linear(4096, 4096, "LoRALinear"))), r"wo\.class is .* for LoRA"),
        (model(layer(node("Varlen", window_size=(-1, -1)))), "window_size is not causal"),
        (model(layer(sliding_window_size=8), layer(sliding_window_size=9)), "different windows"),
        (model(layer(wo=linear(0, 4096))), r"wo\.in_features must be a whole number"),
        (model(), "layers must be"),
        (args(ffn_dim_multiplier="1.3"), "ffn_dim_multiplier must be a number"),
        (
            args("gpt_oss", moe_args=node("MoEArgs", num_shared_experts=1, top_k=2)),
            "num_shared_experts is 1 in gpt_oss",
        ),
        (node("JobConfig", "torchtitan.config"), "pass the trainer's model_args"),
    ],
)
def test_a_refusal_names_its_cause(config, cause):
    with pytest.raises(ConfigError, match=cause):
        from_config(config)
