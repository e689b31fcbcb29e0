"""Totals and rates of a whole run, as sums to which each process adds its share."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from perfd.accounting.attempts import Member
from perfd.accounting.spans import per_second
from perfd.accounting.views import Rates


class Share(NamedTuple):
    """Work is scaled up to the world, and time is averaged over an attempt's ranks."""

    trained_tokens: float = 0
    trained_flops: float = 0
    # Numbers of processes:
    reporters: float = 0
    inexact: float = 0
    lacking_flops: float = 0  # for some of their tokens
    without_flops: float = 0  # for all of their time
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

    def negated(self) -> "Share":
        return Share(*(-value for value in self))


def add_up(shares: Iterable[Share]) -> Share:
    return Share(*map(math.fsum, zip(*shares, strict=True)))


def share_of(member: Member, *, is_lost: bool) -> Share:
    """A process `is_lost` if it is no longer heard: unless it has ended, it may have done more."""
    if not member.has_reported:
        return Share()
    if member.is_ambiguous:
        return Share(inexact=1)
    snapshot, span = member.snapshot, member.window.latest
    mean = 1 / member.reporters
    to_world = member.world_devices / (member.devices * member.reporters)
    scale = to_world / snapshot.shared_by
    # A hang that no report has closed counts. What follows the last step of a good run does not.
    hung = member.idle_seconds if member.is_halted and not member.has_ended_well else 0
    token_seconds = span.token_seconds + hung if span.token_seconds else 0
    flops_seconds = span.flops_seconds + hung if span.flops_seconds else 0
    peak = member.peak_flops_per_second
    rated_scale = 0 if peak is None else scale
    gave_only_tokens = snapshot.total.tokens > 0 and snapshot.total.flops == 0
    return Share(
        trained_tokens=snapshot.total.tokens * scale,
        trained_flops=snapshot.total.flops * scale,
        reporters=1,
        inexact=to_world != 1 or snapshot.dropped_counts > 0 or (is_lost and not member.has_ended),
        lacking_flops=snapshot.flops_incomplete or gave_only_tokens,
        without_flops=member.has_rate and not span.flops_seconds,
        seconds=(span.seconds + hung if span.seconds else 0) * mean,
        tokens=span.tokens * scale,
        padding_tokens=span.padding_tokens * scale,
        samples=span.samples * scale,
        token_seconds=token_seconds * mean,
        device_seconds=token_seconds * mean * member.world_devices,
        flops=span.flops * scale,
        flops_seconds=flops_seconds * mean,
        rated_flops=span.flops * rated_scale,
        rated_hardware_flops=(span.flops + span.padding_flops + span.recompute_flops) * rated_scale,
        capacity_flops=(peak or 0) * flops_seconds * to_world,
        steps=span.steps * mean,
        step_seconds=span.step_seconds * mean,
    )


def overall_rates(total: Share) -> Rates:
    tokens = per_second(total.tokens, total.token_seconds)
    flops = None if total.without_flops else per_second(total.flops, total.flops_seconds)
    rated = flops is not None and total.capacity_flops > 0
    positions = total.tokens + total.padding_tokens
    return Rates(
        mfu_ratio=total.rated_flops / total.capacity_flops if rated else None,
        hfu_ratio=total.rated_hardware_flops / total.capacity_flops if rated else None,
        tokens_per_second=tokens,
        tokens_per_second_per_device=per_second(total.tokens, total.device_seconds),
        samples_per_second=per_second(total.samples, total.token_seconds) or None,
        model_flops_per_second=flops,
        step_seconds=total.step_seconds / total.steps if total.steps > 1e-9 else None,
        padding_ratio=total.padding_tokens / positions if positions > 0 else None,
    )
