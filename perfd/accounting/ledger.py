"""Holds all the runs that report to a daemon. It is not thread-safe."""

import itertools
import logging
import math
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import Literal, NamedTuple

from perfd._compat import forward
from perfd._evidence import EvidenceRequest
from perfd.accounting._evidence.past import PastEvidence
from perfd.accounting._evidence.trouble import to_keep
from perfd.accounting._evidence_views import Evidence
from perfd.accounting._incremental import Incremental, run_to_end
from perfd.accounting._state._capacity import Capacity
from perfd.accounting._state._capacity import LimitError as LimitError
from perfd.accounting._state._endings import outcomes
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._state.counters import CounterDeltas
from perfd.accounting._state.energy import Energy
from perfd.accounting._state.process import DevicePeakLike, Limits, Process
from perfd.accounting._state.run import Run, Since
from perfd.accounting._state.totals import Share, share_of
from perfd.accounting._state.validation import check_against, check_alone
from perfd.accounting._summary.merge import ProcessExport, sources_of
from perfd.accounting._summary.run import build_run_view
from perfd.accounting._windows.recent_rates import Point
from perfd.accounting.findings import DetectorErrors
from perfd.accounting.views import RunView
from perfd.protocol import Ending, Snapshot

_SWEEP_SECONDS = 1.0
MAX_RUNS = 4096
MAX_PROCESSES = 20_000
_MAX_TOMBSTONES = 2048  # of about 2.5 kB each
_MAX_TAKEOVERS = 1024

_logger = logging.getLogger("perfd.accounting")


class Latest(NamedTuple):
    """A run's view without its ranks, from its latest refresh."""

    view: RunView | None = None
    refreshed_at: float = -math.inf
    processes: int = 0  # now


class _Tombstone(NamedTuple):
    """What is kept of an expired process, so that its work is never counted twice."""

    sequence: int
    started_at: float
    run_serial: int
    attempt_number: int
    share: Share


