"""faults.py FAULT [trainer]   A two-rank loop with one planted fault, timed by its own clock.

The model sleeps in place of a GPU's work, so that the ranks do not slow each other down.
"""

import contextlib
import gc
import json
import os
import random
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

STEPS, WIDTH, LENGTH = 24 if "fsdp" in sys.argv[-1] else 40, 32, 64
FORWARD_SECONDS = 0.04  # for LENGTH tokens. The backward pass takes twice as long
FLOPS = 6 * WIDTH**2 * LENGTH * 12  # of a step of 12 layers
RANK = int(os.environ.get("RANK", 0))
steps = [Counter()]  # seconds by what they went to


@contextlib.contextmanager
def clock(name):
    began_at = time.perf_counter()
    yield
    steps[-1][name] += time.perf_counter() - began_at


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, forward, backward):
        context.seconds = backward
        with clock("passes"):
            time.sleep(forward)
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        with clock("passes"):
            time.sleep(context.seconds)
        return gradient, None, None


class Layer(nn.Module):
    def __init__(self, fault, share):
        super().__init__()
        self.linear, self.fault, self.share = nn.Linear(WIDTH, WIDTH), fault, share

    def forward(self, hidden):
        # A tiny batch takes as long as a usual one: the time goes to launching kernels.
        length = LENGTH if self.fault == "tiny_batch" else hidden.shape[1]
        forward = FORWARD_SECONDS * self.share * length / LENGTH
        backward = 2 * forward
        if RANK == 1 and self.fault in ("slow_backward", "slow_fsdp"):
            forward, backward = forward * (1 + (self.fault == "slow_fsdp")), 2 * backward
        return Work.apply(self.linear(hidden), forward, backward)


class Model(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.embedding = nn.Embedding(100, WIDTH)
        share = 1 / 6 if "fsdp" in fault else 1 / 12  # FSDP itself keeps a CPU busy
        self.layers = nn.Sequential(*(Layer(fault, share) for _ in range(12)))

    def forward(self, input_ids):
        return {"loss": self.layers(self.embedding(input_ids)).square().mean()}


class Optimizer(torch.optim.SGD):
    seconds = 0

    def step(self, closure=None):
        with clock("optimizer"):
            time.sleep(self.seconds)


def slow_network(_, bucket):
    """A hook of DDP's that makes its all-reduce as slow as a large one between nodes."""

    def arrive(future):
        time.sleep(0.12)
        return future.value()[0] / 2

    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(arrive)


def slow_compiler(graph, _):
    time.sleep(3 * (len(steps) > 1))
    return graph.forward


class Faults:
    """What happens before the model's call in each step."""

    def __init__(self, fault):
        self.fault, self.lengths = fault, random.Random(RANK)
        self.large = torch.zeros(2**25) if fault == "own_all_reduce" else None
        self.compiled = torch.compile(lambda x: x + 1, backend=slow_compiler, dynamic=False)

    def batch(self):
        if self.fault == "gc" and RANK == 1 and len(steps) % 2:
            with clock("gc"):
                gc.collect()
        elif self.large is not None:
            with clock("communication"):
                dist.all_reduce(self.large)
        elif self.fault == "recompile":
            with clock("compile"):
                self.compiled(torch.ones(1 + (len(steps) > STEPS // 2)))
        length = {"tiny_batch": 4, "uneven": self.lengths.choice([8, 8, 176])}.get(self.fault)
        return torch.ones(1, length or LENGTH, dtype=torch.long)


def end_step():
    steps[-1]["ended_at"] = time.perf_counter()
    steps.append(Counter())


def train(fault, model, optimizer):
    faults, gradients_at = Faults(fault), [0]
    # The embedding gets the last gradient. From then on, DDP only waits.
    next(model.parameters()).register_post_accumulate_grad_hook(
        lambda _: gradients_at.append(time.perf_counter())
    )
    if fault == "large_all_reduce":
        model.register_comm_hook(None, slow_network)
    for _ in range(STEPS):
        model(faults.batch())["loss"].backward()
        steps[-1]["communication"] += time.perf_counter() - gradients_at[-1]
        optimizer.step()
        end_step()
        optimizer.zero_grad()


def train_with_a_trainer(fault, model, optimizer):
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(faults.batch())["loss"]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            end_step()

    faults, rows = Faults(fault), [{"input_ids": torch.ones(LENGTH, dtype=torch.long)}] * 999
    options = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments("out", max_steps=STEPS, **options)
    Trainer(model, arguments, None, rows, callbacks=[Clock()], optimizers=(optimizer, None)).train()


if __name__ == "__main__":
    fault, *has_trainer = sys.argv[1:]
    dist.init_process_group("gloo")
    model = Model(fault)
    if "fsdp" in fault:
        for module in (*model.layers, model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    elif not has_trainer:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = Optimizer(model.parameters())
    Optimizer.seconds = 0.12 * (fault == "slow_optimizer")
    (train_with_a_trainer if has_trainer else train)(fault, model, optimizer)
    Path(f"rank{RANK}.json").write_text(json.dumps(steps[:-1]))
    dist.barrier()
