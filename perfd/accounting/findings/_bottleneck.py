"""Finds the one avoidable cause that takes the most of a run's recent step time.

The cause must take 20% of that time, after at least 16 steps. `_windows/phase_times.py` says what
is recent. Waits for data have their own finding, `slow_input`. The time that counts is:

- `optimizer`, `rest`: that of the median rank.
- `gc`: the same, and the waiting that collections on changing ranks cause.
- `communication`: the transfer.
- `waiting`: the wait for a rank that changes from step to step.
- `padding`: its share of the passes.
- `kernels`: if the passes run below 20% of the peak, their time beyond what they need at 40%.
- `compile`, a named phase: that of the rank with the most. It is named if it has twice any other's.
- `bubble`: the mean over the ranks.
"""

import statistics
from collections.abc import Iterable

from perfd.accounting._causes import (
    GOOD_KERNELS_RATIO,
    WAITING_ADVICE,
    cause_of,
    slow_kernel_seconds,
)
from perfd.accounting._kinds import BOTTLENECK
from perfd.accounting._pipelines import (
    by_stage,
    ideal_bubble_ratio,
    ideal_bubble_sentence,
    split_by_stage,
)
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding
from perfd.protocol import PASSES, PHASES

_FEWEST_STEPS = 16  # so that one slow step is no bottleneck
_FAR_ABOVE_IDEAL_RATIO = 0.1  # of the step time. More micro-batches would not help much then
_NOTABLE_PAUSE_RATIO = 0.05  # of the step time
_MOVING_RATIO = 0.7  # of the mean wait. If every rank waits this long, no rank is at fault

Shares = dict[RankProcess, dict[str, float]]


def find(facts: RunFacts) -> list[Finding]:
    ranks = facts.phases
    if not ranks or not has_enough_steps(ranks):
        return []
    shares = _of_the_usual_rank(ranks) | _of_the_slowest_rank(ranks) | _in_the_passes(ranks)
    first = next(iter(ranks))
    shares |= _waits(ranks)
    if waiting := shares.get("waiting"):  # each rank's collection stops all of them
        for_gc = waiting * first.peers.waits.share_of("gc")
        shares |= {"gc": shares["gc"] + for_gc, "waiting": waiting - for_gc}
    cause = max(shares, key=shares.__getitem__, default="")
    if not BOTTLENECK.threshold <= shares.get(cause, 0) < 1:
        return []

    share, (subject, advice) = shares[cause], cause_of(cause)
    owner = _only_rank_in(cause, ranks)
    where = f" on rank {owner.rank}" if owner else ""
    if cause == "waiting":
        advice = WAITING_ADVICE[first.peers.waits.main_delay]
    elif cause == "communication" and len(ranks) < first.snapshot.world_size:
        advice += " A slower rank that reports to another daemon would look the same."
    elif cause == "bubble":
        advice = _bubble_advice(ranks, share, advice)
    gain = _gain(ranks, cause, share) if facts.mfu_ratio is not None else ""
    return [
        Finding(
            kind=BOTTLENECK.name,
            rank=owner.rank if owner else None,
            message=f"{subject}{where} takes {share:.0%} of the recent step time. {gain}{advice}",
            cause=cause,
            step_time_ratio=share,
        )
    ]


def has_enough_steps(ranks: Iterable[RankProcess]) -> bool:
    return all(
        each.phases.work.steps >= _FEWEST_STEPS and each.step_stats.summaries is not None
        for each in ranks
    )


def _bubble_advice(ranks: Shares, share: float, advice: str) -> str:
    parallelism = next(iter(ranks)).snapshot.parallelism
    ideal = ideal_bubble_ratio(parallelism)
    if parallelism and ideal is not None and share > ideal + _FAR_ABOVE_IDEAL_RATIO:
        advice = (
            "Check the links between the pipeline stages, and whether the micro-batches differ in "
            "size."
        )
        if len(by_stage(ranks)) < parallelism.pipeline:
            advice = (
                "Another pipeline stage may be slower. Pass the daemons of all nodes to `perfd "
                "top`."
            )
    return ideal_bubble_sentence(parallelism) + advice


def _column(ranks: Shares, name: str) -> list[float]:
    return [shares.get(name, 0) for shares in ranks.values()]


