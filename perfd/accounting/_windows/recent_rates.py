"""Keeps the last ten minutes of a run's live rates, for `perfd top` and the page."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from perfd.accounting.views import RunView
from perfd.protocol import described

STEP_SECONDS = 5
SPAN_SECONDS = 600


@dataclass(frozen=True, kw_only=True, slots=True)
class Point:
    time: int = described(
        "Unix time, a multiple of 5. There is no point for a time without snapshots."
    )
    mfu_ratio: float | None
    tokens_per_second: float | None
    local_devices: int
    local_peak_flops_per_second: float | None


class RecentRates:
    def __init__(self) -> None:
        self._points: deque[Point] = deque(maxlen=SPAN_SECONDS // STEP_SECONDS)

    def add(self, view: RunView, unix_time: float) -> None:
        time = int(unix_time // STEP_SECONDS * STEP_SECONDS)
        if self._points and self._points[-1].time >= time:
            self._points.pop()
        point = Point(
            time=time,
            mfu_ratio=view.mfu_ratio,
            tokens_per_second=view.tokens_per_second,
            local_devices=view.local_devices,
            local_peak_flops_per_second=view.local_peak_flops_per_second,
        )
        self._points.append(point)

    def points(self, unix_time: float) -> list[Point]:
        return [point for point in self._points if point.time > unix_time - SPAN_SECONDS]


def joined(trends: Iterable[Sequence[Point]]) -> list[Point]:
    """Merge several daemons' points of one run, with the weights that the recording rules use."""
    by_time: defaultdict[int, list[Point]] = defaultdict(list)
    for point in (point for points in trends for point in points):
        by_time[point.time].append(point)
    return [
        Point(
            time=time,
            mfu_ratio=_mean((p.mfu_ratio, p.local_peak_flops_per_second) for p in points),
            tokens_per_second=_mean((p.tokens_per_second, p.local_devices) for p in points),
            local_devices=sum(point.local_devices for point in points),
            local_peak_flops_per_second=sum(p.local_peak_flops_per_second or 0 for p in points)
            or None,
        )
        for time, points in sorted(by_time.items())
    ]


def _mean(weighted: Iterable[tuple[float | None, float | None]]) -> float | None:
    known = [(value, weight) for value, weight in weighted if value is not None and weight]
    return sum(v * w for v, w in known) / sum(w for _, w in known) if known else None
