"""How a call of the model changes the work, against torch's count of the same call."""

import os
import sys
from contextlib import contextmanager
from functools import partial

import peft
import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from pytest import approx

import perfd
from perfd.client._session import DeviceCounts
from perfd.integrations.transformers import attach
from tests.integrations.trainers import calls, common
from tests.integrations.trainers.calls import batch_of, fused, inputs_of, plain, training
from tests.integrations.trainers.common import NEEDS_5
from tests.support.models import counted

LENGTHS, ANSWER = (64, 40, 17), 8
HEAD_FORWARD = 2 * 48 * 104  # for each position
BATCH = batch_of(LENGTHS, ANSWER)
llama = partial(common.llama, num_hidden_layers=1)


def with_lora(model):
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def logits(**more):
    return lambda model, batch: model(**inputs_of(batch), **more).logits.sum()


def torchs_count(model, loss_of, batch):
    return counted(lambda: loss_of(model, batch).backward())


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "perfd"]


@pytest.fixture
def step(daemon, finished):
    """Trains two equal steps, and gives the daemon's counts for one."""

    def train(trainer, *earlier_callbacks):
        attach(trainer, attention="full")
        trainer.callback_handler.callbacks[:0] = earlier_callbacks
        trainer.train()
        view, series = finished(), daemon.scrape()
        counts = {"tokens": view["trained_tokens"] / 2, "flops": None}
        if view["trained_flops"] is not None:
            counts["flops"] = view["trained_flops"] / 2
            for kind in ("padding", "recompute"):  # these leave out the first step
                counts[kind] = series(f"local_{kind}_flops_total", run=view["run"])
        return counts

    return train


def with_a_reference(model, batch):
    with model.disable_adapter():  # and no no_grad, which frozen weights do not need
        reference = model(**inputs_of(batch)).logits
    return (model(**inputs_of(batch)).logits - reference).sum()


def test_a_reference_pass_is_no_training_work_also_with_gradients_on(step, tmp_path):
    counts = step(training(tmp_path, with_lora(llama()), with_a_reference, BATCH))
    assert counts["tokens"] == sum(LENGTHS)


