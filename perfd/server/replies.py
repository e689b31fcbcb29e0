"""The bodies that the API answers with."""

import functools
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import TypeAdapter, WithJsonSchema

from perfd._evidence import EvidenceRequest
from perfd.accounting import Limits
from perfd.accounting._evidence_views import Evidence
from perfd.accounting._summary.merge import ProcessExport
from perfd.accounting._windows.recent_rates import Point
from perfd.accounting.views import Figures, RunView
from perfd.devices.views import GpuView
from perfd.protocol import described
from perfd.server._notices import Notice

# Keeps internal types out of /openapi.json.
_OPAQUE = WithJsonSchema({"type": "object", "additionalProperties": {"type": "array", "items": {}}})


@dataclass(frozen=True, kw_only=True)
class Receipt:
    result: Literal["accepted", "stale"] = described(
        "`stale` means that the snapshot was ignored. A later snapshot has already arrived, or the "
        "script's own reports have replaced the automatic counts."
    )
    figures: Figures | None = described(
        "The run's figures. Null if the daemon has removed the run. With several ranks, the "
        "daemon refreshes them every 2 to 5 s, or more rarely above 4,096 ranks. They can be 1.5 "
        "times as old as that period. /metrics and /api/v1/runs always have new figures."
    )
    stall_after_seconds: float = described(
        "The daemon's --stall-after. The client needs it for `spent.stalled`."
    )
    start_limit_seconds: float = described(
        "The daemon's --start-limit: the stall limit until the run has a rate."
    )
    pause_limit_seconds: float = described(
        "The daemon's --pause-limit: the stall limit inside a named phase."
    )
    evidence_request: EvidenceRequest | None = described(
        "What the client should put into the next snapshot's `stacks`. `collectives` asks for both "
        "threads and collectives.",
        None,
    )


@dataclass(frozen=True, kw_only=True)
class Asked:
    runs: list[str] = described("The runs whose ranks will be asked.")


@dataclass(frozen=True, kw_only=True)
class Ended:
    runs: list[str] = described("The runs that the ending applied to.")


@dataclass(frozen=True, kw_only=True)
class Runs:
    runs: list[RunView]
    time: float = described("Unix time of this reply.")
    simulated: bool = described("Whether any of this data is simulated, as by `perfd simulate`.")
    gpus: list[GpuView] = described("The GPUs of this node, worst first.")
    nvml_problem: str | None = described("Why there are no GPU readings.")
    limits: Limits = described("The daemon's time limits, in seconds.")
    history: dict[str, list[Point]] = described(
        "The rates of the last ten minutes, by run. Empty unless the request asks for them."
    )
    sources: Annotated[dict[str, list[ProcessExport]], _OPAQUE] = described(
        "What `perfd top` uses to merge several daemons, by run. Empty unless the request asks for "
        "it. Its format may change."
    )
    expired_evidence: dict[str, Evidence] = field(
        default_factory=dict,
        metadata={"description": "The evidence of the latest 16 expired runs, by run."},
    )
    notices: tuple[Notice, ...] = described(
        "What needs attention, worst first. Empty unless the request asks for it. It has runs "
        "that stall, fail, go silent or prepare data, and GPUs in trouble. It also has runs that "
        "have been starting for 2 minutes, or have restarted three times in 15 minutes.",
        (),
    )


@dataclass(frozen=True, kw_only=True)
class Records:
    current: list[dict[str, Any]] = described("A short record of each run that /api/v1/runs lists.")
    past: list[dict[str, Any]] = described(
        "A short record of each of the latest 200 other runs. The run that ended last comes first."
    )


@dataclass(frozen=True, kw_only=True)
class Health:
    service: Literal["perfd"] = "perfd"
    status: Literal["ok"] = "ok"
    version: str
    nvml_up: bool
    nvml_problem: str | None = described("Why there are no GPU readings.")
    write_problem: str | None = described("Why a write with this request's token would fail.")


@dataclass(frozen=True, kw_only=True)
class Liveness:
    nvml_down_seconds: float | None = described(
        "How long NVML has been down. It is null if NVML is up, or if no GPU has ever answered."
    )
    nvml_problem: str | None = described("Why there are no GPU readings.")


@dataclass(frozen=True, kw_only=True)
class Problem:
    detail: str = described("What is wrong.")
    field: str | None = described("The first field at fault, such as `total.tokens`.", None)
    limit: str | None = described(
        "The limit that was exceeded, with the name that it has in the metrics.", None
    )


Reply = Asked | Ended | Health | Liveness | Problem | Receipt | Records | Runs


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def as_json(reply: Reply) -> bytes:
    kind: type = type(reply)
    return _adapter(kind).dump_json(reply)


def as_plain(value: RunView | Evidence) -> dict[str, Any]:
    """Return a part of a reply in plain JSON types."""
    kind: type = type(value)
    plain: dict[str, Any] = _adapter(kind).dump_python(value, mode="json")
    return plain
