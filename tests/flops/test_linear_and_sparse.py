"""The conventions for linear and sparse attention, and the keys that these families refuse."""

import pytest
import torch
from pytest import approx

from perfd.flops import ConfigError, from_config
from tests.support.conventions import by_convention
from tests.support.models import TEXT, build, counted, step_of, tiny_config

LENGTH = 200
SPARSE = {
    "llama4_text": {"attention_chunk_size": 60},
    "deepseek_v32": {"index_topk": 50},
    "glm_moe_dsa": {"index_topk": 50},
    "deepseek_v4": {"sliding_window": 40, "index_topk": 20},
}


def written(model_type, **changes):
    return {**TEXT[model_type], **changes, "model_type": model_type}


@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5_text", "nemotron_h", "llama4_text"])
def test_the_form_that_is_charged_gives_the_models_own_output(model_type):
    model = build(tiny_config(model_type, initializer_range=0.2))
    ids = torch.randint(5, 90, (2, 19))
    own = model(ids).logits
    with by_convention(model):
        torch.testing.assert_close(model(ids).logits, own, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("attention", ["causal", "full"])
@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("qwen3_5_text", 24 * 18 * 32 * 128 * 128),  # torchtitan's, in 24 of the 32 layers
        ("nemotron_h", 12 * 128 * 64 * 128),
    ],
)
def test_a_recurrence_costs_the_same_at_any_length(model_type, expected, attention):
    model = from_config({"model_type": model_type}, attention)
    assert [model.by_part(length)["linear_attention"] for length in (1, 99_999)] == [expected] * 2


def test_recomputing_the_scores_takes_in_the_recurrence():
    model = from_config(written("qwen3_5_text"), recompute="core_attn")
    parts = model.by_part(19)
    forward = 19 * (parts["attention_scores"] + parts["linear_attention"]) / 3
    assert model.batch([19])["recompute_flops"] == forward


@pytest.mark.parametrize(
    ("model_type", "keys", "widths", "indexer"),
    [  # widths are heads x (d_qk + d_v); indexer is the forward FLOPs of all indexers for a pair
        ("llama4_text", SPARSE["llama4_text"], 4 * 32, 0),
        ("llama4_text", {"attention_chunk_size": 60, "no_rope_layers": [0, 0, 1, 0]}, 4 * 32, 0),
        ("deepseek_v32", SPARSE["deepseek_v32"], 4 * 30, 4 * 2 * 3 * 13),
        ("glm_moe_dsa", SPARSE["glm_moe_dsa"], 4 * 30, 2 * 2 * 3 * 13),
        ("deepseek_v4", SPARSE["deepseek_v4"], 4 * 32, 2 * 3 * 12 / 4),
        ("olmo3", {"sliding_window": 50}, 4 * 24, 0),
        ("smollm3", {"sliding_window": 50, "use_sliding_window": True}, 4 * 24, 0),
        ("smollm3", {"sliding_window": 50}, 4 * 24, 0),
        ("ministral3", {"sliding_window": 50}, 4 * 32, 0),
        ("gemma4_text", {"sliding_window": 50, "global_head_dim": 16}, 4 * 32, 0),
        ("qwen3_5_text", {}, 4 * 32, 0),
    ],
)
def test_causal_attention_is_the_pairs_that_the_model_attends_to(model_type, keys, widths, indexer):
    config = tiny_config(model_type, **keys)
    with torch.no_grad():
        output = build(config)(torch.randint(5, 90, (1, LENGTH)), output_attentions=True)
    pairs = sum((layer[0, 0] > 0).sum().item() for layer in output.attentions)
    expected = approx(6 * widths * pairs / LENGTH + indexer * LENGTH / 2, rel=0.015)  # half a key
    for source in (config, written(model_type, **keys)):
        assert from_config(source).by_part(LENGTH)["attention_scores"] == expected


