"""Compares each rank with the median of its peers: the other ranks of its pipeline stage.

Step time cannot show a slow rank, because collectives make it equal on all ranks. So the detectors
compare time per FLOP, waits for data and work per step.

A difference in time per FLOP or in work must also be at least five standard errors. So varying
batches delay a finding, and do not cause one.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from perfd.accounting._kinds import IMBALANCE
from perfd.accounting._pipelines import split_by_stage
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._windows.step_stats import Level, StepSummary

Verdicts = dict[RankProcess, tuple[float, bool]]  # a ratio to its peers, and whether that is clear


def peers_medians(values: dict[RankProcess, float]) -> dict[RankProcess, float]:
    """Return, for each process, the lower median of its peers' values."""
    medians: dict[RankProcess, float] = {}
    for stage in split_by_stage(values):
        if len(stage) > 1:
            ordered, middle = sorted(stage.values()), (len(stage) - 2) // 2
            medians |= {p: ordered[middle + (v <= ordered[middle])] for p, v in stage.items()}
    return medians


def _ratios(levels: dict[RankProcess, Level]) -> Verdicts:
    """Divide each rank's level by its peers', and say whether chance could explain the ratio."""
    medians = peers_medians({process: level.mean for process, level in levels.items()})
    freedom = sum(level.blocks - 1 for level in levels.values())
    pooled = sum(level.variance * (level.blocks - 1) for level in levels.values()) / max(freedom, 1)
    ratios = {}
    for process, median in medians.items():
        level = levels[process]
        variance = max(level.variance, pooled) + pooled / len(medians) * 2
        # Student's t at about one in a million: every rank is looked at anew every few seconds.
        errors = 5 + 30 / freedom
        excess = min(level.mean - median, 100)
        ratios[process] = (math.exp(excess), excess > errors * math.sqrt(variance / level.blocks))
    return ratios


class Comparison:
    """Compares the ranks, both over their latest window and over all their blocks."""

    def __init__(self, processes: Sequence[RankProcess]) -> None:
        self.summaries = {
            p: pair for p in processes if (pair := p.step_stats.summaries) is not None
        }

    @cached_property
    def work(self) -> tuple[Verdicts, str]:
        """The ranks' work in a step, and its unit: FLOPs, or tokens if there are no FLOPs."""
        if flops := self.above(lambda summary: summary.flops_per_step, IMBALANCE.threshold):
            return flops, "FLOPs"
        return self.above(lambda summary: summary.positions_per_step, IMBALANCE.threshold), "tokens"

    def above(self, measure: Callable[[StepSummary], Level | None], threshold: float) -> Verdicts:
        """Return each rank's ratio to its peers, and whether it is clearly above `threshold`."""
        levels = (
            {p: level for p, s in self.summaries.items() if (level := measure(s[scale]))}
            for scale in (0, 1)
        )
        recent, longer = (
            {p: ratio for stage in split_by_stage(each) for p, ratio in _ratios(stage).items()}
            for each in levels
        )
        verdicts = {}
        for process, (ratio, is_sure) in recent.items():
            long_ratio, is_sure_in_the_long_run = longer.get(process, (1, False))
            if is_sure or ratio < threshold or not is_sure_in_the_long_run:
                verdicts[process] = (ratio, is_sure and ratio >= threshold)
            else:
                verdicts[process] = (long_ratio, long_ratio >= threshold)
        return verdicts


def as_factor(ratio: float) -> str:
    return f"{ratio:.2f} x" if ratio < 2 else f"{ratio:.1f} x"
