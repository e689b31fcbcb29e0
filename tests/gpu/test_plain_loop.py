"""A plain loop on real CUDA, where autograd has its own thread and attention its own kernels."""

import pytest
import torch
from pytest import approx

from perfd.integrations.torch import attach
from tests.integrations.conftest import finished  # noqa: F401
from tests.loops.conftest import result  # noqa: F401
from tests.loops.reference import torchs_count
from tests.loops.scripts import gpt

STEPS = 6


def train(mode):
    """Return the losses, the random state and the peak of memory. Eager steps may not sync."""
    torch._dynamo.reset()
    plain, losses = gpt.make_model(layers=2).cuda(), []
    model = plain if mode is None else torch.compile(plain, mode=mode)
    optimizer = torch.optim.AdamW(plain.parameters(), fused=True)
    batch = [each.cuda() for each in gpt.batch_for(0)]
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("default" if mode else "error")
    try:
        for _ in range(STEPS):
            with torch.autocast("cuda", torch.bfloat16):
                loss = gpt.loss_of(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach().clone())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    peak = torch.cuda.max_memory_allocated()
    return [each.item() for each in losses], torch.cuda.get_rng_state().tolist(), peak


@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])
def test_the_count_is_torchs_without_a_sync_or_more_memory(request, mode):
    finish, on_the_cpu = request.getfixturevalue("result"), gpt.make_model(layers=2)
    expected = torchs_count(lambda: gpt.loss_of(on_the_cpu, gpt.batch_for(0)).backward())
    losses, state, peak = train(mode)
    attach()
    with_perfd = train(mode)
    assert with_perfd[0] == approx(losses, rel=1e-3)  # some backward kernels are not deterministic
    assert with_perfd[1] == state
    assert with_perfd[2] <= peak
    view = finish()
    assert (view["step"], view["precision"]) == (STEPS, "bf16")
    assert view["trained_tokens"] == STEPS * gpt.ROWS * gpt.LENGTH
    assert view["trained_flops"] == approx(STEPS * expected, rel=0.01)
