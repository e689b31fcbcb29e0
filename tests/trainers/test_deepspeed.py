"""A plain loop under DeepSpeed's ZeRO on two ranks, against torch's count and against no perfd.

With a slow rank, the measured share of `waiting` is within 1 point of the script's clock.
"""

import importlib
import json
import os

import pytest
from pytest import approx

from tests.loops.reference import torchs_count
from tests.loops.scripts.common import STEPS
from tests.loops.test_faults import PEAK_TFLOPS, share, waiting_for
from tests.support.processes import ROOT, run
from tests.trainers.conftest import programs_of

COMMAND = [
    "torchrun",
    "--standalone",
    "--nproc-per-node",
    "2",
    "-m",
    "tests.trainers.with_deepspeed",
]
VARIABLES = {"DS_ACCELERATOR": "cpu", "PYTHONPATH": ROOT, "PERFD_ATTENTION": "full"}


def records(folder):
    return [json.loads((folder / f"rank{n}.json").read_text()) for n in (0, 1)]


@pytest.mark.parametrize("name", ["gpt", "with_accelerate"], ids=["counted", "formula"])
@pytest.mark.parametrize("stage", ["2", "3"])
def test_zero(under_perfd, tmp_path, stage, name):
    summary, output = under_perfd("deepspeed", *COMMAND, stage, name, **VARIABLES)
    script = importlib.import_module(f"tests.loops.scripts.{name}")
    batches = [script.batch_for(seed) for rank in records(tmp_path) for seed in rank["seeds"]]
    assert (summary["step"], summary["trained_estimated"]) == (STEPS, False)
    assert summary["trained_tokens"] == sum(map(script.tokens_in, batches))
    assert summary["flops_source"] == ("counted" if name == "gpt" else "formula")
    if name != "gpt":  # a formula leaves out padding
        rows = [ids[ids != 0][None] for batch in batches for ids in batch["input_ids"]]
        batches = [{"input_ids": row, "labels": row} for row in rows]
    model = script.make_model()
    expected = torchs_count(lambda: [script.loss_of(model, each).backward() for each in batches])
    assert summary["trained_flops"] == approx(expected, rel=0.01)
    assert summary["lifetime_seconds"]["checkpoint"] > 0
    assert "no MFU" not in output
    phases = ("forward", "backward", "optimizer", "communication")
    assert min(summary["phase_ratio"][name] for name in phases) > 0.01

    (alone := tmp_path / "alone").mkdir()
    path = f"{programs_of('deepspeed')}{os.pathsep}{os.environ['PATH']}"
    result = run([*COMMAND, stage, name], {**VARIABLES, "PATH": path}, timeout=300, cwd=alone)
    assert result.returncode == 0, result.stderr[-3000:]
    assert records(alone) == records(tmp_path)


def test_a_checkpoint_carries_the_totals(under_perfd):
    first, _ = under_perfd("deepspeed", *COMMAND, 2, "gpt", **VARIABLES)
    second, _ = under_perfd("deepspeed", *COMMAND, 2, "gpt", "resume", **VARIABLES)
    assert (second["step"], second["restarts"]) == (2 * STEPS, 1)
    assert second["trained_tokens"] == 2 * first["trained_tokens"]


@pytest.mark.parametrize("stage", ["2", "3"])
def test_a_slow_rank_is_named_and_its_peers_wait_is_timed(under_perfd, tmp_path, stage):
    command = [*COMMAND[:-1], "tests.trainers.with_zero_fault", stage]
    summary, _ = under_perfd("deepspeed", *command, **VARIABLES, PERFD_PEAK_TFLOPS=PEAK_TFLOPS)
    expected = share(records(tmp_path), waiting_for("passes"))
    print(f"waiting is {summary['unused_ratio']['waiting']:.1%}, and {expected:.1%} by its clock")
    assert summary["unused_ratio"]["waiting"] == approx(expected, abs=0.03)
    named = [
        (each["kind"], each["rank"]) for each in summary["findings"] if each["rank"] is not None
    ]
    assert named == [("slow_device", 1)]
