"""The branches of the Megatron adapter that need a GPU or another trainer, on an imitation.

tests/trainers runs the real megatron-core.

Megatron-Bridge and ms-swift's `megatron` need Transformer Engine, which needs a GPU. So only
their step counters and LoRA adapters are tested.
"""

# ruff: noqa: F811

import gc
import sys
import weakref
from argparse import Namespace
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn

import perfd
from perfd.client._log import WarnOnce
from perfd.integrations._torch import frameworks, hooks, megatron, megatron_trainers, watching
from perfd.integrations.torch import attach
from tests.loops.conftest import result  # noqa: F401

HIDDEN, INNER, VOCABULARY, WIDTH = 16, 32, 50, 8
LAYER_WEIGHTS = 4 * HIDDEN**2 + 2 * HIDDEN * INNER
SCHEDULES = "megatron.core.pipeline_parallel.schedules"
SOURCE = """
def forward_step(model, batch):
    return model(**batch)

def backward_step(output):
    output.sum().backward()

def forward_backward_no_pipelining(
    *, model, num_microbatches, forward_only, batches, pg_collection
):
    for batch in batches:
        backward_step(forward_step(model, batch))

forward_backward_pipelining_with_interleaving = forward_backward_no_pipelining
forward_backward_pipelining_without_interleaving = forward_backward_no_pipelining
"""


def flops_of(*lengths):
    """One layer and the head, with causal attention."""
    weights = LAYER_WEIGHTS + HIDDEN * VOCABULARY
    return sum(6 * weights * n + 6 * HIDDEN * n * n for n in lengths)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Stack(nn.Module):
    pre_process = True

    def __init__(self):
        super().__init__()
        attention = {
            "linear_qkv": linear(HIDDEN, 3 * HIDDEN),
            "linear_proj": linear(HIDDEN, HIDDEN),
        }
        mlp = {"linear_fc1": linear(HIDDEN, INNER), "linear_fc2": linear(INNER, HIDDEN)}
        layer = nn.ModuleDict(
            {"self_attention": nn.ModuleDict(attention), "mlp": nn.ModuleDict(mlp)}
        )
        layer.layer_number = 1
        self.layers = nn.ModuleList([layer])

    def forward(self, hidden_states, attention_mask=None, packed_seq_params=None):
        return hidden_states * sum(weight.sum() for weight in self.parameters())


class GPTModel(nn.Module):
    __module__, vocab_size = "megatron.core.models.gpt.gpt_model", VOCABULARY

    def __init__(self, **config):
        super().__init__()
        self.decoder = Stack()
        usual = {"num_layers": 1, "hidden_size": HIDDEN, "num_attention_heads": 2}
        usual |= {"ffn_hidden_size": INNER, "gated_linear_unit": False}
        usual |= {"sequence_parallel": False, "enable_autocast": False, "bf16": True}
        self.config = SimpleNamespace(**usual | config)

    def forward(self, rows=2, width=WIDTH, padding_mask=None, has_reference=False, **more):
        if has_reference:
            with torch.no_grad():
                self(rows, width)
        return self.decoder(hidden_states=torch.ones(width, rows, HIDDEN), **more)


def module_named(name, source, monkeypatch):
    module = ModuleType(name)
    module.__spec__ = ModuleSpec(name, None)
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, name, module)
    return module


@pytest.fixture
def imitation(result, monkeypatch):
    """Call it with the source of the schedules. It gives a function that runs one step."""
    for name in ("has_given_up", "is_a_plain_loop", "_has_warned"):
        monkeypatch.setattr(frameworks.MEGATRON, name, False)
    monkeypatch.setattr(frameworks.MEGATRON, "tracker", None)
    monkeypatch.setattr(megatron, "_state", megatron._State())
    monkeypatch.setattr(watching, "_is_suspended", False)
    monkeypatch.setattr(watching, "loop", None)
    monkeypatch.setattr(megatron_trainers._Loaded, "folder", None)
    monkeypatch.setattr(perfd.client._default, "_log_without_a_session", WarnOnce(strict=False))
    # The modules of other tests have functions that call report().
    monkeypatch.setattr(frameworks, "reporting_code", lambda **_: None)
    module_named("megatron.core", "__version__ = '0.99.0'", monkeypatch)
    transfers = "class P2PCommunicator:\n    def _communicate(self): ..."
    module_named("megatron.core.pipeline_parallel.p2p_communication", transfers, monkeypatch)

    def install(source=SOURCE, name=SCHEDULES):
        schedules = module_named(name, source, monkeypatch)
        if name == SCHEDULES:
            megatron.watch_schedules(schedules)

        def step(model, *batches, through=lambda schedule: schedule, **degrees):
            groups = {key: SimpleNamespace(size=lambda n=n: n) for key, n in degrees.items()}
            through(schedules.forward_backward_no_pipelining)(
                model=model,
                batches=batches or [{}],
                num_microbatches=len(batches) or 1,
                forward_only=False,
                pg_collection=SimpleNamespace(**{"tp": None} | groups),
            )

        return step

    return install


