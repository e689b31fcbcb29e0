"""Merges several daemons' parts of a run, for `perfd top`.

- The first daemon's time limits apply.
- `slowdown` and `stage_slowdown` need a run's history, so they come from single daemons.
- The transfer comes from the latest 16 single steps, or from the daemon that has the least. So if
  pipeline stages report to different daemons, all get the least transfer of any stage.
- Once processes have expired, the overall rates are the estimate of the daemon that has known the
  run longest. So are the totals, unless saved states were loaded.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from perfd.accounting._incremental import run_to_end
from perfd.accounting._kinds import KINDS, SLOWDOWN
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._state.process import Limits, Outcome
from perfd.accounting._state.rank_evidence import RankEvidence
from perfd.accounting._state.roster import roster_of
from perfd.accounting._state.run import Run
from perfd.accounting._summary.evidence import CAUSE_KINDS, NOT_ALLOWED
from perfd.accounting._summary.ranks import with_findings
from perfd.accounting._summary.run import build_run_view
from perfd.accounting._windows.phase_times import PhaseTimes
from perfd.accounting._windows.step_stats import StepSummary
from perfd.accounting._windows.window import WorkInterval
from perfd.accounting.findings import RunFacts, one_for_each_fault
from perfd.accounting.views import Counters, RunView
from perfd.protocol import PeakSource, Snapshot

_IN_FLIGHT_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class DevicePeakExport:
    device: str | None
    precision: str | None
    peak_flops_per_second: float | None
    source: PeakSource
    problem: str | None
    uuids: tuple[str, ...]
    gpu_uuids: tuple[str, ...]
    gpu_indices: tuple[int, ...]
    throttled: frozenset[str]
    energy: tuple[tuple[str, float, float | None], ...]


@dataclass(frozen=True, kw_only=True)
class ProcessExport:
    """One process, as a daemon sends it to `perfd top`. The field names are the JSON keys."""

    snapshot: Snapshot
    rating: DevicePeakExport
    heard_seconds_ago: float
    first_heard_seconds_ago: float
    window: tuple[WorkInterval, WorkInterval]
    summaries: tuple[StepSummary, StepSummary] | None
    throttling: tuple[str | None, ...]
    energy: tuple[float, float, float]
    is_after_forgotten_ones: bool
    outcome: Outcome | None = None
    excused_seconds: float = 0  # of the time since its latest snapshot
    phases: PhaseTimes | None = None
    evidence: RankEvidence | None = None  # in Unix time, to order events on different nodes


def sources_of(run: Run, now: float, unix_offset: float | None = None) -> list[ProcessExport]:
    """Export what a run's view is made from. Without `unix_offset`, leave out the evidence."""
    processes = run.unexpired(now)
    has_forgotten_some = run.has_forgotten_some or len(processes) < len(run.processes)
    return [
        ProcessExport(
            snapshot=process.snapshot,
            rating=DevicePeakExport(
                **{
                    each.name: getattr(process.device_peak, each.name)
                    for each in fields(DevicePeakExport)
                }
            ),
            heard_seconds_ago=now - process.last_seen,
            first_heard_seconds_ago=now - process.first_seen,
            window=process.window.ends,
            summaries=process.step_stats.summaries,
            throttling=process.throttling.samples,
            energy=(process.joules, process.joules_with_tokens, process.tokens_with_energy),
            is_after_forgotten_ones=has_forgotten_some,
            outcome=process.outcome,
            excused_seconds=max(process.excused_until - process.last_seen, 0),
            phases=process.phases,
            evidence=None if unix_offset is None else _evidence(process, unix_offset),
        )
        for process in processes
    ]


def _evidence(process: RankProcess, unix_offset: float) -> RankEvidence:
    return replace(process.evidence, disconnected_at=process.disconnected_at).shifted(unix_offset)


def _restored(source: ProcessExport, limits: Limits, unix_time: float) -> RankProcess:
    snapshot = source.snapshot if source.evidence else replace(source.snapshot, gives_stacks=False)
    process = RankProcess(snapshot, source.rating, limits, -source.heard_seconds_ago)
    if source.evidence:
        process.evidence = source.evidence.shifted(-unix_time)
    process.first_seen = -source.first_heard_seconds_ago
    process.outcome = source.outcome
    process.excused_until = process.last_seen + source.excused_seconds
    process.phases = source.phases or process.phases
    process.window.restore(*source.window)
    process.step_stats.restore(source.summaries)
    process.throttling.restore(source.throttling)
    process.joules, process.joules_with_tokens, process.tokens_with_energy = source.energy
    return process


