"""Copies counts from an accelerator to the host without waiting for the device.

Call this only on a training thread: a CUDA call from another thread can break graph capture.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from perfd.client._environment.device import ACCELERATORS

MAX_WAITING = 1024  # reports. The client gives up on a device that is further behind


class DeviceCounts(NamedTuple):
    """A step's counts that depend on one tensor, which may be on an accelerator."""

    tensor: Any
    read: Callable[[Any], Mapping[str, Any]]  # from the tensor on the host to the counts by name


def is_capturing(backend: Any) -> bool:
    """Return whether a graph is being captured. Any event that is used now would break it."""
    return bool(getattr(backend, "is_current_stream_capturing", bool)())


def on_accelerator(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(value) is torch.Tensor and value.device.type in ACCELERATORS


class DeviceCopy:
    """Starts a non-blocking copy of a tensor, or raises ValueError with the reason."""

    def __init__(self, tensor: Any) -> None:
        self._backend = backend = getattr(sys.modules["torch"], tensor.device.type)
        if is_capturing(backend):
            raise ValueError(
                "a tensor has no value during graph capture. Call report() after the replay"
            )
        self.host_tensor = tensor.detach().to("cpu", non_blocking=True)
        self._event = backend.Event()
        self._event.record(backend.current_stream(tensor.device))

    def has_arrived(self) -> bool:
        return not is_capturing(self._backend) and bool(self._event.query())
