"""The CPU time that the Hugging Face callback adds to a micro-batch, in a real Trainer's loop.

The model is a Llama whose forward pass does next to nothing, so that the loop is all there is.
Each case runs twice. "As on a GPU" makes tensors on the CPU take the path of a GPU's tensors, so
the CPU also does the work of that path's kernel. With --cuda, the Trainer uses a real GPU.

A figure is the fastest of 40 rounds. docs/performance.md has the machine and the figures for padded
rows. With 8 documents in a row, the loop takes 447 µs. perfd adds 261 µs, or 324 µs as on a GPU.
Both miss the target. As on a GPU, the three loops alone take 465, 426 and 196 µs.

On a real GPU, a micro-batch costs one kernel, up to four tensor views, and the events that time it.
A step adds one copy to the host without a wait, and one kernel if it has several micro-batches. The
copy has 8 bytes for each position of the mask, the positions and the labels: 131 kB for the padded
rows. A mask over pairs, a mask of floats and context parallelism each add a few operations. Each
tensor that `work` returns is a copy of its own.
"""

import argparse
import itertools
import logging
import socket
import sys
import tempfile
import time
from unittest import mock

import torch
import transformers

from perfd.integrations import _staging
from perfd.integrations.transformers import PerfdCallback

MOST_MICROSECONDS = 200
MICRO_BATCHES, ROUNDS = 96, 40
LENGTHS = torch.tensor([2048, 1500, 1024, 850, 512, 300, 128, 31])
MASK = (torch.arange(2048) < LENGTHS[:, None]).long()
POSITIONS = torch.cat([torch.arange(n) for n in LENGTHS])[None]
PADDED = {"input_ids": MASK * 7, "attention_mask": MASK, "labels": MASK * 107 - 100}
PACKED = {"input_ids": POSITIONS * 0 + 7, "position_ids": POSITIONS, "labels": POSITIONS * 0 + 7}
CASES = {
    "8 rows padded to 2,048": (PADDED, 1),
    "8 documents in a row of 6,393": (PACKED, 1),
    "The padded rows, 8 to a step": (PADDED, 8),
}


class Idle(transformers.LlamaPreTrainedModel):
    def __init__(self):
        super().__init__(transformers.LlamaConfig(pad_token_id=0))
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, **inputs):
        return {"loss": self.weight * 0}


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.moments = []

    def on_step_end(self, *_, **__):
        self.moments.append(time.thread_time())


def microseconds(batch, accumulation, path, callbacks):
    """The mean for a micro-batch, on the thread that trains."""
    clock = Clock()
    is_on_the_host = (lambda _: False) if path == "as on a GPU" else _staging.is_on_the_host
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(_staging, "is_on_the_host", is_on_the_host),
    ):
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=path != "cuda",
            max_steps=MICRO_BATCHES // accumulation,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=accumulation,
            save_strategy="no",
            remove_unused_columns=False,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            Idle(), arguments, lambda _: batch, range(MICRO_BATCHES), callbacks=[*callbacks, clock]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    moments = clock.moments[2:]
    return (moments[-1] - moments[0]) / (len(moments) - 1) / accumulation * 1e6


def main():
    """The fastest of many short rounds, taken in turn: a shared machine's speed varies."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="train on a real GPU")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    flags = parser.parse_args()
    if flags.cuda and not torch.cuda.is_available():
        parser.error("--cuda needs a GPU and a CUDA build of torch")
    paths = ["cuda"] if flags.cuda else ["on the CPU", "as on a GPU"]
    torch.set_num_threads(1)
    logging.getLogger("perfd").addFilter(lambda record: "no daemon" not in record.getMessage())
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{nobody.getsockname()[1]}"
        print(f"{'':44}{'without':>10}{'added':>10}{'ratio':>8}")
        worst = 0
        for (name, case), path in itertools.product(CASES.items(), paths):
            pairs = [
                (microseconds(*case, path, []), microseconds(*case, path, [PerfdCallback(url=url)]))
                for _ in range(flags.rounds)
            ]
            without, with_it = map(min, zip(*pairs, strict=True))
            added = with_it - without
            print(f"{name:32}{path:12}{without:7.0f} µs{added:7.0f} µs{1 + added / without:8.2f}")
            worst = max(worst, added)
    return worst >= MOST_MICROSECONDS


if __name__ == "__main__":
    sys.exit(main())
