"""The names that the manual's examples take from the reader's own script."""

import time
from types import SimpleNamespace

import torch

VOCABULARY, WIDTH, LENGTHS, MICRO_BATCHES = 64, 32, [16, 10], 24
LOG_SECONDS = 0.02


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.head = torch.nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, input_ids, attention_mask, lengths):
        time.sleep(0.005)
        return SimpleNamespace(loss=self.head(self.embed(input_ids)).square().mean())


def log(loss):
    time.sleep(LOG_SECONDS)


mask = (torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]).long()
loader = [{"input_ids": mask * 7, "attention_mask": mask, "lengths": LENGTHS}] * MICRO_BATCHES
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
parameters = 2 * VOCABULARY * WIDTH
accumulation_steps = 4
