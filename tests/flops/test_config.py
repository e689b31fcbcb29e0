"""Configs as people have them, and broken ones."""

import json
from types import SimpleNamespace

import pytest
from pytest import approx

from perfd.flops import ConfigError, from_config

LLAMA_3 = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
PER_TOKEN = (
    6 * (32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 4096 * 128256) + 6 * 32 * 4096 * 8192
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_or_its_folder_in_any_encoding(tmp_path, encoding):
    text = json.dumps({**LLAMA_3, "_name_or_path": "modèle", "head_dim": None}, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding)
    for source in (tmp_path, str(tmp_path / "config.json")):
        assert from_config(source).per_token(8192) == PER_TOKEN == approx(51.47e9, rel=1e-4)


def test_a_plain_object_and_sizes_written_as_floats():
    config = SimpleNamespace(**{**LLAMA_3, "hidden_size": 4096.0})
    assert from_config(config).per_token(8192) == PER_TOKEN


def test_the_language_model_is_found_nested_or_flat():
    sizes = {key: value for key, value in LLAMA_3.items() if key != "model_type"}
    for config in (
        {"model_type": "llava", "text_config": LLAMA_3, "vocab_size": 7, "hidden_size": 9},
        {"model_type": "llava", "text_config": sizes, "vision_config": None},
        {"model_type": "qwen2_vl", **sizes, "vision_config": {"in_chans": 3}},
        {"model_type": "qwen2_5_vl", "text_config": {**sizes, "model_type": "qwen2_5_vl"}},
    ):
        assert from_config(config).per_token(8192) == PER_TOKEN


@pytest.mark.parametrize(
    ("model_type", "older", "newer"),
    [
        ("gpt2", "n_embd", "hidden_size"),
        ("gpt2", "n_layer", "num_hidden_layers"),
        ("qwen3_moe", "num_experts", "num_local_experts"),
        ("mixtral", "num_experts", "num_local_experts"),
        ("gpt_oss", "experts_per_token", "num_experts_per_tok"),
        ("gemma3_text", "sliding_window_pattern", "_sliding_window_pattern"),
    ],
)
def test_older_names(model_type, older, newer):
    default, one, other = (
        from_config({"model_type": model_type, **change}).per_token(8192)
        for change in ({}, {older: 24}, {newer: 24})
    )
    assert default != one == other


def test_null_turns_off_what_a_default_would_turn_on():
    assert from_config({"model_type": "mistral"}).window == 4096
    assert from_config({"model_type": "mistral", "sliding_window": None}).window is None
    assert from_config({"model_type": "qwen2", "sliding_window": 131072}).window is None


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "model_type is missing"),
        ({"model_type": "mamba"}, r"model_type is 'mamba'.*perfd\.flops\.count"),
        ({"model_type": ["llama"]}, "model_type must be a string"),
        ({**LLAMA_3, "hidden_size": "4096"}, "hidden_size must be a whole number.*'4096'"),
        ({**LLAMA_3, "hidden_size": None}, "hidden_size is missing or null"),
        ({**LLAMA_3, "vocab_size": 0}, "vocab_size"),
        ({**LLAMA_3, "intermediate_size": float("nan")}, "intermediate_size"),
        ({**LLAMA_3, "num_hidden_layers": True}, "num_hidden_layers"),
        ({**LLAMA_3, "num_hidden_layers": 10**9}, "num_hidden_layers must not exceed"),
        ({**LLAMA_3, "num_key_value_heads": 64}, "num_key_value_heads"),
        ({"model_type": "gpt2", "n_embd": -768}, "n_embd"),
        ({"model_type": "mixtral", "num_experts": "8"}, "a whole number, 0 or more"),
        ({"model_type": "gpt2", "n_embd": 0}, "n_embd"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention.*count"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": "gemma2", "layer_types": ["full_attention"]}, "layer_types"),
        (
            {
                "model_type": "qwen2",
                "layer_types": ["linear_attention"] * 32,
                "sliding_window": None,
            },
            "layer_types",
        ),
        ({"model_type": "llava", "text_config": "llama"}, "text_config must be an object"),
        ({"model_type": "llava", "text_config": {"model_type": "x"}}, "text_config.model_type"),
        ({"model_type": "llava", "vision_config": {"patch_size": 0}}, "vision_config.patch_size"),
        (
            {"model_type": "llava", "vision_config": {"model_type": "pixtral"}},
            "vision_config.model_type",
        ),
        (SimpleNamespace(config=LLAMA_3), r"\.config, not the model"),
        ({**LLAMA_3, "num_local_experts": 8}, "num_local_experts is set"),
        (None, "not NoneType"),
    ],
)
def test_a_broken_config_names_the_key(config, message):
    with pytest.raises(ConfigError, match=message):
        from_config(config)


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "No such file"), ('{"a": 1,\n}', "line 2"), ("[]", "JSON object"), ("", "not valid")],
)
def test_a_broken_file_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=f"config.json.*{message}"):
        from_config(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "flash"}, "attention must be one of causal, full"),
        ({"recompute": True}, "recompute"),
        ({"frozen": "vison"}, "frozen"),
        ({"frozen_layers": 33}, "frozen_layers"),
        ({"mtp": True}, "num_nextn_predict_layers"),
        ({"lora": 0}, "rank must be"),
        ({"lora": {"r": 8, "target_modules": ["qproj"]}}, "target_modules matches no"),
        ({"lora": {"r": 8, "target_modules": "("}}, "target_modules is not a regular"),
        ({"lora": {"r": 8, "peft_type": "IA3"}}, "peft_type"),
        ({"lora": {"r": 8}}, "target_modules is not set"),
        ({"lora": {"r": 8, "use_dora": True}}, "use_dora"),
        ({"lora": {"r": 8, "use_bdlora": {"nblocks": 2}}}, "use_bdlora is set"),
        ({"lora": {"r": 8, "init_lora_weights": "mica"}}, "init_lora_weights is 'mica'"),
        (
            {"lora": {"r": 8, "target_modules": ["q_proj"], "rank_pattern": {"(": 2}}},
            "not a regular",
        ),
        ({"lora": {"r": 8, "target_modules": ["q_proj"], "rank_pattern": {"q": 0}}}, "pattern.q"),
        ({"input_gradients": "tower"}, "input_gradients must be one of language, vision"),
        ({"no_recompute_layers": [32]}, "no_recompute_layers contains 32"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        from_config(LLAMA_3, **options)


def test_the_original_llavas_tower_is_not_guessed():
    model = from_config({**LLAMA_3, "model_type": "llava", "mm_vision_tower": "google/siglip"})
    assert (model.per_token(8192), model.has_vision) == (PER_TOKEN, False)
