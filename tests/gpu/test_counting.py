"""The Hugging Face callback on real CUDA, where a step's batches reach the host in one copy."""

import pytest
import torch
from pytest import approx

from perfd.integrations._torch.probe import Probe
from perfd.integrations._tracking import Tracker
from perfd.integrations.transformers import attach
from tests.integrations.conftest import finished  # noqa: F401
from tests.integrations.trainers import calls
from tests.integrations.trainers.calls import batch_of, fused, plain, training
from tests.integrations.trainers.common import llama
from tests.support.models import counted

LENGTHS, ANSWER = (64, 40, 17), 8
BATCH = batch_of(LENGTHS, ANSWER)
pytestmark = pytest.mark.skipif(
    torch.cuda.device_count() > 1, reason="the Trainer would use DataParallel: show it one GPU"
)


def without_syncs(method):
    def strict(*args, **kwargs):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return method(*args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return strict


@pytest.mark.parametrize("loss_of", [plain, fused])
def test_a_call_is_charged_what_torch_counts_without_a_sync(tmp_path, request, loss_of):
    view_of = request.getfixturevalue("finished")
    model = calls.with_a_fused_head(llama()) if loss_of is fused else llama()
    rows = [batch_of([length], ANSWER) for length in LENGTHS]
    expected = counted(lambda: [loss_of(model, row).backward() for row in rows])
    expected -= 2 * 48 * 104 * ANSWER * len(rows) * (loss_of is fused)  # the head's second run
    trainer = training(tmp_path, model, loss_of, BATCH, steps=3, accumulation=2, use_cpu=False)
    attach(trainer, attention="full")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("begin_call", "_end_call", "begin_backward", "close", "take"):
            patch.setattr(Probe, name, without_syncs(getattr(Probe, name)))
        patch.setattr(Tracker, "report", without_syncs(Tracker.report))
        trainer.train()
    view = view_of()
    assert (view["trained_tokens"], view["trained_estimated"]) == (6 * sum(LENGTHS), False)
    assert view["trained_flops"] == approx(6 * expected)


@pytest.mark.usefixtures("finished")
@pytest.mark.parametrize("loss_of", [plain, fused])
def test_a_padded_micro_batch_takes_one_kernel_and_a_step_one_copy(tmp_path, loss_of):
    added = calls.added_operations(tmp_path, loss_of, BATCH, accumulation=3, use_cpu=False)
    assert (added["cat.default"], added["_to_copy.default"]) == (3 + 1, 1)
    assert added.total() <= 3 * 10
