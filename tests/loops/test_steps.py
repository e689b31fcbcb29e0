"""Where the steps of a plain loop end, and which calls are training work."""

import copy
import gc
import io
import threading
import time
import weakref

import numpy
import pytest
import torch
from torch import nn

import perfd
from perfd.integrations._torch import loop
from perfd.integrations.torch import attach
from tests.integrations.trainers.calls import batch_of
from tests.integrations.trainers.common import llama
from tests.loops.reference import torchs_count
from tests.loops.scripts import gpt
from tests.support.processes import PERFD, python_command, run, wait_for

BATCH = gpt.batch_for(0)
TOKENS = gpt.ROWS * gpt.LENGTH
# Three times the forward pass: the block's four linear layers, attention, and the head.
FLOPS = 3 * TOKENS * (2 * 12 * 32 * 32 + 4 * 16 * 32 + 2 * 32 * 65)


def totals(view):
    return view["step"], view["trained_tokens"], view["trained_flops"]


def step(model, *optimizers, micro_batches=1):
    for _ in range(micro_batches):
        gpt.loss_of(model, BATCH).backward()
    for each in optimizers:
        each.step()


@pytest.fixture
def model(result):
    attach()
    return gpt.make_model()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def test_accumulation_with_two_optimizers_is_one_step(model, result):
    optimizers = sgd(model.blocks), sgd(model.head)
    for _ in range(5):
        step(model, *optimizers, micro_batches=3)
    assert totals(result()) == (5, 15 * TOKENS, 15 * FLOPS)


@pytest.mark.parametrize("skipped", [{0}, {2, 3}, {5}])
def test_a_step_that_a_scaler_skips_is_a_step(model, result, skipped):
    optimizers, scaler = (sgd(model.blocks), sgd(model.head)), torch.amp.GradScaler("cpu")
    for number in range(6):
        scaler.scale(gpt.loss_of(model, BATCH) / (number not in skipped)).backward()
        if number == 1:  # only the first optimizer's gradients overflow
            next(model.blocks.parameters()).grad.fill_(torch.inf)
        for each in optimizers:
            scaler.step(each)
        scaler.update()
        model.zero_grad()
    assert scaler.get_scale() == 65536 / 2 ** (len(skipped) + 1)
    assert totals(result()) == (6, 6 * TOKENS, 6 * FLOPS)


@pytest.mark.parametrize("how", ["no_grad", "inference_mode", "eval", "neither"])
def test_evaluation_is_no_training_work(model, result, how):
    optimizer = sgd(model)
    for _ in range(4):
        step(model, optimizer)
        model.train(how == "neither")
        with getattr(torch, how, torch.enable_grad)():
            for _ in range(3):
                kept = gpt.loss_of(model, BATCH)
                kept = kept.item() if how == "neither" else kept
        model.train()
    view = result()
    assert totals(view) == (4, 4 * TOKENS, 4 * FLOPS)
    assert (view["lifetime_seconds"]["eval"] > 0) == hasattr(torch, how)


@pytest.mark.parametrize("has_a_formula", [False, True])
def test_an_evaluation_that_keeps_its_graphs_is_no_training_work(result, has_a_formula):
    model = llama() if has_a_formula else gpt.make_model()
    arguments = {"input_ids": BATCH[0], "labels": BATCH[1]}

    def loss():
        return model(**arguments).loss if has_a_formula else gpt.loss_of(model, BATCH)

    flops = torchs_count(lambda: loss().backward())
    attach(attention="full")
    optimizer, kept = sgd(model), []
    for number in range(7):
        for _ in range(2):
            loss().backward()
        optimizer.step()
        kept += [loss() for _ in range(3 * (number % 3 == 1))]
    assert totals(result()) == (7, 14 * TOKENS, 14 * flops if has_a_formula else None)


@pytest.mark.parametrize("order", [list, reversed])
def test_calls_that_wait_for_their_own_backward_pass_count(model, result, order):
    optimizer = sgd(model)
    for _ in range(5):
        for loss in order([gpt.loss_of(model, BATCH) for _ in range(3)]):
            loss.backward()
        optimizer.step()
    assert totals(result()) == (5, 15 * TOKENS, 15 * FLOPS)


def test_a_call_without_a_backward_pass_in_every_step_has_a_reason(model, result):
    optimizer = sgd(model)
    for _ in range(4):
        target = gpt.loss_of(model, BATCH)
        (gpt.loss_of(model, BATCH) - target.detach()).backward()
        optimizer.step()
    view = result(warnings=1)
    assert totals(view) == (4, 4 * TOKENS, None)
    assert "torch.no_grad()" in view["overall"]["absent"]["mfu_ratio"]


def test_rollouts_of_a_model_that_stays_in_eval_mode_are_no_evaluation(model, result):
    optimizer = sgd(model.eval())
    for _ in range(4):
        with torch.no_grad():
            gpt.loss_of(model, BATCH)
        step(model, optimizer)
    assert result()["lifetime_seconds"]["eval"] == 0


