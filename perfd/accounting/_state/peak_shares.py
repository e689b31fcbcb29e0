"""Breaks the peak FLOP/s since warm-up down by use, as sums that each process adds to."""

from dataclasses import replace
from typing import NamedTuple

from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._windows.window import WorkInterval, per_second
from perfd.accounting.views import Use
from perfd.protocol import TimeSpent

_ROUNDING = 1e-9


class PeakShares(NamedTuple):
    """FLOPs by use, scaled up to the whole run. A time counts as the FLOPs that it had room for."""

    capacity: float = 0
    model: float = 0
    padding: float = 0
    recompute: float = 0
    data: float = 0
    eval: float = 0
    checkpoint: float = 0
    other: float = 0
    stalled: float = 0
    untimed: float = 0  # processes that do not say where their time goes
    # For throughput without checkpoints. Time is averaged over an attempt's ranks.
    tokens: float = 0
    seconds: float = 0
    checkpoint_seconds: float = 0


def work_and_times(process: RankProcess) -> tuple[WorkInterval, TimeSpent]:
    """Return a process's work since warm-up, and the time that it is divided by."""
    # Like the overall rates, it stops at the last step, unless that was followed by a hang.
    if process.has_ended_well or (process.has_ended and not process.is_halted):
        span = process.window.latest
        return span, process.with_peers_pauses(lambda each: each.window.latest.time_spent)
    span, times = process.timed, process.with_peers_pauses(lambda each: each.times)
    if not process.is_halted:  # the step under way has not shown its work yet
        times = replace(times, data=min(times.data, span.data_seconds), undecided=0)
    return span, times


def peak_shares_of(
    process: RankProcess, to_world: float, span: WorkInterval, times: TimeSpent
) -> PeakShares:
    if process.times is None:
        return PeakShares(untimed=1)
    if not process.has_rate:
        return PeakShares()

    seconds = times.since_warmup
    scale = to_world / process.snapshot.shared_by
    peak = (process.peak_flops_per_second or 0) * to_world if span.flops_seconds else 0
    flops_scale = _to_whole(span, span.flops_seconds) * scale if peak else 0
    return PeakShares(
        capacity=peak * seconds,
        model=span.flops * flops_scale,
        padding=span.padding_flops * flops_scale,
        recompute=span.recompute_flops * flops_scale,
        data=peak * times.data,
        eval=peak * times.eval,
        checkpoint=peak * times.checkpoint,
        other=peak * times.other,
        stalled=peak * times.stalled,
        tokens=span.tokens * _to_whole(span, span.token_seconds) * scale,
        seconds=seconds / process.reporters,
        checkpoint_seconds=times.checkpoint / process.reporters,
    )


def _to_whole(span: WorkInterval, known_seconds: float) -> float:
    """Return the factor that treats intervals with unknown counts as being like the rest."""
    return span.seconds / known_seconds if known_seconds > _ROUNDING else 0


def shares(split: PeakShares) -> dict[Use, float] | None:
    """Return each use's share of the peak, or None if the work alone exceeds the peak."""
    if split.capacity <= 0:
        return None
    work: dict[Use, float] = {
        "model": split.model,
        "padding": split.padding,
        "recompute": split.recompute,
    }
    pauses: dict[Use, float] = {
        "eval": split.eval,
        "checkpoint": split.checkpoint,
        "other": split.other,
        "stalled": split.stalled,
    }
    room = split.capacity - sum(work.values())
    if room < -_ROUNDING * split.capacity:
        return None
    # The host's waits can overlap the device's work. A loader's do so most, and yield first.
    room, paused = max(room, 0), sum(pauses.values())
    if paused > room:
        pauses = {use: flops * room / paused for use, flops in pauses.items()}
    room = max(room - paused, 0)
    data = min(split.data, room)
    uses: dict[Use, float] = {**work, "data": data, **pauses, "unused": room - data}
    return {use: max(flops / split.capacity, 0) for use, flops in uses.items()}


def tokens_per_second_without_checkpoints(
    split: PeakShares, with_them: float | None
) -> float | None:
    if with_them is None or split.untimed:
        return None
    if split.checkpoint_seconds <= _ROUNDING:
        return with_them
    return max(per_second(split.tokens, split.seconds - split.checkpoint_seconds) or 0, with_them)
