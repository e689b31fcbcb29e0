"""Adds up a rank's step time by phase, from the marks of its clock. Time is an argument."""

from typing import NamedTuple

from perfd.client._recording.phase_clock import EVERYTHING, REST, SCOPES, Marks
from perfd.client._recording.sampled_steps import Key, SampledSteps, Seconds
from perfd.client._recording.single_steps import SingleSteps, Times
from perfd.protocol import PASSES, PHASES, Activity, Compute, Phases

_SHORT_GC_RATIO = 0.05  # of a phase. With less, the phase's time is its usual one
_QUEUES_WORK = (*PASSES, "optimizer", "communication", "bubble")
_NO_PASSES = Compute(seconds=0)


class Report(NamedTuple):
    """What the timer needs to know of a report."""

    step: int | None
    flops: float  # with padding and recomputation. 0 if unknown
    stalled_seconds: float  # since the previous report
    is_warm: bool
    is_on_a_device: bool


class _Updates(NamedTuple):
    """The optimizer's steps since the latest report. Some loops report only now and then."""

    number: int = 0
    has_backward: bool = False  # since the latest
    latest: Seconds | None = None  # the seconds up to that one
    earlier: Seconds | None = None

    def after(self, name: str, seconds: Seconds) -> "_Updates":
        """Take note that a backward pass begins, or the optimizer after one."""
        if name == "backward":
            return _Updates(self.number, True, self.latest, self.earlier)
        return _Updates(self.number + 1, False, dict(seconds), self.latest)

    def last_of(self, steps: int) -> Times | None:
        """Return the times between the last two, if there was one for each of these steps."""
        if steps != self.number or self.latest is None or self.earlier is None:
            return None
        return Times.of({key: part - self.earlier.get(key, 0) for key, part in self.latest.items()})


_NO_UPDATES = _Updates()


