"""Families whose code is not in transformers, against a model of the same shape that is."""

import pytest

from perfd.flops import ConfigError, from_config
from tests.support.models import TEXT, build, counted, step_of, tiny_config

CHATGLM = {
    "architectures": ["ChatGLMModel"],  # despite its name, it has the head
    "hidden_size": 48,
    "ffn_hidden_size": 80,
    "num_layers": 4,
    "num_attention_heads": 4,
    "kv_channels": 16,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "padded_vocab_size": 104,
}


@pytest.mark.parametrize(
    ("model_type", "keys", "twin"),
    [
        ("kimi_k2", TEXT["deepseek_v3"], "deepseek_v3"),
        ("mimo", TEXT["qwen2"], "qwen2"),
        ("internlm2", TEXT["qwen2"], "qwen2"),
        ("chatglm", CHATGLM, "glm4"),
    ],
)
def test_it_costs_as_much_as_its_twin(model_type, keys, twin):
    work = from_config({**keys, "model_type": model_type}, "full").batch([19])
    assert work["flops"] == counted(step_of(build(tiny_config(twin)), 1, 19))


@pytest.mark.parametrize("model_type", ["internlm2", "chatglm"])
def test_its_sizes_are_not_guessed(model_type):
    with pytest.raises(ConfigError, match="hidden_size is missing"):
        from_config({"model_type": model_type})
