"""Tracks a run's rate outside its pauses, to compare it with its own earlier rate."""

from dataclasses import dataclass

from perfd.accounting._kinds import SLOWDOWN
from perfd.accounting._state.process import Process
from perfd.accounting._windows.changepoint import BLOCKS_PER_WINDOW, SlowdownDetector
from perfd.accounting._windows.window import WorkInterval

_NEARLY = 0.9


@dataclass
class _StepGroup:
    """The work and time of the steps after the one at which some rank had the totals `after`."""

    after: WorkInterval
    work: float = 0
    seconds: float = 0
    steps: float = 0
    # Of the ranks that mark every pause. To the others, a peer's pause looks like a long step.
    marked_seconds: float = 0
    marked_steps: float = 0

    @property
    def working_seconds(self) -> float:
        if not self.marked_steps:
            return self.seconds
        return self.marked_seconds * self.steps / self.marked_steps


class RunSlowdown:
    """Pools the same steps of an attempt's ranks, so that their batches' differences cancel."""

    def __init__(self, window_seconds: float) -> None:
        self.detector = SlowdownDetector(SLOWDOWN.threshold)
        self._block_seconds = window_seconds / BLOCKS_PER_WINDOW
        self._latest_ends_at = self._block_seconds
        self.counts_flops: bool | None = None
        # The earlier one stays open for the ranks whose snapshots come later.
        self._earlier, self._latest = _StepGroup(WorkInterval()), _StepGroup(WorkInterval())
        self.noticed_at_step: int | None = None

    def add(self, process: Process, pausing_rank: Process | None) -> None:
        """Add the whole steps that one rank has done since its previous snapshot."""
        span, end = process.new_steps, process.window.latest
        if not span.tokens:
            return
        if self.counts_flops is None:
            self.counts_flops = span.has_all_flops
        if not (span.has_all_flops if self.counts_flops else span.has_all_tokens):
            return
        latest = self._latest
        block = latest if end.steps - span.steps >= latest.after.steps else self._earlier
        block.work += (
            span.flops if self.counts_flops else span.tokens
        ) / process.snapshot.shared_by
        block.seconds += span.working_seconds
        block.steps += span.steps
        if (
            pausing_rank is None
            or process.timed.paused_seconds >= pausing_rank.timed.paused_seconds * _NEARLY
        ):
            block.marked_seconds += span.working_seconds
            block.marked_steps += span.steps
        if block is latest and end.working_seconds >= self._latest_ends_at:
            if not self.detector.has_dropped:
                self.noticed_at_step = process.snapshot.step
            self.detector.add(self._earlier.work, self._earlier.working_seconds)
            self._earlier, self._latest = latest, _StepGroup(end)
            self._latest_ends_at = end.working_seconds + self._block_seconds
