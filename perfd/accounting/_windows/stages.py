"""Tracks the rate of each preparation stage of a process, such as tokenizing."""

from collections.abc import Iterator
from typing import NamedTuple

from perfd.accounting._kinds import STAGE_SLOWDOWN
from perfd.accounting._windows.changepoint import BLOCKS_PER_WINDOW, RateDrop, SlowdownDetector
from perfd.accounting._windows.window import Window, WorkInterval, per_second
from perfd.accounting.views import StageView
from perfd.protocol import Snapshot, Stage


class StageDrop(NamedTuple):
    name: str
    drop: RateDrop
    first_resident_bytes: float | None
    resident_bytes: float | None


class _Track:
    def __init__(self, stage: Stage, window_seconds: float, resident_bytes: float | None) -> None:
        self.stage = stage
        self.window = Window(window_seconds)
        self.slowdown = SlowdownDetector(STAGE_SLOWDOWN.threshold)
        self.first_resident_bytes = resident_bytes
        self._block_seconds = window_seconds / BLOCKS_PER_WINDOW
        # If it is first seen late, its mean since the start is no live rate.
        is_new = stage.seconds <= window_seconds
        self._block_start = WorkInterval(samples=stage.first_done) if is_new else _point(stage)

    def extend(self, stage: Stage) -> None:
        self.stage, point = stage, _point(stage)
        self.window.extend(self._block_start, point)
        block = point.since(self._block_start)
        if block.seconds >= self._block_seconds and block.samples:
            self.slowdown.add(block.samples, block.seconds)
            self._block_start = point


def _point(stage: Stage) -> WorkInterval:
    return WorkInterval(seconds=stage.seconds, samples=stage.done)


class StageRates:
    def __init__(self, window_seconds: float, stall_after_seconds: float) -> None:
        self._window_seconds = window_seconds
        self._stall_after_seconds = stall_after_seconds
        self._tracks: dict[str, _Track] = {}

    def update(self, snapshot: Snapshot) -> None:
        earlier, self._tracks = self._tracks, {}
        for stage in snapshot.stages:
            track = earlier.get(stage.name)
            if (
                track is None
                or stage.done < track.stage.done
                or stage.seconds < track.stage.seconds
            ):
                track = _Track(stage, self._window_seconds, _resident_bytes(snapshot))
            track.extend(stage)
            self._tracks[stage.name] = track

    def _rate(self, track: _Track, snapshot: Snapshot) -> float | None:
        """Return the stage's rate. It is None once the stage is over, and 0 while it is stuck."""
        stage, span = track.stage, track.window.span
        if stage.total is not None and stage.done >= stage.total:
            return None
        rate = per_second(span.samples, span.seconds)
        if stage.idle_seconds <= max(self._stall_after_seconds, 3 * track.window.latest_gap):
            return rate
        since_others = [snapshot.seconds_since_report, *(s.idle_seconds for s in snapshot.stages)]
        has_moved_on = any(idle is not None and idle < stage.idle_seconds for idle in since_others)
        return None if has_moved_on or stage.total is None else 0.0

    def views(self, snapshot: Snapshot, *, is_live: bool) -> tuple[StageView, ...]:
        return tuple(
            StageView(
                name=name,
                done=track.stage.done,
                total=track.stage.total,
                items_per_second=self._rate(track, snapshot) if is_live else None,
                progress_ratio=_progress(track.stage),
            )
            for name, track in self._tracks.items()
        )

    def drops(self, snapshot: Snapshot) -> Iterator[StageDrop]:
        """Yield each stage that is under way and has slowed."""
        for name, track in self._tracks.items():
            drop = track.slowdown.drop
            if drop is not None and (rate := self._rate(track, snapshot)) is not None:
                memory = track.first_resident_bytes, _resident_bytes(snapshot)
                yield StageDrop(name, drop._replace(now=rate), *memory)


def _resident_bytes(snapshot: Snapshot) -> float | None:
    return snapshot.memory.resident if snapshot.memory else None


def _progress(stage: Stage) -> float | None:
    if stage.total is None:
        return None
    return 1.0 if stage.done >= stage.total else stage.done / stage.total
