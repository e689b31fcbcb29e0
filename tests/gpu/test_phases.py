"""The phases on real CUDA, against the kernels that torch's profiler sees."""

import json

import pytest
import torch
from pytest import approx
from torch import nn
from torch.profiler import ProfilerActivity, profile

from perfd.integrations.torch import attach
from tests.integrations.conftest import finished  # noqa: F401
from tests.loops.conftest import result  # noqa: F401
from tests.support.processes import PERFD, ROOT, run, torchrun

STEPS = 40


def device_shares(step):
    """Return each part's share of the time of the kernels that it has launched."""
    seconds = {}
    for name, part in step.items():
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            part()
            torch.cuda.synchronize()
        seconds[name] = sum(each.self_device_time_total for each in profiler.key_averages())
    return {name: part / sum(seconds.values()) for name, part in seconds.items()}


def test_the_phases_are_the_profilers_without_a_sync(result):  # noqa: F811
    """The kernels are long, so the device is never idle while the host runs ahead."""
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(16))).cuda()
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    batch = torch.randn(2048, 4096, device="cuda")
    step = {
        "forward": lambda: losses.append(model(batch)[0, 0]),
        "backward": lambda: losses.pop().backward(),
        "optimizer": lambda: (optimizer.step(), optimizer.zero_grad()),
    }
    for _ in range(3):  # the first rounds make the optimizer's state
        expected = device_shares(step)
    attach()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(STEPS):
            for part in step.values():
                part()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    shares = result()["phase_ratio"]
    assert {name: shares[name] for name in expected} == approx(expected, abs=0.03)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_under_nccl_the_faster_rank_waits_and_the_slower_one_is_named(tmp_path, wrapper):
    command = torchrun("-m", "tests.gpu.slow_rank", wrapper)
    summary = tmp_path / "summary.json"
    outcome = run([*PERFD, "run", "--summary", summary, "--", *command], timeout=300, cwd=ROOT)
    assert outcome.returncode == 0, outcome.stderr[-6000:]
    (view,) = json.loads(summary.read_text())["runs"]
    # Rank 1 takes twice as long, so rank 0 waits for half of each step.
    assert view["phase_ratio"]["communication"] == approx(0.25, abs=0.03)
    assert ("slow_device", 1) in [(each["kind"], each["rank"]) for each in view["findings"]]
