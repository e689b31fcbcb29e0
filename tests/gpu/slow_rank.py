"""slow_rank.py ddp|fsdp   Two NCCL ranks. Each layer of rank 1 keeps its GPU busy twice as long."""

import os
import sys

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.gpu.cuda_device import Cuda

RANK = int(os.environ["RANK"])


class Layer(nn.Linear):
    def forward(self, hidden):
        device.run(0.02 * (1 + RANK))
        return super().forward(hidden)


torch.cuda.set_device(RANK)
torch.distributed.init_process_group("nccl")
device, model = Cuda(), nn.Sequential(*(Layer(64, 64) for _ in range(12))).cuda()
if sys.argv[1] == "fsdp":
    for module in (*model, model):
        fully_shard(module)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(50):
    model(torch.ones(8, 64, device="cuda")).sum().backward()
    optimizer.step()
torch.cuda.synchronize()
torch.distributed.destroy_process_group()
