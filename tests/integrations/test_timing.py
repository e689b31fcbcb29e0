"""Real trainers, timed over the stand-in for an asynchronous device, and how their runs end."""

from functools import partial

import pytest
import torch
import transformers
from pytest import approx

from perfd.integrations.transformers import PerfdCallback
from tests.integrations.trainers import timed
from tests.integrations.trainers.timed import STEPS
from tests.support.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|LeafSpec|pin_memory)")


class TrialPruned(Exception):
    pass


@pytest.fixture(params=timed.TRAINERS)
def train(request, device, tmp_path):
    return partial(timed.train, request.param, device, tmp_path)


def test_a_blocking_copy_in_the_loader_is_no_wait_for_data(sim, device, train):
    train(device.blocking_copy)
    overall = sim.view().overall
    assert (overall.mfu_ratio, overall.peak_share_ratio["data"]) == approx((0.4, 0), abs=1e-6)
    assert (sim.view().trained_tokens, sim.findings()) == (1000 * STEPS, set())


def test_a_slow_loader_costs_the_time_in_which_the_device_is_idle(sim, device, train):
    train(lambda: device.sleep(0.97))
    overall = sim.view().overall
    assert (overall.mfu_ratio, overall.peak_share_ratio["data"]) == approx((0.2, 0.5), abs=0.01)
    assert sim.findings() == {("slow_input", None)}


@pytest.mark.parametrize(
    ("error", "state"),
    [(KeyboardInterrupt, "exited"), (TrialPruned, "exited"), (MemoryError, "failed")],
)
def test_a_run_ends_when_an_exception_leaves_the_trainer(sim, device, train, error, state):
    def interrupt(steps=iter(range(STEPS))):  # noqa: B008
        if next(steps) == 10:
            raise error

    with pytest.raises((error, SystemExit)):  # Lightning exits after Ctrl-C
        train(device.blocking_copy, interrupt)
    sim.wait(120)
    view = sim.view()
    assert (view.state, view.overall.tokens_per_second) == (state, approx(2000))
    if state == "failed":
        assert "in `interrupt`, test_timing.py:" in view.evidence.message
    else:
        assert view.evidence is None


@pytest.mark.parametrize(
    ("ending", "returncode", "state"),
    [("pass", 0, "exited"), ("1 / 0", 1, "failed"), ("perfd.client.finish()", 0, "finished")],
)
def test_the_process_has_the_last_word_on_a_run_that_was_left(daemon, ending, returncode, state):
    code = f"""
        import perfd
        perfd.client.report(1, 10)
        perfd.client._default.session.leave(KeyboardInterrupt())
        while perfd.client.stats().get("state") != "exited":
            pass
        {ending}
    """
    run_python(code, {**daemon.env, "PERFD_RUN": state}, returncode)
    assert daemon.runs()[state]["state"] == state


def test_a_vit_that_finishes_at_step_5_gets_only_true_reasons(sim, device, tmp_path):
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    config = transformers.ViTConfig(image_size=8, patch_size=4, **sizes)
    model = transformers.ViTForImageClassification(config)
    model.register_forward_hook(lambda *_: device.sleep(0.05))
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=5, report_to=[], save_strategy="no", disable_tqdm=True
    )
    images = [{"pixel_values": torch.ones(3, 8, 8), "labels": 0}] * 40
    transformers.Trainer(model, arguments, None, images, callbacks=[PerfdCallback()]).train()
    overall = sim.view().overall
    assert overall.samples_per_second == approx(8 / 0.05)
    assert "no valid tokens" in overall.absent["tokens_per_second"]
    assert not any("No whole step" in reason for reason in overall.absent.values())
