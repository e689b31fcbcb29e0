"""Finds the stage of a pipeline that the other stages wait for.

A stage must work 1.15 times as long as the median of the others, and for 5% more of the step, after
at least 16 steps. Work is the time in the passes, in waits for data and on the host. `cause` is the
part with the most extra time. `step_time_ratio` is the share of a step that equal stages would
save.

All stages must report to this daemon. With a daemon on each node, only the rules and `perfd top`
can find it, so no node's record has it.
"""

import statistics

from perfd.accounting._evidence.words import rank_ranges
from perfd.accounting._kinds import SLOW_PIPELINE_STAGE
from perfd.accounting._pipelines import by_stage, ideal_bubble_sentence, level_of_peers
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._windows.step_stats import HOST_PHASES
from perfd.accounting.findings._bottleneck import has_enough_steps
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.findings._peers import as_factor
from perfd.accounting.views import Finding
from perfd.protocol import PASSES

# The parts of a stage's own work: their phases, and what to do if that part is the larger one.
_PARTS = {
    "passes": (
        PASSES,
        "Give this pipeline stage fewer layers. If the stages have equal work, check the clocks of "
        "this stage's GPUs.",
    ),
    "data": (("data",), "It waits for data. Add loader workers or prefetching."),
    "host": (
        HOST_PHASES,
        "Its extra time is outside the model. Look at its loss function, its optimizer and its "
        "logging.",
    ),
}


def find(facts: RunFacts) -> list[Finding]:
    stages = by_stage(facts.phases)
    if len(stages) < 2 or None in stages or not has_enough_steps(facts.phases):
        return []
    parallelism = next(iter(facts.phases)).snapshot.parallelism
    if parallelism is None or len(stages) < parallelism.pipeline:
        return []  # the slowest stage may report to another daemon

    work = {stage: _work(facts, ranks) for stage, ranks in stages.items()}
    busy = {stage: sum(parts.values()) for stage, parts in work.items()}
    slowest, usual = max(busy, key=busy.__getitem__), level_of_peers(list(busy.values()))
    least = max(SLOW_PIPELINE_STAGE.threshold * usual, usual + SLOW_PIPELINE_STAGE.min_cost)
    if not 0 < usual < least <= busy[slowest]:
        return []
    cause = max(
        _PARTS, key=lambda p: work[slowest][p] - level_of_peers([w[p] for w in work.values()])
    )
    bubble = statistics.fmean(shares.get("bubble", 0) for shares in facts.phases.values())
    return [
        Finding(
            kind=SLOW_PIPELINE_STAGE.name,
            message=f"Pipeline stage {slowest} ({_where(stages[slowest])}) holds the pipeline up: "
            f"it works {as_factor(busy[slowest] / usual)} as long as the other stages. The "
            f"measured bubble is {bubble:.0%} of the step time. "
            f"{ideal_bubble_sentence(parallelism)}{_PARTS[cause][1]}",
            cause=cause,
            step_time_ratio=busy[slowest] - statistics.fmean(busy.values()),
        )
    ]


def _work(facts: RunFacts, ranks: list[RankProcess]) -> dict[str, float]:
    """Return a stage's shares of the step by part. One slow rank of several does not count."""
    tables = [
        {part: sum(shares.get(name, 0) for name in names) for part, (names, _) in _PARTS.items()}
        for shares in map(facts.phases.__getitem__, ranks)
    ]
    totals = [sum(table.values()) for table in tables]
    return tables[totals.index(level_of_peers(totals))]


def _where(ranks: list[RankProcess]) -> str:
    hosts = {each.snapshot.host for each in ranks}
    numbers = rank_ranges(sorted(each.rank for each in ranks))
    host = hosts.pop() if len(hosts) == 1 else ""
    return f"rank{'s' * (len(ranks) > 1)} {numbers}{f' on {host}' * bool(host)}"
