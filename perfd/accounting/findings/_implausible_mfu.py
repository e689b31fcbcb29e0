"""Finds an MFU above the peak, which means that the counts or the peak are wrong."""

from perfd.accounting._kinds import IMPLAUSIBLE_MFU
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding


def find(facts: RunFacts) -> list[Finding]:
    mfu_ratio = facts.mfu_ratio
    if mfu_ratio is None or mfu_ratio <= IMPLAUSIBLE_MFU.threshold + 1e-9:
        return []
    message = (
        f"MFU is {mfu_ratio:.0%} of the peak. Check that the counts are the work since the "
        "previous call (else cumulative=True), that ranks sharing a batch say shared_by=N, that "
        'the whole job\'s counts say scope="job", and that devices, precision and peak are right.'
    )
    return [Finding(kind=IMPLAUSIBLE_MFU.name, message=message)]
