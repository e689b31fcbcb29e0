"""A real training step on a GPU, with and without perfd. DEVICE=cpu runs it without one.

On a CPU, the difference is lost in the noise.
"""

import contextlib
import itertools
import os
import statistics
import time

import torch

import perfd
from benchmarks.load import perfd_serve
from benchmarks.targets import main, note

DEVICE = os.environ.get("DEVICE") or ("cuda" if torch.cuda.is_available() else None)
WIDTH, ROWS, LENGTH = (1024, 8, 1024) if DEVICE == "cuda" else (128, 2, 64)
STEPS, ROUNDS = 50, 15


class Trainer:
    def __init__(self):
        layer = torch.nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0, batch_first=True)
        self._model = torch.nn.TransformerEncoder(layer, 4).to(DEVICE)
        self._optimizer = torch.optim.AdamW(self._model.parameters())
        self._batch = torch.randn(ROWS, LENGTH, WIDTH, device=DEVICE)
        self._flops = 6 * sum(each.numel() for each in self._model.parameters()) * ROWS * LENGTH

    def seconds_per_step(self, client=None):
        """With a client, the step has every mark, and its tokens are counted on the device."""
        batches = itertools.repeat(self._batch, STEPS)
        began_at = time.perf_counter()
        for step, batch in enumerate(client.timed(batches) if client else batches):
            with (
                client.compute() if client else contextlib.nullcontext(),
                torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"),
            ):
                loss = self._model(batch).square().mean()
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            if client:
                client.report(step, batch[..., 0].count_nonzero(), self._flops)
        loss.item()  # waits for the device
        return (time.perf_counter() - began_at) / STEPS


def step():
    """A step of a 4-layer transformer, in ms of wall time"""
    if DEVICE is None:
        print("  Left out: there is no GPU.")
        return
    trainer, pairs = Trainer(), []
    trainer.seconds_per_step()
    for _ in range(ROUNDS):
        without = trainer.seconds_per_step()
        with perfd_serve("--poll-interval", 0.5) as daemon:  # so that each round has some polls
            client = perfd.client.Client("bench", url=daemon.url, peak_tflops=1e6)
            pairs.append((without, trainer.seconds_per_step(client)))
            client.finish()
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE
    note(f"On {name}, without perfd", 1e3 * statistics.median(a for a, _ in pairs))
    note("With the client and a daemon", 1e3 * statistics.median(b for _, b in pairs))
    ratios = statistics.quantiles([100 * (b / a - 1) for a, b in pairs])
    for which, ratio in zip(("lower quartile", "median", "upper quartile"), ratios, strict=True):
        note(f"Added, %: {which}", ratio)


if __name__ == "__main__":
    main(step)
