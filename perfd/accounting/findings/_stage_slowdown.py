"""Finds preparation stages, such as tokenizing, that have slowed down.

The stage's rate must have halved. `_windows/changepoint.py` has the method.
"""

from perfd.accounting._kinds import STAGE_SLOWDOWN
from perfd.accounting._windows.stages import StageDrop
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding


def find(facts: RunFacts) -> list[Finding]:
    """Return one finding for each rank, since the metric has no label for the stage."""
    findings = []
    for process in facts.roster.current:
        if drops := list(process.stages.drops(process.snapshot)):
            message = " ".join(f"{process.whereabouts} {describe(each)}" for each in drops)
            findings.append(Finding(kind=STAGE_SLOWDOWN.name, rank=process.rank, message=message))
    return findings


def describe(stage: StageDrop) -> str:
    """Return the finding's sentence for one stage, without its subject."""
    name, drop, first, now = stage
    memory, advice = "", "Check the disk, and whether the items have become larger."
    if first and now:
        memory = f", while its memory stayed at about {_size(now)}"
        if now > 1.1 * first:
            memory = f", while its memory grew from {_size(first)} to {_size(now)}"
            advice = "Look for a list or a cache that grows, and for swapping."
    return (
        f"has slowed {'suddenly' if drop.is_sudden else 'gradually'} in the preparation stage "
        f'"{name}", from {_figure(drop.earlier)} to {_figure(drop.now)} items/s{memory}. {advice}'
    )


def _figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
