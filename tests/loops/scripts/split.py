"""Two ranks that work on the same batches, in the way that the argument names."""

import sys

import torch
from torch import distributed, nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.loops.scripts.common import STEPS, Record, seeded


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16))


def batch_for(seed):
    return torch.randint(50, (4, 10), generator=seeded(seed))


def loss_of(model, batch):
    return model(batch).square().mean()


def with_dtensors(model, is_whole=False):
    mesh = distributed.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    if is_whole:
        model.append(nn.Linear(16, 16))
    parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
    return model, lambda batch: loss_of(model, batch).backward()


def by_hand(model):
    model[1], model[3] = nn.Linear(16, 32), nn.Linear(32, 16)
    model[3].register_forward_hook(lambda _, __, output: distributed.all_reduce(output.data))
    return model, lambda batch: loss_of(model, batch).backward()


def as_a_pipeline(model):
    stage = model[2:] if distributed.get_rank() else model[:2]

    def first(batch):
        distributed.send((hidden := stage(batch)).detach(), 1)
        distributed.recv(gradient := torch.empty_like(hidden), 1)
        hidden.backward(gradient)

    def second(_):
        distributed.recv(hidden := torch.empty(4, 10, 64), 0)
        loss_of(stage, hidden.requires_grad_()).backward()
        distributed.send(hidden.grad, 0)

    return stage, second if distributed.get_rank() else first


def with_a_schedule(model, kind):
    rank = distributed.get_rank()
    part = model[2:] if rank else model[:2]
    part.forward = lambda x, step, forward=part.forward: forward(x)  # a keyword of the user's
    stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))
    is_single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
    schedule = kind(stage if is_single else [stage], 2, loss_fn=lambda x, _: x.square().mean())
    return part, lambda batch: schedule.step(*[batch][rank:], target=batch, step=1)


def by_position(model):
    """Context parallelism. This model has no attention, so the ranks exchange nothing."""
    fully_shard(model, mesh=distributed.init_device_mesh("cpu", (2,), mesh_dim_names=("cp",)))
    return model, lambda batch: loss_of(model, batch.chunk(2, 1)[distributed.get_rank()]).backward()


def without_sharing(model):
    """Data parallelism without DDP, as in nanochat."""

    def run(batch):
        loss_of(model, batch).backward()
        for weight in model.parameters():
            distributed.all_reduce(weight.grad)

    return model, run


WAYS = {
    "dtensors": with_dtensors,
    "whole": lambda model: with_dtensors(model, is_whole=True),
    "hand": by_hand,
    "pipeline": as_a_pipeline,
    "1f1b": lambda model: with_a_schedule(model, pipelining.Schedule1F1B),
    "zero-bubble": lambda model: with_a_schedule(model, pipelining.ScheduleInterleavedZeroBubble),
    "context": by_position,
    "data": without_sharing,
}

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    model, run = WAYS[sys.argv[1]](make_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for step in range(STEPS):
        run(batch_for(step))
        optimizer.step()
        optimizer.zero_grad()
    Record().write()
