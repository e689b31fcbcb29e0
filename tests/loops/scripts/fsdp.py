"""The GPT under FSDP2, with bf16, activation checkpointing and a distributed checkpoint."""

import torch
import torch.distributed.checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.loops.scripts.common import STEPS, Record
from tests.loops.scripts.gpt import batch_for, loss_of, make_model, tokens_in  # noqa: F401

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    model, record = make_model(), Record()
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(STEPS):
        loss = loss_of(model, batch_for(record.next_seed()))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        record.add(loss)
        if step == 3:
            torch.distributed.checkpoint.save(model.state_dict(), checkpoint_id="checkpoint")
    record.write()
