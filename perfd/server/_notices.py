"""Says what needs attention now, since when, and what to do. The page shows this at its top."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from perfd._records import Json
from perfd.accounting._summary.evidence import CAUSE_KINDS
from perfd.accounting.views import RunView
from perfd.devices.views import GpuView
from perfd.protocol import described

# As in the alert PerfdRunRestarting.
_CRASH_LOOP_RESTARTS, _CRASH_LOOP_SECONDS = 3, 900
_LONG_START_SECONDS = 120
_GPU_ADVICE = {
    "lost": "The GPU does not answer. Drain the node, and look for Xid errors in `dmesg`.",
    "Xid": "Drain the node, and look the code up in NVIDIA's Xid catalog.",
    "remap": "A bad row of the GPU's memory could not be replaced. Take the GPU out of service.",
    "ECC": "Restart the GPU's run from an earlier checkpoint, and reset the GPU.",
    "needs": "Drain the node, stop perfd, and reset the GPU.",
    "slowed": "Check the GPU's cooling, or move the run.",
    "power": "Check the node's power supply, or move the run.",
    "hardware": "Check the node's power supply and cooling, or move the run.",
    "held": "A process holds the GPU's memory, but does no work. End that process if it is left "
    "over.",
}

Level = Literal["critical", "warning", "info"]
_LEVELS: tuple[Level, ...] = ("critical", "warning", "info")


@dataclass(frozen=True, kw_only=True)
class Notice:
    kind: Literal["restarting", "stalled", "failed", "silent", "preparing", "starting", "gpu"]
    level: Level
    run: str | None = described("The run's name. Null if the notice is about a GPU.", None)
    title: str
    since: float = described(
        "Unix time at which the condition began, or at which this daemon first saw it."
    )
    message: str = described("What is known, and what to do.")


def worst_first(notices: list[Notice]) -> list[Notice]:
    return sorted(notices, key=lambda notice: (_LEVELS.index(notice.level), notice.title))


def run_notices(
    view: RunView, restart_times: Sequence[float], stages: Sequence[Json], now: float
) -> Iterator[Notice]:
    """All times are Unix times. `stages` are the run's stages that are under way."""
    name, started_at = view.run, view.start_time_seconds
    seen_at, stepped_at = view.last_seen_time_seconds or now, view.last_step_time_seconds
    cause = " ".join(each.message for each in view.findings[:1] if each.kind in CAUSE_KINDS)
    restarts = [at for at in restart_times if now - at <= _CRASH_LOOP_SECONDS]
    if len(restarts) >= _CRASH_LOOP_RESTARTS and not view.local_ended_devices:
        cause = view.evidence.message if view.evidence else cause
        yield Notice(
            kind="restarting",
            level="critical",
            run=name,
            title=f"{name} keeps restarting",
            since=restarts[0],
            message=_joined(
                f"It has restarted {len(restarts)} times.",
                cause,
                "Read the log of an attempt that failed.",
            ),
        )
    elif view.state in ("failed", "silent"):
        has_failed = view.state == "failed"
        yield Notice(
            kind=view.state,
            level="critical",
            run=name,
            title=f"{name} has {'failed' if has_failed else 'stopped reporting'}",
            since=(stepped_at or started_at) if view.local_devices else seen_at,
            message=_joined(
                cause
                or ("" if has_failed else "One or more ranks were killed, or cannot reach perfd."),
                "Read the job's log.",
            ),
        )
    elif view.stall:
        yield Notice(
            kind="stalled",
            level="critical",
            run=name,
            title=f"{name} is stalled",
            since=now - view.stall.seconds,
            message=_joined(
                view.stall.message, "See where each rank is, with `perfd stacks` or py-spy."
            ),
        )
    elif stages and view.state in ("starting", "paused"):
        yield Notice(
            kind="preparing",
            level="info",
            run=name,
            title=f"{name} is in the preparation stage "
            f"{' and '.join(stage['name'] for stage in stages[:2])}",
            since=stepped_at or started_at,
            message=_joined(
                _progress(stages[0]),
                "The run does not train during this stage.",
                "If it takes long, do it in a job without GPUs.",
            ),
        )
    elif view.state == "starting" and now - started_at > _LONG_START_SECONDS:
        yield Notice(
            kind="starting",
            level="info",
            run=name,
            title=f"{name} is still starting",
            since=started_at,
            message="No whole step has been timed. Run `perfd stacks` to see what it is doing.",
        )


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _progress(stage: Json) -> str:
    total = "" if stage["total"] is None else f" of {stage['total']:,.0f}"
    rate = stage["items_per_second"]
    pace = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
    return f"It has done {stage['done']:,.0f}{total} items, at {pace} a second."


class GpuTrouble:
    """Remembers since when each GPU has had its worst trouble."""

    def __init__(self) -> None:
        self._since: dict[tuple[int, str, str], float] = {}

    def note(self, gpus: Sequence[GpuView], now: float) -> None:
        keys = (_key(gpu) for gpu in gpus if gpu.trouble)
        self._since = {key: self._since.get(key, now) for key in keys}

    def notices(self, gpus: Sequence[GpuView], now: float) -> Iterator[Notice]:
        for gpu in (gpu for gpu in gpus if gpu.trouble):
            yield Notice(
                kind="gpu",
                level="critical" if gpu.severity > 1 else "warning",
                title=f"GPU {gpu.index}: {', '.join(gpu.trouble)}",
                since=self._since.get(_key(gpu), now),
                message=_joined(
                    f"It is in use by {', '.join(gpu.runs)}." if gpu.runs else "",
                    _GPU_ADVICE[gpu.trouble[0].partition(" ")[0]],
                ),
            )


def _key(gpu: GpuView) -> tuple[int, str, str]:
    return gpu.index, gpu.uuid, gpu.trouble[0]
