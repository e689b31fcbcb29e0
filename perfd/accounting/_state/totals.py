"""Adds up a whole run's totals and rates, as sums that each process adds its share to."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._state.peak_shares import PeakShares, peak_shares_of, work_and_times
from perfd.accounting._state.phase_sums import PhaseSums, add_phase_sums, phase_sums_of
from perfd.accounting._windows.window import per_second
from perfd.accounting.views import Rates


class Sums(NamedTuple):
    """Sums over processes.

    Work is scaled up to the whole run, and time is a mean over the ranks.
    """

    trained_tokens: float = 0
    trained_flops: float = 0
    # Of the GPUs that this daemon reads, and so not scaled:
    joules: float = 0
    joules_with_tokens: float = 0
    tokens_with_energy: float = 0
    # Numbers of processes:
    reporters: float = 0
    inexact: float = 0
    lacking_flops: float = 0  # for some of their tokens
    without_flops: float = 0  # for all of their time
    merged_attempts: float = 0  # that have reported, beyond one
    # Since warm-up:
    seconds: float = 0
    tokens: float = 0
    padding_tokens: float = 0
    samples: float = 0
    token_seconds: float = 0
    device_seconds: float = 0
    flops: float = 0
    flops_seconds: float = 0
    rated_flops: float = 0
    rated_hardware_flops: float = 0
    capacity_flops: float = 0
    steps: float = 0
    step_seconds: float = 0


class Carried(NamedTuple):
    """Sums of the whole-run totals, as estimated by each process that has loaded a state."""

    processes: float = 0
    coverage: float = 0  # their share of the run's devices
    tokens: float = 0
    flops: float = 0
    inexact: float = 0
    lacking_flops: float = 0


class Share(NamedTuple):
    sums: Sums = Sums()
    split: PeakShares = PeakShares()
    carried: Carried = Carried()
    phases: PhaseSums = PhaseSums()

    def negated(self) -> "Share":
        sums, split, carried = ([-value for value in part] for part in self[:3])
        return Share(Sums(*sums), PeakShares(*split), Carried(*carried), self.phases.negated())


def add_up(shares: Iterable[Share]) -> Share:
    sums, splits, carried, phases = zip(Share(), *shares, strict=True)
    return Share(
        Sums(*_columns(sums)),
        PeakShares(*_columns(splits)),
        Carried(*_columns(carried)),
        add_phase_sums(phases),
    )


def as_one(earlier: Share, later: Share) -> Share:
    """Merge two attempts in a row, so that `total_of` gives the same result."""
    both, carried = add_up((earlier, later)), later.carried
    are_two = earlier.sums.reporters > 0 and later.sums.reporters > 0
    if earlier.carried.processes and not carried.processes:
        carried, since = earlier.carried, later.sums
        carried = carried._replace(
            tokens=carried.tokens + since.trained_tokens * carried.processes,
            flops=carried.flops + since.trained_flops * carried.processes,
            inexact=carried.inexact + since.reporters,
            lacking_flops=carried.lacking_flops + since.lacking_flops,
        )
    sums = both.sums._replace(
        inexact=both.sums.inexact + are_two, merged_attempts=both.sums.merged_attempts + are_two
    )
    return Share(sums, both.split, carried, both.phases)


def _columns(rows: Iterable[tuple[float, ...]]) -> Iterable[float]:
    return map(math.fsum, zip(*rows, strict=True))


class Total(NamedTuple):
    sums: Sums = Sums()
    split: PeakShares = PeakShares()
    latest_split: PeakShares = PeakShares()  # of the newest attempt that has reported
    phases: PhaseSums = PhaseSums()
    latest_phases: PhaseSums = PhaseSums()
    trained_tokens: float = 0
    trained_flops: float | None = None
    is_estimated: bool = False
    attempts: int = 0  # that have reported


def total_of(attempts: Sequence[Share], ranks: int) -> Total:
    """Add up the attempts, oldest first. `ranks` is the number that reported in the newest."""
    whole, reported = add_up(attempts), [each for each in attempts if each.sums.reporters > 0]
    # A state holds all that was kept of the attempts before the one that loaded it.
    last = max((n for n, each in enumerate(attempts) if each.carried.processes), default=None)
    added = attempts if last is None else attempts[last + 1 :]
    sums = add_up(added).sums
    tokens, flops, lacks_flops = sums.trained_tokens, sums.trained_flops, sums.lacking_flops > 0
    # After a restart, or with two processes in one rank, steps may have been done twice.
    is_estimated = sums.inexact > 0 or sums.reporters > ranks > 0
    parts = sum(each.sums.reporters > 0 for each in added)
    if last is not None:
        carried = attempts[last].carried
        tokens += carried.tokens / carried.processes
        flops += carried.flops / carried.processes
        lacks_flops |= carried.lacking_flops > 0
        is_estimated |= carried.inexact > 0 or not math.isclose(carried.coverage, 1)
        parts += 1
    return Total(
        sums=whole.sums,
        split=whole.split,
        latest_split=reported[-1].split if reported else PeakShares(),
        phases=whole.phases,
        latest_phases=reported[-1].phases if reported else PhaseSums(),
        trained_tokens=tokens,
        trained_flops=None if lacks_flops else flops or None,
        is_estimated=is_estimated or parts > 1,
        attempts=count_attempts(attempts),
    )


def count_attempts(attempts: Sequence[Share]) -> int:
    """Count the attempts in which a rank has reported."""
    return sum((each.sums.reporters > 0) + round(each.sums.merged_attempts) for each in attempts)


def share_of(process: RankProcess, *, is_lost: bool) -> Share:
    """Return a process's part of the totals. One that `is_lost` may have done more than it sent."""
    is_inexact = process.snapshot.dropped_counts > 0 or (is_lost and not process.has_ended)
    if not process.has_reported:  # its state reports for the run until a rank has reported
        return (
            Share() if process.attempt.reporters else Share(carried=_carried(process, is_inexact))
        )
    if process.is_ambiguous:
        return Share(Sums(inexact=1))
    to_world = process.world_devices / (process.devices * process.reporters)
    span, times = work_and_times(process)
    return Share(
        _sums(process, to_world, is_inexact),
        peak_shares_of(process, to_world, span, times),
        _carried(process, is_inexact),
        phase_sums_of(process, times),
    )


