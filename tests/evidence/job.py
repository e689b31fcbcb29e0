"""python job.py FAULT RANK [BACKEND]: a DDP loop that knows nothing of perfd, with one fault.

The fault comes at step 5, on that rank alone. Tests find the lines by the comments at their ends.
"""

import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

FAULT, CULPRIT, BACKEND = sys.argv[1], sys.argv[2], (*sys.argv[3:], "gloo")[0]
DEVICE = f"cuda:{os.environ['LOCAL_RANK']}" if BACKEND == "nccl" else "cpu"
lock = threading.Lock()
step = 0


def strikes(fault):
    return (
        fault == FAULT and os.environ["RANK"] == CULPRIT and step == (0 if fault == "start" else 5)
    )


def read_settings():
    if strikes("start"):
        time.sleep(3600)  # start


def decode_image(index):
    if strikes("loader"):
        time.sleep(3600)  # loader
    return torch.full((16,), float(index % 7))


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        return decode_image(index)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        if strikes("backward"):
            time.sleep(3600)  # backward
        return gradient


def attend(x):
    if strikes("forward"):
        time.sleep(3600)  # forward
    if strikes("exception"):
        raise ValueError("a NaN in the logits\nthe second line is private")  # exception
    if strikes("memory"):
        torch.empty(2**50, device=DEVICE)  # memory
    if strikes("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    return Gate.apply(x)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 16), torch.nn.Linear(16, 1)

    def forward(self, x):
        return self.second(attend(self.first(x)))


def write_log():
    if strikes("lock"):
        lock.acquire()
    with lock:  # lock
        time.sleep(0.05)


def main():
    global step
    read_settings()
    if BACKEND == "nccl":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group(BACKEND)  # join
    model = torch.nn.parallel.DistributedDataParallel(Model().to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for batch in torch.utils.data.DataLoader(Images(), batch_size=4):
        if strikes("barrier"):
            dist.barrier()  # stray
        loss = model(batch.to(DEVICE)).square().mean()
        loss.backward()  # gradients
        optimizer.step()
        optimizer.zero_grad()
        if not strikes("skip"):
            dist.all_reduce(loss.detach())  # mean
        dist.barrier()  # together
        loss.item()
        write_log()
        step += 1


if __name__ == "__main__":
    main()
