"""The real megatron-core on one GPU, without stand-ins. It needs `pip install megatron-core`."""

import importlib.util
import json

import pytest
from pytest import approx

from tests.support.processes import PERFD, ROOT, run
from tests.trainers.test_megatron import command, lengths_in, records


@pytest.mark.parametrize("arguments", ["", "--packed"])
def test_tokens_are_exact_and_the_phases_are_timed(tmp_path, arguments):
    if importlib.util.find_spec("megatron") is None:
        pytest.skip("needs megatron-core")
    job = command("core_loop", 1, f"--train-iters 20 {arguments}")
    env = {"PYTHONPATH": ROOT, "PERFD_STRICT": 1, "PERFD_INTERVAL": 0.05}
    perfd_run = [*PERFD, "run", "--no-records", "--summary", "summary.json", "--"]
    result = run([*perfd_run, *job], env, timeout=300, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-6000:]
    (summary,) = json.loads((tmp_path / "summary.json").read_text())["runs"]
    lengths, weights = lengths_in(tmp_path), 4 * 12 * 64**2 + 64 * 256
    assert (summary["step"], summary["trained_tokens"]) == (20, sum(lengths))
    assert summary["trained_flops"] == sum(6 * weights * n + 4 * 6 * 64 * n**2 for n in lengths)
    assert min(summary["phase_ratio"][name] for name in ("forward", "backward", "optimizer")) > 0

    (alone := tmp_path / "alone").mkdir()
    assert run(job, env, timeout=300, cwd=alone).returncode == 0
    with_perfd, without = (
        records(folder)[0]["steps"][-1]["losses"] for folder in (tmp_path, alone)
    )
    assert with_perfd == approx(without, rel=1e-3)  # some backward kernels are not deterministic
