"""Trains the example's GPT with report(), and saves each rank's own timings.

Arguments: the seconds to train, the peak in TFLOP/s, and a folder for the timings.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional

import perfd
from examples.train_gpt import GPT, VOCABULARY, load_text

LAYERS, WIDTH, LENGTH, ROWS = 2, 256, 128, 8


def flops_per_token(layers, width, length):
    """Forward and backward: 6 per matmul weight, and causal attention over half the sequence."""
    weights = 12 * layers * width**2 + width * VOCABULARY
    return 6 * weights + 12 * layers * width * length // 2


def main(seconds, peak_tflops, folder):
    dist.init_process_group("gloo")
    perfd.client.init(precision="fp32", peak_tflops=peak_tflops, attention="causal")
    torch.manual_seed(dist.get_rank())
    text, offsets = load_text(), torch.arange(LENGTH + 1)
    model = torch.nn.parallel.DistributedDataParallel(GPT(LAYERS, WIDTH, LENGTH))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    tokens = ROWS * LENGTH
    flops = tokens * flops_per_token(LAYERS, WIDTH, LENGTH)

    step_ends = []
    while True:
        with perfd.client.pause("data"):
            rows = text[torch.randint(len(text) - LENGTH, (ROWS, 1)) + offsets].long()
        with perfd.client.compute():
            logits = model(rows[:, :-1])
            loss = functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step_ends.append(time.monotonic())
        perfd.client.report(len(step_ends), tokens, flops)

        if len(step_ends) % 10 == 0:  # every rank must stop at the same step
            elapsed = torch.tensor(step_ends[-1] - step_ends[0])
            dist.broadcast(elapsed, 0)
            if elapsed.item() >= seconds:
                break
    perfd.client.finish()

    timings = {
        "tokens_per_step": tokens,
        "flops_per_step": flops,
        "step_ends": step_ends,
        "loss": loss.item(),
    }
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(timings))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(float(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3]))
