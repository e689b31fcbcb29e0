"""Builds the views of a run's ranks."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from operator import attrgetter

from perfd.accounting._incremental import Incremental
from perfd.accounting._pipelines import medians_by_stage
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._state.data_waits import data_ratio
from perfd.accounting._state.run import Run
from perfd.accounting._summary.phases import in_order
from perfd.accounting._windows.phase_times import as_shown, ratios
from perfd.accounting.views import STATES, Finding, RankCounters, RankView, RecentSteps, RunState
from perfd.protocol import Memory

_MEMORY_KINDS = tuple(field.name for field in fields(Memory))
_SIZES_OF = attrgetter(*_MEMORY_KINDS)


def rank_views(
    run: Run, ranks: Sequence[tuple[RankProcess, RunState]], findings: Sequence[Finding], now: float
) -> Incremental[tuple[RankView, ...]]:
    recent = [_recent_steps(process, now) for process, _ in ranks]
    medians = medians_by_stage(
        (process.pipeline_stage, steps.compute_seconds_per_flop)
        for (process, _), steps in zip(ranks, recent, strict=True)
    )
    yield
    views = (
        _rank_view(run, process, state, steps, medians.get(process.pipeline_stage), now)
        for (process, state), steps in zip(ranks, recent, strict=True)
    )
    return with_findings(tuple(views), findings)


def with_findings(ranks: tuple[RankView, ...], findings: Sequence[Finding]) -> tuple[RankView, ...]:
    named = {finding.rank for finding in findings}
    return tuple(
        replace(view, findings=tuple(each.kind for each in findings if each.rank == view.rank))
        if view.rank in named
        else view
        for view in ranks
    )


def worst_first(ranks: Sequence[RankView]) -> tuple[RankView, ...]:
    """Sort ranks by their trouble.

    Small differences are ignored, so that a live list holds still.
    """

    def badness(rank: RankView) -> tuple[float, ...]:
        slowness = (rank.seconds_per_flop_to_median_ratio or 1) - 1
        cost = max(slowness, 0) + (rank.recent.data_ratio or 0)
        return (not rank.findings, STATES.index(rank.state), -math.floor(cost * 20), rank.rank)

    return tuple(sorted(ranks, key=badness))


def _rank_view(
    run: Run,
    process: RankProcess,
    state: RunState,
    recent: RecentSteps,
    median: float | None,
    now: float,
) -> RankView:
    speed = recent.compute_seconds_per_flop
    snapshot, is_live = process.snapshot, process.is_live(now)
    counters = run.rank_counters.get(process.rank) or RankCounters()
    is_ticking = process.has_reported and not process.final_state
    sizes = _SIZES_OF(snapshot.memory) if is_live and snapshot.memory else ()
    memory = zip(_MEMORY_KINDS, sizes, strict=False)
    by_phase = ratios(as_shown(process.phases.seconds))
    return RankView(
        rank=process.rank,
        pipeline_stage=process.pipeline_stage,
        state=state,
        host=snapshot.host,
        device=process.device_peak.device,
        uuids=process.device_peak.uuids,
        step=snapshot.step,
        last_step_age_seconds=process.idle_seconds + max(now - process.last_seen, 0)
        if is_ticking
        else None,
        model_flops_total=counters.model_flops,
        compute_seconds_total=counters.compute_seconds,
        data_seconds_total=counters.data_seconds,
        phase_ratio=by_phase and in_order(by_phase),
        phase_seconds_total=dict(counters.phase_seconds) or None,
        recent=recent,
        seconds_per_flop_to_median_ratio=speed and median and speed / median,
        memory_bytes={kind: size for kind, size in memory if size is not None},
        stages=process.stages.views(snapshot, is_live=is_live) if snapshot.stages else (),
        dropped_counts=snapshot.dropped_counts,
    )


def _recent_steps(process: RankProcess, now: float) -> RecentSteps:
    summaries = process.step_stats.summaries
    if summaries is None or process.is_halted or not process.is_live(now):
        return RecentSteps()
    recent, longer = summaries
    speed, work = recent.seconds_per_flop, longer.flops_per_step
    return RecentSteps(
        compute_seconds_per_flop=speed and math.exp(speed.mean),
        compute_ratio=recent.compute_ratio,
        data_ratio=data_ratio(process, summaries) if process.timed.data_seconds else None,
        step_flops=work and math.exp(work.mean),
        step_flops_error_ratio=work and math.sqrt(work.variance / work.blocks),
    )