class PhaseTimer:
    """A method replaces an attribute and never changes it, so a shallow copy is a whole one."""

    def __init__(self, now: float, latest_step: int | None, interval_seconds: float) -> None:
        self._totals: Seconds = {}
        self.long_seconds = 0.0
        self._interval_seconds = interval_seconds
        self._phase, self._since, self._gc_seconds = REST, now, 0.0
        # Since the latest report:
        self._open: Seconds = {}
        self._collecting: Seconds = {}  # the host's time in the collector
        self._detail = EVERYTHING
        self._updates = _NO_UPDATES
        # From earlier steps:
        self._sampled = SampledSteps()
        self._usual: Seconds = {}  # each phase's latest time on a device, without a long collection
        self._passes = _NO_PASSES
        self._steps = SingleSteps(after=latest_step)

    def advance(self, marks: Marks | None, activity: Activity | None, until: float) -> None:
        """Add the time up to one of the trainer's calls. `activity` is the pause that it was in."""
        seconds, collecting = dict(self._open), self._collecting
        phase, since, gc_seconds = self._phase, self._since, self._gc_seconds
        began_in, detail = phase, self._detail
        last = (REST, until, marks.gc_seconds if marks else gc_seconds, None)
        for following, at, gc_total, moment in (*marks.marks, last) if marks else (last,):
            if moment is not None:
                detail = detail if moment.is_exact and moment.at is not None else SCOPES
                at = at if moment.at is None else moment.at
            at = since if at < since else until if at > until else at
            if activity is None or activity == "data":
                key: Key = phase[:3]
                if activity is not None:  # a loader may call modules, such as its transforms
                    name = "data" if phase is began_in or key[1] in PASSES else key[1]
                    key = "data", name, name
                seconds[key] = seconds.get(key, 0.0) + at - since
                if gc_total > gc_seconds:
                    collecting = {**collecting, key: collecting.get(key, 0) + gc_total - gc_seconds}
            if following[1] == ("optimizer" if self._updates.has_backward else "backward"):
                self._updates = self._updates.after(following[1], seconds)
            self._phase, phase, since, gc_seconds = phase, following, at, gc_total
        self._open, self._collecting = seconds, collecting
        self._since, self._gc_seconds = since, gc_seconds
        self._detail = min(detail, marks.detail) if marks else detail
        if marks:
            self.long_seconds = marks.long_seconds

    def end_interval(self, report: Report) -> None:
        seconds, collecting, detail = dict(self._open), self._collecting, self._detail
        self._open, self._collecting, self._detail = {}, {}, EVERYTHING
        is_sampled = detail == EVERYTHING
        if report.stalled_seconds > 0:
            _remove_stall(seconds, report.stalled_seconds)
        if not is_sampled:
            seconds = self._sampled.divide(seconds, collecting, report.flops, detail)
        else:
            lost = self._idle_in(collecting, seconds) if report.is_on_a_device else collecting
            _move_to_gc(seconds, lost)
            self._sampled = self._sampled.plus(seconds, report.flops)
        if report.is_warm:
            self._totals = _added(self._totals, seconds)
            self._add_to_the_step(report, Times.of(seconds, report.flops), is_sampled)
        else:
            self._steps = SingleSteps(after=report.step)
        self._updates = _NO_UPDATES

    def _add_to_the_step(self, report: Report, times: Times, is_sampled: bool) -> None:
        if is_sampled and (times.passes or self._passes.seconds):
            before = self._passes
            self._passes = Compute(
                seconds=before.seconds + times.passes,
                flops=before.flops + times.flops,
                flops_seconds=before.flops_seconds + (times.passes if times.flops else 0),
            )
        self._steps = steps = self._steps.plus(times, is_sampled=is_sampled)
        # In a burst of reports, only the first has any passes.
        has_run = (steps.times or times).passes or not self._passes.seconds
        if report.step != steps.after and has_run:
            last = self._updates.last_of((report.step or 0) - (steps.after or 0))
            self._steps = steps.ended(report.step, self._interval_seconds, last)

    def _idle_in(self, collecting: Seconds, seconds: Seconds) -> Seconds:
        """Return how long the device stood idle during the collections.

        A collection gets no events. Where a phase gives the device work, the collection costs only
        what the phase took beyond its usual time. If every step has a long collection in the same
        phase, there is no usual time, and the phase keeps the collection's time.
        """
        idle, usual = {}, dict(self._usual)
        for key, taken in seconds.items():
            host = collecting.get(key, 0.0)
            if key[1] not in _QUEUES_WORK:
                idle[key] = host
            elif host <= _SHORT_GC_RATIO * taken:
                usual[key] = taken
            else:
                idle[key] = min(host, max(taken - usual.get(key, taken), 0))
        self._usual = usual
        return idle

    def since(self, copy: "PhaseTimer | None", step_seconds: float, data_seconds: float) -> Phases:
        """Return the time since `copy` was made, or all of it. `step_seconds` has no data waits."""
        earlier, waited_steps = (copy._totals, copy._steps.waited_steps) if copy else ({}, 0)
        totals = {key: max(value - earlier.get(key, 0), 0) for key, value in self._totals.items()}
        in_data = _by_name({key: s for key, s in totals.items() if key[0] == "data" != key[1]})
        seconds = _by_name(totals)
        # These two are remainders, because the first phase may come in the middle of a run.
        seconds["data"], seconds["rest"] = max(data_seconds - sum(in_data.values()), 0), 0
        seconds["rest"] = max(step_seconds + data_seconds - sum(seconds.values()), 0)
        updates = {*PHASES, *(scope for scope, name, _ in totals if name in PASSES)}
        return Phases(
            seconds=seconds,
            during_data_seconds=in_data,
            outside_update_seconds=sum(s for key, s in totals.items() if key[0] not in updates),
            passes=self._passes if self._passes.seconds else None,
            waited_steps=self._steps.waited_steps - waited_steps,
            steps=self._steps.kept,
        )


def _added(totals: Seconds, more: Seconds) -> Seconds:
    totals = dict(totals)
    for key, seconds in more.items():
        totals[key] = totals.get(key, 0.0) + seconds
    return totals


def _by_name(seconds: Seconds) -> dict[str, float]:
    by_name: dict[str, float] = {}
    for (_, name, _), part in seconds.items():
        by_name[name] = by_name.get(name, 0.0) + part
    return by_name


def _move_to_gc(seconds: Seconds, collecting: Seconds) -> None:
    for key, taken in collecting.items():
        if (moved := min(taken, seconds[key])) > 0 and key[1] != "compile":
            seconds[key] -= moved
            seconds[key[0], "gc", key[2]] = seconds.get((key[0], "gc", key[2]), 0.0) + moved


def _remove_stall(seconds: Seconds, stalled: float) -> None:
    """Take a stall out of the longest phases. Those in a named phase go last."""
    for key in sorted(seconds, key=lambda key: (key[0] != "rest", -seconds[key])):
        if key[0] != "data":
            removed = min(stalled, seconds[key])
            seconds[key], stalled = seconds[key] - removed, stalled - removed
