"""Models without a formula, against torch's count, and against the same training without perfd."""

import random
from functools import partial

import numpy
import peft
import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from perfd.integrations._torch import watching
from perfd.integrations.torch import attach
from tests.integrations.trainers.calls import batch_of
from tests.integrations.trainers.common import llama
from tests.loops.reference import torchs_count
from tests.loops.scripts import gpt
from tests.support.processes import python_command, run

IDS, TARGETS = BATCH = gpt.batch_for(0)


def train(make, loss_of, steps=5):
    """Return all that perfd must not change."""
    torch.manual_seed(0)
    random.seed(0)
    model, losses = make(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        losses.append(loss := loss_of(model))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    state = [*losses, *model.state_dict().values(), torch.get_rng_state()]
    return [each.tolist() for each in state], random.random()


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.Dropout2d(),
        nn.ConvTranspose2d(8, 4, 3, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 5),
    )


def layer_by_layer(model):
    states = model.wte(IDS) + model.wpe(torch.arange(gpt.LENGTH)[None])
    return (model.blocks(states) @ model.wte.weight.T).square().mean()


def two_towers(towers):
    images, texts = towers[0](torch.randn(30, 8)), towers[1](torch.randn(30, 12))
    return nn.CrossEntropyLoss()(images @ texts.T, torch.arange(30))


def step_by_step(cell):
    state = None
    for inputs in torch.randn(7, 3, 8):
        state = cell(inputs, state)
    return state.sum()


def through_a_hook(model):
    found = []
    with model[0].register_forward_hook(lambda *call: found.append(call[2])):
        model(torch.randn(5, 8))
    return found[0].sum() + model[1](torch.randn(5, 8)).sum()


class Forces(nn.Sequential):
    def forward(self, places):
        energy = super().forward(places.requires_grad_()).sum()
        return torch.autograd.grad(energy, places, create_graph=True)[0]


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.core = (
            nn.Embedding(65, 8),
            nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        )

    def forward(self, src, tgt):
        return self.core(self.table(src), self.table(tgt))


class Solver(nn.Linear):
    def forward(self, states):
        matrix = torch.eye(8) + super().forward(states).tril(-1)
        return torch.linalg.solve_triangular(matrix, states, upper=False).sum()


def with_an_adapter(config):
    return peft.get_peft_model(llama(num_hidden_layers=1), config)


def of_llama(model):
    return model(**batch_of([16, 9, 12], 5)).loss


def of_gpt(model):
    return gpt.loss_of(model, BATCH)


