"""Finds an MFU above 100%, which means that the counts or the peak are wrong.

The run still shows that MFU, but has no breakdown of the peak.
"""

from perfd.accounting._kinds import IMPLAUSIBLE_MFU
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding

_FIRST_BURST_SECONDS = 2.0  # in which a host that perfd cannot time by events may queue its steps


def find(facts: RunFacts) -> list[Finding]:
    mfu_ratio = facts.mfu_ratio
    if mfu_ratio is None or mfu_ratio <= IMPLAUSIBLE_MFU.threshold + 1e-9:
        return []
    live = facts.roster.live
    if live and all(process.timed.seconds < _FIRST_BURST_SECONDS for process in live):
        message = (
            f"So far, MFU is {mfu_ratio:.0%} of the peak. The host may have reported its first "
            "steps before the device ran them. If so, the rates fall with the next steps."
        )
        return [Finding(kind=IMPLAUSIBLE_MFU.name, message=message)]
    message = (
        f"MFU is {mfu_ratio:.0%} of the peak. Check that each report counts only the work since "
        "the previous call, or else pass cumulative=True. If N ranks share a batch, pass "
        'shared_by=N. If the counts are the whole job\'s, pass scope="job". Also check the '
        "devices, the precision and the peak."
    )
    return [Finding(kind=IMPLAUSIBLE_MFU.name, message=message)]
