"""Live models whose modules are unlike Llama's, against torch's count of a step."""

import copy

import peft
import pytest
import torch
import transformers

from perfd.integrations._counting import Counter
from perfd.integrations._guards import UncountableError
from perfd.integrations._heads import HeadFinder
from perfd.integrations._torch.models import costs_of
from tests.flops.test_against_torch import GEMMA4_EXPERTS, LORA_TARGETS
from tests.flops.test_vision import QWEN_3_5, QWEN_3_5_ROPE, Case
from tests.support.models import TEXT, build, counted, step_of, tiny_config

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

TOWER = {"hidden_size": 32, "num_hidden_layers": 5, "num_attention_heads": 2}
VISION = {**TOWER, "intermediate_size": 40, "num_key_value_heads": 2, "head_dim": 16}
WITH_TOWERS = {
    "gemma4": {
        "text_config": {**TEXT["gemma4_text"], "use_bidirectional_attention": "vision"},
        "vision_config": VISION,
        "audio_config": {**TOWER, "output_proj_dims": 24},
    },
    "mistral3": {
        "text_config": {**TEXT["ministral3"], "model_type": "ministral3"},
        "vision_config": VISION,
        "image_token_index": 100,
    },
    "kimi_k25": {
        "text_config": {**TEXT["deepseek_v3"], "model_type": "kimi_k2"},
        "vision_config": VISION,
        "projection_hidden_size": 32,
    },
    "qwen3_5_moe": {
        "text_config": {**TEXT["qwen3_5_moe_text"], **QWEN_3_5_ROPE},
        "vision_config": QWEN_3_5,
    },
}


def live(name, **changes):
    if name not in WITH_TOWERS:
        return Case(name).model if name == "llama4" else build(tiny_config(name, **changes))
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(WITH_TOWERS[name]))
    return build(config, "ImageTextToText")


def adapted(model, targets, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options))


def charged(model):
    work = costs_of(model, "full").batch([9, 9])
    return work["flops"] + work["recompute_flops"]


@pytest.mark.parametrize("name", [*WITH_TOWERS, "llama4"])
def test_a_text_batch_of_a_model_with_towers(name):
    model = live(name)
    model.gradient_checkpointing_enable()
    assert costs_of(model, "causal").model_type == name
    assert charged(model) == counted(step_of(model, 2, 9))


@pytest.mark.parametrize(
    ("name", "changes", "targets"),
    [
        ("gemma4", {}, r".*language_model.*_proj"),
        ("gemma4_text", GEMMA4_EXPERTS, ["up_proj", "down_proj"]),
        ("qwen3_5_moe_text", {}, ["gate_proj", "up_proj", "down_proj"]),
        ("qwen3_5_text", {}, ["in_proj_z"]),
        *((name, {}, LORA_TARGETS[name]) for name in ("nemotron_h", "deepseek_v4", "glm_moe_dsa")),
    ],
)
def test_lora_with_checkpointing(name, changes, targets):
    model = adapted(live(name, **changes), targets)
    needed = counted(step_of(model, 2, 9))
    model.gradient_checkpointing_enable()
    assert costs_of(model, "full").batch([9, 9])["flops"] == needed
    assert charged(model) == counted(step_of(model, 2, 9))


def test_layers_that_share_the_keys_of_frozen_layers():
    model = live("gemma4_text", num_kv_shared_layers=2)
    model = adapted(model, ["q_proj"], layers_to_transform=[2, 3])
    assert charged(model) == counted(step_of(model, 2, 9))


def test_a_frozen_indexer_changes_nothing():
    model = live("deepseek_v32")
    for layer in model.model.layers:
        layer.self_attn.indexer.requires_grad_(False)
    assert charged(model) == counted(step_of(model, 2, 9))


def with_frozen_embeddings(model):
    model.get_input_embeddings().requires_grad_(False)
    return model


def untied():
    model = live("smollm3")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return with_frozen_embeddings(model)


def reentrant():
    model = live("gemma4_text", num_kv_shared_layers=2)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: adapted(live("kimi_k25"), ["down_proj"]), "routed experts have no adapters"),
        (lambda: with_frozen_embeddings(live("gemma4_text")), "embed_tokens.weight is frozen"),
        (untied, "ties the head to the embeddings"),
        (reentrant, "keys that layers share"),
    ],
)
def test_what_the_formula_would_miss_is_refused(make, reason):
    with pytest.raises(UncountableError, match=reason):
        costs_of(make(), "causal")


def test_gemma4_skips_work_in_its_last_layers_for_logits_to_keep():
    model = live("gemma4_text", num_kv_shared_layers=2)
    batch = {"input_ids": torch.randint(5, 90, (2, 9)), "logits_to_keep": 3}
    head_saves = 2 * 6 * 6 * 48 * 104
    assert counted(step_of(model, **batch)) < charged(model) - head_saves
    assert "may skip positions" in HeadFinder(model).find(batch, None, 6).problem


@pytest.mark.parametrize(
    ("name", "key", "shape", "reason"),
    [
        ("mistral3", "pixel_values", (1, 3, 28, 28), "no vision tower for mistral3"),
        ("kimi_k25", "pixel_values", (4, 3, 14, 14), "no vision tower for kimi_k25"),
        ("gemma4", "pixel_values", (1, 9, 768), "pixel_values have 3 dimensions"),
        ("gemma4", "pixel_values_videos", (2, 9, 768), "pixel_values_videos of gemma4"),
        ("gemma4", "input_features", (1, 9, 128), "input_features of gemma4"),
    ],
)
def test_a_batch_for_a_tower_without_a_formula_gets_no_flops(name, key, shape, reason):
    complaints = []
    counter = Counter(costs_of(live(name), "causal"), None, 1, complaints.append)
    counts = counter.count({"input_ids": torch.randint(5, 90, (2, 9)), key: torch.zeros(shape)})
    assert (counts["tokens"], "flops" in counts) == (18, False)
    assert reason in complaints[0]
