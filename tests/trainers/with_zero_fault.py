"""python -m tests.trainers.with_zero_fault STAGE   Under ZeRO, rank 1 has a slow backward pass."""

import json
import sys
from pathlib import Path

import deepspeed
import torch

from tests.loops.scripts import faults

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
deepspeed.init_distributed("gloo")
model, source = faults.Model("slow_backward"), faults.Faults("slow_backward")
config = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 4000},
}
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for _ in range(80):
    engine.backward(engine(source.batch())["loss"])
    engine.step()
    faults.end_step()
Path(f"rank{faults.RANK}.json").write_text(json.dumps(faults.steps[:-1]))
torch.distributed.barrier()
