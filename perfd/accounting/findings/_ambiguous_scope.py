"""Finds runs in which it is unclear whose work the counts are.

That is so if only one of a node's ranks reports and `scope` is unset, if the ranks differ in
`scope` or `shared_by`, or if one of COUNT_VARIABLES is wrong. The run then has no rates, totals or
other findings, and its FLOPs counters do not rise.
"""

from perfd.accounting._kinds import AMBIGUOUS_SCOPE
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding


def find(facts: RunFacts) -> list[Finding]:
    """Return a finding, but only once the other ranks have had time to report."""
    for process in facts.roster.reporting_ranks:
        if process.has_reported and (variables := process.unreadable_count_variables):
            message = (
                f"The counts cannot be used, because the value of {' and '.join(variables)} is "
                "wrong. The trainer's log says why. Correct it, and start the run again."
            )
            return [Finding(kind=AMBIGUOUS_SCOPE.name, message=message)]
        if process.attempt.ranks_disagree:
            message = (
                "The ranks differ in scope or shared_by. Call init() with the same arguments on "
                'every rank. If shared_by is meant to differ, pass scope="rank" on all ranks.'
            )
            return [Finding(kind=AMBIGUOUS_SCOPE.name, message=message)]
        waited = facts.now - process.first_seen > 2 * process.snapshot.interval_seconds
        if process.is_ambiguous and (process.has_ended or (process.has_rate and waited)):
            message = (
                f"Of the {process.snapshot.local_world_size} ranks on its node, only rank "
                f"{process.rank} reports. perfd cannot tell whose work it counts. Use "
                'init(scope="rank") if it counts its own batch, or init(scope="job") if it counts '
                "the whole job's. Or report from every rank, after the same init() on each."
            )
            return [Finding(kind=AMBIGUOUS_SCOPE.name, message=message)]
    return []
