"""Adds the evidence to a run's view, and takes it out again for a reader who may not see it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from perfd.accounting._evidence.words import Verdict
from perfd.accounting._kinds import FAILED_RANK, HUNG_RANK
from perfd.accounting._state.run import Run
from perfd.accounting.findings import DetectorErrors, RunFacts
from perfd.accounting.views import Finding, RunView

NOT_ALLOWED = "not_allowed"
CAUSE_KINDS = (FAILED_RANK.name, HUNG_RANK.name)


def evidence_fields(
    run: Run,
    facts: RunFacts,
    findings: Sequence[Finding],
    unix_offset: float,
    errors: DetectorErrors,
) -> dict[str, Any]:
    """Return a view's `evidence`, `stall` and `stacks`. An error here costs only those."""
    try:
        trouble = facts.trouble
        cause = next((_verdict(each) for each in findings if each.kind in CAUSE_KINDS), None)
        hung = [_verdict(each) for each in findings if each.kind == HUNG_RANK.name]
        return {
            "evidence": trouble.evidence(unix_offset, hung) or run.kept_evidence,
            "stall": trouble.stall(facts.roster, cause),
            "stacks": trouble.live_stacks(),
        }
    except Exception as error:
        errors.record(HUNG_RANK, error)
        return {}


def _verdict(finding: Finding) -> Verdict:
    return Verdict(finding.rank, finding.message, finding.plain_message or finding.message)


def without_evidence(view: RunView, why: str) -> RunView:
    """Return the view with no file name, function or exception in it, and with the reason."""
    if view.evidence or view.stacks:
        view = replace(
            view,
            absent=view.absent | {"evidence": f"The evidence is withheld: {why}."},
            absent_codes=view.absent_codes | {"evidence": NOT_ALLOWED},
        )
    return replace(
        view,
        evidence=None,
        stacks=None,
        stall=view.stall and replace(view.stall, message=view.stall.plain_message),
        findings=tuple(replace(f, message=f.plain_message or f.message) for f in view.findings),
    )
