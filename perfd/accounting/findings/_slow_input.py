"""Finds ranks, or whole runs, that wait for data.

A rank must wait twice as long as its peers, and for 10% more of the time. The finding has no rank
if most ranks wait for 10% of the time. A rank's few longest waits do not count.

- The time that a peer spends in frequent pauses is taken off a rank's waits. That can hide a small
  fault.
- A wait that the GPU works through still counts, unless the device's events show that work.
"""

from perfd.accounting._kinds import SLOW_INPUT
from perfd.accounting._state.data_waits import data_ratio
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.findings._peers import peers_medians
from perfd.accounting.views import Finding


def find(facts: RunFacts) -> list[Finding]:
    ratios = {each: data_ratio(each, pair) for each, pair in facts.comparison.summaries.items()}
    findings = [
        Finding(
            kind=SLOW_INPUT.name,
            rank=process.rank,
            message=f"{process.whereabouts} waits for data {ratios[process]:.0%} of the time, and "
            f"its peers {peers:.0%}. Check its shard, and its node's disk, network and CPUs.",
        )
        for process, peers in sorted(peers_medians(ratios).items(), key=lambda p: -ratios[p[0]])
        if ratios[process] >= 2 * peers and ratios[process] - peers >= SLOW_INPUT.threshold
    ]
    usual = sorted(ratios.values())[(len(ratios) - 1) // 2] if ratios else 0
    if usual >= SLOW_INPUT.threshold:
        is_whole = sum(process.devices for process in ratios) == next(iter(ratios)).world_devices
        who = "The run waits" if is_whole else "The ranks that report to this daemon wait"
        message = (
            f"{who} for data {usual:.0%} of the time. Add loader workers or prefetching, or "
            "prepare the data ahead of training."
        )
        findings.insert(0, Finding(kind=SLOW_INPUT.name, message=message))
    return findings
