"""The probe's phases in this process: real torch, on the host's clock or the stand-in device's."""

import copy
import functools
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from pytest import approx
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import perfd.client
from perfd.client._session import Session
from perfd.integrations._torch import brackets, watching
from perfd.integrations.torch import attach
from tests.support.processes import run_python

STEPS = 12


@pytest.fixture
def loop(sim, device, monkeypatch):
    """Makes a model whose passes and optimizer take 0.2, 0.4 and 0.1 s on the stand-in device."""
    monkeypatch.setattr(Session, "has_own_client", False)

    class Work(torch.autograd.Function):
        forward = staticmethod(lambda _, x: (device.run(0.1), x.clone())[1])
        backward = staticmethod(lambda _, gradient: (device.run(0.2), gradient)[1])

    class Layer(nn.Linear):
        def forward(self, x):
            return Work.apply(super().forward(x))

    class Optimizer(torch.optim.SGD):
        def step(self, closure=None):
            if closure:
                closure()
            device.run(0.1)

    def shares():
        device.synchronize()
        perfd.client.finish()
        return {name: share for name, share in sim.view().phase_ratio.items() if share > 1e-6}

    model = nn.Sequential(Layer(4, 4), Layer(4, 4))
    attach()
    yield SimpleNamespace(model=model, Optimizer=Optimizer, shares=shares)
    if watching.loop:
        watching.loop.end()


@pytest.fixture
def group():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


def train(model, optimizer, device, between=lambda step: None):
    for step in range(1, STEPS + 1):
        model(torch.ones(2, 4)).sum().backward()
        device.sleep(0.01)
        optimizer.step()
        between(step)


def of(seconds):
    return approx({name: part / sum(seconds.values()) for name, part in seconds.items()})


USUAL = {"forward": 0.2, "backward": 0.4, "optimizer": 0.1}


def test_the_phases_are_the_devices_while_the_host_runs_ahead(loop, device):
    def teacher(_):
        with torch.no_grad():
            loop.model(torch.ones(2, 4))

    train(loop.model, loop.Optimizer(loop.model.parameters()), device, teacher)
    assert loop.shares() == of({**USUAL, "rest": 0.2})


@pytest.mark.parametrize("by_name", [False, True])
def test_a_closure_is_no_part_of_the_optimizer(loop, device, by_name):
    def closure():
        loop.model(torch.ones(2, 4)).sum().backward()
        device.run(0.3)  # Lightning clips the gradients here

    optimizer = loop.Optimizer(loop.model.parameters())
    for _ in range(STEPS):
        optimizer.step(closure=closure) if by_name else optimizer.step(closure)
    assert loop.shares() == of({**USUAL, "rest": 0.3})


def test_lbfgs_gets_the_same_from_its_closure(loop):
    def fit(model):
        def closure():
            optimizer.zero_grad()
            (loss := model(torch.ones(2, 4)).square().sum()).backward()
            return loss

        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
        return [optimizer.step(closure).item() for _ in range(4)]

    twin, watched = copy.deepcopy(loop.model), fit(loop.model)
    watching.loop.end()
    assert fit(twin) == watched


def test_generation_in_eval_mode_is_no_evaluation_inside_a_named_phase(loop, device, sim):
    def generate():
        with torch.no_grad():
            loop.model.eval()(torch.ones(2, 4))
        loop.model.train()

    def between(step):
        if step == 5:
            generate()
        perfd.client.phase("generation")(generate)()

    with perfd.client.phase("epoch"):
        train(loop.model, loop.Optimizer(loop.model.parameters()), device, between)
    assert loop.shares() == of({**USUAL, "generation": 0.2})
    assert sim.view().lifetime_seconds["eval"] == approx(0.2)


