"""Finds what is wrong with a run or its numbers.

A new finding is a row in `accounting/_kinds.py`, a file here with a `find` function, and a line
in DETECTORS.
"""

import logging
from collections.abc import Callable, Iterable

from perfd._compat import forward
from perfd.accounting import _kinds
from perfd.accounting._kinds import KINDS, MOST_OF_A_KIND, Kind
from perfd.accounting.findings import (
    _ambiguous_scope,
    _bottleneck,
    _duplicate_rank,
    _failed_rank,
    _hung_rank,
    _imbalance,
    _implausible_mfu,
    _slow_device,
    _slow_host,
    _slow_input,
    _slow_pipeline_stage,
    _slowdown,
    _stage_slowdown,
    _throttled,
    _unknown_peak,
)
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.findings._folding import one_for_each_fault
from perfd.accounting.views import Finding

__all__ = ["DetectorErrors", "RunFacts", "detect", "one_for_each_fault"]

DETECTORS: dict[Kind, Callable[[RunFacts], list[Finding]]] = {
    _kinds.DUPLICATE_RANK: _duplicate_rank.find,
    _kinds.AMBIGUOUS_SCOPE: _ambiguous_scope.find,
    _kinds.UNKNOWN_PEAK: _unknown_peak.find,
    _kinds.IMPLAUSIBLE_MFU: _implausible_mfu.find,
    _kinds.FAILED_RANK: _failed_rank.find,
    _kinds.HUNG_RANK: _hung_rank.find,
    _kinds.SLOW_DEVICE: _slow_device.find,
    _kinds.SLOW_HOST: _slow_host.find,
    _kinds.SLOW_INPUT: _slow_input.find,
    _kinds.IMBALANCE: _imbalance.find,
    _kinds.SLOW_PIPELINE_STAGE: _slow_pipeline_stage.find,
    _kinds.THROTTLED: _throttled.find,
    _kinds.BOTTLENECK: _bottleneck.find,
    _kinds.SLOWDOWN: _slowdown.find,
    _kinds.STAGE_SLOWDOWN: _stage_slowdown.find,
}

_logger = logging.getLogger("perfd.accounting")


class DetectorErrors:
    """Counts the errors of each detector, and logs the first one."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(KINDS, 0)

    def record(self, kind: Kind, error: Exception) -> None:
        if not self.counts[kind.name]:
            _logger.error(
                "the finding %s is missing because of a bug in perfd", kind.name, exc_info=error
            )
        self.counts[kind.name] += 1


def detect(kinds: Iterable[Kind], facts: RunFacts, errors: DetectorErrors) -> list[Finding]:
    """Run the detectors of these kinds. An error in one costs only its own findings."""
    findings = []
    for kind in kinds:
        try:
            findings += DETECTORS[kind](facts)[:MOST_OF_A_KIND]
        except Exception as error:
            errors.record(kind, error)
    return findings


forward(__name__)
