"""Invented nodes and GPUs, whose readings follow what runs on them."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

from perfd._compat import forward
from perfd.devices.nvml import THROTTLE_REASONS
from perfd.devices.readings import SIMULATED_DRIVER, Gpu, Xid

GPUS_PER_NODE = 8

_HOT_CLOCK_RATIO = 2 / 3
_BRAKED_CLOCK_RATIO = 0.82
_MEMORY_BYTES = 80 * 2**30
_IDLE_CLOCK_HERTZ = 345e6
_COOLING_SECONDS = 20.0
_NVLINK_BYTES_PER_SECOND, _PCIE_BYTES_PER_SECOND = 1e11, 2e9  # at the peak


class GpuModel(NamedTuple):
    name: str
    peak_flops_per_second: float
    power_limit_watts: float
    clock_hertz: float
    has_gpm: bool = False


H100 = GpuModel("NVIDIA H100 80GB HBM3", 989.4e12, 700, 1.98e9, has_gpm=True)
A100 = GpuModel("NVIDIA A100-SXM4-80GB", 312e12, 400, 1.41e9)


class Load(NamedTuple):
    """Each is a share of the most there can be."""

    utilization: float
    power: float
    memory: float
    tensor: float = 0.0


IDLE = Load(0.0, 0.11, 0.0)
HOLDING = Load(0.0, 0.17, 0.82)
WAITING = Load(1.0, 0.2, 0.82)  # a collective that waits keeps a kernel running


@dataclass(eq=False)
class Card:
    node: "Node"
    index: int
    uuid: str
    load: Load = IDLE
    is_hot: bool = False
    is_braked: bool = False
    is_lost: bool = False
    has_bad_row: bool = False
    remap_has_failed: bool = False
    celsius: float = 32.0
    joules: float = 0.0
    hot_seconds: float = 0.0
    nvlink_bytes: float = 0.0

    @property
    def clock_ratio(self) -> float:
        return _HOT_CLOCK_RATIO if self.is_hot else _BRAKED_CLOCK_RATIO if self.is_braked else 1

    def have_xid(self, code: int, unix_time: float) -> None:
        earlier = self.node.xids.get((self.index, code))
        count = earlier.count + 1 if earlier else 1
        xid = Xid(gpu=self.index, uuid=self.uuid, code=code, count=count, last_seen=unix_time)
        self.node.xids = {**self.node.xids, (self.index, code): xid}

    def allocator_bytes(self) -> dict[str, float]:
        used = _MEMORY_BYTES * HOLDING.memory
        shares = {"allocated": 0.55, "reserved": 0.98, "peak": 0.9}
        return {kind: round(used * share) for kind, share in shares.items()}

    def measure(self, seconds: float, noise: random.Random) -> Gpu:
        """The readings after `seconds` more under the current load."""
        model, load = self.node.model, self.load
        name = f"{model.name} (simulated)"
        if self.is_lost:
            return Gpu(index=self.index, uuid=self.uuid, name=name)
        watts = model.power_limit_watts * load.power * noise.uniform(0.98, 1.02)
        self.joules += watts * seconds
        settled = 91 if self.is_hot else 25 + 45 * load.power + self.index * 5 % 8
        self.celsius += (settled - self.celsius) * -math.expm1(-seconds / _COOLING_SECONDS)
        clock = _IDLE_CLOCK_HERTZ if load == IDLE else model.clock_hertz
        self.hot_seconds += seconds * self.is_hot
        self.nvlink_bytes += seconds * load.tensor * _NVLINK_BYTES_PER_SECOND
        activity = {"tensor": load.tensor, "sm": load.tensor**0.2, "dram": load.tensor / 2}
        gpm = {f"{part}_active_ratio": round(ratio, 3) for part, ratio in activity.items()}
        return Gpu(
            index=self.index,
            uuid=self.uuid,
            name=name,
            up=True,
            readings={
                "utilization_ratio": load.utilization,
                "memory_used_bytes": round(_MEMORY_BYTES * load.memory),
                "memory_total_bytes": _MEMORY_BYTES,
                "power_watts": round(watts, 1),
                "power_limit_watts": model.power_limit_watts,
                "energy_joules_total": round(self.joules),
                "temperature_celsius": round(self.celsius),
                "sm_clock_hertz": round(clock * self.clock_ratio),
                "sm_clock_max_hertz": model.clock_hertz,
                "throttled_seconds_total/sw_thermal": self.hot_seconds,
                "ecc_errors_total/uncorrected": self.has_bad_row,
                "remap_pending": self.has_bad_row,
                "remap_failed": self.remap_has_failed,
                "nvlink_bytes_total/tx": round(self.nvlink_bytes),
                "pcie_bytes_per_second/rx": round(load.tensor * _PCIE_BYTES_PER_SECOND),
                **(gpm if model.has_gpm else {}),
            },
            throttled={
                **dict.fromkeys(THROTTLE_REASONS, False),
                "idle": load == IDLE,
                "sw_thermal": self.is_hot,
                "hw_power_brake": self.is_braked,
            },
        )


class Node:
    def __init__(self, name: str, number: int, model: GpuModel, gpus: int = GPUS_PER_NODE) -> None:
        self.name = f"simulated-{name}"
        self.model = model
        self.is_up = True
        self.nvml_is_stuck = False
        self.xids: dict[tuple[int, int], Xid] = {}  # replaced as a whole, for other threads
        self.cards = [
            Card(self, index, f"GPU-00000000-0000-4000-8000-{number:08x}{index:04x}")
            for index in range(gpus)
        ]
        self._gpus: tuple[Gpu, ...] = ()

    def measure(self, seconds: float, noise: random.Random) -> None:
        self._gpus = tuple(card.measure(seconds, noise) for card in self.cards)

    def read_gpus(self) -> tuple[str, tuple[Gpu, ...]]:
        """Stands in for NVML. Any thread may call it."""
        return SIMULATED_DRIVER, self._gpus

    def read_xids(self) -> tuple[Xid, ...]:
        return tuple(self.xids.values())


forward(__name__)
