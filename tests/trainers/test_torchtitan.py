"""The real torchtitan on CPU ranks. `titan/cuda_stand_ins.py` has all that is replaced.

The model is Llama 3's debug model. `pytest -s` prints the figures. perfd's FLOPs are 0.9994 of
torchtitan's. In 0.2.2, the bubble is 20.0% by perfd and 19.9% by the script's clock. In 0.3.0, it
is 19.5% and 20.4%.

Outside this suite, 0.2.0 and 0.2.1 have run on two data-parallel ranks, with saves. 0.3.0 has run
with context parallelism, an interleaved pipeline and torch.compile.
"""

import json
import os

import pytest
from pytest import approx

from tests.support.processes import ROOT, run
from tests.trainers.conftest import programs_of
from tests.trainers.titan import data
from tests.trainers.titan.expected import (
    bubble_in,
    flops_of,
    formula_in,
    lengths_in,
    records,
    rows_in,
)

ENVIRONMENTS = {"0.2": "torchtitan2", "0.3": "torchtitan", "0.4": "torchtitan4"}
VARIABLES = {"PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
each_version = pytest.mark.parametrize("version", ENVIRONMENTS)
# torchtitan counts the norms' weights too, which are 0.06% of this model's.
CLOSE = 0.001


def command(ranks):
    launch = "tests.trainers.titan.launch"
    return ["torchrun", "--standalone", "--nproc-per-node", str(ranks), "-m", launch]


@pytest.fixture
def train(under_perfd, tmp_path):
    data.write(tmp_path)

    def launch(version, ranks, attention="causal", **job):
        variables = {**VARIABLES, "JOB": json.dumps(job), "PERFD_ATTENTION": attention}
        return under_perfd(ENVIRONMENTS[version], *command(ranks), **variables)

    return launch


def train_without_perfd(folder, version, ranks, **job):
    path = f"{programs_of(ENVIRONMENTS[version])}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "JOB": json.dumps(job), "HF_HOME": folder / "cache"}
    variables |= {**VARIABLES, "HF_HUB_OFFLINE": 1}
    result = run(command(ranks), variables, timeout=600, cwd=folder)
    assert result.returncode == 0, result.stderr[-6000:]
    return [rank["losses"] for rank in records(folder)]


@each_version
def test_data_and_tensor_parallelism(train, tmp_path, version):
    job = {"steps": 4, "tensor": 2, "accumulation": 2, "validate": True, "chat": version != "0.2"}
    summary, output = train(version, 4, "full", **job)
    lengths, positions = lengths_in(tmp_path), sum(map(len, rows_in(tmp_path)))
    assert positions == 4 * 2 * 2 * 256  # steps, replicas, micro-batches and their size
    assert (sum(lengths) < positions) == job["chat"] == (summary["padding_ratio"] > 0)
    assert (summary["state"], summary["step"], summary["precision"]) == ("finished", 4, "fp32")
    assert (summary["trained_tokens"], summary["trained_estimated"]) == (sum(lengths), False)
    expected = flops_of(tmp_path, lengths, "full")
    print(f"{sum(lengths)} tokens, FLOPs {summary['trained_flops'] / expected:.5f} of torchtitan's")
    assert summary["trained_flops"] == approx(expected, rel=CLOSE)
    assert summary["parallelism"] == {"tensor": 2, "pipeline": 1, "context": 1, "expert": 1}
    seconds = summary["lifetime_seconds"]
    assert seconds["data"] > 3 * 2 * 0.02
    assert seconds["eval"] > 0 == seconds["checkpoint"]
    assert min(summary["phase_ratio"][name] for name in ("forward", "backward", "optimizer")) > 0
    assert "no MFU" not in output
    losses = [rank["losses"] for rank in records(tmp_path)]
    assert train_without_perfd(tmp_path, version, 4, **job) == losses


@pytest.mark.parametrize("version", ["0.2", "0.3"])  # the pipelines of 0.4 need torch 2.15
def test_a_pipeline(train, tmp_path, version):
    summary, _ = train(version, 2, "full", pipeline=2, slow_stages=True, documents=False, steps=5)
    lengths = list(map(len, rows_in(tmp_path))) if version == "0.2" else lengths_in(tmp_path)
    assert summary["trained_tokens"] == sum(lengths) == 5 * 256
    assert summary["trained_flops"] == approx(flops_of(tmp_path, lengths, "full"), rel=CLOSE)
    assert summary["parallelism"]["pipeline"] == 2
    expected = bubble_in(tmp_path)
    print(f"the bubble is {summary['unused_ratio']['bubble']:.1%}, and {expected:.1%} by its clock")
    assert summary["unused_ratio"]["bubble"] == approx(expected, abs=0.05)
    assert "slow_device" not in [each["kind"] for each in summary["findings"]]


@pytest.mark.parametrize(
    ("version", "mode"), [("0.2", "disabled"), ("0.3", "async"), ("0.4", "async")]
)
def test_a_checkpoint_carries_each_ranks_totals(train, tmp_path, version, mode):
    first, _ = train(version, 2, steps=9, save=mode)
    lengths, saved = lengths_in(tmp_path), tmp_path / "outputs/checkpoint"
    assert first["lifetime_seconds"]["checkpoint"] > 0
    assert not (saved / "step-2").exists()  # torchtitan has purged it
    for folder in ("step-8", "step-9"):
        names = sorted(path.name for path in (saved / folder).glob("perfd*"))
        assert names == ["perfd_state_0.json", "perfd_state_1.json"]

    second, _ = train(version, 2, steps=11, save=mode)
    lengths += lengths_in(tmp_path)
    assert (second["step"], second["restarts"], second["trained_estimated"]) == (11, 1, False)
    assert second["trained_tokens"] == sum(lengths) == 11 * 2 * 256
    assert second["trained_flops"] == approx(flops_of(tmp_path, lengths, "causal"), rel=CLOSE)


def test_checkpoints_load_with_and_without_perfd(train, tmp_path):
    train("0.3", 1, steps=2, save="disabled")
    (losses,) = train_without_perfd(tmp_path, "0.3", 1, steps=3, save="disabled")
    assert len(losses) == 1
    summary, output = train("0.3", 1, steps=5, save="disabled")
    assert (summary["step"], len(records(tmp_path)[0]["losses"])) == (5, 2)
    assert output.count("the checkpoint contains no perfd state") == 1

    (tmp_path / "outputs").rename(tmp_path / "earlier")
    weights = str(tmp_path / "earlier/checkpoint/step-5")
    summary, output = train("0.3", 1, steps=2, save="disabled", weights_from=weights)
    assert (summary["step"], summary["restarts"], summary["trained_tokens"]) == (2, 0, 2 * 256)
    assert "no perfd state" not in output
    assert "totals were not loaded" not in output


@each_version
def test_recomputation_and_frozen_layers_against_the_matmuls_that_ran(train, tmp_path, version):
    frozen = 2 if version == "0.3" else 0
    job = {"steps": 3, "recompute": True, "frozen_layers": frozen, "count_matmuls": True}
    summary, _ = train(version, 1, "full", **job)
    scores = formula_in(tmp_path)[1] * sum(length**2 for length in lengths_in(tmp_path))
    # Of the six layers, a frozen one runs one pass. Another runs two, and a backward pass of two.
    expected = records(tmp_path)[0]["matmul_flops"] + scores / 18 * (frozen + 4 * (6 - frozen))
    hardware_flops = summary["trained_flops"] * summary["hfu_ratio"] / summary["mfu_ratio"]
    print(f"the FLOPs of HFU are {hardware_flops / expected:.5f} of those that ran")
    assert hardware_flops == approx(expected, rel=CLOSE)


def test_lora_has_tokens_and_a_reason_for_no_mfu(train):
    summary, output = train("0.3", 1, steps=2, lora=True, dtype="bfloat16")
    assert (summary["trained_tokens"], summary["mfu_ratio"]) == (2 * 256, None)
    assert summary["precision"] == "bf16"
    assert output.count("there is no MFU") == 1
    assert "LoRA" in summary["absent"]["mfu_ratio"]


def test_a_script_that_reports_by_itself_is_left_alone(train):
    summary, output = train("0.3", 1, steps=3, own_reports=True)
    assert (summary["trained_tokens"], summary["trained_flops"]) == (3000, 3e9)
    assert "is not counted" not in output


def test_an_error_fails_the_run(under_perfd, tmp_path):
    data.write(tmp_path)
    script, job = f"! {' '.join(command(1))}", json.dumps({"fail_at": 3})
    summary, output = under_perfd("torchtitan", "sh", "-c", script, **VARIABLES, JOB=job)
    assert (summary["state"], summary["step"], summary["trained_tokens"]) == ("failed", 2, 2 * 256)
    assert "OSError: the disk is gone" in output


@each_version
def test_each_model_against_torchtitans_formula(version):
    python = programs_of(ENVIRONMENTS[version]) / "python"
    result = run([python, "-m", "tests.trainers.titan.families"], VARIABLES, timeout=600, cwd=ROOT)
    assert result.returncode == 0, result.stderr[-6000:]
    models = json.loads(result.stdout.splitlines()[-1])
    refused = {name.split()[0] for name, model in models.items() if "refused" in model}
    assert refused == ({"deepseek_v4", "kimi_k3", "muse_spark"} if version == "0.4" else set())
    for name, model in models.items():
        if "refused" in model:
            assert f"torchtitan.models.{name.split()[0]}." in model["refused"]
            continue
        ours, theirs = model["ours"], model["theirs"]
        if version == "0.2":  # it leaves out a tied head
            theirs = [each + model["tied_head"] for each in theirs]
        # 0.4 corrects these figures of 0.3. They lack the gated delta rule, lack the attention and
        # the head of multi-token prediction, or charge each token for a vision tower.
        if version == "0.3" and (name.startswith("qwen3_5") or name.endswith(("MTP", "_mm"))):
            continue
        if version == "0.4":  # it applies a window, which perfd's `full` ignores
            assert model["growth"][1] == approx(model["growth"][0], rel=0.001), name
            ours, theirs = (each[:1] if model["window"] else each for each in (ours, theirs))
        assert ours == approx(theirs, rel=0.003), name
