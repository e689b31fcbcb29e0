"""Leaves out the findings that another one explains, so that one fault gives one finding.

- `slow_device` explains `throttled` on its rank, and `failed_rank` explains `hung_rank` on its
  rank.
- `slow_pipeline_stage` explains a `bottleneck` in the bubble.
- A slow rank, stage or loader explains `slowdown`. So does a bottleneck that has grown.
"""

from dataclasses import replace

from perfd.accounting import _kinds
from perfd.accounting._windows.phase_times import ratios
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding

_SLOW_RANKS = (
    *(_kinds.SLOW_DEVICE.name, _kinds.SLOW_HOST.name, _kinds.SLOW_INPUT.name),
    *(_kinds.IMBALANCE.name, _kinds.SLOW_PIPELINE_STAGE.name, _kinds.THROTTLED.name),
)
_GROWTH_RATIO = 0.03  # of the step time


def one_for_each_fault(findings: list[Finding], facts: RunFacts) -> list[Finding]:
    """Return the findings, of which some now name others in `explains`."""
    findings = _without_the_bubble_of_a_slow_stage(_without_hangs_of_the_failed(findings))
    throttled = {each.rank for each in findings if each.kind == _kinds.THROTTLED.name}
    slow = {each.rank for each in findings if each.kind == _kinds.SLOW_DEVICE.name}
    kept = [
        _explaining(each, _kinds.THROTTLED)
        if each.kind == _kinds.SLOW_DEVICE.name and each.rank in throttled
        else each
        for each in findings
        if each.kind != _kinds.THROTTLED.name or each.rank not in slow
    ]
    slowdown = next((each for each in kept if each.kind == _kinds.SLOWDOWN.name), None)
    cause = next((each for each in kept if slowdown and _may_slow_a_run(each, facts)), None)
    if slowdown is None or cause is None:
        return kept
    # The cause may be older than the slowdown, so the slowdown's evidence stays.
    evidence = slowdown.message.partition(" Look for ")[0]
    both = replace(_explaining(cause, _kinds.SLOWDOWN), message=f"{cause.message} {evidence}")
    return [both if each is cause else each for each in kept if each is not slowdown]


def _without_hangs_of_the_failed(findings: list[Finding]) -> list[Finding]:
    """A rank that has failed also holds its peers up."""
    ranks = {
        kind: {each.rank for each in findings if each.kind == kind.name}
        for kind in (_kinds.FAILED_RANK, _kinds.HUNG_RANK)
    }
    both = set.intersection(*ranks.values()) - {None}
    return [
        _explaining(each, _kinds.HUNG_RANK)
        if each.kind == _kinds.FAILED_RANK.name and each.rank in both
        else each
        for each in findings
        if each.kind != _kinds.HUNG_RANK.name or each.rank not in both
    ]


def _without_the_bubble_of_a_slow_stage(findings: list[Finding]) -> list[Finding]:
    stage = next((f for f in findings if f.kind == _kinds.SLOW_PIPELINE_STAGE.name), None)
    bubble = next((f for f in findings if f.cause == "bubble"), None)
    if stage is None or bubble is None:
        return findings
    both = _explaining(stage, _kinds.BOTTLENECK)
    return [both if each is stage else each for each in findings if each is not bubble]


def _explaining(finding: Finding, kind: _kinds.Kind) -> Finding:
    return replace(finding, explains=(*finding.explains, kind.name))


def _may_slow_a_run(finding: Finding, facts: RunFacts) -> bool:
    """A bottleneck does so only if its phase takes more of a step than it used to."""
    if finding.kind != _kinds.BOTTLENECK.name:
        return finding.kind in _SLOW_RANKS
    phase = {"waiting": "communication", "kernels": "backward"}.get(finding.cause or "")
    name = phase or finding.cause or ""
    return any(
        recent.get(name, 0) - (ratios(process.phases.seconds) or {}).get(name, 0) >= _GROWTH_RATIO
        for process, recent in facts.phases.items()
    )
