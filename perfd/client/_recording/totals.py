"""Keeps the running totals of work, in constant memory. Time is an argument."""

import copy
from dataclasses import fields

from perfd.client._recording.counts import Counts
from perfd.client._recording.first_step import FirstStep
from perfd.client._recording.usual_gap import UsualGap
from perfd.protocol import LATEST_FRESH_STEP, LastStep, TimedWork, TimeSpent, Work

_ZERO = TimedWork(tokens=0, seconds=0, token_seconds=0, flops_seconds=0, step_seconds=0)
_WORK_FIELDS = tuple(field.name for field in fields(Work))
_TIMED_FIELDS = tuple(field.name for field in fields(TimedWork))

_SHORTEST_STRETCH_SECONDS = 1.0  # of the steps sent as `last_step`
_FIRST_RISES = 8  # that show whether a first step is an early one


class RunningTotals:
    """Adds up reports, and tracks warm-up, step boundaries and the usual gap between reports.

    A *boundary* is the first report of a step. From one to the next lies exactly one step of
    work, however unevenly its micro-batches were reported, so live rates run between boundaries.
    """

    def __init__(self, warmup_steps: int, now: float) -> None:
        self.step: int | None = None
        self.start_step: int | None = None  # the first step, less the rise to the second
        self.flops_incomplete = False
        self.step_seconds = 0.0  # outside pauses, stalls and waits for data, with warm-up
        # When warm-up ended, and the time by activity up to then.
        self.warmup_end = None if warmup_steps else (now, TimeSpent())
        self.late_warmup: TimedWork | None = None  # stays in `timed`, which must never fall
        self._warmup_left = warmup_steps
        # Set while the first step after warm-up may still turn out to be a part of warm-up.
        self._first: FirstStep | None = None
        self._after_first = (now, TimeSpent(), _ZERO)
        self._has_tokens = False
        self._reported_at = self._step_began_at = self._boundary_at = self._anchor_at = now
        self._first_step = self._rises = 0
        self._step_took = 0.0

        # The totals since the client started, as they stood at certain reports.
        self.latest = self._origin = self._boundary = self._stretch_start = self._anchor = _ZERO

        self._gap = self._later_gap = UsualGap(now, now)

    def add(self, now: float, counts: Counts, spent: TimeSpent, host_at: float) -> None:
        """Add one report, which the host made at `host_at` and the device reached `now`.

        `spent` is the time by activity up to that report.
        """
        step, *work = counts
        self.step_seconds = spent.step
        gap, self._reported_at = now - self._reported_at, now
        is_new_step = step is not None and int(step) != self.step
        rise, step_seconds = self._begin_step(int(step or 0), now) if is_new_step else (0, 0.0)
        self._add_work(work, gap, rise, step_seconds, spent)
        if self.warmup_end is None:
            self._warmup_left -= max(rise, 1) if is_new_step or step is None else 0
            if self._warmup_left <= 0:
                self._end_warmup(now, spent)
                self._gap = UsualGap(host_at, host_at)
        else:
            ends_a_step = is_new_step or self._step_is_stuck(now)
            self._gap = self._gap.after(host_at, ends_a_step=ends_a_step)
            if self._first is not None:
                self._later_gap = self._later_gap.after(host_at, ends_a_step=ends_a_step)
            if ends_a_step:
                self._mark_boundary(now)
                if self._first is not None:
                    self._check_the_first_step(self._first.after(spent, rise), now, spent, host_at)

    def without_doubt(self) -> "RunningTotals":
        """Return these totals, with the end of warm-up decided by the steps so far."""
        other = copy.copy(self)
        other._decide()
        return other

    @property
    def first_step_ended_at(self) -> float:
        return self._after_first[0]

    @property
    def total(self) -> Work:
        return Work(**{name: getattr(self.latest, name) for name in _WORK_FIELDS})

    @property
    def timed(self) -> TimedWork | None:
        return self._since_warmup(self.latest) if self.warmup_end else None

    @property
    def last_step(self) -> LastStep | None:
        start, end = map(self._since_warmup, (self._stretch_start, self._boundary))
        return LastStep(start=start, end=end) if self.warmup_end else None

    @property
    def usual_gap(self) -> float:
        """The usual time between reports. It is 0 until there has been a gap after warm-up."""
        return self._gap.seconds

    def _since_warmup(self, later: TimedWork) -> TimedWork:
        return TimedWork(**{n: getattr(later, n) - getattr(self._origin, n) for n in _TIMED_FIELDS})

    def _add_work(
        self, work: Counts, gap: float, rise: int, step_seconds: float, spent: TimeSpent
    ) -> None:
        tokens, flops, padding_tokens, padding_flops, recompute_flops, samples = work
        before = self.latest
        if flops is None and tokens == 0 and before.flops:
            flops = 0  # an idle interval: no tokens, so no FLOPs

        # An unknown count takes its interval out of that rate, instead of reading as no work.
        token_gap = flops_gap = gap
        if tokens is None:
            tokens = padding_tokens = token_gap = 0
            if self._has_tokens:  # a run without any tokens times its samples by all its time
                samples = 0
        else:
            self._has_tokens = True
        if flops is None:
            flops = padding_flops = recompute_flops = flops_gap = 0
            self.flops_incomplete |= tokens > 0 or bool(samples)

        self.latest = TimedWork(
            tokens=before.tokens + tokens,
            flops=before.flops + flops,
            padding_tokens=before.padding_tokens + (padding_tokens or 0),
            padding_flops=before.padding_flops + (padding_flops or 0),
            recompute_flops=before.recompute_flops + (recompute_flops or 0),
            samples=before.samples + (samples or 0),
            seconds=before.seconds + gap,
            token_seconds=(before.token_seconds or 0) + token_gap,
            flops_seconds=(before.flops_seconds or 0) + flops_gap,
            steps=before.steps + rise,
            step_seconds=(before.step_seconds or 0) + step_seconds,
            data_seconds=spent.data,
            eval_seconds=spent.eval,
            checkpoint_seconds=spent.checkpoint,
            other_seconds=spent.other,
            stalled_seconds=spent.stalled,
        )

    def _begin_step(self, step: int, now: float) -> tuple[int, float]:
        """Return how far the step rose, and how long that took. A step back counts as neither."""
        earlier, began_at = self.step, self._step_began_at
        self.step, self._step_began_at = step, now
        if earlier is None or step < earlier:
            return 0, 0.0
        self._step_took = now - began_at
        if self._rises < _FIRST_RISES:
            self._note_rise(earlier, step - earlier)
        return step - earlier, self._step_took

    def _note_rise(self, step: int, rise: int) -> None:
        self._rises += 1
        if self.start_step is None:
            self._first_step, self.start_step = step, max(step - rise, 0)
        # Reports by the clock, or steps that count tokens, rise unevenly.
        if self.start_step > LATEST_FRESH_STEP and self._first_step <= 1.5 * rise:
            self.start_step = 0

    def _end_warmup(self, now: float, spent: TimeSpent) -> None:
        self.warmup_end = (now, spent)
        self._origin = self._boundary = self._stretch_start = self._anchor = self.latest
        self._boundary_at = self._anchor_at = now
        self._first = FirstStep.beginning_at(spent)

    def _check_the_first_step(
        self, first: FirstStep, now: float, spent: TimeSpent, host_at: float
    ) -> None:
        self._first = first
        if first.is_decided:
            self._decide()
        elif not first.later_steps:  # it has just ended
            self._after_first = (now, spent, self.latest)
            self._later_gap = UsualGap(host_at, host_at)

    def _decide(self) -> None:
        first, self._first = self._first, None
        if first is not None and first.is_warmup:
            now, spent, totals = self._after_first
            self.late_warmup = self._since_warmup(totals)
            self.warmup_end, self._gap = (now, spent), self._later_gap

    def _step_is_stuck(self, now: float) -> bool:
        """Return whether `step` has stopped moving. Rates then run from report to report."""
        return (
            now - self._boundary_at >= _SHORTEST_STRETCH_SECONDS
            and now - self._step_began_at > 3 * self._step_took
        )

    def _mark_boundary(self, now: float) -> None:
        if now - self._anchor_at >= _SHORTEST_STRETCH_SECONDS:
            long_step = now - self._boundary_at >= _SHORTEST_STRETCH_SECONDS
            self._stretch_start = self._boundary if long_step else self._anchor
            self._anchor, self._anchor_at = self.latest, now
        self._boundary, self._boundary_at = self.latest, now
