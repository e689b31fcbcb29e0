"""The precision that decides the peak, for plain and for quantised models."""

from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

import perfd
from perfd.devices.rating import PeakResolver
from perfd.integrations._torch.models import costs_of, hardware_of, why_no_peak_fits
from perfd.integrations.transformers import attach
from perfd.protocol import Snapshot
from tests.integrations.trainers.calls import batch_of, plain, training
from tests.support.models import build, counted, step_of, tiny_config

CPU = torch.device("cpu")
SIZES = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 1000, "use_cache": False}


@pytest.fixture(autouse=True)
def _without_a_session(monkeypatch):
    monkeypatch.setattr(perfd.client._default, "session", None)
    monkeypatch.setattr(perfd.client._default, "_init_arguments", {})


def llama():
    return build(tiny_config("llama", **SIZES))


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))


def precision(model, autocast=None):
    return hardware_of(model, CPU, autocast)["precision"]


@pytest.fixture
def with_bitsandbytes(tmp_path):
    """Load a model as QLoRA's recipe does. The head and the embeddings end up in fp32."""
    pytest.importorskip("bitsandbytes")
    llama().save_pretrained(tmp_path)

    def load(**options):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path,
            dtype=torch.bfloat16,
            attn_implementation="eager",
            quantization_config=transformers.BitsAndBytesConfig(**options),
        )
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        return with_lora(model).train()

    return load


def test_it_is_that_of_autocast_or_else_of_the_weights():
    assert hardware_of(llama(), CPU, None) == {"device_name": "cpu", "precision": "fp32"}
    assert precision(llama().bfloat16()) == "bf16"
    assert precision(llama(), "fp16") == "fp16"


def test_large_fp32_embeddings_and_a_frozen_teacher_do_not_decide_it():
    model = llama().bfloat16()
    model.model.embed_tokens.float()
    assert precision(model) == "bf16"
    teacher = llama().bfloat16().requires_grad_(False)
    assert precision(torch.nn.ModuleList([teacher, llama()])) == "fp32"


def test_qlora_with_bf16_compute_is_divided_by_the_bf16_peak(with_bitsandbytes):
    model = with_bitsandbytes(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    assert model.get_input_embeddings().weight.dtype == torch.float32
    snapshot = Snapshot(
        run="qlora",
        client_id="",
        sequence=0,
        age_seconds=0,
        device_name="NVIDIA A100-SXM4-80GB",
        precision=precision(model),
    )
    assert PeakResolver({}, boot_id="").resolve(snapshot, ()).peak_flops_per_second == 312e12


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "fp32"),
        ({"bnb_4bit_compute_dtype": "float16"}, "fp16"),
        ({"bnb_4bit_compute_dtype": "float32", "bnb_4bit_quant_storage": "bfloat16"}, "fp32"),
    ],
)
def test_4_bit_layers_multiply_in_their_compute_type(with_bitsandbytes, options, expected):
    model = with_bitsandbytes(load_in_4bit=True, **options)
    assert (precision(model), precision(model, "bf16")) == (expected, "bf16")


def test_packed_weights_cost_as_much_as_those_that_they_stand_for(with_bitsandbytes):
    model = with_bitsandbytes(load_in_4bit=True)
    work = costs_of(model, "full").batch([19] * 3)
    assert work["flops"] == counted(step_of(with_lora(llama()), 3, 19))


def test_8_bit_layers_give_no_mfu_until_the_user_chooses_a_peak(
    with_bitsandbytes, finished, daemon, monkeypatch, tmp_path
):
    """On a GPU, their forward pass is in int8 and their backward pass is not."""
    model = with_bitsandbytes(load_in_8bit=True)
    monkeypatch.delenv("PERFD_PEAK_TFLOPS")

    def train(run, **options):
        attach(trainer := training(tmp_path, model, plain, batch_of([19] * 3, 19)), run, **options)
        trainer.train()
        return daemon.runs()[run]

    view = train("8 bits")
    assert (view["trained_tokens"], view["trained_flops"]) == (2 * 3 * 19, None)
    assert "which peak fits the model's Linear8bitLt" in view["overall"]["absent"]["mfu_ratio"]
    view = train("8 bits as bf16", precision="bf16", attention="full")
    assert view["trained_flops"] == 2 * counted(step_of(with_lora(llama()), 3, 19))


def with_stand_ins(model, module, name, **members):
    """Replace the layers' linears with stand-ins for another library's, which have no weight."""
    kind = type(name, (torch.nn.Module,), {"__module__": module, **members})
    for path, linear in list(model.model.named_modules()):
        if isinstance(linear, torch.nn.Linear):
            packed = kind()
            packed.in_features, packed.out_features = linear.in_features, linear.out_features
            packed.register_buffer("qweight", torch.zeros(linear.weight.numel() // 8).int())
            model.model.set_submodule(path, packed)
    return model


@pytest.mark.parametrize(
    ("module", "dtype", "autocast", "expected"),
    [
        ("gptqmodel.nn_modules.qlinear.torch", torch.float16, None, "fp16"),
        ("awq.modules.linear.gemm", torch.float32, "bf16", "bf16"),
        ("awq.modules.linear.gemm", torch.float32, None, None),
        ("some_other_library", torch.bfloat16, "bf16", None),
    ],
)
def test_weight_only_layers_multiply_in_the_type_of_their_inputs(module, dtype, autocast, expected):
    model = with_stand_ins(llama().to(dtype), module, "QuantLinear")
    assert precision(model, autocast) == expected


def test_torchaos_training_layers_multiply_in_fp8():
    config = SimpleNamespace(emulate=False)
    model = with_stand_ins(llama(), "torchao.float8.float8_linear", "Float8Linear", config=config)
    assert precision(model, "bf16") == "fp8"


def test_an_fp8_checkpoint_and_fp64_weights_give_no_mfu():
    """transformers' FP8Linear runs its backward pass in 16 bits."""
    model = llama().bfloat16()
    model.model.layers[0].mlp.up_proj = transformers.integrations.FP8Linear(64, 128)
    for each, reason in ((model, "FP8Linear layers"), (llama().double(), "float64 weights")):
        assert precision(each, "bf16") is None
        assert reason in why_no_peak_fits(each)
