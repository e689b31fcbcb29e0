"""Notes when the trainer enters and leaves each phase of a step. This runs on the hot path.

Changes of phase are too frequent to queue one by one. They wait in a list, which goes with the next
call that the recorder queues.

Each change of phase costs an event on an accelerator, so after the first steps perfd samples:

- Waits for data, compilations and named phases are timed in every step.
- The passes, the optimizer and the collectives outside them are timed in every step on a CPU. On an
  accelerator they get 0.2% of the time. That covers all steps if a micro-batch takes 50 ms or more.
- The waits inside a pass or the optimizer get 0.03%. Under DDP, that covers all steps of about
  0.1 s or more. Under FSDP with 32 layers and steps of a second, it covers about one in ten.

`slow_device`, and the line between `communication` and `waiting`, use only the sampled steps.
"""

from collections.abc import Callable
from typing import NamedTuple

from perfd.client._recording.device_clock import DeviceClock, Moment
from perfd.client._recording.gc_timer import GcTimer
from perfd.client._recording.open_blocks import BlockHandle
from perfd.client._recording.sampling import is_chosen, smoothed
from perfd.protocol import PASSES, PAUSE_LIMIT_SECONDS, PHASES, LongPhases

_MOST_MARKS = 256  # that wait for the next call
# How finely a step is timed: only its scopes, also its places, or also the waits inside those.
SCOPES, PLACES, EVERYTHING = range(3)
# perfd samples so many steps that the marks which a detail adds take these shares of the time.
# What one mark costs is an estimate. On an accelerator, an event is created, recorded and read.
_MARK_SECONDS, _BUDGET_RATIOS = 15e-6, {PLACES: 0.002, EVERYTHING: 0.0003}
_FIRST_STEPS = 50  # are all sampled, so that a short run is exact
_FEWEST_SAMPLED_RATIO = 1 / 64
_HOLD_NO_OTHER = ("communication", "bubble", "compile")
_DETAIL_FOR_A_WAIT = dict.fromkeys((*PASSES, "optimizer"), EVERYTHING)  # these hold many waits


class Phase(NamedTuple):
    """An open phase. `scope` is the innermost one that is timed in every step, also unsampled.

    `place` is the phase itself, or the pass or the optimizer that a wait lies in.
    """

    scope: str
    name: str
    place: str
    outer: "Phase | None"
    is_long: bool  # it is, or is inside, a named phase or a compilation
    handle: BlockHandle | None


REST = Phase("rest", "rest", "rest", None, False, None)
# The phase from now on, the host's time, the collector's seconds so far, and the device's time.
Mark = tuple[Phase, float, float, Moment | None]


class Marks(NamedTuple):
    """The marks between two of the trainer's calls, and the clock's totals at the second one."""

    marks: list[Mark]
    gc_seconds: float
    long_seconds: float
    detail: int


class _LongTime(NamedTuple):
    seconds: float = 0
    began_at: float | None = None
    ended_at: float | None = None


