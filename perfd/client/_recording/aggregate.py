"""Folds a process's events into its totals. This is pure arithmetic, with time as an argument."""

import copy
from collections import deque
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from perfd.client._options import Options
from perfd.client._recording.activity import ActivityTimer
from perfd.client._recording.counts import IN_FLIGHT, STEP
from perfd.client._recording.device_clock import LONGEST_QUEUE_SECONDS, Moment
from perfd.client._recording.device_copies import MAX_WAITING
from perfd.client._recording.open_blocks import OpenBlock, OpenBlocks
from perfd.client._recording.phase_clock import Marks
from perfd.client._recording.resume import ProcessTotals
from perfd.client._recording.stages import StageProgress, with_progress
from perfd.client._recording.timeline import Call, Timeline
from perfd.client._recording.totals import RunningTotals
from perfd.protocol import TimeSpent

_MOST_WAITING = (
    2 * MAX_WAITING
)  # other threads' calls may pile up behind an event that nobody reads


class Aggregate:
    """Holds the sum of all events so far. Each `on_` method applies one kind of event.

    Where the host is, such as its step and its open pause, is known at once. Durations go by the
    device, so each call waits here until the device has reached it, and then joins `timeline`.
    """

    def __init__(self, options: Options, process_started_at: float, now: float) -> None:
        self.timeline = Timeline(options, now)
        self.blocks = OpenBlocks()
        self.stages: Mapping[str, StageProgress] = {}
        self.reported_at: float | None = None
        self.failed_events, self.last_failure = 0, ""  # for bugs in this class
        self._process_started_at = process_started_at
        self._latest_step: int | None = None
        self._waiting: deque[Call] = deque()

    def copy(self) -> "Aggregate":
        """Return a copy that can be changed. The attributes not copied here are immutable."""
        other = copy.copy(self)
        other.timeline, other._waiting = self.timeline.copy(), self._waiting.copy()
        return other

    def on_report(self, moment: Moment, counts: list[Any], marks: Marks | None) -> None:
        self.reported_at = max(moment.host_at, self.reported_at or moment.host_at)
        step = counts[STEP]
        self._latest_step = None if step is None or step is IN_FLIGHT else int(step)
        if self.blocks.blocks:
            self.blocks = self.blocks.without_abandoned(moment.host_at)
        self._add(Call(moment, self.blocks.inside, counts, marks=marks))

    def on_begin(self, moment: Moment, block: OpenBlock, marks: Marks | None) -> None:
        self.blocks = self.blocks.without_abandoned(moment.host_at).begin(block, moment.host_at)
        self._add(Call(moment, self.blocks.inside, marks=marks))

    def on_end(self, moment: Moment, block: OpenBlock, marks: Marks | None) -> None:
        self.blocks = self.blocks.end(block, moment.host_at).without_abandoned(moment.host_at)
        self._add(Call(moment, self.blocks.inside, marks=marks))

    def on_marks(self, moment: Moment, marks: Marks | None) -> None:
        self._add(Call(moment, self.blocks.inside, marks=marks))

    def on_progress(self, at: float, stage: str, done: float, total: float | None) -> None:
        earlier = self.stages.get(stage)
        at = max(at, earlier.updated_at) if earlier else at
        self.stages = with_progress(self.stages, stage, done, total, at)

    def on_state_load(self, moment: Moment, marks: Marks | None) -> None:
        if self.reported_at is not None:
            self._add(Call(moment, self.blocks.inside, loads_a_state=True, marks=marks))

    def on_limits(self, stall_after_seconds: float, start_limit_seconds: float) -> None:
        timer = self.timeline.timer
        timer.stall_after, timer.start_limit = stall_after_seconds, start_limit_seconds

    def add_what_has_arrived(self) -> None:
        """Give the timeline the calls that no longer wait for a device."""
        waiting = self._waiting
        while waiting and waiting[0].has_its_counts:
            moment = waiting[0].moment
            if moment.at is None and len(waiting) <= _MOST_WAITING:
                return
            self.timeline.add(waiting.popleft(), moment.host_at if moment.at is None else moment.at)

    def timed_work(self, *, is_final: bool) -> RunningTotals:
        """Return the work whose time is known. Rates come from this."""
        work = self.timeline.work
        return work.without_doubt() if is_final else work

    def counted_work(self) -> RunningTotals:
        """Return all the work that is known, also what the device has not reached yet."""
        timeline = self.timeline.copy() if self._waiting else self.timeline
        for call in takewhile(lambda call: call.has_its_counts, self._waiting):
            if call.counts is not None:
                timeline.add(call, call.moment.host_at)
        return timeline.work

    def totals(
        self,
        work: RunningTotals,
        now: float,
        long_seconds: float,
        dropped_counts: int,
        *,
        is_final: bool = False,
    ) -> ProcessTotals:
        """Return the process's totals, given `counted_work()`. `is_final`: no report follows."""
        total = work.latest
        is_whole = all(call.has_its_counts for call in self._waiting)
        return ProcessTotals(
            spent=self._spent(now, work.usual_gap, long_seconds, is_final),
            has_reported=self.reported_at is not None,
            start_step=work.start_step,
            step=work.step if self._latest_step is None else self._latest_step,
            tokens=total.tokens,
            flops=total.flops,
            lacks_flops=work.flops_incomplete or (total.tokens > 0 and not total.flops),
            is_exact=is_whole and not (dropped_counts or self.failed_events),
        )

    def _add(self, call: Call) -> None:
        self._waiting.append(call)
        self.add_what_has_arrived()

    def _spent(
        self, now: float, usual_gap: float, long_seconds: float, is_final: bool
    ) -> TimeSpent:
        work = self.timed_work(is_final=is_final)
        if work.warmup_end is None:
            # The latest report may have ended warm-up, before the device has reached it.
            is_open = not is_final and any(call.counts for call in self._waiting)
            until = self.reported_at if is_open and self.reported_at is not None else now
            return TimeSpent(startup=until - self._process_started_at, undecided=now - until)
        ended_at, in_warmup = work.warmup_end
        spent = self._timer_at(now).spent(now, usual_gap, long_seconds, is_final=is_final)
        return spent.since(in_warmup).plus("startup", ended_at - self._process_started_at)

    def _timer_at(self, now: float) -> ActivityTimer:
        """Return the timer, with the host's times for the pauses that the device has not reached.

        A short wait for data stays undecided, because the device may be busy all through it.
        """
        timer = copy.copy(self.timeline.timer)
        last = Call(Moment(now, now, is_exact=False), None)
        for call in (*self._waiting, last) if self._waiting else ():
            at = max(call.moment.host_at, timer.since)
            ends_a_wait = timer.activity == "data" and call.activity != "data"
            if ends_a_wait and at - timer.since < LONGEST_QUEUE_SECONDS:
                timer.activity = None
            timer.switch(call.activity, at)
            if call.loads_a_state:
                long_seconds = call.marks.long_seconds if call.marks else 0
                timer.end_interval(at, self.timeline.work.usual_gap, long_seconds)
        return timer
