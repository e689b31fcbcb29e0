"""python -m tests.trainers.with_deepspeed STAGE MODEL [resume]

A loop that knows nothing of perfd, under DeepSpeed's ZeRO on the CPU, with accumulation.
"""

import importlib
import sys

import torch

from tests.loops.scripts.common import STEPS, Record

ACCUMULATION = 2


def main(stage, name, *options):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    deepspeed.init_distributed("gloo")
    script, record = importlib.import_module(f"tests.loops.scripts.{name}"), Record()
    model = script.make_model()
    optimizer = torch.optim.AdamW(
        [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
    )
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": ACCUMULATION,
        "zero_optimization": {"stage": int(stage), "reduce_bucket_size": 100_000},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if "resume" in options:
        engine.load_checkpoint("checkpoints")
    for _ in range(STEPS * ACCUMULATION):
        loss = script.loss_of(engine, script.batch_for(record.next_seed()))
        engine.backward(loss)
        engine.step()
        record.add(loss)
    engine.save_checkpoint("checkpoints")
    record.write()


if __name__ == "__main__":
    main(*sys.argv[1:])
