"""A loop in the style of nanoGPT's: accumulation, evaluation, checkpoints and two optimizers."""

import sys

import torch
from torch import nn
from torch.nn import functional

from tests.loops.scripts.common import STEPS, Record, seeded

VOCABULARY, WIDTH, HEADS, LENGTH, ROWS, ACCUMULATION = 65, 32, 4, 16, 3, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm_1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm_2(x))


class GPT(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(256, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, idx, targets):
        x = self.wte(idx) + self.wpe(torch.arange(idx.shape[1], device=idx.device))
        logits = self.head(self.blocks(x))
        return logits, functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make_model(layers=1):
    torch.manual_seed(0)
    return GPT(layers)


def batch_for(seed, length=LENGTH):
    ids = torch.randint(VOCABULARY, (ROWS, length + 1), generator=seeded(seed))
    return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


def tokens_in(batch):
    return batch[0].numel()


def loss_of(model, batch):
    return model(*batch)[1]


def main(is_compiled):
    torch.distributed.init_process_group("gloo")
    plain = make_model()
    matrices = [each for each in plain.blocks.parameters() if each.ndim == 2]
    others = [each for each in plain.parameters() if all(each is not m for m in matrices)]
    optimizers = torch.optim.Muon(matrices), torch.optim.AdamW(others)
    model = nn.parallel.DistributedDataParallel(torch.compile(plain) if is_compiled else plain)
    record = Record()
    for step in range(STEPS):
        if step % 3 == 0 and record.rank == 0:
            plain.eval()
            with torch.no_grad():
                loss_of(plain, batch_for(99))
            plain.train()
            torch.save(plain.state_dict(), "checkpoint.pt")
        for micro_batch in range(ACCUMULATION):
            model.require_backward_grad_sync = micro_batch == ACCUMULATION - 1
            loss = loss_of(model, batch_for(record.next_seed()))
            loss.backward()
            record.add(loss)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    record.losses.append(f"{torch._dynamo.utils.counters['stats']['unique_graphs']} graphs")
    record.write()


if __name__ == "__main__":
    main(is_compiled="compile" in sys.argv)
