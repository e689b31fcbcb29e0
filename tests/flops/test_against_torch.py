"""Each family and each way of training, against torch's count of a tiny random model."""

import dataclasses

import peft
import pytest
import torch
import transformers
from pytest import approx
from torch import nn

from perfd import flops
from perfd.flops import from_config
from tests.support.models import LENGTH, ROWS, TEXT, build, counted, step_of, tiny_config

BATCH = [LENGTH] * ROWS
CUSTOM_CODE = {"qwen", "chatglm", "internlm2", "kimi_k2", "mimo"}  # not in transformers
# PEFT adapts the fused experts of the first ones. It cannot wrap some linears of the others.
LORA_TARGETS = {
    **dict.fromkeys(
        (
            *("mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "minimax_m2"),
            *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"),
        ),
        r".*self_attn\.(\w*proj\w*|indexer\.w\w+)",
    ),
    "qwen3_next": r".*_attn\.\w*proj\w*",
    "nemotron_h": ["in_proj", "q_proj", "v_proj", "up_proj", "down_proj"],
    "llama4_text": r".*_proj",
    "deepseek_v4": ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "gate_proj", "down_proj"],
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 3,
    "moe_intermediate_size": 28,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
}


def formula(config, key="flops", **options):
    return from_config(config, "full", **options).batch(BATCH)[key]


@pytest.mark.parametrize("model_type", TEXT)
def test_each_family_to_the_integer(model_type):
    model = build(config := tiny_config(model_type))
    saved = {**config.to_dict(), "architectures": [type(model).__name__]}
    written = {**TEXT[model_type], "model_type": model_type}
    assert formula(config) == formula(saved) == formula(written) == counted(step_of(model))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"head_dim": None, "num_key_value_heads": None}),
        ("gpt2", {"n_inner": 72}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("deepseek_v3", {"q_lora_rank": None, "first_k_dense_replace": 0}),
        ("deepseek_v32", {"mlp_layer_types": ["sparse", "dense", "dense", "sparse"]}),
        ("glm_moe_dsa", {"index_topk_pattern": None, "index_topk_freq": 2}),
        ("gemma4_text", {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
        ("gemma4_text", GEMMA4_EXPERTS),
        ("llama4_text", {"moe_layers": [0], "attention_chunk_size": None}),
        ("nemotron_h", {"moe_latent_size": 20, "mamba_n_groups": 3}),
    ],
)
def test_variants_to_the_integer(model_type, changes):
    config = tiny_config(model_type, **changes)
    written = {**TEXT[model_type], **changes, "model_type": model_type}
    assert formula(config) == formula(written) == counted(step_of(build(config)))


def test_the_first_qwen_is_a_llama_with_half_of_its_intermediate_size():
    """Its code is not in transformers. There, w1 and w2 each have half as many outputs."""
    llama = tiny_config("llama", num_key_value_heads=4)
    qwen = {**TEXT["llama"], "model_type": "qwen", "kv_channels": 16, "intermediate_size": 160}
    assert formula(qwen) == counted(step_of(build(llama)))


@pytest.mark.parametrize("model_type", sorted(set(flops.MODEL_TYPES) - CUSTOM_CODE))
def test_what_a_file_leaves_out_is_what_transformers_fills_in(model_type):
    needed = {"num_experts_per_tok": 6} if model_type == "deepseek_v2" else {}  # it has no default
    full = from_config(transformers.AutoConfig.for_model(model_type, **needed))
    bare = from_config({"model_type": model_type, **needed})
    images = None
    if full.has_vision:
        images = [(1, 20, 12)] if "qwen" in model_type else 1
    assert bare.batch([10_000], images=images) == full.batch([10_000], images=images)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((name, {"sliding_window": 5}) for name in ("mistral", "mixtral", "phi3", "gpt_oss")),
        ("gemma2", {"sliding_window": 5}),
        ("gemma3_text", {"sliding_window": 5, "sliding_window_pattern": 4}),
        *(
            (name, {"sliding_window": 5, "use_sliding_window": use, "max_window_layers": 1})
            for name in ("qwen2", "qwen3", "qwen2_moe", "qwen3_moe")
            for use in (False, True)
        ),
        ("llama", {"sliding_window": 5}),
        ("modernbert", {"local_attention": 10, "global_attn_every_n_layers": 4}),
        ("bert", {}),
    ],
)
def test_causal_attention_is_what_the_models_own_masks_leave(model_type, settings):
    """The formula is the area under the mask, without the half of a key on its diagonal."""
    length, written = 200, {**TEXT[model_type], **settings}
    for key in ("sliding_window", "local_attention"):
        if key in written:
            written[key] *= 10
    model = build(transformers.AutoConfig.for_model(model_type, **written)).eval()
    weights = model(torch.randint(5, 90, (1, length)), output_attentions=True).attentions
    attended = sum((layer[0, 0] > 0).sum().item() for layer in weights) / (4 * length**2)

    causal, full = (
        from_config({**written, "model_type": model_type}, attention).by_part(length)
        for attention in ("causal", "full")
    )
    assert causal["attention_scores"] / full["attention_scores"] == approx(attended, rel=0.01)


