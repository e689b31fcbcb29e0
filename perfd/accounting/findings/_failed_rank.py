"""Finds the rank that failed first. `_evidence/crash.py` has the rules."""

from perfd.accounting._kinds import FAILED_RANK
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding


def find(facts: RunFacts) -> list[Finding]:
    verdict = facts.trouble.crash.verdict
    # Peers that time out in a hang are no second fault.
    if verdict is None or (verdict.rank is None and facts.trouble.hang.verdicts):
        return []
    return [Finding(kind=FAILED_RANK.name, **verdict._asdict())]