# The model, its loss, and how often the loss runs the batch.
COUNTED = {
    "a fused head": (lambda: calls.with_a_fused_head(llama()), fused, 1),
    "a fused head under LoRA": (
        lambda: peft.get_peft_model(
            calls.with_a_fused_head(llama()), peft.LoraConfig(r=4, target_modules="all-linear")
        ),
        fused,
        1,
    ),
    "an earlier TRL's chunked loss": (lambda: calls.with_a_fused_head(llama()), plain, 1),
    "liger's fused loss": (lambda: calls.with_a_fused_loss(llama(), "liger_kernel"), plain, 1),
    "arguments by position": (
        lambda: with_lora(llama()),
        lambda model, batch: model(*inputs_of(batch).values()).logits.sum(),
        1,
    ),
    "a tuple as the output": (llama, lambda model, b: model(**b, return_dict=False)[0], 1),
    "an argument that the model ignores": (llama, logits(num_logits_to_keep=2), 1),
    "an empty cache": (
        llama,
        lambda model, batch: model(**batch, past_key_values=transformers.DynamicCache()).loss,
        1,
    ),
    "forward() without hooks": (llama, lambda model, batch: model.forward(**batch).loss, 1),
    "the backbone and then the head": (llama, calls.backbone_and_head, 1),
    "the head on labels": (llama, calls.head_on_labels, 1),
    "the model as the first argument": (
        llama,
        lambda model, batch: calls.redirected(model, calls.head_on_labels, model, batch),
        1,
    ),
    "a wrapper that runs it twice": (lambda: calls.TwoViews(llama()), plain, 2),
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_call_is_charged_what_torch_counts(tmp_path, step, caplog, name):
    make, loss_of, runs = COUNTED[name]
    model = make()
    counts = step(training(tmp_path, model, loss_of, BATCH))
    assert (counts["tokens"], warnings(caplog)) == (runs * sum(LENGTHS), [])
    everything = counts["flops"] + counts["padding"] + counts["recompute"]
    assert everything == approx(torchs_count(model, loss_of, BATCH), rel=1e-6)
    unpadded = sum(torchs_count(model, loss_of, batch_of([n], ANSWER)) for n in LENGTHS)
    again = HEAD_FORWARD * ANSWER * len(LENGTHS) * ("fused head" in name or "chunked" in name)
    assert (counts["flops"], counts["recompute"]) == (approx(unpadded - again, rel=1e-6), again)


def test_a_fused_head_runs_on_8_answer_tokens_and_not_on_56_prompt_tokens(
    tmp_path, step, either_path
):
    model, batch = calls.with_a_fused_head(llama()), batch_of([64] * 4, 8)
    counts = step(training(tmp_path, model, fused, batch))
    assert counts["flops"] + counts["recompute"] == approx(torchs_count(model, fused, batch))
    assert counts["flops"] == approx(
        torchs_count(llama(), plain, batch) - 3 * HEAD_FORWARD * 4 * 56
    )


IS_LABELLED = BATCH["labels"] != -100


@pytest.mark.parametrize(
    ("kept", "tokens_kept"),
    [
        pytest.param(30, 30 + 6, id="the last 30"),
        pytest.param(torch.tensor([3, 20, 50]), 3 + 2 + 1, id="indices"),
        pytest.param(IS_LABELLED, 3 * ANSWER, id="a mask for each row", marks=NEEDS_5),
        pytest.param(torch.tensor([[1], [50], [2]]), 2, id="indices for each row", marks=NEEDS_5),
    ],
)
def test_logits_to_keep(tmp_path, step, kept, tokens_kept):
    model, loss_of = llama(), logits(logits_to_keep=kept)
    counts = step(training(tmp_path, model, loss_of, BATCH))
    assert counts["flops"] + counts["padding"] == approx(torchs_count(model, loss_of, BATCH))
    whole = sum(torchs_count(model, plain, batch_of([n], ANSWER)) for n in LENGTHS)
    assert counts["flops"] == approx(whole - 3 * HEAD_FORWARD * (sum(LENGTHS) - tokens_kept))


# The model, its loss, and whether the arguments show at once that the formula does not fit.
WITHOUT_A_FORMULA = {
    "the backbone alone": (
        llama,
        lambda model, batch: model.model(**inputs_of(batch)).last_hidden_state.sum(),
        False,
    ),
    "an unknown fused loss": (lambda: calls.with_a_fused_loss(llama(), "other"), plain, False),
    "a head that is switched off": (lambda: calls.without_its_head(llama()), logits(), False),
    "a second call of the head": (llama, calls.head_apart, False),
    "full attention": (llama, logits(is_causal=False), True),
}


@pytest.mark.parametrize("name", WITHOUT_A_FORMULA)
def test_a_call_that_the_formula_does_not_fit_is_counted(tmp_path, finished, daemon, caplog, name):
    make, loss_of, is_known_at_once = WITHOUT_A_FORMULA[name]
    attach(trainer := training(tmp_path, make(), loss_of, BATCH))
    trainer.train()
    view = finished()
    assert (view["trained_tokens"], view["flops_source"]) == (2 * 121, "counted")
    assert (view["trained_flops"] is not None, warnings(caplog)) == (is_known_at_once, [])
    second_step = daemon.scrape()("local_model_flops_total", run=view["run"])
    assert second_step == approx(torchs_count(make(), loss_of, BATCH), rel=1e-3)


def test_a_call_with_a_cached_prefix_is_counted_without_the_prefix(tmp_path, step):
    model = llama()
    counts = step(training(tmp_path, model, calls.after_a_prefix, BATCH))
    prefix = counted(lambda: model(BATCH["input_ids"][:, :3]))
    expected = torchs_count(model, calls.after_a_prefix, BATCH) - prefix
    assert (counts["tokens"], counts["flops"]) == (121, approx(expected, rel=1e-3))


def test_a_later_call_that_the_formula_does_not_fit_gets_one_warning(tmp_path, finished, caplog):
    changes = iter([{}, {}, *[{"is_causal": False}] * 3])
    trainer = training(
        tmp_path, llama(), lambda m, b: logits(**next(changes))(m, b), BATCH, steps=5
    )
    attach(trainer)
    trainer.train()
    assert (finished()["trained_tokens"], finished()["flops_source"]) == (5 * 121, "counted")
    (warning,) = warnings(caplog)
    assert "counted from now on" in warning
    assert "is_causal=False" in warning


def renaming_wrapper():
    class Renaming(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = llama()

        def forward(self, example):
            return self.inner(**example).loss

    return Renaming()


@pytest.mark.parametrize("how", ["by the trainer", "by the loss"])
def test_a_compiled_call_that_hides_its_batch_gets_no_new_graph_and_the_loaders_count(
    tmp_path, step, monkeypatch, how
):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # Accelerate's settings

    def loss_of(model, batch):
        return model(example=batch)

    def compilations(train):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        loss, options = loss_of, {"torch_compile": True, "torch_compile_backend": "eager"}
        if how == "by the loss":
            loss, options = torch.compile(loss_of, backend="eager"), {}
        counts = train(training(tmp_path, renaming_wrapper(), loss, BATCH, **options))
        counters = torch._dynamo.utils.counters
        return counts, counters["stats"]["unique_graphs"], dict(counters["graph_break"])

    _, *without = compilations(lambda trainer: trainer.train())
    counts, *with_perfd = compilations(step)
    assert with_perfd == without
    assert without[0] > 0
    expected = torchs_count(renaming_wrapper(), loss_of, BATCH)
    assert counts["flops"] + counts["padding"] == approx(expected)


SOURCE, TARGET = batch_of([8] * 4, 8), batch_of([56] * 4, 56)
SHORT = batch_of([56, 30, 20, 6], 56)


@pytest.mark.parametrize(
    ("more", "tokens"),
    [
        ({"labels": TARGET["labels"]}, 256),
        ({"labels": SHORT["labels"]}, 32 + 112),
        ({"labels": SHORT["labels"], "decoder_input_ids": SHORT["input_ids"]}, 32 + 112),
        (
            {
                "decoder_input_ids": SHORT["input_ids"],
                "decoder_attention_mask": SHORT["attention_mask"],
            },
            32 + 112,
        ),
    ],
)
def test_t5_counts_its_source_and_its_target(tmp_path, step, finished, either_path, more, tokens):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=104, decoder_start_token_id=0, **sizes)
    model, batch = transformers.T5ForConditionalGeneration(config), inputs_of(SOURCE) | more
    counts = step(training(tmp_path, model, lambda model, b: model(**b).logits.sum(), batch))
    assert counts["tokens"] == tokens
    rates = finished()["overall"]
    assert rates["samples_per_second"] == approx(4 / rates["step_seconds"])


def as_in_an_older_release(trainer, *missing):
    """Hides the methods that an older Trainer lacks from perfd, and not from the Trainer."""

    def hidden(name):
        method = getattr(type(trainer), name)

        def get(self):
            if sys._getframe(1).f_globals["__name__"].startswith("perfd."):
                raise AttributeError(name)
            return method.__get__(self)

        return property(get)

    kind = type(trainer)
    members = {name: hidden(name) for name in missing if hasattr(kind, name)}
    trainer.__class__ = type("Older", (kind,), members)


@pytest.mark.parametrize("holder", ["args", "model"], ids=["4.51", "4.52"])
def test_tensor_parallelism_without_get_tp_size_is_counted_once(tmp_path, step, holder):
    trainer = training(tmp_path, llama(), plain, BATCH)
    as_in_an_older_release(trainer, "get_tp_size", "get_cp_size", "get_sp_size")
    setattr(getattr(trainer, holder), "tp_size" if holder == "args" else "_tp_size", 11)
    counts = step(trainer)
    whole = sum(torchs_count(llama(), plain, batch_of([n], ANSWER)) for n in LENGTHS)
    assert (counts["tokens"], counts["flops"]) == (121 / 11, approx(whole / 11))


@pytest.mark.parametrize("loss_of", [plain, fused])
def test_context_parallelism_without_get_cp_size_counts_whole_documents_once(
    tmp_path, step, monkeypatch, loss_of
):
    """As in 4.56 and 4.57. torch's own cutting needs FSDP on GPUs, so the test does it."""
    model = calls.with_a_fused_head(llama()) if loss_of is fused else llama()
    batch = batch_of([64, 64], 16)
    del batch["attention_mask"]
    whole = torchs_count(model, loss_of, batch) - HEAD_FORWARD * 32 * (loss_of is fused)
    model.config._attn_implementation = "sdpa"
    trainer = training(tmp_path, model, loss_of, batch)
    as_in_an_older_release(trainer, "get_cp_size", "get_sp_size")
    widths = []

    @contextmanager
    def cut_in_place(buffers, **_):
        for buffer in buffers:
            buffer.data = buffer[:, -8:].clone()
        widths.append(buffers[0].shape[1])
        yield

    class Parallel(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            config = property(lambda _: ParallelismConfig(cp_size=8))
            monkeypatch.setattr(type(trainer.accelerator), "parallelism_config", config)
            trainer.accelerator.maybe_context_parallel = cut_in_place

    counts = step(trainer, Parallel())
    assert widths == [8, 8]
    assert (counts["tokens"], counts["flops"]) == (128 / 8, approx(whole / 8))


POSITIONS = (BATCH["attention_mask"].cumsum(1) - 1) * BATCH["attention_mask"]
PACKED = {"input_ids": BATCH["input_ids"], "labels": BATCH["labels"], "position_ids": POSITIONS}


@pytest.mark.parametrize(
    ("batch", "loss_of", "views"),
    [
        pytest.param(BATCH, plain, 1, id="padded"),
        pytest.param(BATCH, fused, 2, id="padded, with a fused head"),
        pytest.param(PACKED, plain, 3, id="packed"),
        pytest.param(BATCH | PACKED, fused, 4, id="a mask, positions and a fused head"),
    ],
)
def test_on_a_device_a_micro_batch_takes_one_kernel_and_a_step_one_copy(
    tmp_path, finished, monkeypatch, batch, loss_of, views
):
    """A micro-batch takes one kernel and up to four views. A step of several takes one more kernel.

    tests/gpu checks the client's copy.
    """
    monkeypatch.setattr("perfd.integrations._staging.is_on_the_host", lambda tensor: False)
    reported = []
    monkeypatch.setattr(
        perfd.client._session.Session,
        "report_for_callback",
        lambda self, step, counts: reported.append(counts),
    )

    added = calls.added_operations(tmp_path, loss_of, batch, accumulation=3)
    assert added == {"view.default": 3 * views, "cat.default": 3 + 1}
    (counts,) = reported
    assert isinstance(counts, DeviceCounts)
    assert counts.read(counts.tensor)["tokens"] == 3 * sum(LENGTHS)
