"""Finds ranks whose GPU is slowed by heat, its power brake or its hardware.

That must be so at 30% of the rank's snapshots in --window, and at three or more.
"""

from perfd.accounting._kinds import THROTTLED
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding


def find(facts: RunFacts) -> list[Finding]:
    return [
        Finding(
            kind=THROTTLED.name,
            rank=process.rank,
            message=f"{process.whereabouts} is {words} in {process.throttling.share:.0%} of the "
            "latest readings. Check its cooling and power, or move the run off this node.",
        )
        for process in facts.roster.current
        if (words := process.throttling.words)
    ]
