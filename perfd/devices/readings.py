"""What is known of this node's GPUs, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Gpu:
    index: int
    uuid: str = ""
    name: str = ""
    is_partitioned: bool = False  # by MIG
    up: bool = False
    # In base units, by the name of their series after `perfd_gpu_`. Unsupported ones are left out.
    readings: Mapping[str, float] = field(default_factory=dict)
    throttled: Mapping[str, bool] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class NodeStatus:
    nvml_up: bool = False
    problem: str | None = None  # why not
    poll_age_seconds: float = 0.0
    driver: str = ""
    gpus: tuple[Gpu, ...] = ()  # empty once the readings are stale