class Ledger:
    """Takes snapshots, and builds views of the runs. Building a view changes nothing.

    Every `now` is a reading of one monotonic clock. Adding `unix_offset` gives Unix time.
    """

    def __init__(
        self,
        limits: Limits,
        now: float,
        unix_offset: float = 0.0,
        max_tombstones: int = _MAX_TOMBSTONES,
        *,
        max_runs: int = MAX_RUNS,
        max_ranks: int = MAX_PROCESSES,
        max_bytes: int | None = None,
    ) -> None:
        self._limits = limits
        self._unix_offset = unix_offset
        self._runs: dict[str, Run] = {}
        self._energy = Energy()
        self._past = PastEvidence(unix_offset)
        self._errors = DetectorErrors()
        self._failed_runs: weakref.WeakSet[Run] = weakref.WeakSet()  # each is logged once
        self._serials = itertools.count()
        self._processes: dict[str, RankProcess] = {}
        self._tombstones: OrderedDict[str, _Tombstone] = OrderedDict()
        self._takeovers: OrderedDict[tuple[str, ...], float] = OrderedDict()  # when last seen
        self._max_tombstones = max_tombstones
        self._capacity = Capacity(max_runs, max_ranks, max_bytes)
        # A client that started before this may have been counted, here or by an earlier daemon.
        self._remembers_from = now
        self._sweep_at = now

    def ingest(
        self, snapshot: Snapshot, device_peak: DevicePeakLike, now: float
    ) -> Literal["accepted", "stale"]:
        """Count a snapshot, or raise InvalidSnapshotError or LimitError and change nothing."""
        check_alone(snapshot)
        if now >= self._sweep_at or self._is_hidden_from_reads(snapshot, now):
            self._sweep(now)
        if snapshot.automatic and self._is_taken_over(snapshot, now):
            return "stale"
        if snapshot.takes_over:
            self._take_over(snapshot.takes_over, snapshot, now)
        process = self._processes.get(snapshot.client_id)
        if snapshot.provisional and snapshot.status in ("exited", "finished"):
            if process is not None and not process.has_reported:
                self._withdraw(process)
            return "accepted"
        if process is None:
            tombstone = self._tombstones.get(snapshot.client_id)
            if tombstone is not None and snapshot.sequence <= tombstone.sequence:
                return "stale"
            leaver = self._capacity.make_room(self._runs.get(snapshot.run), snapshot, now)
            self._admit(snapshot, device_peak, now)
            if leaver is not None:
                self._forget(leaver)
            return "accepted"

        earlier = process.snapshot
        if snapshot.sequence <= earlier.sequence:
            return "stale"
        check_against(earlier, snapshot)
        if _position(snapshot) == _position(earlier):
            self._capacity.resize(snapshot)
            run = self._runs[snapshot.run]
            run.excuse_gap(process, now)
            process.update(snapshot, device_peak, now)
            run.update(process)
            self._energy.settle(process, run.counters, now)
        else:  # init() came before the process group, and the first report knows better
            self._capacity.make_room(self._runs.get(snapshot.run), snapshot, now)
            process.attempt.release(process)
            self._runs[earlier.run].remove(process)
            self._admit(
                snapshot, device_peak, now, process.deltas if snapshot.run == earlier.run else None
            )
            self._drop_if_empty(self._runs[earlier.run])
        return "accepted"

    def end(self, ending: Ending, now: float) -> list[str]:
        """Apply the end of a command to its processes. Return the names of their runs."""
        processes = [
            process
            for run in self._runs.values()
            if ending.tag in run.first_attempt_by_tag
            for process in run.unexpired(now)
            if process.snapshot.tag == ending.tag and process.seen_in_attempt == run.attempt_number
        ]
        changes = list(outcomes(ending, processes, now))
        for process, outcome in changes:
            process.end_with_command(outcome, now)
            process.attempt.note_end(process)
        return sorted({process.snapshot.run for process, _ in changes})

    def views(self, now: float, tag: str | None = None) -> list[RunView]:
        """Return every run.

        With a `tag`, return its runs, totalled from the first attempt that had it.
        """
        return run_to_end(self.build_views(now, tag))

    def build_views(
        self,
        now: float,
        tag: str | None = None,
        *,
        with_ranks: bool = True,
        ended_within: float | None = None,
        only: str | None = None,
    ) -> Incremental[list[RunView]]:
        """Do the work of `views` in slices. `ended_within` seconds leaves out older ends."""
        views = []
        for name, run in sorted(self._runs.items()):
            if only not in (None, name):
                continue
            if ended_within is not None and run.ended_before(now - ended_within):
                continue
            if tag is None or (tag in run.first_attempt_by_tag and run.has_processes(tag)):
                views.append((yield from self._build_view(run, now, tag, with_ranks)))
        return [view for view in views if view is not None]

    @property
    def runs(self) -> Mapping[str, Run]:
        """The runs by name, to be read only. Some may have expired since the latest write."""
        return self._runs

    def build_launch_view(
        self, run: Run, now: float, *, with_ranks: bool
    ) -> Incremental[RunView | None]:
        """Build a run's view without the earlier launches under its name."""
        return self._build_view(run, now, run.launch_began_in, with_ranks)

    def refresh(self, name: str, now: float) -> Incremental[None]:
        """Rebuild the view that `latest` returns for a run, and add a point to its history."""
        if run := self._runs.get(name):
            view = yield from self._build_view(run, now, None, with_ranks=False)
            run.view, run.refreshed_at = view, now
            if view is not None:
                run.recent_rates.add(view, self.unix_time(now))
                # A crash is kept only when its attempt is over: it may yet turn out to be a cancel.
                if view.evidence and view.evidence.kind == "hang":
                    run.kept_evidence = to_keep(run.kept_evidence, view.evidence)

    def ask(self, client_id: str, now: float) -> EvidenceRequest | None:
        """Return what the reply to a process's latest snapshot is to ask for."""
        if (process := self._processes.get(client_id)) is None:
            return None
        view = self._runs[process.snapshot.run].view
        return process.ask(now, run_has_stalled=view is not None and view.stall is not None)

    def request_stacks(self, name: str | None, now: float) -> list[str]:
        """Ask each process of one run, or of all, for its stacks. Return the runs' names."""
        asked = [
            process
            for process in self._processes.values()
            if name in (None, process.snapshot.run)
            and not process.final_state
            and process.disconnected_at is None
        ]
        for process in asked:
            process.evidence.asked_at = now
        return sorted({process.snapshot.run for process in asked})

    def expired_evidence(self, now: float) -> dict[str, Evidence]:
        """Return the evidence of the latest runs that have expired, by their names."""
        return self._past.of_expired((r for r in self._runs.values() if _is_over(r, now)), now)

    def latest(self, name: str) -> Latest:
        run = self._runs.get(name)
        return Latest(run.view, run.refreshed_at, len(run.processes)) if run else Latest()

    def _build_view(
        self, run: Run, now: float, tag: Since, with_ranks: bool
    ) -> Incremental[RunView | None]:
        """Return None if the run has expired, or if it fails: the other runs must still show."""
        if not run.unexpired(now):
            return None
        try:
            return (
                yield from build_run_view(
                    run, now, self._unix_offset, tag, with_ranks=with_ranks, errors=self._errors
                )
            )
        except Exception:
            if run not in self._failed_runs:
                _logger.exception("the run %r is left out because of a bug in perfd", run.name)
            self._failed_runs.add(run)
            return None

    @property
    def detector_errors(self) -> dict[str, int]:
        """How often each kind's detector has failed."""
        return dict(self._errors.counts)

    def process(self, client_id: str) -> Process | None:
        return self._processes.get(client_id)

    def unix_time(self, now: float) -> float:
        return now + self._unix_offset

    def history(self, name: str, now: float) -> list[Point]:
        run = self._runs.get(name)
        return run.recent_rates.points(self.unix_time(now)) if run else []

    def sources(self, name: str, now: float, *, with_evidence: bool = False) -> list[ProcessExport]:
        unix_offset = self._unix_offset if with_evidence else None
        return sources_of(self._runs[name], now, unix_offset) if name in self._runs else []

    def _admit(
        self,
        snapshot: Snapshot,
        device_peak: DevicePeakLike,
        now: float,
        deltas: CounterDeltas | None = None,
    ) -> None:
        self._capacity.add(snapshot)
        if snapshot.run not in self._runs:
            self._runs[snapshot.run] = Run(snapshot.run, next(self._serials), self._limits)
        run = self._runs[snapshot.run]
        process = self._processes[snapshot.client_id] = RankProcess(
            snapshot, device_peak, self._limits, now
        )
        tombstone = self._tombstones.pop(snapshot.client_id, None)
        if deltas is not None:
            process.deltas = deltas
        elif tombstone is not None or process.started_at < self._remembers_from:
            process.deltas = CounterDeltas.from_baseline(process)
        if tombstone is not None and tombstone.run_serial == run.serial:
            run.keep(tombstone.attempt_number, tombstone.share.negated())
        earlier_attempt = run.attempt_number
        run.admit(process)
        if run.attempt_number != earlier_attempt:
            self._past.end_attempt(run, earlier_attempt, now)
        self._energy.settle(process, run.counters, now)

    def _is_taken_over(self, snapshot: Snapshot, now: float) -> bool:
        """A later launch may have the same id, so the process's start counts too."""
        at = self._takeovers.get((snapshot.run, *_launch(snapshot)))
        return at is not None and now - snapshot.age_seconds <= at + self._limits.stall_after

    def _take_over(self, name: str, snapshot: Snapshot, now: float) -> None:
        """Forget the run that the probe has counted, in the launch that now reports by itself."""
        launch = _launch(snapshot)
        earlier = self._takeovers.pop((name, *launch), None)
        self._takeovers[(name, *launch)] = now
        if len(self._takeovers) > _MAX_TAKEOVERS:
            self._takeovers.popitem(last=False)
        if name not in self._runs or (earlier and now - earlier <= self._limits.stall_after):
            return
        processes = list(self._runs[name].processes.values())
        if any(each.snapshot.automatic and _launch(each.snapshot) == launch for each in processes):
            for process in processes:
                self._forget(process)
                if not process.has_reported:  # it comes back as new
                    self._tombstones.pop(process.snapshot.client_id, None)

    def _is_hidden_from_reads(self, snapshot: Snapshot, now: float) -> bool:
        """Return whether the snapshot's process or run has expired since the latest sweep."""
        if process := self._processes.get(snapshot.client_id):
            return process.has_expired(now)  # if its run keeps it, so does the sweep
        run = self._runs.get(snapshot.run)
        return run is not None and _is_over(run, now)

    def _sweep(self, now: float) -> None:
        self._sweep_at = now + _SWEEP_SECONDS
        for run in list(self._runs.values()):
            if len(expired := run.expired(now)) == len(run.processes):
                self._past.expire(run, now)
            for process in expired:
                self._forget(process)

    def _withdraw(self, process: RankProcess) -> None:
        """Remove a process that has never trained, and leave no trace of it."""
        run, client_id = self._runs[process.snapshot.run], process.snapshot.client_id
        del self._processes[client_id]
        self._capacity.remove_process(client_id)
        process.attempt.release(process)
        run.remove(process)
        self._drop_if_empty(run)

    def _forget(self, process: RankProcess) -> None:
        snapshot, share = process.snapshot, share_of(process, is_lost=True)
        run = self._runs[snapshot.run]
        del self._processes[snapshot.client_id]
        self._capacity.remove_process(snapshot.client_id)
        run.remove(process)
        run.keep(process.seen_in_attempt, share)
        self._drop_if_empty(run)
        self._tombstones[snapshot.client_id] = _Tombstone(
            snapshot.sequence, process.started_at, run.serial, process.seen_in_attempt, share
        )
        if len(self._tombstones) > self._max_tombstones:
            _, oldest = self._tombstones.popitem(last=False)
            # With room for the delivery times that blur each estimate of a client's start.
            margin = self._limits.stall_after
            self._remembers_from = max(self._remembers_from, oldest.started_at + margin)

    def _drop_if_empty(self, run: Run) -> None:
        if not run.processes:
            del self._runs[run.name]
            self._capacity.remove_run(run.name)


def _is_over(run: Run, now: float) -> bool:
    return all(process.has_expired(now) for process in run.processes.values())


def _launch(snapshot: Snapshot) -> tuple[str, str]:
    return snapshot.tag, snapshot.launch_id


def _position(snapshot: Snapshot) -> tuple[str, int, int]:
    return snapshot.run, snapshot.rank, snapshot.world_size


forward(__name__)