def test_an_optimizer_in_one_whole_graph_raises_nothing(loop):
    class Whole(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.sub_(each.grad)

    optimizer, graphs = Whole(loop.model.parameters(), {}), []
    step = torch.compile(
        lambda: optimizer.step(), fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    for _ in range(3):
        loop.model(torch.ones(2, 4)).sum().backward()
        step()
    assert len(graphs) == 1


def test_a_compiled_step_with_its_backward_pass_compiles_none_of_perfds_code(loop, request):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    optimizer = torch.optim.SGD(model.parameters())

    @torch.compile(backend="aot_eager")
    def step():
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()

    for _ in range(3):
        step()
    seen = [code.co_filename for code in torch._dynamo.utils.orig_code_map.values.values()]
    assert seen
    assert [name for name in seen if name.startswith(perfd.__path__[0])] == []


def test_an_optimizer_that_raises_keeps_its_phase_for_only_one_more_step(loop, device):
    optimizer = loop.Optimizer(loop.model.parameters())

    def fail(step):
        device.run(0.3)
        if step == 3:
            with pytest.raises(ZeroDivisionError):
                optimizer.step(functools.cache(lambda: 1 / 0))

    train(loop.model, optimizer, device, fail)
    misplaced = 0.3 / (STEPS - 1)
    assert loop.shares() == of({**USUAL, "optimizer": 0.1 + misplaced, "rest": 0.3 - misplaced})


def test_a_loop_that_reports_by_itself_gets_its_phases_and_its_waits_for_data(loop, device, sim):
    def load(rows):
        device.synchronize()
        device.sleep(0.3)
        return torch.ones(2, 4)

    optimizer = loop.Optimizer(loop.model.parameters())
    for step, batch in enumerate(torch.utils.data.DataLoader(range(STEPS), collate_fn=load), 1):
        loop.model(batch).sum().backward()
        optimizer.step()
        perfd.client.report(step, 7, 1e14)
    assert loop.shares() == of({**USUAL, "data": 0.3})
    assert sim.view().trained_tokens == 7 * STEPS


def test_what_a_script_marks_as_compute_is_its_forward_pass(loop, device):
    optimizer = loop.Optimizer(loop.model.parameters())
    for step in range(1, STEPS + 1):
        with perfd.client.compute():
            loss = loop.model(torch.ones(2, 4)).sum()
            device.run(0.33 * (step > 2))  # the probe begins to time in step 2
        loss.backward()
        optimizer.step()
        device.synchronize()
        perfd.client.report(step, 7, 1e14)
    assert loop.shares() == of({**USUAL, "forward": 0.5})


def test_with_the_timing_off_no_event_is_added(loop, device, sim, monkeypatch):
    monkeypatch.setenv("PERFD_PHASES", "0")
    attach()
    events, make = [], device.Event
    device.Event = lambda **options: events.append(0) or make(**options)
    train(loop.model, loop.Optimizer(loop.model.parameters()), device)
    device.synchronize()
    perfd.client.finish()
    assert (len(events), sim.view().absent_codes["phase_ratio"]) == (STEPS, "phases_off")


def test_ddps_wait_begins_after_the_last_gradient(loop, device, group):
    def all_reduce(_, bucket):
        torch.autograd.Variable._execution_engine.queue_callback(lambda: device.run(0.3))
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model = nn.parallel.DistributedDataParallel(loop.model, init_sync=False)
    model.register_comm_hook(None, all_reduce)
    train(model, loop.Optimizer(model.parameters()), device)
    assert loop.shares() == of({**USUAL, "communication": 0.3})


class Streams:
    """Gives torch's stand-ins for streams on a CPU the behaviour of a GPU's.

    A collective takes 0.15 s on its own stream, and the device's stream waits only when told to.
    """

    def __init__(self, device, monkeypatch):
        self.device, self.busy_until, self.waited = device, {}, 0.0
        device.current_stream = lambda _: torch.cpu.current_stream()
        self.main, streams = torch.cpu.current_stream(), self

        class Event(torch.cpu.Event):
            def record(self, stream=None):
                self.at = streams.end_of(stream or torch.cpu.current_stream())
                return self

        def wait(stream, until):
            if stream is not self.main:
                self.busy_until[stream] = max(self.end_of(stream), until)
            elif (seconds := until - self.end_of(stream)) > 0:
                self.waited += seconds
                device.run(seconds)

        stream = torch.cpu.Stream
        monkeypatch.setattr(torch.cpu, "Event", Event)
        monkeypatch.setattr(stream, "record_event", lambda stream: Event().record(stream))
        monkeypatch.setattr(stream, "wait_event", lambda stream, event: wait(stream, event.at))
        monkeypatch.setattr(stream, "wait_stream", lambda one, other: wait(one, self.end_of(other)))
        monkeypatch.setattr(brackets, "_DEVICES", ("cpu",))
        brackets._watch_streams()
        for name in vars(dist):
            if name.startswith(("all_gather_", "reduce_scatter_")):
                monkeypatch.setattr(dist, name, self.collective(getattr(dist, name)))

    def end_of(self, stream):
        own = self.device.busy_until if stream is self.main else self.busy_until.get(stream, 0)
        return max(own, self.device.sim.now)

    def collective(self, function):
        def run(*args, **kwargs):
            stream = torch.cpu.current_stream()
            assert stream is not self.main
            self.busy_until[stream] = self.end_of(stream) + 0.15
            return function(*args, **kwargs)

        return run


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [1, 2])
def test_under_fsdp_only_what_compute_does_not_hide_counts(
    loop, device, group, monkeypatch, version
):
    streams, model, waited = Streams(device, monkeypatch), loop.model, []
    if version == 1:
        wrap = torch.distributed.fsdp.wrap.ModuleWrapPolicy([nn.Linear])
        options = {"device_id": torch.device("cpu"), "limit_all_gathers": False}
        model = FullyShardedDataParallel(model, auto_wrap_policy=wrap, **options)
    else:
        for module in (*model, model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = loop.Optimizer(model.parameters())
    train(model, optimizer, device, lambda _: waited.append(streams.waited))
    exposed = (waited[-1] - waited[0]) / (STEPS - 1)
    assert 0.1 < exposed < 6 * 0.15
    assert loop.shares() == of({**USUAL, "communication": exposed})


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_background_threads_collective_keeps_nobody_waiting(loop, device, group):
    def save(_):
        thread = threading.Thread(target=dist.all_reduce, args=(torch.ones(1),))
        thread.start(), thread.join()  # the stand-in fails on an event from this thread

    train(loop.model, loop.Optimizer(loop.model.parameters()), device, save)
    assert loop.shares() == of(USUAL)


def test_a_python_subclass_of_torchs_work_is_left_alone(loop):
    class Done(dist.Work):
        def wait(self, timeout=None):
            return "mine"

    class Plain(dist.Work):
        pass

    assert Done().wait() == "mine"
    assert Plain().wait.__func__ is dist.Work.wait


def test_a_groups_methods_still_look_like_methods(loop, group):
    """DeepSpeed reads their names."""
    method = dist.group.WORLD.allreduce
    assert (method.__self__, method.__name__) == (dist.group.WORLD, "allreduce")
    assert method.__qualname__ == dist.ProcessGroup.allreduce.__qualname__


def test_collectives_compile_into_one_graph_and_nothing_compiles_again(loop, device, group):
    graphs = []

    def step(x):
        dist.all_reduce(x)
        return dist._functional_collectives.all_reduce(x, "sum", dist.group.WORLD) + 1

    compiled = torch.compile(step, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    optimizer = loop.Optimizer(loop.model.parameters())
    train(loop.model, optimizer, device, lambda _: compiled(torch.ones(2)))
    assert len(graphs) == 1


def test_a_private_function_that_torch_lacks_costs_only_its_phase(daemon):
    code = """
        import torch, torch._dynamo
        import perfd.integrations.torch
        del torch.distributed._broadcast_coalesced, torch.distributed.Reducer
        del torch._dynamo.callback.CompilationCallbackHandler
        perfd.integrations.torch.attach(run="lacking")
        model = torch.nn.Linear(256, 256)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(100):
            model(torch.ones(64, 256)).sum().backward()
            optimizer.step()
    """
    assert "_watch_compiler" in run_python(code, {**daemon.env, "PERFD_STRICT": 0}).stderr
    shares = daemon.runs()["lacking"]["phase_ratio"]
    assert min(shares[name] for name in USUAL) > 0