# The model, its loss, and the tokens of a step.
CASES = {
    "convolutions": (convolutions, lambda m: m(torch.randn(4, 3, 9, 9)).sum(), None),
    "forward() itself": (gpt.make_model, lambda model: model.forward(*BATCH)[1], 48),
    "layer by layer": (gpt.make_model, layer_by_layer, 48),
    "a matmul in the loss": (
        lambda: nn.ModuleList([nn.Linear(8, 6), nn.Linear(12, 6)]),
        two_towers,
        None,
    ),
    "a cell in a loop": (lambda: nn.GRUCell(8, 6), step_by_step, None),
    "results from a hook": (
        lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)),
        through_a_hook,
        None,
    ),
    "a gradient in the forward pass": (
        lambda: Forces(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2)),
        lambda model: model(torch.randn(9, 3)).square().sum(),
        None,
    ),
    "a solver, as in linear attention": (lambda: Solver(8, 8), lambda m: m(torch.rand(8, 8)), None),
    "an encoder and a decoder": (Translator, lambda m: m(IDS, TARGETS[:, :5]).sum(), 48 + 15),
    "IA3": (lambda: with_an_adapter(peft.IA3Config(task_type="CAUSAL_LM")), of_llama, 37),
    "prompt tuning": (
        lambda: with_an_adapter(
            peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        ),
        of_llama,
        37,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_count_is_torchs_and_training_is_the_same_to_the_bit(result, name):
    make, loss_of, tokens = CASES[name]
    without, expected = train(make, loss_of), torchs_count(lambda: train(make, loss_of))
    attach()
    assert train(make, loss_of) == without
    view = result()
    assert (view["trained_tokens"], view["flops_source"]) == (tokens and 5 * tokens, "counted")
    assert view["trained_flops"] == approx(expected, rel=1e-3)


def test_an_lstm_that_torchs_counter_does_not_see(result):
    attach()
    train(lambda: nn.LSTM(8, 6), lambda model: model(torch.randn(7, 3, 8))[0].sum())
    assert result()["trained_flops"] == 5 * 3 * 2 * 7 * 3 * 4 * 6 * (8 + 6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_counted_with_its_backward_pass(result):
    def make():
        layers = nn.Linear(8, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, 2)
        return torch.jit.script(nn.Sequential(*layers))

    case = make, lambda model: model(torch.randn(16, 8)).square().mean(), 8
    without = train(*case)
    attach()
    assert train(*case) == without
    assert result()["trained_flops"] == approx(8 * 2 * 16 * 32 * (2 * 8 + 3 * 2), rel=0.01)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("where", ["in the model", "in the loop"])
def test_recomputation_is_left_out_of_model_flops(result, daemon, where, is_reentrant):
    again = partial(checkpoint, use_reentrant=is_reentrant)

    def make():
        model = gpt.make_model()
        model.blocks.forward = partial(again, model.blocks.forward)
        return model

    def loss_of(model):
        return model.head(again(model.blocks, model.wte(IDS))).square().mean()

    case = (make, of_gpt) if where == "in the model" else (gpt.make_model, loss_of)
    without, everything = train(*case), torchs_count(lambda: train(*case))
    expected = torchs_count(lambda: train(gpt.make_model, of_gpt))
    attach()
    assert train(*case) == without
    view = result()
    assert view["trained_flops"] == expected
    recomputed = daemon.scrape()("local_recompute_flops_total", run=view["run"])
    assert recomputed == approx((everything - expected) * 4 / 5)


def test_varying_shapes_are_exact_after_a_few_measurements(result):
    def loss_of(model):
        return gpt.loss_of(model, gpt.batch_for(0, random.randint(4, 60)))

    expected = torchs_count(lambda: train(gpt.make_model, loss_of, 60))
    attach()
    train(gpt.make_model, loss_of, 60)
    assert result()["trained_flops"] == approx(expected, rel=1e-6)
    assert watching.loop.probe.meter.measurements < 20


def test_layers_that_are_dropped_at_random_are_followed(result):
    class Dropping(nn.Sequential):
        def forward(self, states):
            for layer in list(self)[: random.randint(1, 3)]:
                states = layer(states)
            return states.sum()

    case = lambda: Dropping(*(nn.Linear(8, 8) for _ in range(3))), lambda m: m(torch.randn(4, 8))
    expected = torchs_count(lambda: train(*case, 200))
    attach()
    train(*case, 200)
    assert result()["trained_flops"] == approx(expected, rel=0.02)


def compiled(how, backend):
    model = gpt.make_model(layers=2)
    options = {"backend": backend}
    if how == "with hooks":
        model.head.register_forward_hook(lambda *call: call[2] * 1)
    if how == "each block":
        for block in model.blocks:
            block.compile(**options)
    elif how == "in place":
        model.compile(**options, fullgraph=True)
    elif how == "with a break":
        model.blocks[0].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    if how in ("whole", "with hooks", "with a break"):
        return torch.compile(model, **options)
    return model


@pytest.mark.parametrize(
    "how", ["whole", "each block", "in place", "with hooks", "with a break", "a function"]
)
def test_a_compiled_model_stays_compiled_and_is_not_compiled_again(result, how):
    def train_compiled():
        torch._dynamo.reset()
        graphs, runs, lengths = [], [], iter([16, 16, 20, 24, 16, 9])

        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            run = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
            return lambda *args: (runs.append(1), run(*args))[1]

        loss_of = (
            torch.compile(gpt.loss_of, backend=backend) if how == "a function" else gpt.loss_of
        )
        state = train(
            partial(compiled, how, backend),
            lambda model: loss_of(model, gpt.batch_for(0, next(lengths))),
            steps=6,
        )
        return state, graphs, len(runs)

    without = train_compiled()
    attach()
    assert train_compiled() == without
    assert without[2] >= 6
    view, model = result(), gpt.make_model(layers=2)
    batches = [gpt.batch_for(0, length) for length in (16, 16, 20, 24, 16, 9)]
    expected = torchs_count(lambda: [gpt.loss_of(model, each).backward() for each in batches])
    assert (view["trained_tokens"], view["trained_flops"]) == (3 * 101, expected)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_compiled_autograd_is_left_alone_and_named(result, backend):
    def train_compiled():
        torch._dynamo.reset()
        graphs = []
        compiler = torch.compile(backend=lambda graph, _: graphs.append(1) or graph, fullgraph=True)
        make = partial(compiled, "whole", backend) if backend else gpt.make_model
        with torch._dynamo.compiled_autograd._enable(compiler):
            return train(make, of_gpt), graphs

    without = train_compiled()
    attach()
    assert train_compiled() == without
    view = result(warnings=1)
    assert (view["trained_tokens"], view["trained_flops"]) == (5 * 48, None)
    assert "compiled autograd" in view["overall"]["absent"]["mfu_ratio"]


def test_a_call_inside_vmap_has_no_counts_and_a_reason(result):
    attach()
    inputs = torch.randn(5, 3, 8)
    train(lambda: nn.Linear(8, 8), lambda m: (m(inputs) + torch.vmap(m)(inputs)).sum(), steps=100)
    view = result(warnings=1)
    assert (view["trained_flops"], view["overall"]["samples_per_second"]) == (None, None)
    assert "Linear runs inside vmap" in view["overall"]["absent"]["mfu_ratio"]


def test_a_compiled_optimizer_still_ends_the_steps(result):
    attach()
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(4):
        model(torch.ones(3, 4)).sum().backward()
        step()
    view = result()
    assert (view["step"], view["trained_flops"]) == (4, 4 * 2 * 2 * 3 * 4 * 4)


def test_counting_allocates_no_more_memory_than_training(result):
    def allocations():
        with torch.profiler.profile(profile_memory=True) as profile:
            train(gpt.make_model, of_gpt, steps=2)
        events = profile.profiler.kineto_results.events()
        changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()) if e.nbytes()]
        return numpy.cumsum(changes).max()

    allocations()
    without = allocations()
    attach()
    assert 10_000 < allocations() <= without * 1.001
    assert result()["trained_flops"] > 0


