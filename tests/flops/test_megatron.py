"""Megatron's configs, against the same models as transformers describes them, and arithmetic.

tests/trainers compares the real classes with Megatron's own formula.
"""

import json
from argparse import Namespace
from types import SimpleNamespace

import pytest

from perfd.flops import ConfigError, from_config

SIZES = {"hidden_size": 64, "num_attention_heads": 4}
DENSE = {
    **SIZES,
    "num_layers": 4,
    "ffn_hidden_size": 96,
    "num_query_groups": 2,
    "kv_channels": 16,
    "gated_linear_unit": True,
    "vocab_size": 256,
}
LLAMA = {
    **SIZES,
    "model_type": "llama",
    "num_hidden_layers": 4,
    "intermediate_size": 96,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 256,
}
EXPERTS = {"num_moe_experts": 8, "moe_router_topk": 2, "moe_ffn_hidden_size": 32}
RANKS = {"q_lora_rank": 24, "kv_lora_rank": 20, "v_head_dim": 12}
DEEPSEEK = {
    **DENSE,
    **EXPERTS,
    **RANKS,
    "multi_latent_attention": True,
    "qk_head_dim": 16,
    "qk_pos_emb_head_dim": 8,
    "moe_layer_freq": [0, 1, 1, 1],
    "moe_shared_expert_intermediate_size": 32,
}
DEEPSEEK_V3 = {
    **LLAMA,
    **RANKS,
    "model_type": "deepseek_v3",
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_shared_experts": 1,
}
DELTA_RULE = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
# Megatron's config, transformers' config, and from_config's arguments for the latter.
SAME = {
    "GQA": (DENSE, LLAMA, {}),
    "windows": (
        {**DENSE, "window_size": (15, 0), "window_attn_skip_freq": 2},
        {**LLAMA, "model_type": "gemma2", "sliding_window": 16},
        {},
    ),
    "experts": (
        {**DENSE, **EXPERTS},
        {**LLAMA, "model_type": "mixtral", "intermediate_size": 32, "num_local_experts": 8},
        {},
    ),
    "MLA": (DEEPSEEK, DEEPSEEK_V3, {}),
    "MTP": ({**DEEPSEEK, "mtp_num_layers": 2}, DEEPSEEK_V3, {"mtp": 2}),
    "delta rule": (
        {
            **DENSE,
            **DELTA_RULE,
            "experimental_attention_variant": "gated_delta_net",
            "linear_attention_freq": 4,
            "attention_output_gate": True,
        },
        {**LLAMA, **DELTA_RULE, "model_type": "qwen3_5_text"},
        {},
    ),
    "Mamba": (
        {
            **DENSE,
            "gated_linear_unit": False,
            "hybrid_layer_pattern": "M-|*-",
            "mamba_head_dim": 16,
            "mamba_state_dim": 8,
            "mamba_num_groups": 2,
        },
        {
            **LLAMA,
            "model_type": "nemotron_h",
            "hybrid_override_pattern": "M-*-",
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "ssm_state_size": 8,
            "n_groups": 2,
        },
        {},
    ),
    "full": ({**DENSE, "recompute_granularity": "full"}, LLAMA, {"recompute": "full"}),
    "selective": (
        {**DENSE, "recompute_granularity": "selective"},
        LLAMA,
        {"recompute": "core_attn"},
    ),
    "the first layer of each stage": (
        {
            **DENSE,
            "recompute_granularity": "full",
            "recompute_method": "block",
            "recompute_num_layers": 1,
            "pipeline_model_parallel_size": 2,
        },
        LLAMA,
        {"recompute": "full", "no_recompute_layers": (1, 3)},
    ),
}


@pytest.mark.parametrize("attention", ["causal", "full"])
@pytest.mark.parametrize(("megatrons", "other", "options"), SAME.values(), ids=SAME)
def test_a_model_costs_the_same_in_both_descriptions(megatrons, other, options, attention):
    expected = from_config(other, attention, **options).batch([40, 9], 48)
    assert from_config(SimpleNamespace(**megatrons), attention).batch([40, 9], 48) == expected


@pytest.mark.parametrize(
    ("modules", "weights"),
    [
        (["mlp"], 3 * 64 * 96),
        (["shared_experts", "layernorm"], 3 * 3 * 64 * 32),
        (["moe"], 3 * (3 * 3 * 64 * 32 + 64 * 8)),
        (["mla_up_proj"], 4 * (24 * 4 * 24 + 20 * 4 * 28)),
    ],
)
def test_selective_recomputation_runs_the_named_modules_again(modules, weights):
    config = {**DEEPSEEK, "recompute_granularity": "selective", "recompute_modules": modules}
    assert from_config(config).batch([10])["recompute_flops"] == 10 * 2 * weights


def test_each_form_of_the_config_is_read(tmp_path):
    bare = {name: value for name, value in DENSE.items() if name != "vocab_size"}
    (path := tmp_path / "config.json").write_text(json.dumps(DENSE))
    arguments = {**bare, "swiglu": True, "group_query_attention": True, "vocab_size": 250}
    del arguments["gated_linear_unit"]
    models = [
        from_config(SimpleNamespace(**bare), vocab_size=256),
        from_config(SimpleNamespace(transformer=SimpleNamespace(**bare), vocab_size=256)),
        from_config({"transformer": bare, "vocab_size": 129, "should_pad_vocab": True}),
        from_config(Namespace(**arguments)),
        from_config(path),
    ]
    assert [each.per_token(32) for each in models] == [from_config(LLAMA).per_token(32)] * 5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"vocab_size": None}, "pass vocab_size to from_config"),
        ({"experimental_attention_variant": "dsa"}, "is 'dsa', which perfd has no formula"),
        ({"hybrid_layer_pattern": "MK*-"}, "a pattern with 'K'"),
        ({"hybrid_layer_pattern": "M-"}, "num_layers must be 2"),
        ({"is_hybrid_model": True}, "hybrid_layer_pattern is missing"),
        ({"enable_mhc_connections": True}, "enable_mhc_connections is set"),
        ({**EXPERTS, "moe_layer_freq": [0, 1]}, "for each of the 4 layers"),
        ({**EXPERTS, "moe_layer_freq": "([0]+[1]*3)"}, "moe_layer_freq must be a whole number"),
        ({"window_size": 8, "interleaved_attn_pattern": (5, 1)}, "interleaved_attn_pattern is set"),
        ({"window_size": (8, 0), "query_pre_attn_scalar": 224}, "query_pre_attn_scalar is set"),
        ({"window_size": (8, 8)}, "open to later tokens"),
    ],
)
def test_what_has_no_formula_is_refused_with_its_key(change, words):
    with pytest.raises(ConfigError, match=words):
        from_config({**DENSE, **change})
