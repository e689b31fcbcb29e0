"""Finds two live processes that claim the same rank.

The run then has no rates, totals or other findings, and its counters hold both jobs' work. The
finding clears when one process ends. It comes back when both have ended.
"""

from perfd.accounting._kinds import DUPLICATE_RANK
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding


def find(facts: RunFacts) -> list[Finding]:
    def describe(process: RankProcess) -> str:
        snapshot = process.snapshot
        return f"rank {snapshot.rank} of {snapshot.world_size} on {snapshot.host or 'some host'}"

    return [
        Finding(
            kind=DUPLICATE_RANK.name,
            rank=rival.rank,
            message=f"Two jobs report under this name: {describe(holder)} and {describe(rival)} "
            "are different processes, alive at the same time. Give each job its own name with "
            "init(run=...) or PERFD_RUN.",
        )
        for holder, rival in facts.roster.clashes
    ]
