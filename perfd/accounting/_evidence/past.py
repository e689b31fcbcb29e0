"""Keeps the evidence of attempts that are over, and of the latest runs that have expired."""

import logging
from collections import OrderedDict
from collections.abc import Iterable

from perfd.accounting._evidence.trouble import Trouble, to_keep
from perfd.accounting._evidence_views import Evidence
from perfd.accounting._state.run import Run

MOST_EXPIRED_RUNS = 16

_logger = logging.getLogger("perfd.accounting")


class PastEvidence:
    def __init__(self, unix_offset: float) -> None:
        self._unix_offset = unix_offset
        self._expired: OrderedDict[str, Evidence] = OrderedDict()  # by run, the oldest first

    def end_attempt(self, run: Run, number: int, now: float) -> None:
        run.kept_evidence = self._after(run, number, now)

    def expire(self, run: Run, now: float) -> None:
        """Take the evidence of a run whose processes are about to be removed."""
        if evidence := self._after(run, run.attempt_number, now):
            self._expired.pop(run.name, None)
            self._expired[run.name] = evidence
            if len(self._expired) > MOST_EXPIRED_RUNS:
                self._expired.popitem(last=False)

    def of_expired(self, not_yet_removed: Iterable[Run], now: float) -> dict[str, Evidence]:
        found = ((run.name, self._after(run, run.attempt_number, now)) for run in not_yet_removed)
        by_run = {**self._expired, **{name: evidence for name, evidence in found if evidence}}
        return dict(sorted(by_run.items(), key=lambda each: each[1].time)[-MOST_EXPIRED_RUNS:])

    def _after(self, run: Run, number: int, now: float) -> Evidence | None:
        try:
            evidence = Trouble.of_ended(run.in_attempt(number), now).evidence(self._unix_offset)
        except Exception:  # the snapshot that has led here must still count
            _logger.exception(
                "the evidence of the run %r is lost because of a bug in perfd", run.name
            )
            evidence = None
        return to_keep(run.kept_evidence, evidence)
