"""Applies the trainer's calls at the times at which the device reached them."""

import copy
from typing import Any, NamedTuple

from perfd.client._options import Options
from perfd.client._recording.activity import ActivityTimer
from perfd.client._recording.compute import ComputeTimer
from perfd.client._recording.counts import IN_FLIGHT, NAMES, Counts
from perfd.client._recording.cumulative import TotalsDetector, work_between
from perfd.client._recording.device_clock import Moment
from perfd.client._recording.open_blocks import BlockKind
from perfd.client._recording.phase_clock import Marks
from perfd.client._recording.phase_timer import PhaseTimer, Report
from perfd.client._recording.totals import RunningTotals
from perfd.protocol import Activity, Phases


class Call(NamedTuple):
    """One of the trainer's calls."""

    moment: Moment
    inside: BlockKind | None  # the block that counts from this call on
    counts: list[Any] | None = None  # of a report
    loads_a_state: bool = False
    marks: Marks | None = None  # the changes of phase since the previous call

    @property
    def activity(self) -> Activity | None:
        # The host's wait says nothing on whether an accelerator stood idle.
        is_unknown = self.inside == "data" and not self.moment.is_exact
        return None if self.inside == "compute" or is_unknown else self.inside

    @property
    def has_its_counts(self) -> bool:
        return self.counts is None or IN_FLIGHT not in self.counts


class Timeline:
    """Holds the work and the time of all the calls that it was given, in their order."""

    def __init__(self, options: Options, now: float) -> None:
        self.work = RunningTotals(options.warmup_steps, now)
        self.timer = ActivityTimer(now)
        self.compute = ComputeTimer()
        self.phases: PhaseTimer | None = None  # from the first phase on
        self._phases_after_first_step: PhaseTimer | None = None
        self._interval_seconds = options.interval
        self.totals_detector = TotalsDetector()
        self.now = now  # the time of the latest call
        self._has_reported = False
        self._previous: Counts | None = [None] * len(NAMES) if options.cumulative else None

    def copy(self) -> "Timeline":
        """Return a copy that can be changed. The attributes not copied here are immutable."""
        other = copy.copy(self)
        other.work, other.timer = copy.copy(self.work), copy.copy(self.timer)
        other.compute, other.phases = copy.copy(self.compute), copy.copy(self.phases)
        return other

    @property
    def long_seconds(self) -> float:
        return self.phases.long_seconds if self.phases else 0.0

    def phases_in(self, work: RunningTotals) -> Phases | None:
        """Return the time by phase since the end of `work`'s warm-up."""
        if self.phases is None or work.warmup_end is None:
            return None
        timed, (_, in_warmup) = work.latest, work.warmup_end
        data = max(timed.data_seconds - in_warmup.data, 0)
        step = max(work.step_seconds - in_warmup.step, 0)
        earlier = self._phases_after_first_step if work.late_warmup else None
        return self.phases.since(earlier, step, data)

    def add(self, call: Call, at: float) -> None:
        if call.marks and self.phases is None:
            self.phases = PhaseTimer(self.now, self.work.step, self._interval_seconds)
        self.now = at = max(at, self.now)  # two threads may queue their calls out of order
        if self.phases is not None:
            self.phases.advance(call.marks, self.timer.activity, at)
        self.timer.switch(call.activity, at)
        # Before the first report, it is not known yet which device to ask.
        is_exact = call.moment.is_exact and (self._has_reported or call.counts is not None)
        self.compute.switch(call.inside == "compute", at, is_exact=is_exact)
        if call.counts is not None:
            self._add_report(call, call.counts, at)
        elif call.loads_a_state:  # so that no time is left undecided
            self.timer.end_interval(at, self.work.usual_gap, self.long_seconds)

    def _add_report(self, call: Call, counts: Counts, at: float) -> None:
        self._has_reported = True
        if self._previous is not None:
            counts, self._previous = work_between(self._previous, counts), counts
        elif self.totals_detector.rising:
            self.totals_detector = self.totals_detector.after(counts)
        _, _, flops, _, padding_flops, recompute_flops, _ = counts
        all_flops = flops + (padding_flops or 0) + (recompute_flops or 0) if flops else 0
        is_warm = self.work.warmup_end is not None
        self.compute.end_interval(at, all_flops if is_warm else None, is_exact=call.moment.is_exact)
        stalled = self.timer.stalled_seconds
        spent = self.timer.end_interval(at, self.work.usual_gap, self.long_seconds)
        self.work.add(at, counts, spent, call.moment.host_at)
        if self.phases is not None:
            stall, is_on_a_device = spent.stalled - stalled, call.moment.is_on_a_device
            self.phases.end_interval(
                Report(self.work.step, all_flops, stall, is_warm, is_on_a_device)
            )
            if is_warm and self.work.first_step_ended_at == at:
                self._phases_after_first_step = copy.copy(self.phases)
