"""Trains a small GPT on the bytes of Python's own source code.

    python examples/train_gpt.py
    torchrun --standalone --nproc-per-node 2 examples/train_gpt.py

It is an ordinary PyTorch script, with one flaw on purpose. Each batch takes 80 ms to read, as it
might from remote storage, and the model waits for it. `--workers 2` reads ahead, which fixes that.

It uses one GPU for each rank if there are enough, and otherwise the CPU.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

VOCABULARY = 256
HEAD_WIDTH = 64
READ_SECONDS = 0.08


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.projection = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        heads = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.projection(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers, width, length):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False))

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids) + self.positions))


def load_text():
    files = sorted(Path(argparse.__file__).parent.glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(f.read_bytes() for f in files)), dtype=torch.uint8)


class RemoteBatches(Dataset):
    def __init__(self, count, rows, length):
        self.text, self.count, self.rows, self.length = load_text(), count, rows, length

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(READ_SECONDS)  # stands in for the storage
        starts = torch.randint(len(self.text) - self.length, (self.rows, 1))
        return self.text[starts + torch.arange(self.length + 1)].long()


def train(device, steps, workers):
    rank, on_gpu = int(os.environ.get("RANK", 0)), device.type == "cuda"
    layers, width, length, rows = (8, 768, 512, 16) if on_gpu else (2, 256, 128, 8)
    use_bf16 = on_gpu and torch.cuda.get_device_capability()[0] >= 8

    torch.manual_seed(rank)
    model = GPT(layers, width, length).to(device)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4 if on_gpu else 2e-3)
    loader = DataLoader(RemoteBatches(steps, rows, length), batch_size=None, num_workers=workers)

    for step, batch in enumerate(loader, 1):
        batch = batch.to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=use_bf16):
            logits = model(batch[:, :-1])
            loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 25 == 0:
            print(f"step {step:3} of {steps}: training loss {loss.item():.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description="Trains a small GPT.")
    parser.add_argument("--steps", type=int, default=150, help="how many steps to train")
    parser.add_argument("--workers", type=int, default=0, help="processes that read batches ahead")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(device, arguments.steps, arguments.workers)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
