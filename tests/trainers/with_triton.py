"""python with_triton.py KERNEL

A loop that knows nothing of perfd, whose model launches a Triton kernel in Triton's interpreter.
"""

import sys

import torch
import triton
import triton.language as tl

SIZE = 16


@triton.jit
def square(block):
    return tl.dot(block, block)


@triton.jit
def mixes(source, target, size: tl.constexpr):
    places = tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]
    tl.store(target + places, square(tl.load(source + places)))


@triton.jit
def halves(source, target, size: tl.constexpr):
    places = tl.arange(0, size * size)
    tl.store(target + places, tl.load(source + places) / 2)


def launch(states):
    result = torch.empty_like(states)
    globals()[sys.argv[1]][(1,)](states.detach().contiguous(), result, SIZE)
    return result


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(context, states):
        return launch(states)

    @staticmethod
    def backward(context, gradient):
        return launch(gradient)


class Model(torch.nn.Linear):
    def forward(self, states):
        return Custom.apply(super().forward(states)).square().mean()


model = Model(SIZE, SIZE)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for _ in range(20):
    model(torch.randn(SIZE, SIZE)).backward()
    optimizer.step()
    optimizer.zero_grad()
