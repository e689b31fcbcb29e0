"""Finds a run that is slower than it was earlier in this attempt.

Its FLOPs per second outside pauses and stalls must be down by 12%. Without FLOPs, it uses tokens.
`_windows/changepoint.py` has the method.
"""

from perfd.accounting._kinds import SLOWDOWN
from perfd.accounting._state.slowdown import RunSlowdown
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding


def find(facts: RunFacts) -> list[Finding]:
    newest = max(facts.roster.current, key=lambda process: process.started_at)
    return describe(newest.attempt.slowdown)


def describe(slowdown: RunSlowdown) -> list[Finding]:
    if (drop := slowdown.detector.drop) is None:
        return []
    how, advice = "gradually", "growing memory, rising heat or a change in the batches"
    if drop.is_sudden:
        how, advice = "suddenly", "a slow rank, loader or network, or a change in the batches"
    when = "" if slowdown.noticed_at_step is None else f", before step {slowdown.noticed_at_step}"
    message = (
        f"The run has slowed {how}{when}: outside pauses it does {drop.ratio:.0%} of its "
        f"earlier {'FLOPs' if slowdown.counts_flops else 'tokens'} per second. Look for {advice}."
    )
    return [Finding(kind=SLOWDOWN.name, message=message)]
