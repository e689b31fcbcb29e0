"""Finds ranks that take more time for each FLOP than their peers.

A rank must take 1.15 times its peers' time per FLOP, and be busy for 2% more of the step. That time
is in the forward and backward passes without their waits, or else in compute(). The FLOPs include
padding and recomputation.

If that time holds a collective that perfd does not see, the fast ranks wait in it. The slow device
is then not found.
"""

from perfd.accounting._kinds import MOST_OF_A_KIND, SLOW_DEVICE
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._state.data_waits import pause_ratio
from perfd.accounting._windows.step_stats import StepSummary
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.findings._peers import as_factor, peers_medians
from perfd.accounting.views import Finding
from perfd.protocol import PASSES

_MOSTLY = 0.85


def find(facts: RunFacts) -> list[Finding]:
    ranks = facts.comparison
    speeds = ranks.above(lambda summary: summary.seconds_per_flop, SLOW_DEVICE.threshold)
    work, _ = ranks.work
    busy = {process: _busy_ratio(ranks.summaries[process]) for process in speeds}
    peers_busy = peers_medians(busy)
    slow = {
        process: ratio
        for process, (ratio, is_clear) in speeds.items()
        if is_clear
        # Longer sequences cost somewhat more per FLOP, and so do short ones.
        and ratio**2 >= work.get(process, (1,))[0]
        # A collective that perfd cannot see makes a rank look slow while it waits for a peer.
        and busy[process] - peers_busy[process] >= SLOW_DEVICE.min_cost
    }
    worst_first = sorted(slow, key=slow.__getitem__, reverse=True)
    return [_finding(facts, each, slow[each]) for each in worst_first[:MOST_OF_A_KIND]]


def _busy_ratio(summaries: tuple[StepSummary, StepSummary]) -> float:
    """Return the share of its time that a rank spends on anything its peers may wait for."""
    recent, paused = summaries[0], pause_ratio(summaries)
    host = recent.host_seconds / recent.step_seconds if recent.host_seconds else 0
    return paused + (1 - paused) * ((recent.compute_ratio or 0) + recent.data_ratio + host)


def _slow_pass(facts: RunFacts, process: RankProcess) -> str | None:
    """Return "forward" or "backward", if nearly all of the rank's extra time is in that pass."""
    excess = {name: max(facts.excess(process, name), 0) for name in PASSES}
    return next((name for name in PASSES if excess[name] > _MOSTLY * sum(excess.values())), None)


def _finding(facts: RunFacts, process: RankProcess, ratio: float) -> Finding:
    slow_pass = _slow_pass(facts, process)
    throttling = process.throttling.words
    advice = "Check its clocks, its power limit and what else runs on it, or replace the node."
    if throttling:
        advice = "Check its cooling and power, or move the run off this node."
    elif process.snapshot.shared_by > 1 and process.snapshot.parallelism is None:
        advice += " If the ranks are pipeline stages, this stage may just have more work."
    return Finding(
        kind=SLOW_DEVICE.name,
        rank=process.rank,
        message=f"{process.whereabouts} computes {as_factor(ratio)} slower than its peers"
        f"{f' and is {throttling}' if throttling else ''}. "
        f"{f'The extra time is in its {slow_pass} pass. ' if slow_pass else ''}{advice}",
        cause=slow_pass,
    )