class PhaseClock:
    """Keeps the stack of open phases. Call it only on threads that the step waits for.

    `flush` takes marks that have piled up. Other threads may read `open`, `since` and `long_time`.
    """

    def __init__(
        self,
        clock: Callable[[], float],
        device_clock: DeviceClock,
        flush: Callable[[Moment], None],
        *,
        is_on: bool,
    ) -> None:
        self.open, self.since = REST, 0.0
        self.detail = SCOPES  # of this step
        self.times_a_wait = False  # that begins now
        self.is_used = self.times_collections = False
        self.pause_limit = PAUSE_LIMIT_SECONDS
        self._collector = GcTimer(clock)
        self._clock, self._device_clock, self._flush = clock, device_clock, flush
        self._is_on = is_on
        self._gc_total = self._collector.total
        self._marks: list[Mark] = []
        self._long = _LongTime()
        self._marked = self._open_at_report = REST
        self._reported_at: float | None = None
        self._step_seconds, self._reports = 0.0, 0
        # The marks that each detail adds: in a usual step, and since the latest report.
        self._usual_counts = dict.fromkeys(_BUDGET_RATIOS, 0.0)
        self._counts = dict.fromkeys(_BUDGET_RATIOS, 0)

    @property
    def is_in_a_named_phase(self) -> bool:
        """Whether a named phase is open that has begun since the latest report."""
        earlier = _stack(self._open_at_report)
        named = (each for each in _stack(self.open) if each.name not in PHASES)
        return any(all(each is not old for old in earlier) for each in named)

    def time_collections(self) -> None:
        self.times_collections = True
        self._collector.start()

    def close(self) -> None:
        self._collector.stop()

    def enter(self, name: str, handle: BlockHandle | None = None) -> Phase | None:
        """Begin a phase. Return what `leave` takes, or None if the open phase goes on."""
        outer = self.open
        if outer.name == name or outer.name in _HOLD_NO_OTHER:
            return None
        scope, is_long = outer.scope, outer.is_long
        if name == "compile":
            scope, is_long = name, True
        elif name not in PHASES:
            scope, is_long = (scope if _is_in_a_pass(outer) else name), True
        place = outer.name if name == "communication" and outer.name in _DETAIL_FOR_A_WAIT else name
        phase = tuple.__new__(Phase, (scope, name, place, outer, is_long, handle))
        self.is_used = True
        self._switch(phase)
        return phase

    def leave(self, phase: Phase) -> None:
        """End a phase, and any inside it that have not ended."""
        found: Phase | None = self.open
        while found is not None and found is not phase:
            found = found.outer
        if found is not None:
            self._switch(phase.outer or REST)

    def _switch(self, phase: Phase) -> None:
        earlier, now = self.open, self._clock()
        if phase.is_long != earlier.is_long:
            self._long = self._long_after(now, is_open=phase.is_long)
        self.open, self.since, moment = phase, now, None
        self.times_a_wait = self.detail >= _DETAIL_FOR_A_WAIT.get(phase.name, PLACES)
        if not self._is_on:
            return
        marked = self._marked
        needs = PLACES if phase.place != marked.place else EVERYTHING
        if self.detail < needs and phase.scope == marked.scope:
            return
        if self._device_clock.stream is not None:
            moment = self._device_clock.mark_phase(now)
        self._counts[needs] += 1
        self._marked = phase
        self._marks.append((phase, now, self._gc_total[0], moment))
        if len(self._marks) >= _MOST_MARKS:
            self._flush(moment or Moment(now, now))

    def take(self, now: float) -> Marks | None:
        """Hand over the marks since the previous call."""
        if not self.is_used:
            return None
        marks, self._marks = self._marks, []
        return Marks(marks, self._gc_total[0], self.long_seconds(now), self.detail)

    def on_report(self, now: float, step: object) -> None:
        """Decide how finely to time the phases up to the next report."""
        if self.open is not REST:
            self._drop_the_abandoned()
            if self.open.is_long:  # its limit starts anew
                self._long = self._long_after(now, is_open=True)
        self._open_at_report = self.open
        if self._is_on:
            self.detail = self._choose(now, step) if self.is_used else EVERYTHING
            self.times_a_wait = self.detail >= _DETAIL_FOR_A_WAIT.get(self.open.name, PLACES)
            if self.open is not self._marked:
                self._switch(self.open)

    def _choose(self, now: float, step: object) -> int:
        if self._reported_at is not None:
            self._step_seconds = smoothed(self._step_seconds, now - self._reported_at)
        self._reported_at, self._reports = now, self._reports + 1
        # Without events, the few marks of the places cost too little to save.
        chosen = PLACES if self._device_clock.stream is None else SCOPES
        number = int(step) if isinstance(step, int | float) and self._reports > _FIRST_STEPS else 0
        for detail, budget in _BUDGET_RATIOS.items():
            count, self._counts[detail] = self._counts[detail], 0
            if self.detail >= detail:
                self._usual_counts[detail] = smoothed(self._usual_counts[detail], count)
            if chosen == detail - 1:
                cost = self._usual_counts[detail] * _MARK_SECONDS
                share = budget * self._step_seconds / cost if cost else 1
                chosen += is_chosen(number, max(share, _FEWEST_SAMPLED_RATIO))  # 0 always is
        return chosen

    def _drop_the_abandoned(self) -> None:
        """End the phases whose end an exception has skipped."""
        earlier = _stack(self._open_at_report)
        for phase in _stack(self.open):
            if phase.handle.is_abandoned if phase.handle else any(phase is e for e in earlier):
                self.leave(phase)

    def long_time(self, now: float) -> LongPhases | None:
        long = self._long
        if long.began_at is None and long.ended_at is None:
            return None
        seconds = self._long_seconds(long, now)
        if long.began_at is None:
            return LongPhases(seconds=seconds, seconds_since=max(now - (long.ended_at or 0), 0))
        age = max(now - long.began_at, 0)
        overdue = max(age - self.pause_limit, 0)
        return LongPhases(seconds=seconds, open_seconds=age, seconds_since=overdue)

    def long_seconds(self, now: float) -> float:
        return self._long_seconds(self._long, now)

    def _long_seconds(self, long: _LongTime, now: float) -> float:
        if long.began_at is None:
            return long.seconds
        return long.seconds + min(max(now - long.began_at, 0), self.pause_limit)

    def _long_after(self, now: float, *, is_open: bool) -> _LongTime:
        return _LongTime(self.long_seconds(now), now if is_open else None, now)


def _stack(phase: Phase) -> list[Phase]:
    """Return the open phases, the innermost first."""
    phases = []
    while phase.outer is not None:
        phases.append(phase)
        phase = phase.outer
    return phases


def _is_in_a_pass(phase: Phase) -> bool:
    return any(each.name in PASSES for each in _stack(phase))