def packed(*bounds, **more):
    params = SimpleNamespace(cu_seqlens_q=torch.tensor(bounds, dtype=torch.int32), **more)
    return {"rows": 1, "width": 16, "packed_seq_params": params}


def padded(*lengths):
    """As ms-swift makes it: True for later keys, and for those of the padding."""
    mask = torch.ones(len(lengths), 1, WIDTH, WIDTH, dtype=torch.bool).triu(1)
    for row, length in enumerate(lengths):
        mask[row, :, :, length:] = True
    return {"attention_mask": mask}


@pytest.mark.parametrize(
    ("batch", "lengths"),
    [
        ({}, (8, 8)),
        (padded(8), (8, 8)),
        (padded(5, 8), (5, 8)),
        ({"padding_mask": torch.arange(WIDTH) >= torch.tensor([[2], [7]])}, (2, 7)),
        ({"has_reference": True}, (8, 8)),
        (packed(0, 3, 13, 13), (3, 10)),
        ({**packed(0, 3, 13, 16), "padding_mask": torch.arange(16)[None] >= 13}, (3, 10)),
        (packed(0, 3, 14, 15, 16, seq_lens=torch.tensor([3, 11])), (3, 11)),
    ],
    ids=["plain", "causal", "mask", "padding_mask", "DPO", "packed", "by Bridge", "by ms-swift"],
)
def test_real_lengths_are_counted(imitation, result, either_path, batch, lengths):
    step, model = imitation(), GPTModel()
    step(model, batch, batch)
    view = result()
    assert (view["trained_tokens"], view["trained_flops"]) == (
        2 * sum(lengths),
        2 * flops_of(*lengths),
    )
    assert (view["precision"], view["flops_source"]) == ("bf16", "formula")


@pytest.mark.parametrize(
    ("batch", "degrees", "lengths", "share"),
    [
        ({"width": 4}, {"tp": 2, "cp": 4}, (32, 32), 1 / 8),
        (packed(0, 20, 30, local_cp_size=2), {"cp": 4}, (20, 10), 1 / 2),
    ],
    ids=["static", "dynamic"],
)
def test_a_rank_that_gets_slices_counts_its_share_of_whole_rows(
    imitation, result, batch, degrees, lengths, share
):
    imitation()(GPTModel(sequence_parallel=True), batch, **degrees)
    view = result(warnings=1)  # this process is alone, so shared_by does not divide its world
    assert view["trained_flops"] == share * flops_of(*lengths)
    assert view["parallelism"]["context"] == 4


def with_adapters(model, is_pefts):
    model.requires_grad_(False)
    holder = model.decoder.layers[0]["mlp"]
    wrapper = nn.ModuleDict({"base_layer" if is_pefts else "to_wrap": holder["linear_fc2"]})
    if is_pefts:
        wrapper.lora_A, wrapper.r = nn.ModuleDict({"default": linear(INNER, 4)}), {"default": 4}
    else:
        wrapper.adapter = nn.ModuleDict({"linear_in": linear(INNER, 4)})
        wrapper.adapter.dim = 4
    holder["linear_fc2"] = wrapper
    return model


@pytest.mark.parametrize("is_pefts", [True, False], ids=["ms-swift", "Bridge"])
def test_lora_pays_for_no_gradient_of_the_frozen_weights(imitation, result, is_pefts):
    imitation()(with_adapters(GPTModel(), is_pefts))
    forward = 2 * (LAYER_WEIGHTS + HIDDEN * VOCABULARY + 4 * (INNER + HIDDEN)) + 2 * HIDDEN * WIDTH
    backward = 2 * HIDDEN * VOCABULARY + 2 * 4 * INNER + 4 * 4 * HIDDEN  # nothing before it trains
    assert result()["trained_flops"] == 2 * WIDTH * (forward + backward)


def with_a_frozen_mlp(model):
    model.decoder.layers[0]["mlp"].requires_grad_(False)
    return model


def with_another_mlp(model):
    model.decoder.layers[0]["mlp"]["second"] = linear(HIDDEN, INNER)
    return model


def with_a_value_head(model):
    model.output_layer = linear(HIDDEN, 1)
    return model


