"""What is detected of a live model, against torch's count of a step of it."""

import re

import peft
import pytest
import torch
import transformers
from pytest import approx
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from perfd.flops import ConfigError
from perfd.integrations._counting import why
from perfd.integrations._guards import UncountableError
from perfd.integrations._torch.models import costs_of
from tests.flops.test_vision import CASES, Case
from tests.support.models import LENGTH, ROWS, TEXT, build, counted, step_of, tiny_config

IDS = torch.randint(5, 90, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))


def llama(kind=None):
    return build(tiny_config("llama", use_cache=False), kind)


def freezing(*words, model=None):
    model = model or llama()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(word in name for word in words))
    return model


def adapted(model=None, **options):
    options = {"r": 4, "target_modules": "all-linear", **options}
    return peft.get_peft_model(model or llama(), peft.LoraConfig(**options))


def checkpointed(model=None, **options):
    model = model or llama()
    model.gradient_checkpointing_enable(**options)
    return model


def wrapped_for_fsdp():
    model = llama()
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = checkpoint_wrapper(layer)
    return model


def pruned():
    model = llama()
    model.model.layers = model.model.layers[:2]
    return model


def with_more_heads():
    model = llama()
    model.medusa = torch.nn.Linear(48, 8 * 104)
    return model


def with_a_narrow_layer():
    model = llama()
    model.model.layers[2].mlp = type(model.model.layers[2].mlp)(
        tiny_config("llama", intermediate_size=40)
    )
    return model


def with_a_smaller_head():
    model = llama()
    model.lm_head = torch.nn.Linear(48, 2)
    return model


def with_bottleneck_adapters():
    model = llama()
    for layer in model.model.layers:
        layer.mlp.adapter = torch.nn.Linear(48, 48)
    return model


def without_causal_attention():
    """As LLM2Vec changes a decoder."""
    model = llama()
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    return model


def tuned(method, **options):
    return peft.get_peft_model(llama(), method(task_type="CAUSAL_LM", **options))


def of_another_family(kind, model_type, **sizes):
    with torch.device("meta"):
        return kind.from_config(transformers.AutoConfig.for_model(model_type, **sizes))


def with_a_second_adapter():
    model = adapted()
    model.add_adapter("reference", peft.LoraConfig(r=9, target_modules=["up_proj"]))
    return model


def work_of(model, **inputs):
    """What perfd makes of a step of this model on `inputs`, which have no padding."""
    rows, length = inputs["input_ids"].shape
    images = inputs.get("image_grid_thw", len(inputs.get("pixel_values", ())))
    return costs_of(model, "full").batch([length] * rows, images=images)


def hardware_flops(model, batch):
    work = work_of(model, **batch)
    return work["flops"] + work["recompute_flops"]


MODELS = {
    "plain": llama,
    "a classifier": lambda: llama("SequenceClassification"),
    "an encoder": lambda: build(tiny_config("bert")),
    "the last layers alone": lambda: freezing("embed", "lm_head", "layers.0.", "layers.1."),
    "frozen embeddings": lambda: freezing("embed"),
    "lora": adapted,
    "lora and a head": lambda: adapted(target_modules=["v_proj"], modules_to_save=["lm_head"]),
    "lora by an expression": lambda: adapted(target_modules=r".*\.[23]\.mlp\.up_proj"),
    "checkpointing": checkpointed,
    "reentrant": lambda: checkpointed(gradient_checkpointing_kwargs={"use_reentrant": True}),
    "every other layer": lambda: checkpointed(every_n_layers=2),
    "torch's wrapper": wrapped_for_fsdp,
    "only tied embeddings": lambda: freezing("layers.", model=build(tiny_config("gemma"))),
    "lora on the head": lambda: adapted(target_modules=["lm_head", "v_proj"]),
    "an encoder that classifies": lambda: build(tiny_config("roberta"), "SequenceClassification"),
    "a saved head under each of its names": lambda: adapted(
        build(tiny_config("gpt_neox")), modules_to_save=["lm_head", "embed_out"]
    ),
    "a saved head that is not there": lambda: adapted(modules_to_save=["embed_out"]),
    "a rank for each module": lambda: adapted(rank_pattern={"q_proj": 12, r"2\.mlp\.\w+": 1}),
    "a second adapter that is not active": with_a_second_adapter,
    "lora without peft's model": lambda: peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["up_proj"]), llama()
    ),
    "lora that was merged": lambda: adapted().merge_and_unload().requires_grad_(),
    "lora and a layer's module": lambda: adapted(
        target_modules=["v_proj"], modules_to_save=["down_proj"]
    ),
    "late lora, checkpointed": lambda: adapted(
        checkpointed(), target_modules=["v_proj"], layers_to_transform=[3]
    ),
    "late lora, and every other layer": lambda: adapted(
        checkpointed(every_n_layers=2), target_modules=["v_proj"], layers_to_transform=[3]
    ),
    "the last layers, checkpointed": lambda: checkpointed(
        freezing("embed", "layers.0.", "layers.1.")
    ),
    "unlike layers, some checkpointed": lambda: checkpointed(
        build(tiny_config("qwen3_moe", use_cache=False)), every_n_layers=2
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", MODELS)
def test_text_models(name):
    model = MODELS[name]()
    expected = counted(step_of(model, input_ids=IDS))
    assert hardware_flops(model, {"input_ids": IDS}) == approx(expected, rel=0.01)


@pytest.mark.parametrize("model_type", TEXT)
def test_the_live_model_of_each_family_fits_its_config(model_type):
    model = build(tiny_config(model_type))
    assert costs_of(model, "causal").model_type == model_type
    assert hardware_flops(model, {"input_ids": IDS}) == counted(step_of(model, input_ids=IDS))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "reentrant"), [*((name, False) for name in CASES), ("qwen2_5_vl", True)]
)
def test_a_backward_pass_through_a_frozen_tower_counts_for_hfu_and_not_for_mfu(name, reentrant):
    """With checkpointing, transformers makes the tower's embeddings require gradients too."""
    case = Case(name)
    inputs = case.inputs()
    model = adapted(case.model, target_modules=r"^model\.language_model.*\.(q|v)_proj$")
    needed = counted(step_of(model, **inputs))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    work = work_of(model, **inputs)
    assert work["flops"] == approx(needed, rel=0.002)
    run = counted(step_of(model, **inputs))
    assert work["flops"] + work["recompute_flops"] == approx(run, rel=0.002)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:None of the inputs")
