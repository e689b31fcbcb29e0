"""The real torchtitan on one GPU, without stand-ins. It needs torchtitan in this environment."""

import importlib.util
import json
import sys

import pytest
from pytest import approx

from tests.support.processes import PERFD, ROOT, run
from tests.trainers.titan import data
from tests.trainers.titan.expected import flops_of, lengths_in, records

STEPS = 8
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "1"]


@pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="needs torchtitan")
def test_tokens_flops_pauses_and_the_loss(tmp_path):
    job = {"steps": STEPS, "dtype": "bfloat16", "chat": True, "validate": True, "save": "async"}
    variables = {"PYTHONPATH": ROOT, "JOB": json.dumps(job), "PERFD_ATTENTION": "full"}
    variables |= {"HF_HUB_OFFLINE": 1, "HF_HOME": tmp_path / "cache", "PERFD_STRICT": 1}
    watched, alone = tmp_path / "watched", tmp_path / "alone"
    for folder, before in (
        (watched, [*PERFD, "run", "--summary", "summary.json", "--"]),
        (alone, []),
    ):
        folder.mkdir()
        data.write(folder)
        command = [*before, *TORCHRUN, "-m", "tests.trainers.titan.launch"]
        result = run(command, variables, timeout=900, cwd=folder)
        assert result.returncode == 0, result.stderr[-6000:]

    (summary,) = json.loads((watched / "summary.json").read_text())["runs"]
    lengths = lengths_in(watched)
    assert (summary["state"], summary["step"], summary["precision"]) == ("finished", STEPS, "bf16")
    assert summary["trained_tokens"] == sum(lengths)
    assert summary["trained_flops"] == approx(flops_of(watched, lengths, "full"), rel=0.01)
    assert min(summary["lifetime_seconds"][name] for name in ("eval", "checkpoint")) > 0
    # Some backward kernels are not deterministic.
    assert records(watched)[0]["losses"] == approx(records(alone)[0]["losses"], rel=1e-3)