class FusedAttention(torch.autograd.Function):
    """Computes outside torch's dispatcher, as an extension does."""

    @staticmethod
    def forward(context, states):
        return torch.from_numpy(states.detach().numpy() @ numpy.eye(8, dtype="float32"))

    @staticmethod
    def backward(context, gradient):
        result = torch.empty_like(gradient)
        result.numpy()[:] = gradient.numpy() @ numpy.eye(8, dtype="float32")
        return result


class Mystery(FusedAttention):
    pass


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, states):
        return states.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@torch.library.custom_op("somebody::fast", mutates_args=())
def fast(states: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(states.detach().numpy() @ numpy.eye(8, dtype="float32"))


fast.register_autograd(lambda _, gradient: fast(gradient))


def with_a_kernel(kernel):
    class Model(nn.Linear):
        def forward(self, states):
            return functional.relu(kernel(super().forward(states))).sum()

    return partial(Model, 8, 8), lambda model: model(torch.randn(16, 8))


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (FusedAttention.apply, "FusedAttention"),
        (Mystery.apply, "Mystery"),
        (fast, "somebody::fast"),
    ],
)
def test_a_kernel_that_cannot_be_seen_withholds_mfu_and_is_named(result, caplog, kernel, name):
    attach()
    train(*with_a_kernel(kernel), steps=30)
    view = result(warnings=1)
    assert (view["trained_flops"], view["overall"]["mfu_ratio"]) == (None, None)
    assert name in view["overall"]["absent"]["mfu_ratio"]
    assert name in caplog.text


def test_a_function_made_of_torchs_operators_is_counted(result):
    attach()
    train(*with_a_kernel(Reversal.apply))
    assert result()["trained_flops"] == 5 * 2 * 2 * 16 * 8 * 8


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
def flash_forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return q + k + v


@torch.library.custom_op("flash_attn::_flash_attn_backward", mutates_args=("dq",))
def flash_backward(
    dout: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dq: torch.Tensor
) -> None:
    dq.copy_(dout)


class FlashAttnFunc(torch.autograd.Function):
    """Calls operators with flash-attn's names and first arguments, as its own class does."""

    @staticmethod
    def forward(context, q, k, v):
        context.save_for_backward(q, k, v)
        return flash_forward(q, k, v)

    @staticmethod
    def backward(context, gradient):
        flash_backward(gradient, *context.saved_tensors, result := torch.empty_like(gradient))
        return result, result, result


def test_flash_attn_is_counted_as_torchs_attention(result):
    def as_torchs(*inputs):
        return functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in inputs))

    def case(attend):
        return with_a_kernel(lambda states: attend(*[states.view(2, 8, 2, 4)] * 3))

    expected = torchs_count(lambda: train(*case(as_torchs)))
    attach()
    train(*case(FlashAttnFunc.apply))
    assert result()["trained_flops"] == expected


def test_a_model_that_was_compiled_before_perfd_came_has_a_reason(daemon):
    code = """
        import torch
        model = torch.compile(torch.nn.Sequential(torch.nn.Linear(4, 4)), backend="aot_eager")
        model(torch.ones(3, 4)).sum().backward()
        import perfd.integrations.torch
        perfd.integrations.torch.attach(run="late")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(5):
            model(torch.ones(3, 4)).sum().backward()
            optimizer.step()
    """
    finished = run(python_command(code), daemon.env)
    assert "compiled before perfd was attached" in finished.stderr
    assert (daemon.runs()["late"]["step"], daemon.runs()["late"]["trained_flops"]) == (5, None)
