"""Finds ranks that hold the others up in garbage collection, the optimizer or their own code.

A rank must spend 10% more of a step there than its peers, and 1.5 times as long for the same work.
Its peers must wait for it.

Named phases do not count. If one rank alone runs one, it shows as a loss or as a `bottleneck`.
"""

from perfd.accounting._causes import cause_of
from perfd.accounting._kinds import MOST_OF_A_KIND, SLOW_HOST
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._windows.step_stats import HOST_PHASES, StepSummary
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.findings._peers import peers_medians
from perfd.accounting.views import Finding

LEAST_FACTOR = 1.5
_WORDS = {
    "gc": ("in Python's garbage collection", cause_of("gc").advice),
    "optimizer": ("in the optimizer", "Check what else uses its node's CPUs and its GPU."),
    "rest": (
        "outside the model and the optimizer",
        "Look for work that only this rank does, such as logging, and check its node's CPUs.",
    ),
}


def find(facts: RunFacts) -> list[Finding]:
    summaries = {p: pair for p, pair in facts.comparison.summaries.items() if p in facts.phases}
    host = {process: _host_seconds(*pair) for process, pair in summaries.items()}
    waits = {process: pair[0].communication_seconds for process, pair in summaries.items()}
    shares = {p: sum(facts.phases[p].get(name, 0) for name in HOST_PHASES) for p in summaries}
    work, _ = facts.comparison.work
    peers_waits, peers_shares, slow = peers_medians(waits), peers_medians(shares), {}
    for process, peers in peers_medians(host).items():
        excess, step_seconds = host[process] - peers, summaries[process][0].step_seconds
        if (
            excess >= SLOW_HOST.threshold * step_seconds
            # A rank that is given more work needs more time for it. That is `imbalance`.
            and host[process] >= LEAST_FACTOR * peers * max(work.get(process, (1,))[0], 1)
            # When all ranks slow down, the latest snapshot shows more of it than the others do.
            and shares[process] - peers_shares[process] >= SLOW_HOST.threshold / 2
            # Or else it only waits for a peer, in a place where perfd sees no collective.
            and peers_waits[process] - waits[process] >= excess / 2
        ):
            slow[process] = min(excess / step_seconds, 1)
    worst_first = sorted(slow, key=slow.__getitem__, reverse=True)
    return [_finding(facts, each, slow[each]) for each in worst_first[:MOST_OF_A_KIND]]


def _host_seconds(recent: StepSummary, longer: StepSummary) -> float:
    """Return its time in a step, steadily or again and again. One long pause does not count."""
    is_recurring = recent.host_seconds >= longer.steady_host_seconds
    return max(recent.steady_host_seconds, longer.steady_host_seconds if is_recurring else 0)


def _finding(facts: RunFacts, process: RankProcess, share: float) -> Finding:
    cause = max(HOST_PHASES, key=lambda name: facts.excess(process, name))
    where, advice = _WORDS[cause]
    return Finding(
        kind=SLOW_HOST.name,
        rank=process.rank,
        message=f"{process.whereabouts} holds its peers up for {share:.0%} of each step, mostly "
        f"{where}. {advice}",
        cause=cause,
        step_time_ratio=share,
    )
