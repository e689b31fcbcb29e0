import json
import subprocess
import sys

import pytest
import torch
import transformers
from pytest import approx

from perfd.cli import main
from tests.flops.published import ROWS
from tests.support.models import BASE, GROUPED, build, counted
from tests.support.processes import H100

# torchtitan's log line for Llama 3 8B: 35,008 tokens/s on 8 H100s, 253.41 TFLOP/s and 25.62%.
(LLAMA,) = (row["config"] for row in ROWS if row["id"] == "torchtitan-8b-logline")
SPEED = ("--tokens-per-second", "35008", "--devices", "8")


@pytest.fixture
def flops(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))

    def flops(*flags, status=0):
        assert main(["flops", str(tmp_path), "--seq-len", "8192", *flags]) == status
        return capsys.readouterr()

    return flops


def test_it_checks_a_figure_from_a_log(flops):
    lines = [line.split() for line in flops(*SPEED, "--device", H100).out.splitlines()]
    assert ["model", "51.470", "57.913"] in lines
    assert ["TFLOP/s", "per", "device", "225.2", "253.4"] in lines
    assert ["MFU", "22.76%", "25.61%"] in lines  # they divide by 989, and the table has 989.4


def test_json_has_the_parts_under_both_conventions(flops):
    report = json.loads(flops(*SPEED, "--peak-tflops=989", "--recompute=full", "--json").out)
    causal, full = report["causal"], report["full"]
    assert full["mfu_ratio"] == approx(0.2562, rel=1e-3)
    assert full["parts"]["attention_scores"] == 2 * causal["parts"]["attention_scores"]
    assert sum(full["parts"].values()) == full["flops_per_token"]
    layers = 1 - full["parts"]["head"] / full["flops_per_token"]
    assert full["hfu_ratio"] == approx(full["mfu_ratio"] * (1 + layers / 3))
    assert (report["flops_source"], report["sample"]) == ("formula", {"tokens": 8192})
    assert json.loads(flops("--json").out)["causal"]["mfu_ratio"] is None


def test_lora_by_its_rank(flops):
    report = json.loads(flops("--lora", "16", "--seq-len", "2048", "--json").out)
    assert report["causal"]["flops_per_token"] == approx(31.83e9, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--seq-len", "8k"], "--seq-len"),
        (["--tokens-per-second", "5"], "give both --tokens-per-second and --devices"),
        (["--device", H100], "needs --tokens-per-second"),
        ([*SPEED, "--device", "H100"], f'"{H100}"'),
        ([*SPEED, "--device", "X1\x1b[2J"], "give --peak-tflops"),
        ([*SPEED, "--device", H100, "--precision", "int3"], "--precision"),
        (["--target-len", "5"], "leave out --target-len"),
        ([*SPEED, "--samples-per-second", "5"], "not both"),
        (["--lora", "nowhere"], "cannot read nowhere"),
    ],
)
def test_a_mistake_gets_one_line(flops, flags, cause):
    (line,) = flops(*flags, status=2).err.splitlines()
    assert (cause in line, line.isprintable()) == (True, True), line


T5 = {"model_type": "t5", "d_model": 48, "d_kv": 10, "d_ff": 80, "num_layers": 2, "num_heads": 3}
VIT = {**BASE, "model_type": "vit", "image_size": 32, "patch_size": 8}
WHISPER = {"model_type": "whisper", "d_model": 48, "max_source_positions": 15, "num_mel_bins": 7}
WHISPER |= {"encoder_layers": 2, "decoder_layers": 1}
OLMOE = {**GROUPED, "model_type": "olmoe", "num_experts": 5, "num_experts_per_tok": 2}


def ids(length):
    return torch.randint(5, 90, (1, length))


@pytest.fixture
def flops_of(tmp_path, capsys, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_VERBOSITY"):  # to undo what the command sets
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)

    def flops_of(config, flags, status=0):
        (tmp_path / "config.json").write_text(json.dumps(config))
        capsys.readouterr()
        assert main(["flops", str(tmp_path), *flags.split()]) == status
        return capsys.readouterr()

    return flops_of