@pytest.mark.parametrize("model_type", ["deepseek_v4", "llama4_text", "nemotron_h"])
def test_padding_and_packing(model_type):
    config, lengths = tiny_config(model_type), [19, 7]
    model, costs = build(config), from_config(config, "full")
    alone = [counted(step_of(model, 1, length)) for length in lengths]
    padded = costs.batch(lengths, padded_to=19)
    assert costs.batch(lengths)["flops"] == padded["flops"] == sum(alone)
    assert padded["flops"] + padded["padding_flops"] == 2 * alone[0]
    assert padded["flops"].attention == "full"


@pytest.mark.parametrize("attention", ["causal", "full"])
@pytest.mark.parametrize("model_type", SPARSE)
def test_lengths_on_a_device_give_the_same_and_are_never_read(model_type, attention, monkeypatch):
    model = from_config({"model_type": model_type}, attention, "full")
    lengths = torch.tensor([900_001, 0, 401], dtype=torch.int32)
    expected = model.batch(lengths, 1_000_000)
    assert model.batch(lengths.to("meta"), 1_000_000)["flops"].device.type == "meta"
    monkeypatch.setattr("perfd.flops._model.is_on_a_device", lambda values: True)
    work = model.batch(lengths, 1_000_000)
    assert {key: float(count) for key, count in work.items()} == approx(expected, rel=1e-5)


@pytest.mark.parametrize("model_type", ["llama4_text", "deepseek_v4"])
def test_sums_cannot_give_chunks_or_compressed_keys(model_type):
    with pytest.raises(ValueError, match=r"pass the lengths to batch\(\)"):
        from_config({"model_type": model_type}).from_sums(9, 81, 0)


def test_qwens_multi_token_prediction_is_a_layer_with_softmax_attention():
    config = written("qwen3_5_text", mtp_num_hidden_layers=1)
    kinds = [*config["layer_types"], "full_attention"]
    deeper = build(tiny_config("qwen3_5_text", num_hidden_layers=3, layer_types=kinds))
    projection_and_head = 19 * 6 * (96 * 48 + 48 * 104)
    expected = counted(step_of(deeper, 1, 19)) + projection_and_head
    assert from_config(config, "full", mtp=True).batch([19])["flops"] == expected


@pytest.mark.parametrize("model_type", ["deepseek_v4", "nemotron_h", "gemma4"])
def test_multi_token_prediction_of_another_shape_is_refused(model_type):
    with pytest.raises(ConfigError, match="Leave out mtp"):
        from_config({"model_type": model_type}, mtp=1)


@pytest.mark.parametrize(
    ("model_type", "keys", "reason"),
    [
        *(
            (name, {"is_causal": False}, "is_causal is false")
            for name in ("qwen3_next", "nemotron_h", "gemma4_text", *SPARSE)
        ),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate is False"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 32}, "layer_types must be 32"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5", {"vision_config": {"deepstack_visual_indexes": [1]}}, "deepstack"),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, "hybrid_override_pattern must be"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window is 8"),
        ("minimax_m2", {"shared_intermediate_size": 8}, "shared_intermediate_size"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("deepseek_v2", {}, "num_experts_per_tok is missing"),
        ("deepseek_v32", {"index_topk_freq": 4}, "index_topk_freq"),
        ("deepseek_v4", {"compress_ratios": [8] * 43}, "compress_ratios must hold"),
        ("deepseek_v4", {"compress_ratios": [4]}, "compress_ratios must be 43"),
        ("glm_moe_dsa", {"index_topk_pattern": "FS"}, "index_topk_pattern must be 78"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "attention is 'all'"),
        ("gemma4_text", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "1.intermediate"),
        ("gemma4_text", {"per_layer_config": {"30": {}}}, "not the number of a layer"),
        ("gemma4_text", {"num_kv_shared_layers": 28}, "num_kv_shared_layers must leave"),
        ("gemma4_text", {"enable_moe_block": True}, "top_k_experts is missing"),
        ("llama4_text", {"no_rope_layers": [1]}, "no_rope_layers must have"),
        ("olmo2", {"num_experts": 8}, "num_experts is set"),
    ],
)
def test_a_key_without_a_formula_is_named(model_type, keys, reason):
    with pytest.raises(ConfigError, match=reason):
        from_config({"model_type": model_type, **keys})
