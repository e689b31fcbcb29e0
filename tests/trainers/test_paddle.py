"""The real PaddleNLP on one CPU rank, against arithmetic."""

import json
from pathlib import Path

import pytest
from pytest import approx

from tests.support.models import GROUPED

LENGTHS = [4 + n * 7 % 29 for n in range(48)]
# Multiply-adds of one token in the four layers, and of a pair of tokens under a causal mask.
PROJECTIONS, MLP, HEAD, SCORES = 4 * 48 * (48 + 24 + 24 + 48), 4 * 3 * 48 * 80, 48 * 104, 4 * 48
MODEL = sum(6 * (PROJECTIONS + MLP + HEAD + SCORES * n) * n for n in LENGTHS)


@pytest.fixture
def train(under_perfd, tmp_path):
    def launch(**options):
        options = json.dumps({"config": GROUPED, "lengths": LENGTHS, **options})
        script = Path(__file__).with_name("with_paddle.py")
        summary, output = under_perfd("paddle", "python", script, tmp_path / "out", options)
        logs = [json.loads(line[4:]) for line in output.splitlines() if line.startswith("LOG ")]
        return summary, logs, output

    return launch


@pytest.mark.parametrize(
    ("recompute", "again"),
    [
        (None, 0),
        ("core_attn", SCORES * 40),
        ("full_attn", SCORES * 40 + PROJECTIONS),
        ("full", SCORES * 40 + PROJECTIONS + MLP),
    ],
)
def test_tokens_flops_and_logs(train, recompute, again):
    summary, logs, _ = train(recompute=recompute, warmup_steps=3)
    assert (summary["trained_tokens"], summary["trained_flops"]) == (sum(LENGTHS), approx(MODEL))
    # Every row has 40 positions, so a step's hardware FLOPs are always the same.
    step = 4 * 40 * (6 * (PROJECTIONS + MLP + HEAD + SCORES * 40) + 2 * again)
    assert summary["hfu_ratio"] * 0.1e12 * summary["step_seconds"] == approx(step)
    assert summary["seconds"] == approx((12 - 3) * summary["step_seconds"])
    assert summary["lifetime_seconds"]["data"] > 0 < summary["lifetime_seconds"]["checkpoint"]

    last = logs[-2]
    assert last["tokens_per_second_per_card"] > last["effective_tokens_per_second_per_card"] > 0
    per_position = last["hardware_tflops_per_card"] * 1e12 / last["tokens_per_second_per_card"]
    assert per_position == approx(step / (4 * 40))
    assert [log["global_step"] for log in logs if "save_seconds" in log] == [5, 9]


def test_a_resume_with_lora_and_no_code(train, tmp_path):
    first, _, _ = train(lora=True)
    again, _, _ = train(lora=True, resume=str(tmp_path / "out/checkpoint-8"))
    assert (again["restarts"], again["trained_estimated"]) == (1, False)
    assert first["trained_tokens"] == again["trained_tokens"] == sum(LENGTHS)
    assert 0.6 * MODEL < first["trained_flops"] < 0.75 * MODEL


def test_an_images_placeholder_counts_as_its_tokens(train):
    summary, _, output = train(images=True)
    assert (summary["trained_tokens"], summary["mfu_ratio"]) == (sum(LENGTHS) + 48 * 15, None)
    assert output.count("there is no MFU") == 1
