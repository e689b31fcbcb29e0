"""LLaMA-Factory's real `sft`, against the tokens of the conversations that it trains on."""

import json

import pytest

from tests.trainers import conversations

TAGS = {
    "role_tag": "role",
    "content_tag": "content",
    **{f"{r}_tag": r for r in conversations.ROLES},
}
DATASET = {"file_name": "data.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}}


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        pytest.param({"finetuning_type": "lora"}, 2, id="lora"),
        pytest.param({"finetuning_type": "full", "packing": True}, 1, id="packing"),
        pytest.param({"finetuning_type": "freeze", "neat_packing": True}, 1, id="neat packing"),
    ],
)
def test_llamafactory_train(under_perfd, tiny_qwen, tmp_path, options, ranks):
    conversations.write(tmp_path / "data.jsonl")
    (tmp_path / "dataset_info.json").write_text(json.dumps({"chats": {**DATASET, "tags": TAGS}}))
    config = {
        "model_name_or_path": str(tiny_qwen),
        "stage": "sft",
        "do_train": True,
        "dataset": "chats",
        "dataset_dir": str(tmp_path),
        "template": "qwen",
        "cutoff_len": 256,
        "use_cpu": True,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 2 if ranks > 1 else 1,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "report_to": "none",
        "output_dir": str(tmp_path / "out"),
        **options,
    }
    (tmp_path / "train.yaml").write_text(json.dumps(config))
    launcher = {"FORCE_TORCHRUN": 1, "NPROC_PER_NODE": ranks} if ranks > 1 else {}
    summary, _ = under_perfd("llamafactory", "llamafactory-cli", "train", "train.yaml", **launcher)
    assert (summary["trained_tokens"], summary["trained_estimated"]) == (
        conversations.TOKENS,
        False,
    )
    assert (summary["state"], summary["world_devices"]) == ("finished", ranks)
    assert summary["hfu_ratio"] > summary["mfu_ratio"] > 0
    assert summary["padding_ratio"] > 0
    history = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    assert any("mfu" in line for line in history)
