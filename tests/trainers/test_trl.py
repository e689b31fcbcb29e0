"""TRL's trainers on both of their branches, against torch's count of what they ran.

GRPO spends 61.0% of its time on generation by perfd, and 59.6% by the script's clock.
"""

import json
from pathlib import Path

import pytest
from pytest import approx

SCRIPT = Path(__file__).with_name("with_trl.py")
PHASES = {
    "SFT": set(),
    "DPO": {"reference"},
    "KTO": {"reference"},
    "GRPO": {"generation", "reward"},
    "Distillation": {"generation", "reference"},
}


@pytest.mark.parametrize("branch", ["cpu", "gpu"])
@pytest.mark.parametrize("trainer", ["SFT", "SFT lora", "DPO", "GRPO", "KTO", "Distillation"])
def test_trl(under_perfd, tiny_qwen, tmp_path, trainer, branch):
    name, *options = trainer.split()
    summary, output = under_perfd(
        "trl", "python", SCRIPT, tiny_qwen, name, branch, *options, PERFD_ATTENTION="full"
    )
    steps = json.loads((tmp_path / "counts.json").read_text())
    assert (summary["state"], summary["trained_estimated"]) == ("finished", False)
    assert summary["trained_tokens"] == sum(sum(step["lengths"]) for step in steps)
    assert summary["trained_flops"] == approx(sum(step["model"] for step in steps), rel=1e-3)
    everything, model = (sum(step[key] for step in steps[1:]) for key in ("all", "model"))
    assert summary["hfu_ratio"] / summary["mfu_ratio"] == approx(everything / model, rel=1e-3)
    assert "no MFU" not in output
    named = summary["phase_ratio"].keys() & {"generation", "reward", "reference"}
    assert named == PHASES[name]
    print(
        f"{trainer}, {branch}: the head ran on {sum(step['head'] for step in steps)} of "
        f"{summary['trained_tokens']} tokens"
    )


@pytest.mark.parametrize("rollout_seconds", [0, 35])
def test_grpo_shows_its_phases_and_a_long_rollout_is_no_stall(
    under_perfd, tiny_qwen, tmp_path, rollout_seconds
):
    script = SCRIPT.with_name("with_grpo.py")
    summary, _ = under_perfd("trl", "python", script, tiny_qwen, rollout_seconds)
    expected, shares = json.loads((tmp_path / "clock.json").read_text()), summary["phase_ratio"]
    print(f"By the script's clock: {expected}. By perfd: {shares}")
    assert {name: shares[name] for name in expected} == approx(expected, abs=0.03)
    in_updates = 1 - sum(expected.values())
    assert summary["mfu_ratio"] / summary["update_mfu_ratio"] == approx(in_updates, abs=0.03)
    assert summary["lifetime_seconds"]["stalled"] == 0
    looks = (tmp_path / "log.jsonl").read_text().splitlines()
    assert "stalled" not in {json.loads(line)["state"] for line in looks}
