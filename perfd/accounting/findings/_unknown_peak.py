"""Finds devices whose peak is not known."""

from perfd.accounting._kinds import UNKNOWN_PEAK
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding


def find(facts: RunFacts) -> list[Finding]:
    problems = {p.device_peak.problem for p in facts.roster.current if p.has_reported}
    if not (known := sorted(filter(None, problems))):
        return []
    return [Finding(kind=UNKNOWN_PEAK.name, message=" ".join(known[:3]))]
