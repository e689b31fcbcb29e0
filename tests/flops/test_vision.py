"""Vision-language models, against torch's count of a tiny random one."""

import peft
import pytest
import torch
import transformers
from pytest import approx

from perfd.flops import from_config
from tests.support.models import TEXT, WIDE_HEADS, build, counted, step_of

IMAGE, START = 100, 101
GRIDS = [(1, 12, 6), (1, 4, 10), (2, 6, 6)]  # windows of 4 patches fit none of them evenly
VIT = {"hidden_size": 40, "intermediate_size": 72, "num_hidden_layers": 3, "num_attention_heads": 2}
VIT |= {"image_size": 32, "patch_size": 4}
QWEN = {"depth": 3, "num_heads": 2, "patch_size": 4}
QWEN_LATER = {**QWEN, "hidden_size": 40, "intermediate_size": 72, "out_hidden_size": 48}
QWEN_3 = {**QWEN_LATER, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
QWEN_TEXT = {
    **WIDE_HEADS,
    **ROPE,
    "hidden_size": 48,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
QWEN_3_5 = {**QWEN_LATER, "num_position_embeddings": 16}
QWEN_3_5_ROPE = {"rope_parameters": {**ROPE["rope_parameters"], "partial_rotary_factor": 1.0}}
LLAMA_4 = {"intermediate_size": 160, "vision_output_dim": 56}
LLAMA_4 |= {"projector_input_dim": 56, "projector_output_dim": 56}
CASES = {
    "llava": ("llava", WIDE_HEADS, VIT, {}),
    "llava on siglip and qwen2": (
        "llava",
        {**WIDE_HEADS, "model_type": "qwen2"},
        {**VIT, "model_type": "siglip_vision_model"},
        {"vision_feature_select_strategy": "full", "vision_feature_layer": [1, -1]},
    ),
    "gemma3": (
        "gemma3",
        WIDE_HEADS,
        {**VIT, "vision_use_head": False},
        {"mm_tokens_per_image": 16},
    ),
    "qwen2_vl": ("qwen2_vl", QWEN_TEXT, {**QWEN, "embed_dim": 40, "hidden_size": 48}, {}),
    "qwen2_5_vl": (
        *("qwen2_5_vl", QWEN_TEXT),
        {**QWEN_LATER, "window_size": 16, "fullatt_block_indexes": [1]},
        {},
    ),
    "qwen3_vl": ("qwen3_vl", QWEN_TEXT, QWEN_3, {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", {**QWEN_TEXT, **EXPERTS}, QWEN_3, {}),
    "qwen3_5": ("qwen3_5", {**TEXT["qwen3_5_text"], **QWEN_3_5_ROPE}, QWEN_3_5, {}),
}
# Its modules have other names than those of the rest, which some tests rely on.
ALL_CASES = {**CASES, "llama4": ("llama4", TEXT["llama4_text"], {**VIT, **LLAMA_4}, {})}


class Case:
    def __init__(self, name):
        kind, text, vision, more = ALL_CASES[name]
        self.is_qwen = kind.startswith("qwen")
        ids = {"image_token_id": IMAGE, "vision_start_token_id": START}
        self.config = transformers.AutoConfig.for_model(
            kind,
            text_config=dict(text),
            vision_config=dict(vision),
            **(ids if self.is_qwen else {"image_token_index": IMAGE}),
            **more,
        )
        self.model = build(self.config, "ImageTextToText")
        self.images = torch.tensor(GRIDS) if self.is_qwen else 2

    def inputs(self):
        """The model itself refuses ids that do not hold one token for each image feature."""
        tokens = from_config(self.config).image_tokens(self.images)
        ids = torch.tensor([[7] * 5 + [IMAGE] * tokens + [9] * 6])
        self.length = ids.shape[1]
        inputs = {
            "pixel_values": torch.randn(2, 3, 32, 32),
            "token_type_ids": (ids == IMAGE).long(),
        }
        if self.is_qwen:
            patches = self.images.prod(dim=1).sum()
            inputs = {"pixel_values": torch.randn(patches, 96), "image_grid_thw": self.images}
            inputs["position_ids"] = torch.arange(self.length).expand(3, 1, -1)
        elif self.config.model_type != "gemma3":
            del inputs["token_type_ids"]
        return {"input_ids": ids, **inputs}

    def count(self):
        return approx(counted(step_of(self.model, **self.inputs())), rel=self.tolerance)

    tolerance = 0.002

    def work(self, **options):
        return from_config(self.config, "full", **options).batch([self.length], images=self.images)

    def freeze(self, part):
        for name, weights in self.model.named_parameters():
            is_projector = "projector" in name or "merger" in name
            is_tower = "visual" in name or "vision" in name
            if part == ("projector" if is_projector else "vision" if is_tower else "language"):
                weights.requires_grad_(False)


@pytest.mark.parametrize("name", ALL_CASES)
@pytest.mark.parametrize("frozen", ["", "vision", "vision projector", "vision language"])
def test_towers_and_frozen_parts(name, frozen):
    case = Case(name)
    for part in frozen.split():
        case.freeze(part)
    expected = case.count()
    assert case.work(frozen=frozen.split())["flops"] == expected


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl"])
@pytest.mark.parametrize(
    "targets", ["all-linear", ["q_proj", "v_proj"], r"model\.language_model\..*_proj"]
)
def test_lora(name, targets):
    case = Case(name)
    case.tolerance = 0.01
    case.model = peft.get_peft_model(case.model, peft.LoraConfig(r=4, target_modules=targets))
    expected = case.count()
    assert case.work(lora=case.model.peft_config["default"])["flops"] == expected


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_takes_in_the_tower(name, reentrant):
    case = Case(name)
    case.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected, work = case.count(), case.work(recompute="full", early_stop=not reentrant)
    assert work["flops"] + work["recompute_flops"] == expected


def test_lora_targets_in_the_names_before_transformers_4_52():
    def work(name, targets, **options):
        case, lora = Case(name), {"r": 4, "target_modules": targets}
        return from_config(case.config, lora=lora, **options).batch([200], images=case.images)

    alone = r"model\.language_model\..*_proj"
    assert work("llava", r"language_model.*_proj") == work("llava", alone)
    with pytest.raises(ValueError, match="before and after transformers"):
        work("qwen2_5_vl", r"model.*_proj")
    assert work("qwen2_5_vl", r"model.*_proj", frozen="vision") == work("qwen2_5_vl", alone)
