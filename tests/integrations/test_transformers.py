"""The Trainer in this process, reporting to a real daemon."""

import copy
import json
import os
import pickle
import shutil
import time

import pytest
import torch
import transformers
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import perfd
from perfd.integrations.transformers import PerfdCallback, attach
from tests.flops.test_vision import Case
from tests.integrations.trainers.common import NEEDS_5, Documents, collate, llama
from tests.support.models import counted, step_of
from tests.support.processes import wait_for

TOKENS = sum(len(Documents(12)[n]["input_ids"]) for n in range(12))


def trainer_of(
    folder, model=None, *, callbacks=(), kind=transformers.Trainer, data=None, **options
):
    """Four steps of three documents."""
    options = {"save_strategy": "no", "report_to": [], "num_train_epochs": 1, **options}
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=3,
        disable_tqdm=True,
        remove_unused_columns=False,
        **options,
    )
    model = model or llama()
    return kind(model, arguments, data or collate("padded"), Documents(12), callbacks=[*callbacks])


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "perfd"]


class Until(transformers.TrainerCallback):
    """Holds the third step until the daemon has a rate, and then calls `action`."""

    def __init__(self, action=lambda **_: None):
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        time.sleep(0.01)  # a rate needs some time
        if state.global_step == 3:
            wait_for(lambda: perfd.client.stats().get("mfu_ratio"))
            self.action(**kwargs)


