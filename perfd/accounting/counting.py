"""Adds each snapshot's difference from the last to counters that belong to the daemon."""

from perfd.accounting.process import Process
from perfd.accounting.spans import Span
from perfd.accounting.views import Counters


class Meter:
    """Remembers how much of one process's totals is in the counters."""

    def __init__(self) -> None:
        self._tokens = self._padding_tokens = self._samples = 0.0
        self._timed = Span()
        self._charged_ahead_seconds = 0.0  # of the interval that is still open

    @classmethod
    def from_baseline(cls, process: Process) -> "Meter":
        """For a process whose work so far may have been counted before."""
        meter = cls()
        meter.count_tokens(process, Counters())
        meter._timed = process.timed
        meter._charged_ahead_seconds = process.idle_seconds if process.is_halted else 0.0
        return meter

    def count_tokens(self, process: Process, counters: Counters) -> None:
        total, shared_by = process.snapshot.total, process.snapshot.shared_by
        counters.tokens += (total.tokens - self._tokens) / shared_by
        counters.padding_tokens += (total.padding_tokens - self._padding_tokens) / shared_by
        counters.samples += (total.samples - self._samples) / shared_by
        self._tokens, self._padding_tokens = total.tokens, total.padding_tokens
        self._samples = total.samples

    def count_flops(self, process: Process, counters: Counters) -> float:
        """Advance FLOPs and capacity together. Return the rank's new model FLOPs."""
        if not (process.has_rate or process.has_ended or process.is_halted):
            return 0.0  # so far it may be a burst of reports, with work and no time
        new, self._timed = process.timed.since(self._timed), process.timed

        prepaid = min(self._charged_ahead_seconds, new.seconds)
        self._charged_ahead_seconds -= prepaid
        seconds = max(new.flops_seconds - prepaid, 0)
        # A hang closes no interval. Charge it as it goes, so that it reads 0 in the history.
        if process.is_halted and process.gives_flops and process.snapshot.timed is not None:
            behind = max(process.idle_seconds - self._charged_ahead_seconds, 0)
            self._charged_ahead_seconds += behind
            seconds += behind

        shared_by = process.snapshot.shared_by
        if (peak := process.peak_flops_per_second) is not None:
            counters.model_flops += new.flops / shared_by
            counters.padding_flops += new.padding_flops / shared_by
            counters.recompute_flops += new.recompute_flops / shared_by
            counters.capacity_flops += peak * seconds
        return new.flops / shared_by
