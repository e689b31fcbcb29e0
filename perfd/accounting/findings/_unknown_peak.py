"""Finds devices whose peak is not known.

A device has no peak for the run's precision, or one of PEAK_VARIABLES is wrong. The run then has no
MFU, and that rank adds nothing to the run's FLOPs and capacity counters.
"""

from perfd.accounting._kinds import UNKNOWN_PEAK
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding


def find(facts: RunFacts) -> list[Finding]:
    problems = {p.device_peak.problem for p in facts.roster.current if p.has_reported}
    if not (known := sorted(filter(None, problems))):
        return []
    return [Finding(kind=UNKNOWN_PEAK.name, message=" ".join(known[:3]))]