def test_mfu_reaches_the_logs_tensorboard_and_wandb(tmp_path, finished, monkeypatch):
    import wandb

    for name, value in {"MODE": "disabled", "DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    sent = []
    watch = Until(lambda **_: monkeypatch.setattr(wandb, "log", sent.append))
    callbacks, reporters = [watch, PerfdCallback()], ["tensorboard", "wandb"]
    trainer = trainer_of(tmp_path, callbacks=callbacks, report_to=reporters, logging_steps=3)
    trainer.train()
    wandb.finish()
    logged = trainer.state.log_history[0]
    assert logged["mfu"] > 0 < logged["tokens_per_second_per_device"]
    assert sent[0]["train/mfu"] == logged["mfu"]
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload()
    assert events.Scalars("train/mfu")[0].value == approx(logged["mfu"])
    assert (finished()["trained_tokens"], finished()["attention"]) == (TOKENS, "causal")


def test_it_is_counted_once_however_often_it_is_added(tmp_path, finished, caplog):
    reporting = Until(lambda **_: [perfd.client.report(3, 1000) for _ in range(2)])
    trainer = trainer_of(tmp_path, callbacks=[PerfdCallback(), PerfdCallback(), reporting])
    attach(trainer)
    trainer.train()
    assert (finished()["trained_tokens"], finished()["restarts"]) == (TOKENS, 0)
    (warning,) = warnings(caplog)
    assert "report() is ignored" in warning


def test_a_model_may_be_copied_or_pickled_in_mid_step_and_nothing_stays_behind(tmp_path, finished):
    class WithTeachers(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            pickled = pickle.dumps(model)
            assert b"perfd" not in pickled
            for teacher in (copy.deepcopy(model), pickle.loads(pickled)):
                teacher(**inputs)
            return super().compute_loss(model, inputs, **kwargs)

    trainer = trainer_of(tmp_path, kind=WithTeachers)
    callback = attach(trainer)
    trainer.train()
    assert finished()["trained_tokens"] == TOKENS
    assert (trainer.model._forward_pre_hooks, trainer.model._forward_hooks) == ({}, {})
    assert not vars(trainer).keys() & {"evaluate", "get_batch_samples", "_save_checkpoint"}
    assert isinstance(pickle.loads(pickle.dumps(callback)), PerfdCallback)


def test_arguments_beat_an_earlier_init_which_beats_variables_and_the_trainer(
    tmp_path, finished, monkeypatch
):
    monkeypatch.setenv("PERFD_PRECISION", "fp8")
    monkeypatch.setenv("PERFD_DEVICES", "2")
    perfd.client.init(devices=4, attention="causal")
    trainer_of(tmp_path, callbacks=[PerfdCallback(attention="full")]).train()
    view = finished()
    assert (view["precision"], view["world_devices"], view["attention"]) == ("fp8", 4, "full")


@pytest.mark.parametrize(
    "options", [{"devices": 0}, {"work": 5}, {"attention": "x"}, {"nme": 1}, {"cumulative": True}]
)
def test_a_wrong_argument_raises_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        PerfdCallback(**options)


def test_forward_passes_without_gradients_are_no_training(tmp_path, finished):
    class WithReference(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            with torch.no_grad():
                model(**inputs)
            return model(inputs.pop("input_ids"), **inputs).loss

    trainer_of(tmp_path, callbacks=[PerfdCallback()], kind=WithReference).train()
    assert finished()["trained_tokens"] == TOKENS


def test_a_model_that_is_not_called_as_a_module_is_counted_from_its_batches(tmp_path, finished):
    class Direct(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model.forward(**inputs).loss

    trainer_of(tmp_path, callbacks=[PerfdCallback()], kind=Direct).train()
    assert finished()["trained_tokens"] == TOKENS


def test_ranks_that_cut_up_their_rows_count_them_whole_and_share_them(tmp_path, finished):
    class Cutting(transformers.Trainer):
        def get_cp_size(self):
            return 2

        def compute_loss(self, model, inputs, **kwargs):
            return model(**{name: values[:, :2] for name, values in inputs.items()}).loss

    trainer_of(tmp_path, callbacks=[PerfdCallback()], kind=Cutting).train()
    assert finished()["trained_tokens"] == round(TOKENS / 2)


@pytest.mark.parametrize("how", ["by the trainer", "in place"])
def test_it_adds_no_graph_and_no_break_to_a_compiled_model(tmp_path, finished, how):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(104, 4)

        def forward(self, input_ids, attention_mask, labels):
            return {"loss": self.table(input_ids).square().mean()}

    def compilations(*callbacks):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        model, options = Net(), {"torch_compile": True, "torch_compile_backend": "eager"}
        if how == "in place":
            model.compile(backend="eager", fullgraph=True)
            options = {}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "environ", dict(os.environ))  # Accelerate's settings
            trainer_of(tmp_path, model, callbacks=callbacks, **options).train()
        counters = torch._dynamo.utils.counters
        return counters["stats"]["unique_graphs"], dict(counters["graph_break"])

    graphs, breaks = compilations()
    assert graphs > 0
    assert compilations(PerfdCallback()) == (graphs, breaks)
    assert finished()["trained_tokens"] == TOKENS


@NEEDS_5
def test_images_are_counted_with_their_tokens(tmp_path, finished):
    case = Case("qwen2_5_vl")
    inputs = case.inputs()
    expected = counted(step_of(case.model, **inputs))
    batch = {**inputs, "labels": inputs["input_ids"]}
    callbacks = [PerfdCallback(attention="full")]
    trainer_of(tmp_path, case.model, callbacks=callbacks, data=lambda _: batch).train()
    assert finished()["trained_tokens"] == 4 * inputs["input_ids"].numel()
    assert finished()["trained_flops"] == approx(4 * expected, rel=0.01)


def unknown_model():
    sizes = {"hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.OPTForCausalLM(transformers.OPTConfig(vocab_size=104, **sizes))


def test_a_model_without_a_formula_is_counted(tmp_path, finished, caplog):
    model, batches = unknown_model(), []
    model.set_attn_implementation("eager")
    keeping = model.register_forward_pre_hook(
        lambda *call: batches.append(call[2]), with_kwargs=True
    )
    trainer_of(tmp_path, model, callbacks=[PerfdCallback()]).train()
    keeping.remove()
    view = finished()
    assert (view["trained_tokens"], view["flops_source"]) == (TOKENS, "counted")
    assert view["trained_flops"] == counted(lambda: [model(**b).loss.backward() for b in batches])
    assert (view["attention"], warnings(caplog)) == ("full", [])


@pytest.mark.parametrize(
    ("work", "totals", "reason"),
    [
        (lambda batch: {"tokens": 10, "flops": 1e6}, (40, 4e6), None),
        (lambda batch: batch["missing"], (None, None), "raised KeyError('missing')"),
        (lambda batch: (10, 1e6), (None, None), "must return a dict of tokens, flops"),
    ],
)
def test_the_users_own_count(tmp_path, finished, caplog, work, totals, reason):
    trainer_of(tmp_path, unknown_model(), callbacks=[PerfdCallback(work=work)]).train()
    assert (finished()["trained_tokens"], finished()["trained_flops"]) == totals
    assert [reason in warning for warning in warnings(caplog)] == ([True] if reason else [])


@pytest.mark.parametrize("how", ["moved", "damaged", "without a state", "of another step"])
def test_a_resume_from_any_path(tmp_path, finished, monkeypatch, caplog, how):
    callbacks = [PerfdCallback("earlier")]
    trainer_of(tmp_path / "a", callbacks=callbacks, save_strategy="steps", save_steps=2).train()
    moved = shutil.move(tmp_path / "a/checkpoint-2", tmp_path / "elsewhere")
    path = moved / "perfd_state_0.json"
    if how == "damaged":
        path.write_bytes(path.read_bytes()[:40])
    elif how == "without a state":
        path.unlink()
    elif how == "of another step":
        path.write_text(json.dumps({**json.loads(path.read_text()), "step": 4}))
    trainer_of(tmp_path / "b", callbacks=[PerfdCallback()]).train(str(moved))
    view, is_whole = finished(), how == "moved"
    assert (view["trained_tokens"] == TOKENS, view["trained_estimated"]) == (is_whole, not is_whole)
    assert (view["goodput_ratio"] is not None, view["restarts"]) == (is_whole, 1)
    assert len(warnings(caplog)) == (not is_whole)


def test_its_own_failure_never_stops_training(tmp_path, finished, monkeypatch, caplog):
    monkeypatch.setenv("PERFD_STRICT", "0")
    callback = PerfdCallback()
    breaking = Until(lambda **_: setattr(callback._probe, "close", None))
    assert trainer_of(tmp_path, callbacks=[callback, breaking]).train().global_step == 4
    (warning,) = warnings(caplog)
    assert "training goes on" in warning


def test_disabled_it_writes_nothing(tmp_path, finished, monkeypatch):
    monkeypatch.setenv("PERFD_DISABLED", "1")
    trainer_of(tmp_path, callbacks=[PerfdCallback()], save_strategy="epoch").train()
    assert list(tmp_path.rglob("*perfd*")) == []
    assert (tmp_path / "checkpoint-4").is_dir()
