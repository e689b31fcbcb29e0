"""Handles counts that are running totals, whether the trainer said so or not."""

from itertools import pairwise
from typing import NamedTuple

from perfd.client._recording.counts import FLOPS, NAMES, STEP, TOKENS, Counts

_EVEN_RISES = 4  # chance alone rarely gives this many rises of about one size
_ANY_RISES = 11


def work_between(previous: Counts, counts: Counts) -> Counts:
    """Subtract two reports' running totals. If any total fell, all the work is unknown."""
    work = [
        None if now is None or before is None else now - before
        for now, before in zip(counts[TOKENS:], previous[TOKENS:], strict=True)
    ]
    if any(amount is not None and amount < 0 for amount in work):
        work = [None] * len(work)
    return [counts[STEP], *work]


class TotalsDetector(NamedTuple):
    """Watches the first reports for running totals that are passed without `cumulative=True`."""

    # For each count that has risen with every report so far: its index in NAMES, and its values.
    rising: tuple[tuple[int, tuple[float, ...]], ...] = ((TOKENS, ()), (FLOPS, ()))
    suspect: str | None = None  # the name of the count that looks like a running total

    def after(self, counts: Counts) -> "TotalsDetector":
        """Return the detector as it is after one more report."""
        rising = tuple(
            (index, (*seen, value))
            for index, seen in self.rising
            if (value := counts[index]) is not None and (not seen or value > seen[-1])
        )
        for index, seen in rising:
            rises = [after - before for before, after in pairwise(seen)]
            is_even = len(rises) >= _EVEN_RISES and max(rises) <= 1.25 * min(rises)
            if is_even or len(rises) >= _ANY_RISES:
                return TotalsDetector((), NAMES[index])
        return TotalsDetector(rising, self.suspect)
