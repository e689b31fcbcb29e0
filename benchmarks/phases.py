"""What the whole probe adds to a step of a 32-layer model, beside TraceML on the same loop.

One script runs alone, under `perfd run` and under `traceml run`. The processes take turns on one
core, a few steps at a time, so that a shared machine's changing speed cancels out.

A figure is the median of 250 turns, from five starts. FSDP2 runs on a fake group of two ranks.

docs/performance.md has the machine and the main figures. Others:

- Between the starts, perfd adds 312 to 501 µs. With PERFD_PHASES=0, the median is 314 µs.
- Under FSDP2, perfd adds 2.9 ms to a sampled step, and 1.1 ms (0.3 to 1.8) to any other step. The
  page gives the mean with one step in ten sampled.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
from multiprocessing.connection import Listener
from pathlib import Path
from statistics import median

from benchmarks.plain_loop import PROGRAMS
from benchmarks.targets import main, note, target

ROUNDS = 5
# With three steps in a turn, these turns are among the first 50 steps, which are all sampled.
FIRST_TURNS, LATER_TURNS = slice(4, 16), slice(20, 70)
SAMPLED_RATIO = 0.1  # of steps of one second: 0.03% of that, divided by 196 marks of 15 µs
# The layers are tiny, so that microseconds show.
SCRIPT = """
    import contextlib, os, time, torch
    from multiprocessing.connection import Client
    from torch import nn

    torch.set_num_threads(1)
    model = nn.Sequential(nn.Embedding(64, 16), *(nn.Linear(16, 16) for _ in range(32)))
    ids, around = torch.randint(64, (4, 8)), lambda model: contextlib.nullcontext()
    {set_up}
    optimizer = torch.optim.SGD(model.parameters(), 0.001)

    def block(steps):
        began_at = time.perf_counter()
        for _ in range(steps):
            with around(model):
                model(ids).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return (time.perf_counter() - began_at) / steps

    block(2)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with Client("{address}") as driver:
        while steps := driver.recv():
            block(1)  # to fill the caches
            driver.send(block(steps))
"""
TRACEML = "import traceml_ai; traceml_ai.init(mode='auto'); around = traceml_ai.trace_step"
# torch's fake group of two ranks runs all of FSDP2's code, and has no network to add noise.
FSDP = """from torch.testing._internal.distributed.fake_pg import FakeStore
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    [fully_shard(module, mesh=mesh) for module in (*model[1:], model)]"""
PERFD = [PROGRAMS / "perfd", "run", "--", sys.executable]


@contextlib.contextmanager
def started(set_up, command):
    """Start the script, and give a function that times some steps of it, in µs."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket() as nobody,
        Listener(f"{folder}/turns") as listener,
    ):
        nobody.bind(("127.0.0.1", 0))
        script = SCRIPT.format(set_up=set_up, address=listener.address)
        Path(folder, "train.py").write_text(textwrap.dedent(script))
        url = f"http://127.0.0.1:{nobody.getsockname()[1]}"
        env = {**os.environ, "PERFD_URL": url, "PERFD_PEAK_TFLOPS": "1"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with (
            subprocess.Popen([*command, "train.py"], cwd=folder, env=env, **quiet),
            listener.accept() as trainer,
        ):
            yield lambda steps: trainer.send(steps) or 1e6 * trainer.recv()
            trainer.send(0)


def one_round(runs, steps):
    """Return a row for each turn: the first run's time for a step, and what each other one adds."""
    with contextlib.ExitStack() as stack:
        timers = [stack.enter_context(started(*each)) for each in runs]
        turns = [[timer(steps) for timer in timers] for _ in range(LATER_TURNS.stop)]
    return [(alone, *(each - alone for each in others)) for alone, *others in turns]


def medians(rounds, turns):
    return [
        median(column) for column in zip(*(row for r in rounds for row in r[turns]), strict=True)
    ]


def note_the_range(rounds):
    added = [medians([each], LATER_TURNS)[1] for each in rounds]
    note("  In the best round", min(added))
    note("  In the worst round", max(added))


def plain():
    """The time that is added to a step of 32 layers, in µs"""
    runs = [("", [sys.executable]), ("", PERFD), ("", ["env", "PERFD_PHASES=0", *PERFD])]
    runs.append((TRACEML, [PROGRAMS / "traceml", "run"]))
    rounds = [one_round(runs, steps=32) for _ in range(ROUNDS)]
    alone, perfd, without_phases, other = medians(rounds, LATER_TURNS)
    note("The loop alone", alone)
    note("Added by TraceML", other)
    target("Added by perfd", perfd, below=other)
    note_the_range(rounds)
    note("  With PERFD_PHASES=0", without_phases)
    note("perfd's step over TraceML's", (alone + perfd) / (alone + other))


def fsdp():
    """The same under FSDP2, with each layer sharded on its own, in µs"""
    rounds = [one_round([(FSDP, [sys.executable]), (FSDP, PERFD)], steps=2) for _ in range(ROUNDS)]
    (alone, usual), (_, sampled) = (medians(rounds, each) for each in (LATER_TURNS, FIRST_TURNS))
    note("The loop alone", alone)
    note("Added by perfd to a step that is not sampled", usual)
    note_the_range(rounds)
    note("Added to one that is", sampled)
    mean = usual + SAMPLED_RATIO * (sampled - usual)
    target("In percent of a step of one second", mean / 1e4, below=0.1)


if __name__ == "__main__":
    main(plain, fsdp)
