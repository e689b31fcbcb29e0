"""The GPT in a loop that calls report() on rank 0 alone, for every fourth step."""

import importlib

import torch

from tests.loops.scripts.common import Record
from tests.loops.scripts.gpt import batch_for, loss_of, make_model


def tell(step):
    """Reading this function does not show that it reports."""
    client = importlib.import_module("perfd.client")
    if step == 4:
        client.init(scope="job")
    vars(client)["report"](step, 1000, 1e6)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(make_model())
    optimizer, record = torch.optim.SGD(model.parameters(), 0.1), Record()
    for step in range(1, 11):
        loss_of(model, batch_for(step)).backward()
        optimizer.step()
        if step % 4 == 0 and record.rank == 0:
            tell(step)
    record.write()
