"""What is known of this node's GPUs, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

SIMULATED_DRIVER = "simulated"

XidKind = Literal["hardware", "application", "informational", "other"]

_XID_KINDS: dict[int, XidKind] = {
    # ECC, a failed remap, NVLink, a GPU that stops or is off the bus, firmware:
    **dict.fromkeys((48, 94, 95, 140, 64, 74, 149, 150, 46, 79, 119, 120, 143), "hardware"),
    # A kernel's exception, a bad address, a stopped channel:
    **dict.fromkeys((13, 31, 43), "application"),
    # Clean-up after a kill, a recorded remap, many corrected errors:
    **dict.fromkeys((45, 63, 92), "informational"),
}


@dataclass(frozen=True, kw_only=True)
class Slice:
    """A MIG device. Those of one GPU instance each report all of its memory and activity."""

    uuid: str
    name: str = ""
    gpu_instance: int | None = None
    compute_instance: int | None = None
    readings: Mapping[str, float] = field(default_factory=dict)  # after `perfd_gpu_slice_`


@dataclass(frozen=True, kw_only=True)
class Gpu:
    index: int
    uuid: str = ""
    name: str = ""
    is_partitioned: bool = False  # by MIG
    is_virtual: bool = False  # a vGPU, in its guest
    up: bool = False
    # In base units, by the name of their series after `perfd_gpu_`, and "/" and its label's value
    # if it has one. Unsupported ones are left out.
    readings: Mapping[str, float] = field(default_factory=dict)
    throttled: Mapping[str, bool] = field(default_factory=dict)
    slices: tuple[Slice, ...] = ()
    joules: float | None = None  # since the poller first saw it, so it never resets
    read_at: float = 0.0  # on the poller's clock

    def joules_at(self, now: float | None) -> float | None:
        """Carried on at its power. Else a short run's last tokens would have cost nothing."""
        if self.joules is None or now is None:
            return self.joules
        return self.joules + self.readings.get("power_watts", 0) * max(now - self.read_at, 0)

    def without_readings(self) -> "Gpu":
        """Who it is does not go stale. A slice's size is a part of that."""
        slices = tuple(
            replace(each, readings={k: v for k, v in each.readings.items() if k == "sms"})
            for each in self.slices
        )
        return replace(self, readings={}, throttled={}, slices=slices, joules=None)


@dataclass(frozen=True, kw_only=True)
class Xid:
    """The events of one code on one GPU, since the daemon started."""

    gpu: int
    uuid: str
    code: int
    count: int
    last_seen: float  # Unix time

    @property
    def kind(self) -> XidKind:
        return _XID_KINDS.get(self.code, "other")


@dataclass(frozen=True, kw_only=True)
class NodeStatus:
    nvml_up: bool = False
    problem: str | None = None  # why not
    problem_code: str | None = None  # NVML's name for that error, such as "DriverNotLoaded"
    poll_age_seconds: float = 0.0
    driver: str = ""
    gpus: tuple[Gpu, ...] = ()  # empty once the readings are stale
    xids: tuple[Xid, ...] = ()  # they outlast the readings, whose end they may explain