def test_a_recommenders_ids_are_samples(result, daemon):
    class Recommender(nn.Sequential):
        def forward(self, user_ids):
            return super().forward(user_ids)

    attach()
    optimizer = sgd(model := Recommender(nn.Embedding(10, 8), nn.Linear(8, 1)))
    for _ in range(3):
        model(torch.arange(10)).sum().backward()
        optimizer.step()
    view = result()
    assert view["trained_tokens"] is None
    assert daemon.scrape()("local_samples_total", run=view["run"]) == 30


def test_an_optimizer_that_runs_the_model_itself_takes_one_step(model, result):
    optimizer, runs = torch.optim.LBFGS(model.parameters(), max_iter=3), []

    def closure():
        optimizer.zero_grad()
        runs.append(loss := gpt.loss_of(model, BATCH))
        loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    assert totals(result()) == (2, len(runs) * TOKENS, len(runs) * FLOPS)


def test_optimizers_inside_the_backward_pass_take_one_step(model, result):
    for weight in model.parameters():
        optimizer = torch.optim.SGD([weight], 0.0)
        weight.register_post_accumulate_grad_hook(lambda _, each=optimizer: each.step())
    for _ in range(3):
        step(model)
    assert totals(result()) == (3, 3 * TOKENS, 3 * FLOPS)


def test_the_step_goes_on_from_a_loaded_optimizer(model, result):
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():
        averages = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.tensor(500.0), **averages}
    for _ in range(2):
        step(model, optimizer)
    assert totals(result())[:2] == (502, 2 * TOKENS)


def test_a_gan_with_a_gradient_penalty(result, daemon):
    def train(steps):
        torch.manual_seed(0)
        maker = nn.Sequential(nn.Linear(4, 24), nn.Tanh(), nn.Linear(24, 10))
        critic = nn.Sequential(nn.Linear(10, 40), nn.Tanh(), nn.Linear(40, 1))
        optimizers = sgd(critic), sgd(maker)
        for _ in range(steps):
            real, fake = torch.randn(6, 10, requires_grad=True), maker(torch.randn(6, 4))
            scores = critic(real).sum()
            (slope,) = torch.autograd.grad(scores, real, create_graph=True)
            (slope.square().sum() - scores + critic(fake.detach()).sum()).backward()
            optimizers[0].step()
            (-critic(fake).sum()).backward()
            optimizers[1].step()

    expected = torchs_count(lambda: train(7))
    attach()
    train(7)
    view = result()
    assert totals(view) == (7, None, expected)
    assert daemon.scrape()("local_samples_total", run=view["run"]) == 7 * 6


def test_a_model_that_joins_later_is_counted_from_its_second_step(model, result, daemon):
    optimizer = sgd(model)
    for _ in range(6):
        step(model, optimizer)
    critic = nn.Linear(65, 30)
    for _ in range(4):
        critic(model(*BATCH)[0]).sum().backward()
        optimizer.step()
    view = result()
    assert totals(view) == (10, 10 * TOKENS, None)
    timed = daemon.scrape()("local_model_flops_total", run=view["run"])
    assert timed == (5 + 3) * FLOPS + 3 * 3 * 2 * TOKENS * 65 * 30


def test_a_formula_follows_weights_that_are_thawed(result):
    model, batch = llama(), batch_of([20] * 3, 20)
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[:2].requires_grad_(False)
    frozen = torchs_count(lambda: model(**batch).loss.backward())
    attach(attention="full")
    optimizer = sgd(model)
    for number in range(8):
        if number == 4:
            model.requires_grad_()
        model(**batch).loss.backward()
        optimizer.step()
    view = result()
    whole = torchs_count(lambda: model(**batch).loss.backward())
    assert (view["flops_source"], view["trained_flops"]) == ("formula", 4 * frozen + 4 * whole)


@pytest.mark.parametrize("make", [gpt.make_model, llama])
def test_a_model_can_still_be_copied_saved_and_freed(result, make):
    attach()
    model = make()
    optimizer = sgd(model)
    for _ in range(3):
        model(BATCH[0], *[BATCH[1]] * (make is not llama))[0].sum().backward()
        optimizer.step()
    torch.save(copy.deepcopy(model), saved := io.BytesIO())
    assert b"perfd" not in saved.getvalue()
    weights = [weakref.ref(each) for each in model.parameters()]
    del model, optimizer
    gc.collect()
    assert [each() for each in weights] == [None] * len(weights)
    assert result()["trained_tokens"] == 3 * TOKENS


def test_an_exception_of_the_model_passes_through_and_leaves_no_counter_on(model, result):
    optimizer = sgd(model)
    with pytest.raises(IndexError):
        model(BATCH[0] + 1000, BATCH[1])
    assert torch._C._len_torch_dispatch_stack() == 0
    (loss := gpt.loss_of(model, BATCH)).backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    assert torch._C._len_torch_dispatch_stack() == 0
    assert result()["trained_tokens"] == TOKENS


