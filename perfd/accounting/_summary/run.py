"""Builds a run's view. It withholds what cannot be trusted, and says why."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from perfd.accounting._incremental import Incremental
from perfd.accounting._kinds import KINDS
from perfd.accounting._pipelines import ideal_bubble_ratio
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._state.roster import Roster, roster_of
from perfd.accounting._state.run import Run, Since
from perfd.accounting._state.totals import Total
from perfd.accounting._summary.comparable import compared_ranks
from perfd.accounting._summary.evidence import evidence_fields
from perfd.accounting._summary.figures import Live, live_and_overall
from perfd.accounting._summary.goodput import Lifetime, lifetime_of
from perfd.accounting._summary.ranks import rank_views
from perfd.accounting._summary.rates import total_peak
from perfd.accounting._summary.reasons import NO_STATE, TOO_EARLY, Reason, Withheld
from perfd.accounting.findings import DetectorErrors, RunFacts, detect, one_for_each_fault
from perfd.accounting.views import RunView

_RANKS_PER_SLICE = 256
_DEGREES = ("tensor", "pipeline", "context", "expert")
_WITHHOLDING_KINDS = [kind for kind in KINDS.values() if kind.withholds_mfu]
_OTHER_KINDS = [kind for kind in KINDS.values() if not kind.withholds_mfu]
_LOGGED_ONLY = DetectorErrors()

Fields = dict[str, Any]  # some of a RunView's, by name


def build_run_view(
    run: Run,
    now: float,
    unix_offset: float,
    tag: Since = None,
    *,
    with_ranks: bool = True,
    errors: DetectorErrors = _LOGGED_ONLY,
) -> Incremental[RunView]:
    """Build the view in slices. Each figure is worked out within one slice."""
    roster, total = roster_of(run, now), run.total(now, tag)
    findings = detect(_WITHHOLDING_KINDS, RunFacts(roster, now), errors)
    withheld = Withheld.of(roster, findings)
    restarts = max(_restarts(roster, total), run.least_restarts)
    if withheld.everything:
        total, lifetime = Total(), Lifetime(why_absent=withheld.everything)
    else:
        lifetime = lifetime_of(roster, restarts)
    yield

    live, overall = live_and_overall(roster, total, withheld)
    fields = _devices(roster) | _progress(roster, live, withheld)
    fields |= _snapshots(roster, now, unix_offset) | _totals(roster, total, lifetime, withheld)
    if fields["trained_tokens"] is not None:
        overall = replace(overall, processed_tokens=round(total.sums.trained_tokens))
    yield from _summarize_steps(roster)

    facts = RunFacts(roster, now, (live.rates if roster.live else overall).mfu_ratio)
    findings += detect(() if withheld.everything else _OTHER_KINDS, facts, errors)
    findings = one_for_each_fault(findings, facts)
    fields |= evidence_fields(run, facts, findings, unix_offset, errors)
    compared, why_not_all = (
        (0, withheld.everything) if withheld.everything else compared_ranks(roster)
    )
    ranks = (yield from rank_views(run, roster.ranks, findings, now)) if with_ranks else ()
    return RunView(
        **vars(live.rates),
        **fields,
        **live.breakdown._asdict(),
        **_absent(live, lifetime, why_not_all),
        compared_ranks=compared,
        run=run.name,
        simulated=any(process.snapshot.simulated for process in run.unexpired(now)),
        labels=min(roster.representative, key=lambda each: each.rank).snapshot.labels or {},
        state=roster.state,
        provisional=run.is_provisional,
        start_time_seconds=min(each.started_at for each in roster.reporting_ranks) + unix_offset,
        peak_share_ratio=live.peak_share_ratio,
        restarts=restarts,
        redone_steps=run.redone_steps(tag, restarts),
        findings=tuple(findings),
        overall=overall,
        counters=copy.deepcopy(run.counters),
        ranks=ranks,
    )


def _devices(roster: Roster) -> Fields:
    """Describe the run's devices and their peak, and the part of them that reports here."""
    processes, live = roster.representative, roster.live
    world_devices, local_devices = processes[0].world_devices, sum(each.devices for each in live)
    peak = total_peak(processes)
    one_peak = peak and peak / sum(each.devices for each in processes)
    sources = [source for each in processes if (source := each.snapshot.flops_source)]
    place = next(filter(None, (each.snapshot.parallelism for each in processes)), None)
    return {
        "world_size": processes[0].snapshot.world_size,
        "parallelism": place and {name: getattr(place, name) for name in _DEGREES},
        "ideal_bubble_ratio": ideal_bubble_ratio(place),
        "world_devices": world_devices,
        "coverage_ratio": min(local_devices / world_devices, 1.0),
        "device": _common(each.device_peak.device or "unknown" for each in processes),
        "precision": _common(each.device_peak.precision or "unknown" for each in processes),
        "attention": _common(each.snapshot.attention or "" for each in processes),
        "flops_source": _common(sources) if sources else "",
        "peak_source": _common(p.device_peak.source for p in processes) if peak else "unknown",
        "peak_flops_per_second": one_peak * world_devices if one_peak and live else None,
        "device_peak_flops_per_second": one_peak,
        "local_ranks": len(roster.ranks),
        "local_devices": local_devices,
        "local_ended_devices": sum(
            p.devices for p in roster.reporting_ranks if p.has_ended_on_purpose
        ),
        "local_peak_flops_per_second": total_peak(live),
        "local_gpus": tuple(dict.fromkeys(uuid for p in live for uuid in p.device_peak.gpu_uuids)),
    }


