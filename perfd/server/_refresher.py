"""Keeps the figures that trainers get in their replies fresh, from a background task."""

import asyncio
from collections.abc import Callable

from perfd.accounting import Ledger
from perfd.accounting._incremental import Incremental
from perfd.protocol import Snapshot
from perfd.server._scheduler import CooperativeScheduler

_TOO_OLD_AFTER_PERIODS = 1.5


class Refresher:
    """Rebuilds a run's view at most once in a period, however many snapshots arrive."""

    def __init__(
        self, ledger: Ledger, scheduler: CooperativeScheduler, clock: Callable[[], float]
    ) -> None:
        self._ledger = ledger
        self._scheduler = scheduler
        self._clock = clock
        self._under_way: dict[str, asyncio.Task[None]] = {}  # by run

    async def after(self, snapshot: Snapshot) -> None:
        """Start a refresh if one is due. Wait for it only if the last view is too old to send."""
        name, latest = snapshot.run, self._ledger.latest(snapshot.run)
        age = self._clock() - latest.refreshed_at
        period = _period_seconds(snapshot, latest.processes - 1)
        if age < period:
            return
        if name not in self._under_way:
            self._under_way[name] = self._scheduler.start(self._refresh(name))
        if age >= _TOO_OLD_AFTER_PERIODS * period:
            await asyncio.shield(self._under_way[name])

    def _refresh(self, name: str) -> Incremental[None]:
        try:
            yield from self._ledger.refresh(name, self._clock())
        finally:
            del self._under_way[name]


def _period_seconds(snapshot: Snapshot, other_processes: int) -> float:
    """Return how long a view may be reused for the reply to this snapshot.

    A view costs time in proportion to the run's size, so a large run's is rebuilt more rarely.
    The reply to a run's only process always includes the snapshot that it answers.
    """
    by_size = max(min(0.004 * other_processes, 5), 0.0012 * other_processes)
    # A process's first and last replies must not describe an earlier attempt or moment.
    is_routine = other_processes > 0 and snapshot.status == "running" and snapshot.sequence > 1
    is_routine &= snapshot.stacks is None and snapshot.failure is None  # evidence must not wait
    return max(by_size, 0.9 * min(snapshot.interval_seconds, 2) if is_routine else 0)
