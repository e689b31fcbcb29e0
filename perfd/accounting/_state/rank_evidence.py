"""Holds one process's evidence, and decides when to ask it for more."""

import math
from dataclasses import dataclass, replace

from perfd._evidence import Collectives, EvidenceRequest, Failure, Stack, Stacks
from perfd.accounting._state.packed_stacks import PackedStacks

# The client reads the flight recorder's entries at its second look, if the counters stood still.
LOOKS_FOR_A_VERDICT = 2
_LOOK_EVERY_SECONDS = 10.0  # after those, for as long as the stall lasts


@dataclass(kw_only=True, slots=True)
class RankEvidence:
    """Its times are those of the daemon's clock. `perfd top` gets a copy with Unix times."""

    stacks: PackedStacks | None = None  # the latest
    collectives: tuple[Collectives, ...] | None = None
    taken_at: float | None = None
    asked_at: float | None = None  # by `perfd stacks`
    # The looks in a stall, since the process last made progress.
    looks: int = 0
    first_look_at: float | None = None
    changed_at: float | None = None  # when a look last differed from the one before it
    progressed_at: float | None = None  # the same for a provisional process, where it is progress

    failure: Failure | None = None  # without its traceback
    traceback: PackedStacks | None = None
    failed_at: float | None = None
    disconnected_at: float | None = None  # only in such a copy. The daemon asks the connection

    def take_stacks(self, stacks: Stacks, now: float, *, in_a_stall: bool) -> None:
        packed = PackedStacks.of(stacks.threads)
        if in_a_stall:
            if self.looks and self.stacks and packed.key != self.stacks.key:
                self.changed_at = now
            self.first_look_at = self.first_look_at if self.looks else now
            self.looks += 1
        self.stacks, self.collectives, self.taken_at = packed, stacks.collectives, now

    def take_failure(self, failure: Failure | None, now: float) -> None:
        if failure is None:  # the script has caught it, and has ended well
            self.failure = self.traceback = self.failed_at = None
        elif self.failure is None:
            self.failure, self.failed_at = replace(failure, traceback=Stack()), now
            self.traceback = PackedStacks.of([failure.traceback])

    def note_progress(self, at: float) -> None:
        if self.first_look_at is not None and at > self.first_look_at:
            self.looks, self.first_look_at, self.changed_at = 0, None, None

    @property
    def has_answered(self) -> bool:
        """Whether it has sent its stacks since `perfd stacks` last asked."""
        taken_at = -math.inf if self.taken_at is None else self.taken_at
        return self.asked_at is not None and taken_at >= self.asked_at

    def request(self, now: float, *, in_a_stall: bool) -> EvidenceRequest | None:
        is_wanted = self.asked_at is not None and not self.has_answered
        if not in_a_stall:
            return "stacks" if is_wanted else None
        is_old = self.taken_at is None or now - self.taken_at >= _LOOK_EVERY_SECONDS
        return "collectives" if is_wanted or is_old or self.looks < LOOKS_FOR_A_VERDICT else None

    def shifted(self, seconds: float) -> "RankEvidence":
        """Return a copy with all its times moved."""
        times = {name: getattr(self, name) for name in self.__slots__ if name.endswith("_at")}
        return replace(self, **{n: at + seconds for n, at in times.items() if at is not None})