def _of_the_usual_rank(ranks: Shares) -> dict[str, float]:
    """What only a few ranks spend in these is `slow_host`. Without passes, the rest is training."""
    has_passes = all(shares.keys() & PASSES for shares in ranks.values())
    names = ("optimizer", "gc", *["rest"] * has_passes)
    usual = {name: statistics.median_low(_column(ranks, name)) for name in names}
    return usual | {"bubble": statistics.fmean(_column(ranks, "bubble"))}


def _long_phases(ranks: Shares) -> set[str]:
    return {"compile"} | {name for shares in ranks.values() for name in shares.keys() - PHASES}


def _of_the_slowest_rank(ranks: Shares) -> dict[str, float]:
    """One rank may run these alone, while the others wait."""
    return {name: max(_column(ranks, name)) for name in sorted(_long_phases(ranks))}


def _only_rank_in(cause: str, ranks: Shares) -> RankProcess | None:
    if len(ranks) < 2 or cause not in _long_phases(ranks):
        return None
    *_, second, first = sorted(ranks, key=lambda process: ranks[process].get(cause, 0))
    return first if ranks[first][cause] > 2 * ranks[second].get(cause, 0) else None


def _in_the_passes(ranks: Shares) -> dict[str, float]:
    kernels, padding = [], []
    for process, shares in ranks.items():
        work, peak = process.phases.recent_work, process.peak_flops_per_second
        if not work.has_all_flops:
            return {}
        flops = work.flops + work.padding_flops + work.recompute_flops
        passes = sum(shares.get(name, 0) for name in PASSES)
        needed = flops / process.snapshot.shared_by / _capacity([process]) if peak else 0
        kernels.append(slow_kernel_seconds(passes, needed))
        padding.append(passes * work.padding_flops / flops)
    return {"kernels": statistics.median_low(kernels), "padding": statistics.fmean(padding)}


def _waits(ranks: Shares) -> dict[str, float]:
    """Return the mean over the pipeline's stages, each of which has its own collectives."""
    stages = [_waits_in_a_stage(stage) for stage in split_by_stage(ranks)]
    names = ("communication", "waiting") if any(stages) else ()
    return {name: statistics.fmean(stage.get(name, 0) for stage in stages) for name in names}


def _waits_in_a_stage(ranks: Shares) -> dict[str, float]:
    """Return the transfer, and the waiting that moves between the ranks.

    A rank that is always the last waits only for the transfer. It has a finding of its own.
    """
    least = min(ranks, key=lambda process: ranks[process].get("communication", 0))
    transfer_seconds = least.peers.waits.recent_transfer_seconds
    if transfer_seconds is None:
        return {}
    times, waited = least.phases, ranks[least].get("communication", 0)
    transfer = min(
        transfer_seconds * times.recent_waited_steps / sum(times.recent.values()), waited
    )
    waiting = statistics.fmean(_column(ranks, "communication")) - transfer
    moves = waited - transfer >= _MOVING_RATIO * waiting
    return {"communication": transfer, "waiting": waiting if moves else waited - transfer}


def _capacity(processes: Iterable[RankProcess]) -> float:
    return sum((p.peak_flops_per_second or 0) * sum(p.phases.recent.values()) for p in processes)


def _gain(ranks: Shares, cause: str, share: float) -> str:
    """Return the sentence on the MFU, which is that of the same steps as the share."""
    capacity = _capacity(ranks)
    if not (capacity and all(process.phases.recent_work.has_all_flops for process in ranks)):
        return ""
    mfu = sum(p.phases.recent_work.flops / p.snapshot.shared_by for p in ranks) / capacity
    if mfu >= 1 - share:
        return ""
    fixed = (
        f"With kernels at {GOOD_KERNELS_RATIO:.0%} of the peak"
        if cause == "kernels"
        else "Without it"
    )
    which = "MFU outside pauses and stalls" if any(map(_has_paused, ranks)) else "MFU"
    return f"{fixed}, {which} would rise from {_percent(mfu)} to {_percent(mfu / (1 - share))}. "


def _has_paused(process: RankProcess) -> bool:
    """Return whether pauses and stalls put the run's MFU clearly below that of its steps."""
    spent = process.snapshot.spent
    if spent is None:
        return False
    return spent.paused + spent.stalled > _NOTABLE_PAUSE_RATIO * (spent.step + spent.data)


def _percent(ratio: float) -> str:
    return f"{ratio:.0%}" if ratio >= 0.1 else f"{100 * ratio:.2g}%"