@pytest.mark.parametrize("model_type", ["llama", "bert", "xlm-roberta"])
def test_a_classifier_runs_no_vocabulary_head(model_type):
    config = tiny_config(model_type)
    model = build(config, "SequenceClassification")
    expected = approx(counted(step_of(model)), rel=0.01)
    assert formula(config, lm_head=False) == expected
    adapter = {"r": 2, "target_modules": "all-linear"}
    classifying = formula(config, lora={**adapter, "task_type": "SEQ_CLS"})
    assert classifying == formula(config, lora=adapter, lm_head=False)
    assert formula({**config.to_dict(), "architectures": [type(model).__name__]}) == expected


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((name, {"target_modules": "all-linear"}) for name in ("llama", "phi3", "gemma2")),
        *((name, {"target_modules": "all-linear"}) for name in ("gpt_neox", "bert", "gpt_oss")),
        *((name, {}) for name in ("llama", "gpt2", "bert")),  # PEFT's own choice of targets
        ("llama", {"target_modules": ["down_proj"]}),
        ("llama", {"target_modules": r".*\.(q|o)_proj"}),
        (
            "llama",
            {"target_modules": ["q_proj", "k_proj", "v_proj"], "layers_to_transform": [2, 3]},
        ),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {"target_modules": "all-linear", "exclude_modules": ["up_proj"]}),
        ("llama", {"layers_to_transform": [3], "modules_to_save": ["input_layernorm"]}),
        ("llama", {"layers_to_transform": [3], "trainable_token_indices": [1]}),
        ("qwen3_moe", {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}),
        ("deepseek_v3", {"target_modules": ["q_a_proj", "kv_b_proj", "o_proj"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora(model_type, settings, tmp_path):
    config = tiny_config(model_type)
    model = peft.get_peft_model(build(config), peft.LoraConfig(r=6, **settings))
    adapter = model.peft_config["default"]
    adapter.save_pretrained(tmp_path)
    expected = approx(counted(step_of(model)), rel=0.01)
    assert formula(config, lora=adapter) == formula(config, lora=tmp_path) == expected
    if settings == {"target_modules": "all-linear"}:
        assert formula(config, lora=6) == expected


@pytest.mark.parametrize("model_type", TEXT)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_on_each_family(model_type):
    """On all linears, or on attention's where that would take in fused experts."""
    adapter = {"r": 6, "target_modules": LORA_TARGETS.get(model_type, "all-linear")}
    config = tiny_config(model_type)
    model = peft.get_peft_model(build(config), peft.LoraConfig(**adapter))
    assert formula(config, lora=adapter) == counted(step_of(model))


@pytest.mark.parametrize(
    ("options", "modules", "tied"),
    [
        ({"frozen": "head"}, ["lm_head"], False),
        ({"frozen": "embeddings"}, ["model.embed_tokens"], False),
        ({"frozen": "embeddings"}, ["model.embed_tokens"], True),
        ({"frozen_layers": 2}, ["model.layers.0", "model.layers.1"], False),
        (
            {"frozen": ["embeddings"], "frozen_layers": 2},
            ["model.embed_tokens", "model.layers.0", "model.layers.1"],
            False,
        ),
    ],
)
def test_frozen_parts(options, modules, tied):
    config = tiny_config("llama", tie_word_embeddings=tied)
    model = build(config)
    for name in modules:
        model.get_submodule(name).requires_grad_(False)
    assert formula(config, **options) == counted(step_of(model))


def test_each_variant_of_lora_that_peft_declares_is_refused():
    fields = dataclasses.fields(peft.LoraConfig)
    variants = [{each.name: True} for each in fields if each.metadata.get("is_lora_variant")]
    variants += [{f.name: name} for f in fields for name in f.metadata.get("lora_variants", ())]
    assert {"use_dora": True} in variants
    for variant in variants:
        with pytest.raises(flops.ConfigError, match=f"{next(iter(variant))} is .*no formula"):
            formula(tiny_config("llama"), lora={"r": 4, "target_modules": ["q_proj"], **variant})


def hardware(config, **options):
    return formula(config, **options) + formula(config, "recompute_flops", **options)


@pytest.mark.parametrize(
    ("reentrant", "model_type"),
    [  # A family's own part is where it stops early. Without that, one of each shape is enough.
        *((False, name) for name in TEXT),
        *((True, name) for name in ("llama", "gpt2", "gpt_neox", "bert", "modernbert", "mixtral")),
        *((True, name) for name in ("deepseek_v3", "deepseek_v4", "nemotron_h", "gemma4_text")),
    ],
)
def test_full_recomputation(model_type, reentrant):
    config = tiny_config(model_type)
    model = build(config)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert formula(config, recompute="full") == formula(config)
    assert hardware(config, recompute="full", early_stop=not reentrant) == counted(step_of(model))


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]])
def test_lora_with_recomputation(targets):
    """For it, transformers also computes the gradient of the first layer's input."""
    config, adapter = (
        tiny_config("llama", num_hidden_layers=12),
        {"r": 6, "target_modules": targets},
    )
    model = build(config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(**adapter))
    options = {"recompute": "full", "early_stop": True, "input_gradients": "language"}
    assert hardware(config, lora=adapter, **options) == counted(step_of(model))
    assert formula(config, lora=adapter, **options) == formula(config, lora=adapter)


