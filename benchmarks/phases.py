"""What the whole probe adds to a step of a 32-layer model, beside TraceML on the same loop.

Each round starts one script several times: alone, under `perfd run`, and under `traceml run`.
"""

import sys

from benchmarks.plain_loop import PROGRAMS, result_of
from benchmarks.targets import main, note, target

ROUNDS = 5
# The layers are tiny, so that microseconds show. It prints its fastest block of steps.
SCRIPT = """
    import contextlib, json, time, torch
    from torch import nn

    torch.set_num_threads(1)
    model = nn.Sequential(nn.Embedding(64, 16), *(nn.Linear(16, 16) for _ in range(32)))
    ids, around = torch.randint(64, (4, 8)), lambda model: contextlib.nullcontext()
    {set_up}
    optimizer = torch.optim.SGD(model.parameters(), 0.001)

    def block():
        began_at = time.perf_counter()
        for _ in range({steps}):
            with around(model):
                model(ids).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return (time.perf_counter() - began_at) / {steps}

    print("RESULT", json.dumps(min(block() for _ in range({blocks}))), flush=True)
"""
TRACEML = "import traceml_ai; traceml_ai.init(mode='auto'); around = traceml_ai.trace_step"
# torch's fake group of two ranks runs all of FSDP2's code, and has no network to add noise.
FSDP = """from torch.testing._internal.distributed.fake_pg import FakeStore
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    [fully_shard(module, mesh=mesh) for module in (*model[1:], model)]"""
PERFD = [PROGRAMS / "perfd", "run", "--", sys.executable]


def fastest(runs, **sizes):
    """Return the microseconds in a step, for each pair of a set-up and a command."""
    scripts = [(SCRIPT.format(set_up=set_up, **sizes), *command) for set_up, command in runs]
    rounds = [[result_of(*each) for each in scripts] for _ in range(ROUNDS)]
    return [1e6 * min(column) for column in zip(*rounds, strict=True)]


def plain():
    """The time that is added to a step of 32 layers, in µs"""
    runs = [("", [sys.executable]), ("", PERFD), ("", ["env", "PERFD_PHASES=0", *PERFD])]
    runs.append((TRACEML, [PROGRAMS / "traceml", "run"]))
    alone, perfd, without_phases, other = fastest(runs, steps=256, blocks=10)
    note("The loop alone", alone)
    note("Added by TraceML", other - alone)
    target("Added by perfd", perfd - alone, below=other - alone)
    note("  With PERFD_PHASES=0", without_phases - alone)
    note("perfd's step over TraceML's", perfd / other)


def fsdp():
    """The same under FSDP2, with each layer sharded on its own"""
    alone, perfd = fastest([(FSDP, [sys.executable]), (FSDP, PERFD)], steps=8, blocks=20)
    note("The loop alone, in µs", alone)
    note("Added by perfd, in µs", perfd - alone)
    target("In percent of a step of one second", (perfd - alone) / 1e4, below=0.1)


if __name__ == "__main__":
    main(plain, fsdp)