def _carried(process: RankProcess, is_inexact: bool) -> Carried:
    resumed = process.snapshot.resumed
    if resumed is None or not (resumed.tokens or process.has_reported):
        return Carried()
    coverage = process.devices / process.world_devices
    scale = process.world_devices / (process.devices * process.snapshot.shared_by)
    return Carried(
        processes=1,
        coverage=coverage,
        tokens=resumed.tokens * scale,
        flops=(resumed.flops or 0) * scale,
        inexact=is_inexact or resumed.estimated,
        lacking_flops=resumed.flops is None,
    )


def _sums(process: RankProcess, to_world: float, is_inexact: bool) -> Sums:
    snapshot, span = process.snapshot, process.window.latest
    mean = 1 / process.reporters
    scale = to_world / snapshot.shared_by
    # A hang that no report has closed counts. What follows the last step of a good run does not.
    hung = process.idle_seconds if process.is_halted and not process.has_ended_well else 0
    token_seconds = span.token_seconds + hung if span.token_seconds else 0
    flops_seconds = span.flops_seconds + hung if span.flops_seconds else 0
    peak = process.peak_flops_per_second
    rated_scale = 0 if peak is None else scale
    own_devices = snapshot.devices / process.devices  # of those that it reports for
    gave_only_tokens = snapshot.total.tokens > 0 and snapshot.total.flops == 0
    return Sums(
        trained_tokens=snapshot.total.tokens * scale,
        trained_flops=snapshot.total.flops * scale,
        joules=process.joules,
        joules_with_tokens=process.joules_with_tokens,
        tokens_with_energy=process.tokens_with_energy * own_devices / snapshot.shared_by,
        reporters=1,
        inexact=to_world != 1 or is_inexact,
        lacking_flops=snapshot.flops_incomplete or gave_only_tokens,
        without_flops=process.has_rate and not span.flops_seconds,
        seconds=(span.seconds + hung if span.seconds else 0) * mean,
        tokens=span.tokens * scale,
        padding_tokens=span.padding_tokens * scale,
        samples=span.samples * scale,
        token_seconds=token_seconds * mean,
        device_seconds=token_seconds * mean * process.world_devices,
        flops=span.flops * scale,
        flops_seconds=flops_seconds * mean,
        rated_flops=span.flops * rated_scale,
        rated_hardware_flops=(span.flops + span.padding_flops + span.recompute_flops) * rated_scale,
        capacity_flops=(peak or 0) * flops_seconds * to_world,
        steps=span.steps * mean,
        step_seconds=span.step_seconds * mean,
    )


def overall_rates(total: Sums) -> Rates:
    tokens = per_second(total.tokens, total.token_seconds)
    flops = None if total.without_flops else per_second(total.flops, total.flops_seconds)
    rated = flops is not None and total.capacity_flops > 0
    positions = total.tokens + total.padding_tokens
    return Rates(
        mfu_ratio=total.rated_flops / total.capacity_flops if rated else None,
        hfu_ratio=total.rated_hardware_flops / total.capacity_flops if rated else None,
        tokens_per_second=tokens,
        tokens_per_second_per_device=per_second(total.tokens, total.device_seconds),
        samples_per_second=per_second(total.samples, total.token_seconds or total.seconds) or None,
        model_flops_per_second=flops,
        step_seconds=total.step_seconds / total.steps if total.steps > 1e-9 else None,
        padding_ratio=total.padding_tokens / positions if positions > 0 else None,
    )