def merge_daemon_views(
    parts: Sequence[RunView], sources: Sequence[ProcessExport], limits: Limits, unix_time: float
) -> RunView:
    """Build the view that one daemon would have if all these processes reported to it."""
    limits = replace(limits, expire_after=math.inf)  # each daemon has applied its own
    latest = sorted(sources, key=lambda source: source.snapshot.sequence)
    once = {source.snapshot.client_id: source for source in latest}  # a daemon may have two URLs
    processes = [_restored(source, limits, unix_time) for source in once.values()]
    run = Run(parts[0].run, 0, limits)
    for process in sorted(processes, key=lambda process: process.started_at):
        run.admit(process)
    newest = [process for process in processes if process.started_in_attempt == run.attempt_number]
    began_at = min(process.started_at for process in newest)
    for process in sorted(processes, key=lambda process: process.last_seen):
        if process.last_seen > began_at + _IN_FLIGHT_SECONDS:  # an earlier attempt's may live on
            run.update(process)

    run.least_restarts = max(part.restarts for part in parts)
    kept_evidence = (part.evidence for part in parts if part.evidence and part.evidence.earlier)
    run.kept_evidence = max(kept_evidence, key=lambda e: (bool(e.ranks), e.time), default=None)
    view = _with_withheld_causes(run_to_end(build_run_view(run, 0.0, unix_time)), parts)
    if any(source.is_after_forgotten_ones for source in sources):
        view = _with_the_past(view, parts, all(p.snapshot.resumed for p in newest))
    current = [part for part in parts if part.local_devices] or parts
    kept = {(f.kind, f.rank): f for p in current for f in p.findings if KINDS[f.kind].needs_history}
    findings = [*view.findings, *kept.values()]
    if any(SLOWDOWN.name in finding.explains for part in current for finding in part.findings):
        findings = [finding for finding in findings if finding.kind != SLOWDOWN.name]
    findings = one_for_each_fault(findings, RunFacts(roster_of(run, 0.0), 0.0))
    own = {(rank.rank, rank.host): rank for part in current for rank in part.ranks}
    ranks = (
        replace(rank, stages=mine.stages, model_flops_total=mine.model_flops_total)
        if (mine := own.get((rank.rank, rank.host)))
        else rank
        for rank in view.ranks
    )
    redone = [part.redone_steps for part in parts if part.redone_steps is not None]
    return replace(
        view,
        unused_ratio=_with_the_least_transfer(view.unused_ratio, current),
        findings=tuple(findings),
        ranks=with_findings(tuple(ranks), findings),
        redone_steps=max(redone, default=None),
        counters=_summed([part.counters for part in parts]),
    )


def _with_withheld_causes(view: RunView, parts: Sequence[RunView]) -> RunView:
    """If a daemon withholds its evidence, only its own findings can say which rank is the cause."""
    withheld = next((p for p in parts if p.absent_codes.get("evidence") == NOT_ALLOWED), None)
    if withheld is None:
        return view
    causes = {(f.kind, f.rank): f for p in parts for f in p.findings if f.kind in CAUSE_KINDS}
    others = (each for each in view.findings if not (causes and each.kind in CAUSE_KINDS))
    stalls = (part.stall for part in parts if part.stall)
    return replace(
        view,
        findings=(*causes.values(), *others),
        stall=view.stall and max(stalls, key=lambda stall: len(stall.message), default=None),
        absent=view.absent | {"evidence": withheld.absent["evidence"]},
        absent_codes=view.absent_codes | {"evidence": NOT_ALLOWED},
    )


def _with_the_least_transfer(
    unused: dict[str, float] | None, parts: Sequence[RunView]
) -> dict[str, float] | None:
    """The merged transfer is that of the latest steps. Each daemon's own is an upper bound."""
    if not unused or "waiting" not in unused:
        return unused
    tables = (unused, *(part.unused_ratio or unused for part in parts))
    transfer = min(table.get("communication", 1) for table in tables)
    waiting = unused["waiting"] + unused["communication"] - transfer
    return unused | {"communication": transfer, "waiting": waiting}


def _with_the_past(view: RunView, parts: Sequence[RunView], has_states: bool) -> RunView:
    """Add the expired processes, which are only in each daemon's own totals. Use the fullest."""
    if view.trained_tokens is None:  # they are withheld
        return view
    fullest = max(parts, key=lambda part: part.overall.seconds)
    overall = replace(fullest.overall, energy_joules=None)  # which would be one node's
    if has_states and view.coverage_ratio == 1:  # those hold the past themselves
        return replace(view, overall=overall)
    return replace(
        view,
        overall=overall,
        trained_tokens=fullest.trained_tokens,
        trained_flops=fullest.trained_flops,
        trained_estimated=True,
    )


def _summed(parts: Sequence[Counters]) -> Counters:
    total = Counters()
    for part in parts:
        for name, amount in vars(part).items():
            if isinstance(amount, dict):
                sums = getattr(total, name)
                sums.update({key: sums.get(key, 0) + seconds for key, seconds in amount.items()})
            elif amount is not None:
                setattr(total, name, (getattr(total, name) or 0) + amount)
    return total