@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl"])
def test_a_tower_that_reentrant_checkpointing_gives_no_gradient_runs_only_forward(name):
    """transformers 4 makes only the language model's embeddings require gradients."""
    case = Case(name)
    model = adapted(case.model, r=1, target_modules=["q_proj", "qkv"])
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    model.get_input_embeddings().register_forward_hook(lambda _, __, out: out.requires_grad_())
    work = work_of(model, **case.inputs())
    run = counted(step_of(model, **case.inputs()))
    assert work["flops"] + work["recompute_flops"] == approx(run, rel=0.01)


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model,
        lambda model: freezing("vision_tower", "visual.blocks", "visual.patch", model=model),
        lambda model: adapted(model, target_modules=r"^model\.language_model.*\.(q|v)_proj$"),
    ],
    ids=["all trains", "a frozen tower", "lora on the language model"],
)
def test_vision_language_models(name, change):
    case = Case(name)
    model = change(case.model)
    assert hardware_flops(model, case.inputs()) == approx(
        counted(step_of(model, **case.inputs())), rel=0.01
    )


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: freezing("layers.2."), "layer 2 is frozen, and an earlier one is not"),
        (lambda: freezing("mlp"), "model.layers.0.mlp.gate_proj.weight is frozen"),
        (lambda: adapted(use_dora=True), "use_dora is set"),
        (lambda: adapted().requires_grad_(), "trains in addition to LoRA"),
        (lambda: freezing("lora_A", "base_layer", "embed", "head", model=adapted()), "both train"),
        (lambda: freezing("model."), "the head is the only part"),
        (lambda: tuned(peft.PromptTuningConfig, num_virtual_tokens=4), "is 'PROMPT_TUNING', which"),
        (lambda: tuned(peft.PrefixTuningConfig, num_virtual_tokens=90), "is 'PREFIX_TUNING'"),
        (lambda: tuned(peft.PromptEncoderConfig, num_virtual_tokens=4), "is 'P_TUNING'"),
        (lambda: tuned(peft.IA3Config), "is 'IA3', which perfd has no formula for"),
        (lambda: tuned(peft.AdaLoraConfig, total_step=9), "is 'ADALORA'"),
        (lambda: tuned(peft.LNTuningConfig), "is 'LN_TUNING'"),
        (lambda: tuned(peft.LoraConfig, alora_invocation_tokens=[7]), "alora_invocation_tokens"),
        (lambda: adapted(target_modules=["embed_tokens"]), "no LoRA adapter on a linear layer"),
        (lambda: adapted().requires_grad_(False), "no LoRA adapter on a linear layer trains"),
        (  # the defaults are the sizes of t5-small and of whisper-tiny
            lambda: of_another_family(transformers.AutoModelForSeq2SeqLM, "t5"),
            "model_type is 't5', which has no formula",
        ),
        (
            lambda: of_another_family(transformers.AutoModelForSpeechSeq2Seq, "whisper"),
            "model_type is 'whisper', which has no formula",
        ),
        (with_a_narrow_layer, r"2\.mlp\.gate_proj has 48 inputs and 40 outputs, .* 48 and 80"),
        (
            with_a_smaller_head,
            "lm_head has 48 inputs and 2 outputs, and the config says 48 and 104",
        ),
        (with_bottleneck_adapters, "mlp.adapter.weight is not in the model's config"),
        (without_causal_attention, "self_attn.is_causal is false"),
        (pruned, "has 2 layers, and its config says 4"),
        (with_more_heads, "medusa.weight is not in the model's config"),
        (
            lambda: torch.nn.ModuleList([llama(), torch.nn.Linear(300, 300)]).requires_grad_(False),
            "holds more than",
        ),
        (lambda: torch.nn.Linear(2, 2), "Linear trains no model of transformers"),
        (lambda: torch.nn.ModuleList([llama(), llama()]), "several models"),
        (lambda: torch.nn.ModuleList([llama(), torch.nn.Linear(300, 300)]), "trains more than"),
    ],
)
def test_a_model_without_a_formula_is_refused_and_not_guessed(make, reason):
    model = make()
    with pytest.raises((UncountableError, ConfigError)) as raised:
        costs_of(model, "causal")
    assert re.search(reason, why(raised.value))
    assert "perfd.flops.count" not in why(raised.value)