@pytest.mark.parametrize("recompute", ["core_attn", "full_attn"])
def test_selective_recomputation(recompute, monkeypatch):
    def again(function):
        def checkpointed(*arguments, **options):
            with torch.utils.checkpoint.set_checkpoint_early_stop(False):
                checkpoint = torch.utils.checkpoint.checkpoint
                return checkpoint(function, *arguments, use_reentrant=False, **options)

        return checkpointed

    llama, config = transformers.models.llama.modeling_llama, tiny_config("llama", use_cache=False)
    target = (llama, "eager_attention_forward")
    if recompute == "full_attn":
        target = (llama.LlamaAttention, "forward")
    monkeypatch.setattr(*target, again(getattr(*target)))
    assert hardware(config, recompute=recompute) == counted(step_of(build(config)))


def test_multi_token_prediction_is_a_projection_a_layer_and_the_head_again():
    config = tiny_config("deepseek_v3")
    deeper = build(tiny_config("deepseek_v3", num_hidden_layers=5))

    def beside():
        joined = nn.Linear(96, 48)(torch.zeros(ROWS, LENGTH, 96, requires_grad=True))
        deeper.lm_head(joined).sum().backward()

    assert formula(config, mtp=True) == counted(step_of(deeper)) + counted(beside)
    assert (
        formula(config) == formula(config, mtp=0) < formula(config, mtp=1) < formula(config, mtp=2)
    )


def test_padding_and_packing():
    config, lengths = tiny_config("llama"), [19, 7, 3]
    model = build(config)
    alone = sum(counted(step_of(model, 1, length)) for length in lengths)
    padded = from_config(config, "full").batch(lengths, padded_to=19)
    assert from_config(config, "full").batch(lengths)["flops"] == padded["flops"] == alone
    assert padded["flops"] + padded["padding_flops"] == counted(step_of(model, 3, 19))
