"""Finds ranks that get more work in each step than their peers.

A rank must get 1.15 times its peers' FLOPs, beyond what a higher peak explains. The FLOPs include
padding and recomputation. Without FLOPs, it compares tokens.
"""

from perfd.accounting._kinds import IMBALANCE
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.findings._peers import as_factor, peers_medians
from perfd.accounting.views import Finding


def find(facts: RunFacts) -> list[Finding]:
    work, unit = facts.comparison.work
    peaks = {process: process.peak_flops_per_second or 0 for process in work}
    peers_peaks = peers_medians(peaks)
    overloaded = []
    for process, (ratio, is_clear) in sorted(work.items(), key=lambda each: -each[1][0]):
        # A faster device may have been given more on purpose.
        allowance = peaks[process] / peers_peaks[process] if peers_peaks[process] else 1
        if is_clear and ratio >= IMBALANCE.threshold * allowance:
            overloaded.append(_finding(process, ratio, unit))
    return overloaded


def _finding(process: RankProcess, ratio: float, unit: str) -> Finding:
    return Finding(
        kind=IMBALANCE.name,
        rank=process.rank,
        message=f"{process.whereabouts} is given {as_factor(ratio)} the {unit} of its peers "
        "in a step, and they wait for it. Shuffle across shards, or balance the batches by length.",
    )