def _snapshots(roster: Roster, now: float, unix_offset: float) -> Fields:
    """Say when the ranks last sent snapshots. The rules use it to see who stopped first."""
    processes = roster.reporting_ranks
    due = [p.last_seen + p.snapshot.interval_seconds for p in processes if not p.final_state]
    last_seen = max(process.last_seen for process in processes)
    reports = (p.reported_at + unix_offset for p in processes if p.has_reported)
    return {
        "complete": all(process.has_ended for process in processes),
        "last_step_time_seconds": max(reports, default=None),
        "last_seen_time_seconds": last_seen + unix_offset,
        "snapshot_age_seconds": max(now - last_seen, 0),
        "overdue_seconds": max(now - min(due), 0) if due else None,
    }


def _progress(roster: Roster, live: Live, withheld: Withheld) -> Fields:
    processes = roster.representative
    step = max((p.snapshot.step for p in processes if p.snapshot.step is not None), default=None)
    is_paused = roster.state == "paused" and not withheld.everything
    eta = _eta(step, processes, live.rates.step_seconds, is_paused=is_paused)
    return {"step": step, "eta_seconds": eta}


def _totals(roster: Roster, total: Total, lifetime: Lifetime, withheld: Withheld) -> Fields:
    has_dropped = any(process.snapshot.dropped_counts for process in roster.representative)
    snapshots = (process.snapshot for process in roster.representative)
    takes_none = any(each.total.samples or each.flops_source == "counted" for each in snapshots)
    is_unknown = withheld.everything or ((has_dropped or takes_none) and not total.trained_tokens)
    return {
        "trained_tokens": None if is_unknown else round(total.trained_tokens),
        "trained_flops": total.trained_flops,
        "trained_estimated": total.is_estimated or lifetime.why_absent == NO_STATE,
        "goodput_ratio": lifetime.goodput_ratio,
        "lifetime_seconds": lifetime.seconds,
    }


def _absent(live: Live, lifetime: Lifetime, not_compared: Reason | None) -> Fields:
    reasons = dict(live.absent)
    if not_compared:
        reasons["compared_ranks"] = not_compared
    if lifetime.goodput_ratio is None:
        reasons["goodput_ratio"] = lifetime.why_absent or TOO_EARLY
    return {
        "absent": {name: reason.text for name, reason in reasons.items()},
        "absent_codes": {name: reason.code for name, reason in reasons.items()},
    }


def _summarize_steps(roster: Roster) -> Incremental[None]:
    """Fill each rank's cache of step summaries in slices, since that is the slowest part."""
    for number, (process, _) in enumerate(roster.ranks):
        if not number % _RANKS_PER_SLICE:
            yield
        process.step_stats.summaries  # noqa: B018


def _common(values: Iterable[str]) -> str:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else "mixed"


def _restarts(roster: Roster, total: Total) -> int:
    is_starting_anew = not any(process.has_reported for process in roster.reporting_ranks)
    seen = total.attempts - 1 + is_starting_anew
    return max(seen, *(process.snapshot.restarts for process in roster.reporting_ranks))


def _eta(
    step: int | None, processes: list[RankProcess], step_seconds: float | None, *, is_paused: bool
) -> float | None:
    """Estimate the time left from the live step time, plus the run's mean pause for each step."""
    total_steps = processes[0].snapshot.total_steps
    if step is None or total_steps is None or step > total_steps:
        return None
    witness = max(processes, key=lambda process: (process.timed.paused_seconds, process.has_rate))
    live, whole = witness.window.span, witness.window.latest
    has_gaps = step_seconds is not None and (whole.paused_seconds or live.stalled_seconds)
    if live.steps >= 1 and (has_gaps or is_paused):
        step_seconds = live.working_seconds / live.steps + whole.paused_seconds / whole.steps
    return None if step_seconds is None else (total_steps - step) * step_seconds
