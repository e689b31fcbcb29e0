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
        "`stale`: a later one has arrived already, or the script has taken over from the probe."
    )
    figures: Figures | None = described("The run, unless it has been forgotten.")
    stall_after_seconds: float = described("The daemon's --stall-after, for `spent.stalled`.")
    start_limit_seconds: float = described("Its --start-limit: the stall limit before any rate.")
    pause_limit_seconds: float = described("Its --pause-limit: the stall limit in a named phase.")
    evidence_request: EvidenceRequest | None = described(
        "What to put into the next snapshot's `stacks`. `collectives` asks for both parts.", None
    )


@dataclass(frozen=True, kw_only=True)
class Asked:
    runs: list[str] = described("The runs whose ranks will be asked.")


@dataclass(frozen=True, kw_only=True)
class Ended:
    runs: list[str] = described("The runs that it applied to.")


@dataclass(frozen=True, kw_only=True)
class Runs:
    runs: list[RunView]
    time: float = described("Unix time.")
    simulated: bool = described("Whether any of this is invented, as by `perfd simulate`.")
    gpus: list[GpuView] = described("This node's, worst first.")
    nvml_problem: str | None = described("Why there are no GPU readings.")
    limits: Limits = described("The daemon's settings, in seconds.")
    history: dict[str, list[Point]] = described("By run, if asked for: the last ten minutes.")
    sources: Annotated[dict[str, list[ProcessExport]], _OPAQUE] = described(
        "By run, if asked for. Its form is not stable."
    )
    expired_evidence: dict[str, Evidence] = field(
        default_factory=dict,
        metadata={"description": "By run: the evidence of the latest 16 that have expired."},
    )
    notices: tuple[Notice, ...] = described("If asked for: what needs attention, worst first.", ())


@dataclass(frozen=True, kw_only=True)
class Records:
    current: list[dict[str, Any]] = described("Of the runs that /api/v1/runs has, in brief.")
    past: list[dict[str, Any]] = described("Of the latest 200 others, the last to end first.")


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
    limit: str | None = described("The limit that was passed, as in the metrics.", None)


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
