"""Puts a run's view together, withholding what cannot be trusted and saying why."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from perfd.accounting import findings
from perfd.accounting.attempts import Member
from perfd.accounting.history import Share, overall_rates
from perfd.accounting.rates import live_rates, total_peak
from perfd.accounting.roster import roster_of
from perfd.accounting.run import Run
from perfd.accounting.views import Overall, RankView, Rates, RunView, State

_TOO_EARLY = "No whole step has been reported after warm-up."
_NO_FLOPS = "report() is given no valid flops, on one rank or more."
_NO_TOKENS = "report() is given no valid tokens."
_OTHER_RANKS = "Only one of the node's ranks has been heard so far."


def view_of(run: Run, now: float, unix_offset: float, tag: str | None = None) -> RunView:
    roster, total = roster_of(run, now), run.total(now, tag)
    speakers, live = roster.speakers, roster.live
    # They describe the run: the living if there are any, and of those the ones that reported.
    present = [m for m in live or speakers if m.has_reported] or live or speakers
    world_devices = present[0].world_devices
    local_devices = sum(member.devices for member in live)
    peak = total_peak(present)
    device_peak = peak and peak / sum(member.devices for member in present)

    doubts = findings.duplicate_ranks(roster) + findings.ambiguous_scope(roster, now)
    unrated = findings.unknown_peak(roster)
    withheld = doubts[0].message if doubts else None
    if withheld is None and any(member.is_ambiguous for member in speakers):
        withheld = _OTHER_RANKS
    no_peak = unrated[0].message if unrated else None

    if withheld:
        total = Share()
    rates = _unless(no_peak, live_rates([] if withheld else live, world_devices))
    overall = _unless(no_peak, overall_rates(total))
    gone = None if live else f"No rank is live: the run's state is {roster.state}."
    early = None if any(member.has_rate for member in live) else _TOO_EARLY
    never_timed = None if overall.tokens_per_second or total.seconds > 1 else _TOO_EARLY
    none_counted = not total.trained_tokens and any(m.snapshot.dropped_counts for m in present)

    step = max((m.snapshot.step for m in present if m.snapshot.step is not None), default=None)
    return RunView(
        **vars(rates),
        run=run.name,
        simulated=any(member.snapshot.simulated for member in run.members.values()),
        state=roster.state,
        step=step,
        eta_seconds=_eta(step, present[0].snapshot.total_steps, rates.step_seconds),
        start_time_seconds=min(member.started_at for member in speakers) + unix_offset,
        world_devices=world_devices,
        coverage_ratio=min(local_devices / world_devices, 1.0),
        device=_common(member.rating.device or "unknown" for member in present),
        precision=_common(member.rating.precision or "unknown" for member in present),
        attention=_common(member.snapshot.attention or "" for member in present),
        peak_source=_common(m.rating.source for m in present) if peak else "unknown",
        peak_flops_per_second=device_peak * world_devices if device_peak and live else None,
        device_peak_flops_per_second=device_peak,
        trained_tokens=None if withheld or none_counted else round(total.trained_tokens),
        trained_flops=None if total.lacking_flops else total.trained_flops or None,
        trained_estimated=total.inexact > 0,
        findings=(
            *doubts,
            *unrated,
            *findings.implausible_mfu((rates if live else overall).mfu_ratio),
        ),
        absent=_reasons(rates, withheld or gone or early, no_peak),
        overall=Overall(
            **vars(overall),
            seconds=total.seconds,
            absent=_reasons(overall, withheld or never_timed, no_peak),
        ),
        local_devices=local_devices,
        local_ended_devices=sum(m.devices for m in speakers if m.has_ended_well),
        local_peak_flops_per_second=total_peak(live),
        counters=replace(run.counters),
        ranks=tuple(_rank_view(run, member, state, now) for member, state in roster.ranks),
    )


def _unless(no_peak: str | None, rates: Rates) -> Rates:
    return replace(rates, mfu_ratio=None, hfu_ratio=None) if no_peak else rates


def _reasons(rates: Rates, no_rates: str | None, no_peak: str | None) -> dict[str, str]:
    reasons = {}
    if rates.mfu_ratio is None:
        no_flops = _NO_FLOPS if rates.model_flops_per_second is None else None
        reasons["mfu_ratio"] = no_rates or no_flops or no_peak or _TOO_EARLY
    if rates.tokens_per_second is None:
        reasons["tokens_per_second"] = no_rates or _NO_TOKENS
    return reasons


def _common(values: Iterable[str]) -> Any:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else "mixed"


def _eta(step: int | None, total_steps: int | None, step_seconds: float | None) -> float | None:
    if step is None or total_steps is None or step_seconds is None or step > total_steps:
        return None
    return (total_steps - step) * step_seconds


def _rank_view(run: Run, member: Member, state: State, now: float) -> RankView:
    snapshot = member.snapshot
    is_ticking = member.has_reported and not member.has_ended
    return RankView(
        rank=member.rank,
        state=state,
        host=snapshot.host,
        device=member.rating.device,
        uuids=member.rating.uuids,
        step=snapshot.step,
        last_step_age_seconds=member.idle_seconds + now - member.heard_at if is_ticking else None,
        model_flops_total=run.rank_flops.get(member.rank, 0.0),
        dropped_counts=snapshot.dropped_counts,
    )