def test_calls_on_another_thread_are_left_out(model, result):
    optimizer, other = sgd(model), copy.deepcopy(model)
    for _ in range(3):
        step(model, optimizer)
        (thread := threading.Thread(target=step, args=(other,))).start()
        thread.join()
    assert totals(result()) == (3, 3 * TOKENS, 3 * FLOPS)


@pytest.mark.parametrize(
    ("dtype", "autocast", "precision"),
    [(torch.float32, None, "fp32"), (torch.bfloat16, None, "bf16"), (None, torch.bfloat16, "bf16")],
)
@pytest.mark.parametrize("make", [gpt.make_model, llama])
def test_the_precision_is_that_of_autocast_or_of_the_weights(
    result, make, dtype, autocast, precision
):
    attach()
    model = make().to(dtype)
    model.forward = torch.autocast("cpu", autocast, enabled=bool(autocast))(model.forward)
    model(BATCH[0], *[BATCH[1]] * (make is not llama))[0].sum().backward()
    sgd(model).step()
    assert result()["precision"] == precision


@pytest.mark.parametrize("head", [nn.Linear(4, 2), lambda states: states @ torch.ones(4, 2)])
def test_a_large_table_does_not_hide_the_precision(result, head):
    attach()
    table = nn.Embedding(65, 4)
    head(table(BATCH[0])).sum().backward()
    sgd(table).step()
    assert result()["precision"] == "fp32"


class Slow:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(0.02)
        return numpy.full(2, range(4)[index])

    def __iter__(self):
        return map(self.__getitem__, range(4))


@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader(Slow()), Slow()])
def test_the_waits_for_a_loader_are_timed(result, daemon, loader):
    attach(model := gpt.make_model(), optimizer := sgd(model), loader)
    for _ in loader:
        step(model, optimizer)
    view = result()
    assert view["step"] == 4
    assert daemon.scrape()("rank_data_seconds_total", run=view["run"], rank="0") >= 3 * 0.02


def test_a_loaders_own_iterator_keeps_its_methods(result):
    class Iterator:
        position = 7

        def __next__(self):
            return "batch"

    class Loader:
        def __iter__(self):
            return Iterator()

    attach(loader=Loader())
    assert (next(iterator := iter(Loader())), iterator.position) == ("batch", 7)


def test_any_object_with_step_can_end_the_steps_and_a_function_can_count_them(result):
    class ByHand:
        def step(self):
            pass

    model, optimizer = gpt.make_model(), ByHand()
    attach(model, optimizer, work=lambda batch: {"tokens": len(batch["input_ids"]), "flops": 1e6})
    for _ in range(3):
        step(model, optimizer, sgd(model), micro_batches=2)
    view = result()
    assert (*totals(view), view["flops_source"]) == (3, 6 * gpt.ROWS, 6e6, "reported")


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"model": "gpt"}, TypeError, "model must be a torch.nn.Module, not str"),
        ({"optimizer": []}, TypeError, "optimizer must have a step"),
        ({"work": 5}, TypeError, "work must be a function"),
        ({"shared_by": 0}, ValueError, "shared_by must be"),
        ({"precison": "bf16"}, TypeError, "precison"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, text):
    with pytest.raises(error, match=text):
        attach(**arguments)


def test_a_loop_that_reports_gets_only_its_own_counts(model, result):
    optimizer = sgd(model)
    for number in range(1, 8):
        step(model, optimizer)
        if number % 3 == 0:
            perfd.client.report(number, 10, 1e6)
    assert totals(result()) == (6, 20, 2e6)


def test_a_report_that_reading_cannot_find_withdraws_the_probes_counts(model, result):
    optimizer = sgd(model)
    for number in range(1, 8):
        step(model, optimizer)
        if number == 2:
            wait_for(lambda: perfd.client.stats().get("trained_tokens"))
        if number % 3 == 0:
            vars(perfd.client)["report"](number, 10, 1e6)
    view = result()
    assert (*totals(view), view["restarts"]) == (6, 20, 2e6, 0)


def test_after_a_minute_without_a_step_it_says_why(result, monkeypatch, caplog):
    monkeypatch.setattr(loop, "PATIENCE_SECONDS", 0.0)
    monkeypatch.setattr(perfd.client._default, "has_reported", bool)
    attach()
    step(gpt.make_model())
    wait_for(lambda: "nothing has been counted: no step has ended" in caplog.text)


def test_steps_without_a_backward_pass_have_a_reason(model, result):
    optimizer = sgd(model)
    for _ in range(6):
        time.sleep(0.01)  # a rate needs some time
        optimizer.step()
    view = result(warnings=1)
    assert (view["step"], view["trained_flops"]) == (6, None)
    assert "no batch that perfd could see" in view["overall"]["absent"]["mfu_ratio"]


def test_perfd_run_leaves_a_script_alone_that_reports_in_another_function(daemon):
    code = """
        import torch
        def log(step):
            from perfd.client import report
            report(step, 1)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(5):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    """
    finished = run([*PERFD, "run", "--", *python_command(code)], daemon.env)
    assert "log() in __main__ uses perfd's report(), and has not called it" in finished.stderr
    assert "nothing was reported" in finished.stderr