def with_a_tower(model):
    whole = nn.ModuleDict({"language_model": model})
    whole.config, whole.forward = model.config, model.forward
    return whole


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_a_frozen_mlp, "the model has frozen weights"),
        (with_another_mlp, "layers do not match its config"),
        (with_a_value_head, "head does not match its vocabulary"),
        (with_a_tower, "has more than a language model"),
        (lambda _: GPTModel(experimental_attention_variant="dsa"), "is 'dsa'"),
    ],
)
def test_a_model_that_the_formula_does_not_fit_has_tokens_and_a_reason(
    imitation, result, caplog, change, reason
):
    imitation()(change(GPTModel()))
    view = result(warnings=1)
    assert (view["trained_tokens"], view["trained_flops"]) == (2 * WIDTH, None)
    assert reason in caplog.text


def test_the_replays_of_a_cuda_graph_are_steps(imitation, result):
    class FullCudaGraphWrapper:
        calls = 0

        def __call__(self, **arguments):
            self.calls += 1
            return self.schedule(**arguments) if self.calls == 1 else None

        def around(self, schedule):
            self.schedule = schedule
            return self

    megatron.watch_graphs(SimpleNamespace(FullCudaGraphWrapper=FullCudaGraphWrapper))
    step, model, graph = imitation(), GPTModel(), FullCudaGraphWrapper()
    for _ in range(3):
        step(model, {}, {}, through=graph.around)
    view = result()
    assert (view["step"], view["trained_flops"]) == (3, 12 * flops_of(WIDTH))


def nested(**paths):
    root = Namespace()
    for path, value in paths.items():
        *owners, name = path.split("__")
        owner = root
        for each in owners:
            owner = vars(owner).setdefault(each, SimpleNamespace())
        setattr(owner, name, value)
    return root


@pytest.mark.parametrize(
    ("module", "variable", "owner"),
    [
        ("megatron.training.training", "args", nested(curr_iteration=40, train_iters=50)),
        (
            "megatron.bridge.training.train",
            "global_state",
            nested(train_state__step=40, cfg__train__train_iters=50),
        ),
        ("swift.megatron.trainers.base", "self", nested(state__iteration=40, args__train_iters=50)),
        ("lightning.pytorch.loops", "self", nested(trainer__global_step=40, trainer__max_steps=50)),
    ],
)
def test_the_step_is_the_trainers(imitation, result, monkeypatch, module, variable, owner):
    trainer = module_named(module, f"def train({variable}, step): step()", monkeypatch)
    step = imitation()
    trainer.train(owner, lambda: step(GPTModel()))
    assert frameworks.MEGATRON.tracker.session.options.total_steps == 50
    assert result(warnings=1)["step"] == 41  # its checkpoint had no state of perfd's


def test_perfd_keeps_neither_the_model_nor_its_trainer_alive(imitation, result, monkeypatch):
    trainer = module_named("swift.megatron.base", "def train(self, step): step()", monkeypatch)
    step, owner = imitation(), nested(state__iteration=0, model=GPTModel())
    trainer.train(owner, partial(step, owner.model))
    weight = weakref.ref(next(owner.model.parameters()))
    del owner
    gc.collect()
    assert weight() is None
    step(GPTModel())
    assert result()["step"] == 2


def test_another_kind_of_model_is_counted_as_in_a_plain_loop(imitation, result):
    attach()
    step, model = imitation(), nn.Linear(4, 6, bias=False)
    model.config, optimizer = SimpleNamespace(), torch.optim.SGD(model.parameters())
    step(model, {"input": torch.ones(5, 4)})
    optimizer.step()
    view = result()
    assert (view["flops_source"], view["trained_flops"]) == ("counted", 4 * 5 * 4 * 6)


def test_a_script_that_reports_by_itself_is_not_counted_twice(imitation, result):
    step, model = imitation(), GPTModel()
    for number in (1, 2, 3):
        step(model)
        perfd.client.report(number, 100, 1000)
    view = result()
    assert (view["step"], view["trained_tokens"], view["trained_flops"]) == (3, 300, 3000)


@pytest.mark.parametrize(
    ("source", "name", "problem"),
    [
        (SOURCE.replace("backward_step", "backward"), SCHEDULES, "it has no backward_step()"),
        (
            SOURCE.replace("forward_only, batches, pg_collection", "batches, **more"),
            SCHEDULES,
            "has different arguments",
        ),
        (SOURCE, f"{SCHEDULES}_2", "it runs the model from a place that perfd does not know"),
    ],
    ids=["a function", "an argument", "the module"],
)
def test_a_moved_hook_point_gives_one_warning_and_no_number(
    imitation, caplog, source, name, problem
):
    attach()
    step, model = imitation(source, name), GPTModel()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        step(model)
        optimizer.step()
    (warning,) = [record.getMessage() for record in caplog.records if record.name == "perfd"]
    assert "megatron-core 0.99.0 is not counted" in warning
    assert problem in warning
    assert (perfd.client._default.session, hooks.state.listener) == (None, None)
