"""The adapter's corners, with an imitated trainer. tests/trainers runs the real torchtitan."""

import sys
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

import perfd
from perfd.client._log import WarnOnce
from perfd.client._session import Session
from perfd.integrations._torch import brackets, frameworks, torchtitan
from tests.flops.test_torchtitan import layer, model

# Two rows of 8: documents of 3 and 5 tokens, and one of 6 with a prompt of 2, and then padding.
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 0, 1]])
LABELS = torch.tensor([[7] * 8, [-100, -100, 7, 7, 7, 7, -100, -100]])
BATCH = ({"input": torch.full((2, 8), 7), "positions": POSITIONS}, LABELS)
# One layer of Llama 3 8B and its head, and attention of width 4096 under a causal mask.
STEP_FLOPS = 6 * 14 * (218_103_808 + 4096 * 128256) + 6 * 4096 * (9 + 25 + 36)


class Checkpointer:
    """It saves after step 2, in the background, and only then has the checkpoint's folder."""

    save_future = None

    def __init__(self, folder):
        self.folder = folder

    def _should_save(self, step):
        return step == 2

    def _create_checkpoint_id(self, step):
        return f"{self.folder}/step-{step}"

    def save(self, step):
        if self._should_save(step):
            self.save_future = Future()


@pytest.fixture
def trainer(monkeypatch, tmp_path):
    class Trainer:
        step, batch, device, checkpointer = 0, BATCH, torch.device("cpu"), None
        model_config, model_parts = model(layer()), [torch.nn.Linear(2, 2)]
        config = SimpleNamespace(
            training=SimpleNamespace(steps=3, mixed_precision_param="bfloat16")
        )
        parallel_dims = SimpleNamespace(non_data_parallel_size=1, tp=1, pp=1, cp=1, ep=1)

        def batch_generator(self, loader):
            yield from loader

        def train_step(self, batches):
            assert next(batches) is self.batch

        def train(self):
            batches = self.batch_generator([self.batch] * 3)
            for self.step in (1, 2, 3):
                self.train_step(batches)
                if self.checkpointer:
                    self.checkpointer.save(self.step)
            return "trained"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Session, "has_own_client", False)  # other tests have made one
    monkeypatch.setattr(brackets, "start", lambda: None)  # it changes torch for good
    monkeypatch.setattr(frameworks, "reporting_code", lambda **_: None)  # other tests' code does
    monkeypatch.setitem(sys.modules, "torchtitan", SimpleNamespace(__version__="0.9.1"))
    for name in ("has_given_up", "_has_warned"):
        monkeypatch.setattr(frameworks.TORCHTITAN, name, False)
    torchtitan.watch(SimpleNamespace(__name__="torchtitan.trainer", Trainer=Trainer))
    return Trainer()


@pytest.mark.usefixtures("either_path")
def test_documents_and_padding(finished, trainer):
    assert trainer.train() == "trained"
    view = finished()
    assert (view["step"], view["precision"]) == (3, "bf16")
    assert perfd.client._default.session.options.total_steps == 3
    assert (view["trained_tokens"], view["trained_flops"]) == (3 * 14, 3 * STEP_FLOPS)
    assert not vars(trainer).keys() & {"train_step", "batch_generator"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_config": model(layer(), folder="torchtitan.models.flux")}, "models.flux"),
        ({"batch": ({**BATCH[0], "pixel_values": LABELS}, LABELS)}, "vision tower"),
    ],
)
def test_without_a_formula_there_are_tokens_and_a_reason(finished, trainer, caplog, change, reason):
    vars(trainer).update(change)
    trainer.train()
    view = finished()
    assert (view["trained_tokens"], view["trained_flops"]) == (3 * 14, None)
    (warning,) = caplog.messages
    assert reason in warning


@pytest.mark.parametrize(
    ("name", "precision"),
    [("MXFP8Linear", "fp8"), ("Float8GroupedExperts", "fp8"), ("NVFP4Linear", "fp4")],
)
def test_quantised_layers_decide_the_precision(finished, trainer, name, precision):
    trainer.model_parts = [torch.nn.Linear(2, 2), type(name, (torch.nn.Linear,), {})(2, 2)]
    trainer.train()
    assert finished()["precision"] == precision


@pytest.mark.parametrize("moved", ["parallel_dims", "model_parts", "config", "step"])
def test_a_moved_hook_point_gives_one_warning_and_no_numbers(trainer, caplog, monkeypatch, moved):
    monkeypatch.setattr(perfd.client._default, "session", None)
    monkeypatch.setattr(perfd.client._default, "_log_without_a_session", WarnOnce(strict=True))
    delattr(type(trainer), moved)
    for _ in range(2):
        assert trainer.train() == "trained"
        vars(trainer).pop("step")
    (warning,) = caplog.messages
    assert "torchtitan 0.9.1 is not counted" in warning
    assert moved in warning
    assert perfd.client._default.session is None


def test_a_state_is_written_only_when_the_checkpoint_is_complete(finished, trainer, tmp_path):
    trainer.checkpointer = Checkpointer(tmp_path / "saved")
    trainer.train()
    assert not (tmp_path / "saved").exists()
    (folder := tmp_path / "saved/step-2").mkdir(parents=True)
    trainer.checkpointer.save_future.set_result(None)
    assert '"step": 2' in (folder / "perfd_state_0.json").read_text()
    assert finished()["lifetime_seconds"]["checkpoint"] > 0


def test_a_save_that_does_nothing_is_no_pause(finished, trainer):
    trainer.checkpointer = Checkpointer("gs://bucket")
    trainer.checkpointer._should_save = lambda step: False
    trainer.train()
    assert finished()["lifetime_seconds"]["checkpoint"] == 0
