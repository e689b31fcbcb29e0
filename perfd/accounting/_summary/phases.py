"""Works out a run's step time by phase, its unused peak by cause, and its largest losses."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from perfd.accounting._causes import WAITING_ADVICE, cause_of, slow_kernel_seconds
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._state.phase_sums import PhaseSums
from perfd.accounting._summary.reasons import (
    ALL_IS_UPDATE,
    NO_COMMON_STEP,
    NO_PHASES,
    PHASES_OFF,
    SOME_PHASES,
    TOO_EARLY,
    UPDATE_ABOVE_PEAK,
    Reason,
)
from perfd.accounting._windows.phase_times import ratios
from perfd.accounting.views import Loss, Use
from perfd.protocol import PASSES, PHASES

LEAST_LOSS_RATIO, _MOST_LOSSES = 0.01, 8
_NO_HOLDUPS = {*PASSES, "communication", "bubble"}
_SOME = 0.5  # of a process. Counts are floats, and are subtracted too


class Breakdown(NamedTuple):
    phase_ratio: dict[str, float] | None = None
    unused_ratio: dict[str, float] | None = None
    update_mfu_ratio: float | None = None


class Holdups(NamedTuple):
    """Shares of the step by which the slowest rank exceeds the mean. Its peers wait so long."""

    by_phase: dict[str, float]
    outside_update_ratio: float


def holdups_of(processes: Iterable[RankProcess]) -> Holdups:
    columns: defaultdict[str, list[float]] = defaultdict(list)
    outside = []
    for process in processes:
        sent, seconds = process.snapshot.phases, process.phases.seconds
        if sent and (whole := sum(seconds.values())) > 0:
            outside.append(sent.outside_update_seconds / whole)
            for name in seconds.keys() - _NO_HOLDUPS:
                columns[name].append(seconds[name] / whole)

    def excess(shares: list[float]) -> float:
        return max(shares) - sum(shares) / len(outside) if shares else 0

    return Holdups({name: excess(shares) for name, shares in columns.items()}, excess(outside))


def breakdown(
    sums: PhaseSums,
    holdups: Holdups,
    peak_shares: dict[Use, float] | None,
    absent: dict[str, Reason],
    withheld: Reason | None,
) -> Breakdown:
    """Return the figures. For each one that is unknown, put the reason into `absent`."""
    counts, by_phase = sums.counts, ratios(sums.phases)
    why_not = withheld or (_why_no_phases(sums) if by_phase else TOO_EARLY)
    if why_not or by_phase is None:
        absent["phase_ratio"] = absent["unused_ratio"] = why_not or TOO_EARLY
        return Breakdown()
    phase_ratio = in_order(by_phase)
    if peak_shares is None:
        absent["unused_ratio"] = absent["peak_share_ratio"]
        return Breakdown(phase_ratio)

    update_mfu = None
    if counts.outside_update_seconds > 0:
        step_seconds = sum(sums.phases.values())
        waited = min(holdups.outside_update_ratio * step_seconds, sums.causes.get("waiting", 0))
        in_updates = step_seconds - counts.outside_update_seconds - waited
        needed = peak_shares["model"] * _all_seconds(sums)
        if needed < in_updates:
            update_mfu = needed / in_updates
        else:
            absent["update_mfu_ratio"] = UPDATE_ABOVE_PEAK
    elif by_phase.keys() - PHASES:
        absent["update_mfu_ratio"] = ALL_IS_UPDATE
    if counts.unsplit > _SOME:
        absent["unused_ratio"] = NO_COMMON_STEP
        return Breakdown(phase_ratio, None, update_mfu)
    return Breakdown(phase_ratio, _unused(sums, peak_shares), update_mfu)


def in_order(by_phase: dict[str, float]) -> dict[str, float]:
    """Sort phases or causes as a step runs them. The named ones come just before the rest."""
    order = ("kernels", *PHASES[:5], "waiting", *PHASES[5:-1])
    known = {name: by_phase[name] for name in order if name in by_phase}
    others = sorted(by_phase.keys() - known, key=lambda name: (name == "rest", name))
    return known | {name: by_phase[name] for name in others}


def _why_no_phases(sums: PhaseSums) -> Reason | None:
    counts = sums.counts
    if counts.turned_off > _SOME:
        return PHASES_OFF
    if counts.timed < _SOME:
        return NO_PHASES
    return SOME_PHASES if min(counts.with_passes, counts.without_passes) > _SOME else None


def _all_seconds(sums: PhaseSums) -> float:
    return sums.counts.pass_seconds + sum(sums.causes.values()) + sum(sums.uses.values())


def _needed_seconds(sums: PhaseSums, peak_shares: dict[Use, float]) -> float:
    """Return the time that all the FLOPs would take at the peak."""
    work = peak_shares["model"] + peak_shares["padding"] + peak_shares["recompute"]
    return work * _all_seconds(sums)


def _unused(sums: PhaseSums, peak_shares: dict[Use, float]) -> dict[str, float]:
    causes, passes = dict(sums.causes), sums.counts.pass_seconds
    needed = _needed_seconds(sums, peak_shares)
    if passes > 0:
        causes["kernels"] = max(passes - needed, 0)
    # FLOPs that do not fit into the passes ran in no phase. What is left of them, all causes share.
    causes["rest"] = max(causes.get("rest", 0) - max(needed - passes, 0), 0)
    shares = ratios(causes) or {"rest": 1.0}
    return in_order({name: share * peak_shares["unused"] for name, share in shares.items()})


def losses(
    sums: PhaseSums, holdups: Holdups, peak_shares: dict[Use, float] | None, main_delay: str
) -> tuple[Loss, ...]:
    """Return the avoidable losses, the largest first. `main_delay` is why ranks wait for others."""
    whole, passes = _all_seconds(sums), sums.counts.pass_seconds
    lost = {**sums.uses, **{n: s + sums.uses.get(n, 0) for n, s in sums.causes.items()}}
    for name, share in sorted(holdups.by_phase.items(), key=lambda each: -each[1]):
        if name in lost and "waiting" in lost:  # without this phase, the wait for it would go too
            moved = min(share * sum(sums.phases.values()), lost["waiting"])
            lost[name], lost["waiting"] = lost[name] + moved, lost["waiting"] - moved
    if passes <= 0:  # the rest is the training itself
        lost.pop("rest", None)
    if sums.counts.unsplit > _SOME:
        lost.pop("communication", None)
    if peak_shares and (needed := _needed_seconds(sums, peak_shares)) > 0:
        lost["kernels"] = slow_kernel_seconds(passes, needed)
        lost["padding"] = passes * peak_shares["padding"] * whole / needed
    found = [
        Loss(
            cause=name,
            time_ratio=seconds / whole,
            mfu_ratio=min(peak_shares["model"] / (1 - seconds / whole), 1) if peak_shares else None,
            advice=WAITING_ADVICE[main_delay] if name == "waiting" else cause_of(name).advice,
        )
        for name, seconds in sorted(lost.items(), key=lambda each: -each[1])
        if 0 < LEAST_LOSS_RATIO * whole <= seconds < whole
    ]
    return tuple(found[:_MOST_LOSSES])
