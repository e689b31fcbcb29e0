"""Carries a rank's totals across restarts, by joining a loaded state to this process's work.

If a process goes on without a state and then saves one, the next attempt's totals and goodput
count from that process's start.
"""

from collections.abc import Callable
from typing import NamedTuple

from perfd.client._environment.identity import Identity
from perfd.client._options import Options
from perfd.client._recording.checkpoint import SavedState
from perfd.protocol import LATEST_FRESH_STEP, Resumed, TimeSpent


class ProcessTotals(NamedTuple):
    """The totals of this process alone, at one moment."""

    spent: TimeSpent
    has_reported: bool = False
    start_step: int | None = None
    step: int | None = None
    tokens: float = 0
    flops: float = 0
    lacks_flops: bool = False
    is_exact: bool = True


class ResumedState(NamedTuple):
    """A state that was loaded, and the moment at which that happened."""

    state: SavedState
    replaced: ProcessTotals  # what this process had done, which the state stands in for
    restart_seconds: float
    redone_steps: int


class ResumeTracker:
    """Saves and loads states. Any thread may `join` the `resumed` that it has read."""

    def __init__(self, options: Options, unix_clock: Callable[[], float]) -> None:
        self.resumed: ResumedState | None = None
        self.has_lost_a_state = False
        self._options = options
        self._unix_clock = unix_clock
        self._start_step: int | None = None
        self._saved: SavedState | None = None

    def load(self, state: SavedState, totals: ProcessTotals) -> None:
        if state == self._saved and not totals.has_reported:
            return  # a template for loading in place, which the checkpoint did not fill
        since_save = max(self._unix_clock() - state.saved_at, 0)  # its node's clock may be ahead
        if totals.has_reported:  # it goes back without a new process
            earlier = self.resumed.redone_steps if self.resumed else 0
            redone = earlier + max((totals.step or 0) - (state.step or 0), 0)
            self.resumed = ResumedState(state, totals, since_save, redone)
            return
        # A spare process may have been waiting since before the state was saved.
        age = sum(totals.spent.values())
        replaced = ProcessTotals(TimeSpent(startup=max(age - since_save, 0)))
        self.resumed = ResumedState(state, replaced, max(since_save - age, 0), 0)
        self._start_step = state.step

    def start_step(self, totals: ProcessTotals) -> int | None:
        return totals.start_step if self._start_step is None else self._start_step

    def restarts(self, identity: Identity) -> int:
        counted = self.resumed.state.restarts + 1 if self.resumed else 0
        return max(counted, identity.restarts, int(self.has_lost_a_state))

    def _shared_by(self, identity: Identity) -> int:
        is_job = self._options.scope == "job"
        return identity.rank_info.world_size if is_job else self._options.shared_by

    def join(self, resumed: ResumedState, totals: ProcessTotals, identity: Identity) -> Resumed:
        """Return the rank's totals over the whole run: the state's, plus the work since."""
        state, replaced = resumed.state, resumed.replaced
        rank_info, shared_by = identity.rank_info, self._shared_by(identity)
        # The job's total, as the state's rank would estimate it, is shared out anew.
        old, new = state.world_size * shared_by, rank_info.world_size * state.shared_by

        def carried(amount: float) -> float:
            return amount if old == new else amount * old / new

        is_own = (state.rank, state.world_size) == (rank_info.rank, rank_info.world_size)
        is_exact = old == new and (is_own or shared_by == rank_info.world_size)
        spent = state.seconds + totals.spent.since(replaced.spent)
        flops = None
        if state.flops is not None and not totals.lacks_flops:
            flops = carried(state.flops) + (totals.flops - replaced.flops)
        return Resumed(
            tokens=carried(state.tokens) + (totals.tokens - replaced.tokens),
            flops=flops,
            # Running totals lose the step that sets their baseline.
            estimated=state.estimated
            or self._options.cumulative
            or not (is_exact and replaced.is_exact),
            spent=spent.plus("restart", resumed.restart_seconds),
            redone_steps=resumed.redone_steps,
        )

    def save(self, totals: ProcessTotals, identity: Identity) -> SavedState:
        step, restarts = totals.step, self.restarts(identity)
        if (resumed := self.resumed) is not None:
            whole = self.join(resumed, totals, identity)
            if step == resumed.replaced.step:  # no step since
                step = resumed.state.step
        else:
            whole = Resumed(
                tokens=totals.tokens,
                flops=None if totals.lacks_flops else totals.flops,
                # It was resumed without a state, so the work before that is missing.
                estimated=restarts > 0 or (totals.start_step or 0) > LATEST_FRESH_STEP,
                spent=totals.spent,
            )
        self._saved = SavedState(
            saved_at=self._unix_clock(),
            rank=identity.rank_info.rank,
            world_size=identity.rank_info.world_size,
            shared_by=self._shared_by(identity),
            step=step,
            tokens=whole.tokens,
            flops=None if whole.flops is None else float(whole.flops),  # past 64 bits in hours
            estimated=whole.estimated or not totals.is_exact,
            restarts=restarts,
            seconds=whole.spent.moved(whole.spent.undecided, "undecided", "step"),
        )
        return self._saved
