"""What the scripts share. None of them knows of perfd.

Each has `make_model`, `batch_for` and `loss_of`, from which a test gets torch's own count.
"""

import json
import os
from pathlib import Path

import torch

STEPS = 6


class Record:
    """Notes each micro-batch that one rank trains on."""

    def __init__(self):
        self.rank, self.seeds, self.losses = int(os.environ.get("RANK", 0)), [], []

    def next_seed(self):
        self.seeds.append(1000 * self.rank + len(self.seeds))
        return self.seeds[-1]

    def add(self, loss):
        self.losses.append(loss.item().hex())

    def write(self):
        state = {"seeds": self.seeds, "losses": self.losses, "random": torch.rand(()).item().hex()}
        Path(f"rank{self.rank}.json").write_text(json.dumps(state))
        # The group is not destroyed: in torch 2.13, gloo can hang there when DDP is freed.
        torch.distributed.barrier()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def padded(seed, rows=3, longest=24):
    """Rows of different lengths, padded to the longest one."""
    lengths = torch.randint(5, longest, (rows, 1), generator=seeded(seed))
    mask = torch.arange(lengths.max()) < lengths
    ids = torch.randint(5, 90, mask.shape, generator=seeded(seed)) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def train_with_ddp(make_model, batch_for, loss_of, **options):
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(make_model(), **options)
    optimizer, record = torch.optim.AdamW(model.parameters()), Record()
    for _ in range(STEPS):
        loss = loss_of(model, batch_for(record.next_seed()))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        record.add(loss)
    record.write()