@pytest.mark.parametrize(
    ("config", "flags", "kind", "inputs", "tokens"),
    [
        (OLMOE, "--seq-len 19", "CausalLM", {"input_ids": ids(19)}, 19),
        (  # it reads its input's values, so it needs fake tensors
            {**BASE, "model_type": "deberta-v2", "num_hidden_layers": 1},
            *("--seq-len 19", "MaskedLM", {"input_ids": ids(19)}, 19),
        ),
        (  # the family has a formula, but not for this key
            {**BASE, "model_type": "bert", "add_cross_attention": True, "is_decoder": True},
            *("--seq-len 19", "CausalLM", {"input_ids": ids(19)}, 19),
        ),
        (
            *(T5, "--seq-len 19 --target-len 7", "Seq2SeqLM"),
            *({"input_ids": ids(19), "decoder_input_ids": ids(7)}, 26),
        ),
        (
            *(WHISPER, "--seq-len 7", "SpeechSeq2Seq"),
            *({"input_features": torch.zeros(1, 7, 30), "decoder_input_ids": ids(7)}, 7),
        ),
        (VIT, "", "ImageClassification", {"pixel_values": torch.zeros(1, 3, 32, 32)}, None),
    ],
    ids=["experts", "an encoder", "a refused key", "t5", "whisper", "vit"],
)
def test_a_model_without_a_formula_is_counted(flops_of, config, flags, kind, inputs, tokens):
    model = build(transformers.AutoConfig.for_model(**config), kind)
    expected = counted(lambda: model(**inputs).logits.sum().backward())
    report = json.loads(flops_of(config, f"{flags} --json").out)
    assert (report["flops_source"], report["causal"]) == ("counted", None)
    assert report["architecture"] == type(model).__name__
    assert report["full"]["flops_per_sample"] == approx(expected, rel=1e-3)
    assert report["full"]["flops_per_token"] == (tokens and approx(expected / tokens, rel=1e-3))


def test_the_mfu_of_an_image_model(flops_of):
    """ViT-B/16 is known as 17.6 G multiplications an image, and training is 6 FLOPs for each."""
    flags = "--samples-per-second 8000 --devices 8 --peak-tflops 1000"
    first, *rows, last = flops_of({"model_type": "vit"}, flags).out.splitlines()
    assert first == "vit: training, on images of 224 x 224 pixels"
    assert rows[0].split() == ["GFLOPs", "per", "sample", "full"]
    assert float(rows[3].split()[1].rstrip("%")) == approx(17.6 * 6 / 10, rel=0.01)
    assert last == "FLOPs counted by running ViTForImageClassification on the meta device"


def test_a_count_follows_lm_head(flops_of):
    def per_token(flag):
        report = json.loads(flops_of(OLMOE, f"--seq-len 5 --json {flag}").out)
        return report["full"]["flops_per_token"]

    assert per_token("--lm-head") - per_token("--no-lm-head") == approx(6 * 48 * 104)


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (LLAMA, "", "needs --seq-len"),
        (T5, "", "needs --seq-len"),
        (T5, "--seq-len 9 --lora 8 --recompute full", "cannot apply --recompute, --lora"),
        (VIT, "--seq-len 9", "leave out --seq-len"),
        (VIT, "--tokens-per-second 9 --devices 1", "give --samples-per-second"),
        ({"model_type": "resnet"}, "", "needs --image-size"),
        ({**T5, "architectures": ["pipeline"]}, "--seq-len 9", "no class 'pipeline'"),
        ({**T5, "d_model": "wide"}, "--seq-len 9", "d_model"),
        ({**LLAMA, "hidden_size": 0}, "--seq-len 9", "hidden_size must be"),
        (
            {**LLAMA, "auto_map": {"AutoModel": "own.Model"}, "attention_chunk_size": 8},
            *("--seq-len 9", "Its own code may differ"),
        ),
    ],
)
def test_what_a_count_cannot_do_gets_one_line(flops_of, config, flags, cause):
    (line,) = flops_of(config, flags, status=2).err.splitlines()
    assert cause in line


def test_code_that_comes_with_a_model_never_runs(flops_of, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    assert "never runs code" in flops_of({**own, "model_type": "own"}, "--seq-len 9", status=2).err
    assert "the model's own code" in flops_of({**own, **OLMOE}, "--seq-len 9").err
    assert not (tmp_path / "ran").exists()


def test_without_torch_it_says_what_to_install(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(VIT))
    code = "import sys, perfd.cli; sys.modules['torch'] = None; sys.exit(perfd.cli.main())"
    done = subprocess.run(
        [sys.executable, "-c", code, "flops", tmp_path], capture_output=True, text=True, check=False
    )
    assert done.returncode == 2
    assert done.stderr.endswith("pip install torch transformers\n")
