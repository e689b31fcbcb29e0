"""Finds the device that this process trains on, without initialising it or waiting for it.

With torch, it is the GPU that holds most of the process's memory. It is the CPU while no GPU holds
any, so a CPU job on a GPU node gets no GPU's peak. With a pluggable allocator, or on XPU, NPU and
HPU, it is the current device.

The UUID comes from torch 2.5 or later, or else from the CUDA driver, or else from
CUDA_VISIBLE_DEVICES. Without torch, only that variable is read, and an empty one means the CPU.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

from perfd._interrupts import reraise_interrupt
from perfd.client._environment._cuda_driver import driver_uuids
from perfd.client._environment.launchers import Environ, RankInfo
from perfd.client._log import warn
from perfd.client._options import clean_text
from perfd.protocol import MAX_UUIDS

ACCELERATORS = ("cuda", "xpu", "npu", "hpu")  # ROCm builds answer as cuda
_ALLOCATOR_KEYS = {
    "allocated": "allocated_bytes.all.current",
    "reserved": "reserved_bytes.all.current",
    "peak": "allocated_bytes.all.peak",
}
_NO_UUID = (
    "perfd cannot tell which GPU this rank uses, so the rank has no energy and no GPU readings. "
    "MFU does not need them. Neither torch nor the CUDA driver gave the GPU's UUID. Use torch 2.5 "
    "or later, or list UUIDs in CUDA_VISIBLE_DEVICES"
)


@dataclass(frozen=True)
class Device:
    name: str | None = None  # None leaves it to a daemon on the same machine
    uuids: tuple[str, ...] = ()
    units: int | None = None
    # torch's module for an accelerator, such as torch.cuda, and the devices' indices there.
    backend: Any = field(default=None, compare=False)
    indices: tuple[int | None, ...] = field(default=(None,), compare=False)


CPU = Device("cpu")


def active_accelerator() -> str | None:
    """Return the kind of accelerator that torch has initialised. This only reads torch's flags."""
    modules = getattr(sys.modules.get("torch"), "__dict__", {})
    active = (kind for kind in ACCELERATORS if getattr(modules.get(kind), "is_initialized", bool)())
    return next(active, None)


def find_device(rank_info: RankInfo, count: int, environ: Environ) -> Device:
    """Find the device. Call it on the training thread, since each thread has a current device."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    entries = [entry.strip() for entry in (visible or "").split(",")]
    torch = sys.modules.get("torch")
    if torch is None:
        if visible in ("", "-1"):
            return CPU
        return Device(uuids=_only_uuids(_of_this_rank(entries, rank_info, count)))
    if (kind := active_accelerator()) is None:
        return CPU
    return _from_torch(torch, count, entries) if kind == "cuda" else _named(getattr(torch, kind))


def allocator_bytes(device: Device) -> dict[str, float]:
    """Read the figures of torch's allocator, summed over the rank's devices.

    This takes the allocator's lock, and leaves the device alone. It never resets the peak.
    """
    if device.backend is None:
        return {}
    stats = [device.backend.memory_stats(index) for index in device.indices]
    return {name: sum(int(each[key]) for each in stats) for name, key in _ALLOCATOR_KEYS.items()}


def _named(backend: Any) -> Device:
    return Device(clean_text(backend.get_device_name()), backend=backend)


def _from_torch(torch: Any, count: int, visible: list[str]) -> Device:
    # A trainer that never calls set_device has device 0 as its current one on every rank, and
    # one on the CPU may have initialised CUDA just to log its name. The allocator's figures show
    # where the tensors really are.
    cuda = torch.cuda
    current, everywhere = cuda.current_device(), range(cuda.device_count())
    try:
        reserved = [cuda.memory_reserved(index) for index in everywhere]
    except RuntimeError as error:  # a pluggable allocator keeps none
        reraise_interrupt(error)
        reserved = [index == current for index in everywhere]
    if not any(reserved):
        return CPU
    indices = sorted(everywhere, key=lambda index: (-reserved[index], index != current))
    del indices[min(count, MAX_UUIDS) :]
    used = [cuda.get_device_properties(index) for index in indices]
    name = clean_text(" + ".join(sorted({device.name for device in used})))
    units = used[0].multi_processor_count or None
    bare = [device.uuid for device in used if hasattr(device, "uuid")]
    is_rocm = getattr(getattr(torch, "version", None), "hip", None)  # the daemon reads no AMD GPU
    if not bare and not is_rocm:
        bare = driver_uuids(indices)
    prefix = "MIG-" if " MIG " in name else "GPU-"
    uuids = tuple(f"{prefix}{uuid}" for uuid in bare)
    # With another length, the variable was changed after CUDA read it, or CUDA skipped an entry.
    if not uuids and len(visible) == len(everywhere):
        uuids = _only_uuids([visible[index] for index in indices])
    if not uuids and not is_rocm:
        warn(_NO_UUID)
    return Device(name, uuids, units, cuda, tuple(indices))


def _of_this_rank(visible: list[str], rank_info: RankInfo, count: int) -> list[str]:
    """Pick this rank's entries of CUDA_VISIBLE_DEVICES by its local rank."""
    if len(visible) <= count:
        return visible
    local_rank = 0 if rank_info.world_size == 1 else rank_info.local_rank
    return [] if local_rank is None else visible[local_rank * count :][:count]


def _only_uuids(entries: list[str]) -> tuple[str, ...]:
    """Return the entries if all are UUIDs. Indices differ between containers."""
    if not all(entry.startswith(("GPU-", "MIG-")) for entry in entries):
        return ()
    return tuple(map(clean_text, entries[:MAX_UUIDS]))
