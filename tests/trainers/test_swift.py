"""ms-swift's real `sft`, against the tokens of the conversations that it trains on."""

import json

import pytest

from tests.trainers import conversations


@pytest.mark.parametrize(("tuner", "ranks"), [("lora", 1), ("full", 2)])
def test_swift_sft(under_perfd, tiny_qwen, tmp_path, tuner, ranks):
    flags = {
        "model": tiny_qwen,
        "model_type": "qwen2",
        "template": "qwen2_5",
        "dataset": conversations.write(tmp_path / "data.jsonl"),
        "tuner_type": tuner,
        "torch_dtype": "float32",
        "use_cpu": "true",
        "num_train_epochs": 1,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "save_steps": 4,
        "dataloader_num_workers": 0,
        "report_to": "none",
        "check_model": "false",
        "output_dir": tmp_path / "out",
        "add_version": "false",
        **({"ddp_backend": "gloo"} if ranks > 1 else {}),
    }
    arguments = [part for name, value in flags.items() for part in (f"--{name}", value)]
    launcher = {"NPROC_PER_NODE": ranks} if ranks > 1 else {}
    summary, _ = under_perfd("swift", "swift", "sft", *arguments, **launcher)
    assert (summary["trained_tokens"], summary["trained_estimated"]) == (
        conversations.TOKENS,
        False,
    )
    assert (summary["state"], summary["world_devices"]) == ("finished", ranks)
    assert summary["hfu_ratio"] > summary["mfu_ratio"] > 0
    assert summary["padding_ratio"] > 0
    assert len(list(tmp_path.glob("out/checkpoint-4/perfd_state_*.json"))) == ranks
    logs = [json.loads(line) for line in (tmp_path / "out/logging.jsonl").read_text().splitlines()]
    assert any("mfu" in line for line in logs)
