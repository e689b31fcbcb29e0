"""Keeps a journal of each run that reports to the daemon, and saves its record if asked to.

All of it runs on the event loop's thread. Only the writer has a thread of its own.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from perfd._records import Json
from perfd._records.folder import Writer
from perfd._records.journal import Header, Journal
from perfd._records.report import brief_of
from perfd._records.summary import ENDED
from perfd.accounting import Ledger
from perfd.accounting._incremental import Incremental, run_to_end
from perfd.accounting._state.run import Run
from perfd.accounting.views import RunView
from perfd.protocol import Snapshot
from perfd.server._past_runs import PastRuns
from perfd.server._scheduler import CooperativeScheduler
from perfd.server.replies import as_plain

_logger = logging.getLogger("perfd.server")

_PERIOD_SECONDS = 2.0
_LONGEST_PERIOD_SECONDS = 7.0  # for a run that has lived for a while
_SECONDS_PER_PROCESS = 0.004  # a view costs time, so a large daemon looks at its runs less often


@dataclass
class _Launch:
    key: tuple[int, int]  # the run's serial, and the launch's first attempt
    journal: Journal
    header: Header
    first_look_at: float
    due_at: float = 0
    is_kept: bool = False  # a process that perfd has only attached to may never train
    last_change: object = None  # what the latest look has seen of a run that is over


class Recorder:
    def __init__(
        self,
        ledger: Ledger,
        scheduler: CooperativeScheduler,
        clock: Callable[[], float],
        expire_after: float,
        writer: Writer | None,
    ) -> None:
        self.past = PastRuns()
        self._ledger = ledger
        self._scheduler = scheduler
        self._clock = clock
        self._expire_after = expire_after
        self._writer = writer
        self._launches: dict[str, _Launch] = {}  # by run
        self._under_way: set[str] = set()
        self._has_failed = False

    async def run(self, also: Callable[[], None]) -> None:
        """Look at the runs until this task is cancelled. Call `also` each time."""
        while True:
            processes = sum(len(run.processes) for run in self._ledger.runs.values())
            period = max(_PERIOD_SECONDS, _SECONDS_PER_PROCESS * processes)
            await asyncio.sleep(min(period, max(self._expire_after / 3, 0.1)))
            await self._scheduler.start(self.look_at_all())
            also()

    def after(self, snapshot: Snapshot) -> None:
        """Look at once at a launch's start and end, because the next launch may follow at once."""
        if run := self._ledger.runs.get(snapshot.run):
            launch = self._launches.get(run.name)
            has_ended = snapshot.status != "running" and run.has_ended_on_purpose
            if launch is None or launch.key != _key(run) or has_ended:
                self.look_soon(run.name)

    def look_soon(self, name: str) -> None:
        if name not in self._under_way:
            self._under_way.add(name)
            self._scheduler.start(self._look_safely(name))

    def look_at_all(self) -> Incremental[None]:
        for name in {*self._launches, *self._ledger.runs}:
            if name not in self._under_way:
                self._under_way.add(name)
                yield from self._look_safely(name)
                yield

    def save_all(self) -> None:
        """Save the runs as they stand now, because the daemon stops."""
        for launch in self._launches.values():
            launch.due_at = 0
        run_to_end(self.look_at_all())
        now = self._unix_time()
        for launch in self._launches.values():
            if self._writer and launch.is_kept and launch.header.end_time is None:
                self._writer.save(launch.journal.record(launch.header, now))

    def journal(self, name: str) -> Journal | None:
        return launch.journal if (launch := self._launches.get(name)) else None

    def current(self, only: str | None = None) -> list[Json]:
        """Return the records of the runs that the daemon still has, in brief."""
        now = self._unix_time()
        heads = (
            launch.journal.head(launch.header, now)
            for name, launch in self._launches.items()
            if only in (None, name)
        )
        return [brief_of(head, head["summary"]["state"]) for head in heads]

    def record(self, record_id: str) -> Json | None:
        for launch in self._launches.values():
            if launch.header.id == record_id:
                return launch.journal.record(launch.header, self._unix_time())
        return self.past.record(record_id)

    def _unix_time(self) -> float:
        return self._ledger.unix_time(self._clock())

    def _look_safely(self, name: str) -> Incremental[None]:
        try:
            yield from self._look(name)
        except Exception:  # the other runs must still be recorded
            if not self._has_failed:
                _logger.exception(
                    "the run %r is no longer recorded because of a bug in perfd", name
                )
            self._has_failed = True
        finally:
            self._under_way.discard(name)

    def _look(self, name: str) -> Incremental[None]:
        run, launch = self._ledger.runs.get(name), self._launches.get(name)
        if run and not run.has_processes(run.launch_began_in):
            run = None
        if launch and (run is None or launch.key != _key(run) or not run.unexpired(self._clock())):
            self._close(self._launches.pop(name), is_withdrawn=self._was_withdrawn(launch, run))
            launch = None
        if run is None:
            return
        key, change, now = _key(run), _last_change(run), self._unix_time()
        if launch and change == launch.last_change and (change or now < launch.due_at):
            return
        with_ranks = launch is None or change is not None or launch.journal.wants_ranks(now)
        view = yield from self._ledger.build_launch_view(run, self._clock(), with_ranks=with_ranks)
        # A run's ranks expire one by one. Its record must stay as it was when it had them all.
        if view is None or (launch and launch.header.end_time and _is_older(view, launch.journal)):
            return
        journal = launch.journal if launch else Journal()
        journal.add(as_plain(view), now)
        launch = self._launches[name] = launch or _Launch(
            key, journal, Header(journal.start_time), now
        )
        wait = min(
            (now - launch.first_look_at) / 10, _LONGEST_PERIOD_SECONDS, self._expire_after / 3
        )
        launch.last_change, launch.due_at = change, now + wait
        launch.is_kept |= journal.has_news or not view.provisional
        launch.header.end_time = None if journal.is_live else journal.seen_at
        if self._writer and launch.is_kept and journal.is_due(now, launch.header):
            self._writer.save(journal.record(launch.header, now))

    def _was_withdrawn(self, launch: _Launch, run: Run | None) -> bool:
        """A run leaves before it expires if its processes change its name, or take it over."""
        has_left = run is None or run.serial != launch.key[0]
        return has_left and self._unix_time() - launch.journal.seen_at < self._expire_after

    def _close(self, launch: _Launch, *, is_withdrawn: bool) -> None:
        journal, header = launch.journal, launch.header
        if launch.is_kept and not is_withdrawn and journal.view:
            if journal.view["state"] not in (*ENDED, "silent"):  # it has expired between two looks
                journal.add(journal.view | {"state": "silent"}, journal.seen_at)
            header.end_time = journal.seen_at
            record = journal.record(header, self._unix_time())
            self.past.add(record)
            if self._writer and journal.is_due(self._unix_time(), header):
                self._writer.save(record)
        if self._writer:
            self._writer.forget(header.id, delete=is_withdrawn)


def _key(run: Run) -> tuple[int, int]:
    return run.serial, run.launch_began_in


def _is_older(view: RunView, journal: Journal) -> bool:
    known = journal.view["local_ranks"] if journal.view else 0
    return view.local_ranks < known and (view.last_seen_time_seconds or 0) <= journal.seen_at


def _last_change(run: Run) -> int | None:
    """Return a value that stays equal for as long as a run stays over. A live run has None."""
    states = [(process.final_state, process.last_seen) for process in run.processes.values()]
    return hash(tuple(states)) if all(state for state, _ in states) else None
