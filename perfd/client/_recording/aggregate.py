"""Folds a process's events into its totals. This is pure arithmetic, with time as an argument."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from perfd.client._options import Options
from perfd.client._recording.activity import ActivityTimer
from perfd.client._recording.compute import ComputeInterval
from perfd.client._recording.counts import IN_FLIGHT, NAMES, STEP, Counts
from perfd.client._recording.cumulative import TotalsDetector, work_between
from perfd.client._recording.resume import ProcessTotals
from perfd.client._recording.stages import StageProgress, with_progress
from perfd.client._recording.totals import RunningTotals
from perfd.protocol import Activity, Compute, TimeSpent


class _Report(NamedTuple):
    at: float
    counts: list[Any]
    spent: TimeSpent
    compute: ComputeInterval | None


class Aggregate:
    """Holds the sum of all events so far. Each `on_` method applies one kind of event."""

    def __init__(self, options: Options, process_started_at: float, now: float) -> None:
        self.work = RunningTotals(options.warmup_steps, now)
        self.timer = ActivityTimer(now)
        self.compute: Compute | None = None
        self.stages: Mapping[str, StageProgress] = {}
        self.totals_detector = TotalsDetector()
        self.reported_at: float | None = None
        self.failed_events, self.last_failure = 0, ""  # for bugs in this class
        self._process_started_at = process_started_at
        self._latest_step: int | None = None  # ahead of `work.step` while counts are in flight
        self._previous: Counts | None = [None] * len(NAMES) if options.cumulative else None
        # Both wait for a device, in the order of their reports.
        self._waiting_reports: deque[_Report] = deque()
        self._waiting_compute: deque[tuple[ComputeInterval, float]] = deque()

    def copy(self) -> "Aggregate":
        """Return a copy that can be changed. The attributes not copied here are immutable."""
        other = copy.copy(self)
        other.work, other.timer = copy.copy(self.work), copy.copy(self.timer)
        other._waiting_reports = self._waiting_reports.copy()
        other._waiting_compute = self._waiting_compute.copy()
        return other

    def on_report(self, at: float, counts: list[Any], compute: ComputeInterval | None) -> None:
        self.reported_at = at = self._in_order(at)
        step = counts[STEP]
        self._latest_step = None if step is None or step is IN_FLIGHT else int(step)
        spent = self.timer.end_interval(at, self.work.usual_gap)
        self._waiting_reports.append(_Report(at, counts, spent, compute))
        self.add_what_has_arrived()

    def on_pause_begin(self, at: float, activity: Activity) -> None:
        self.timer.begin(activity, self._in_order(at))

    def on_pause_end(self, at: float, activity: Activity) -> None:
        self.timer.end(activity, self._in_order(at))

    def on_progress(self, at: float, stage: str, done: float, total: float | None) -> None:
        earlier = self.stages.get(stage)
        at = max(at, earlier.updated_at) if earlier else at
        self.stages = with_progress(self.stages, stage, done, total, at)

    def on_state_load(self, at: float) -> None:
        if self.reported_at is not None:  # so that no time is left undecided
            self.timer.end_interval(self._in_order(at), self.work.usual_gap)

    def on_limits(self, stall_after_seconds: float, start_limit_seconds: float) -> None:
        self.timer.stall_after, self.timer.start_limit = stall_after_seconds, start_limit_seconds

    def add_what_has_arrived(self) -> None:
        """Add the reports and compute times that no longer wait for a device."""
        while self._waiting_reports and IN_FLIGHT not in self._waiting_reports[0].counts:
            self._add_report(self._waiting_reports.popleft())
        while self._waiting_compute and self._waiting_compute[0][0].is_done:
            self._add_compute(*self._waiting_compute.popleft())

    def totals(self, now: float, dropped_counts: int, *, is_final: bool = False) -> ProcessTotals:
        """Return the process's own totals. With `is_final`, no report will follow."""
        total = self.work.latest
        return ProcessTotals(
            spent=self._spent(now, is_final),
            has_reported=self.reported_at is not None,
            start_step=self.work.start_step,
            step=self.work.step if self._latest_step is None else self._latest_step,
            tokens=total.tokens,
            flops=total.flops,
            lacks_flops=self.work.flops_incomplete or (total.tokens > 0 and not total.flops),
            is_exact=not (dropped_counts or self.failed_events or self._waiting_reports),
        )

    def _spent(self, now: float, is_final: bool) -> TimeSpent:
        if self.work.warmup_end is None:
            # The latest report may have ended warm-up, with counts that are still in flight.
            is_open = self._waiting_reports and not is_final
            until = self.timer.interval_began_at if is_open else now
            return TimeSpent(startup=until - self._process_started_at, undecided=now - until)
        ended_at, in_warmup = self.work.warmup_end
        spent = self.timer.spent(now, self.work.usual_gap, is_final=is_final).since(in_warmup)
        return spent.plus("startup", ended_at - self._process_started_at)

    def _in_order(self, at: float) -> float:
        """Keep time from running back: two threads may queue their events out of order."""
        return max(at, self.timer.since)

    def _add_report(self, report: _Report) -> None:
        counts: Counts = report.counts
        if self._previous is not None:
            counts, self._previous = work_between(self._previous, counts), counts
        elif self.totals_detector.rising:
            self.totals_detector = self.totals_detector.after(counts)
        if report.compute is not None and self.work.warmup_end is not None:
            _, _, flops, _, padding_flops, recompute_flops, _ = counts
            all_flops = flops + (padding_flops or 0) + (recompute_flops or 0) if flops else 0
            self._waiting_compute.append((report.compute, all_flops))
        self.work.add(report.at, counts, report.spent)

    def _add_compute(self, interval: ComputeInterval, flops: float) -> None:
        if interval.is_complete:
            before = self.compute or Compute(seconds=0)
            self.compute = Compute(
                seconds=before.seconds + interval.seconds,
                flops=before.flops + flops,
                flops_seconds=before.flops_seconds + (interval.seconds if flops else 0),
            )
