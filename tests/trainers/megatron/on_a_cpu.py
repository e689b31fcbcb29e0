"""Stand-ins for the CUDA calls of Megatron. Import this module before Megatron.

With a GPU it changes nothing. Without one, other code still sees that there is no CUDA.

- Tensors for `cuda` go to the CPU, and Megatron's start-up sees one GPU.
- Streams, events, `synchronize`, memory statistics and the random state do nothing.
- An all-to-all gets its sizes as lists, and `torch.compile` is off.

Transformer Engine is missing, so the tests run Megatron's local layers. Packed rows and MLA use
torch's attention. Two checks for that library's classes are off, and the dataset helpers are not
compiled.
"""

import contextlib
import functools
import os
import sys
from collections import defaultdict
from types import SimpleNamespace

import torch

CPU = torch.device("cpu")


def moved(device):
    return CPU if isinstance(device, int) or str(device).startswith("cuda") else device


def on_the_cpu(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = moved(kwargs["device"])
        return function(*args, **kwargs)

    return call


def to_the_cpu(method):
    def to(self, *args, **kwargs):
        if args and not isinstance(args[0], torch.Tensor):
            args = (moved(args[0]), *args[1:])
        return method(self, *args, **kwargs)

    return on_the_cpu(to)


def only_for(package, stand_in, function):
    """Callers in `package` get the stand-in. All others get the real function."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (stand_in if caller.startswith(package) else function)(*args, **kwargs)

    return call


class Idle:
    """A stream or an event that has no work."""

    def __init__(self, *args, **kwargs):
        pass

    wait = wait_stream = wait_event = record = synchronize = __init__

    def record_event(self):
        return self


def replace_devices():
    # Megatron asks for tensors on "cuda", or on the current device. A TorchFunctionMode is not
    # enough: it is off during the backward pass, where layers are recomputed.
    torch.cuda.current_device = lambda: 0
    for name in ("tensor", "as_tensor", "empty", "zeros", "ones", "full", "arange", "rand"):
        setattr(torch, name, on_the_cpu(getattr(torch, name)))
    torch.Tensor.new_empty = on_the_cpu(torch.Tensor.new_empty)
    torch.Tensor.to = to_the_cpu(torch.Tensor.to)
    torch.nn.Module.to = to_the_cpu(torch.nn.Module.to)
    torch.Tensor.cuda = lambda self, *args, **kwargs: self

    # Megatron's optimizers accept only types with names like "torch.cuda.FloatTensor".
    name_of = torch.Tensor.type
    torch.Tensor.type = only_for(
        "megatron.core.optimizer", lambda x: name_of(x).replace(".", ".cuda."), name_of
    )

    # The CPU has no queue of work: there is nothing to wait for.
    for name in ("synchronize", "set_device"):
        setattr(torch.cuda, name, lambda *args, **kwargs: None)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.Event = Idle
    torch.cuda.stream = contextlib.nullcontext

    # The training log prints the device's memory.
    torch.cuda.memory_stats = lambda *args, **kwargs: defaultdict(int)


def replace_random_states():
    # Megatron saves and restores the device's generator. This one is never drawn from.
    state = torch.Generator().get_state
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *args, **kwargs: state()


def replace_all_to_all():
    # Expert parallelism turns its split sizes into plain numbers only when they are on a GPU.
    exchange = torch.distributed.all_to_all_single

    def all_to_all_single(*args, **kwargs):
        for name in ("output_split_sizes", "input_split_sizes"):
            if isinstance(kwargs.get(name), torch.Tensor):
                kwargs[name] = kwargs[name].tolist()
        return exchange(*args, **kwargs)

    torch.distributed.all_to_all_single = all_to_all_single


def replace_start():
    # Megatron-LM refuses to start without CUDA, and builds no process groups without a device.
    start = "megatron.training.initialize"
    torch.cuda.is_available = only_for(start, lambda: True, torch.cuda.is_available)
    torch.cuda.device_count = only_for(start, lambda: 1, torch.cuda.device_count)
    # With tensor parallelism it checks the GPU's generation. From 10 on, it asks for nothing more.
    torch.cuda.get_device_properties = only_for(
        "megatron.", lambda device: SimpleNamespace(major=10), torch.cuda.get_device_properties
    )


NEEDED = not torch.cuda.is_available()
if NEEDED:
    # Megatron compiles small fused functions. On a CPU that is slow and needs a C++ compiler.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    replace_devices()
    replace_random_states()
    replace_all_to_all()
    replace_start()
