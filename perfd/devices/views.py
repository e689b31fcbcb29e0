"""A node's GPUs in brief, for people."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perfd.devices.readings import Gpu, NodeStatus
from perfd.protocol import described

_RECENT_XID_SECONDS = 900
_HELD_SECONDS = 300


@dataclass(frozen=True, kw_only=True)
class GpuView:
    index: int
    uuid: str
    name: str
    severity: int = described("2 if the GPU has a fault, 1 if it is slowed or wasted, else 0.")
    trouble: tuple[str, ...] = described("The GPU's problems in words, worst first.")
    runs: tuple[str, ...] = described(
        "The runs that have a live rank on this GPU and report to this daemon."
    )
    utilization_ratio: float | None
    memory_used_bytes: float | None
    memory_total_bytes: float | None
    power_watts: float | None
    temperature_celsius: float | None


def gpu_views(
    node: NodeStatus, runs: Mapping[str, Sequence[str]], unix_time: float
) -> list[GpuView]:
    """`runs` are the UUIDs of each one's GPUs."""
    views = []
    for gpu in node.gpus:
        recent = (xid for xid in node.xids if unix_time - xid.last_seen < _RECENT_XID_SECONDS)
        codes = [xid.code for xid in recent if xid.uuid == gpu.uuid and xid.kind == "hardware"]
        faults, flaws = _faults(gpu, codes), _flaws(gpu)
        read = gpu.readings.get
        views.append(
            GpuView(
                index=gpu.index,
                uuid=gpu.uuid,
                name=gpu.name,
                severity=2 if faults else 1 if flaws else 0,
                trouble=(*faults, *flaws),
                runs=tuple(run for run, uuids in runs.items() if gpu.uuid in uuids),
                utilization_ratio=read("utilization_ratio"),
                memory_used_bytes=read("memory_used_bytes"),
                memory_total_bytes=read("memory_total_bytes"),
                power_watts=read("power_watts"),
                temperature_celsius=read("temperature_celsius"),
            )
        )
    return sorted(views, key=lambda view: -view.severity)


def _faults(gpu: Gpu, xids: list[int]) -> list[str]:
    read = gpu.readings.get
    holds = {
        "lost": not gpu.up,
        **{f"Xid {code}": True for code in xids},
        "remap failed": read("remap_failed"),
        "ECC errors": read("ecc_errors_total/uncorrected"),
        "needs a reset": read("remap_pending") or read("page_retirement_pending"),
    }
    return [words for words, is_so in holds.items() if is_so]


def _flaws(gpu: Gpu) -> list[str]:
    on = gpu.throttled.get
    is_hot = on("sw_thermal") or on("hw_thermal")
    holds = {
        "slowed by heat": is_hot,
        "power brake": on("hw_power_brake"),
        "hardware slowdown": on("hw_slowdown") and not (is_hot or on("hw_power_brake")),
        "held idle": gpu.readings.get("held_idle_seconds", 0) >= _HELD_SECONDS,
    }
    return [words for words, is_so in holds.items() if is_so]
