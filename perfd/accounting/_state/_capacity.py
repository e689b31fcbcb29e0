"""Decides whether a daemon has room for another run or process."""

from typing import Literal

from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._state.run import Run
from perfd.protocol import Snapshot

# What the daemon needs for each of these at its peak, which is during a scrape. They are estimates
# with a margin, and tests/server/test_memory.py holds a real daemon to them.
_RUN_BYTES = 64 * 1024
_PROCESS_BYTES = 56 * 1024  # with its connection
_STAGE_BYTES = 12 * 1024
_PHASES_BYTES, _PHASE_BYTES = 12 * 1024, 2 * 1024  # for a process that times phases, and for each
# A scrape repeats a name in each series, and is copied a few times on its way out.
_SERIES_OF_RUN, _SERIES_OF_RANK, _SERIES_OF_STAGE = 72, 16, 2
_COPIES = 5
# New processes may fill this share of the memory. The rest is for the stages of known ones.
_SHARE_FOR_NEW = 0.75

Limit = Literal["runs", "ranks", "memory"]


class LimitError(Exception):
    def __init__(self, limit: Limit, most: int) -> None:
        amount = f"{most / 2**20:.0f} MiB for runs" if limit == "memory" else f"{most} {limit}"
        super().__init__(
            f"this daemon is at its limit of {amount}: raise --max-{limit}, or run a daemon on "
            "each node. Nothing is lost if the daemon has room again before this process ends"
        )
        self.limit = limit


class Capacity:
    """Holds the limits, and estimates the memory of the runs and processes that it has accepted.

    It goes by an estimate and not by the resident size. That size peaks only during a scrape, and
    it does not fall when runs expire. The estimate leaves out past attempts, events and evidence.
    """

    def __init__(self, max_runs: int, max_ranks: int, max_bytes: int | None) -> None:
        self._max_runs, self._max_ranks, self._max_bytes = max_runs, max_ranks, max_bytes
        self._runs: dict[str, int] = {}  # bytes, by name
        self._processes: dict[str, int] = {}  # bytes, by client id
        self._bytes = 0

    def make_room(self, run: Run | None, snapshot: Snapshot, now: float) -> RankProcess | None:
        """Check a process that is new to `run`, and raise LimitError if it does not fit.

        Return the dead process whose place it must take, if any.
        """
        if run is None and len(self._runs) >= self._max_runs:
            raise LimitError("runs", self._max_runs)
        if run is not None and run.would_outgrow(snapshot, self._max_ranks):
            raise LimitError("ranks", self._max_ranks)
        self._check(self._bytes_with(snapshot))
        if snapshot.client_id in self._processes:
            return None
        reached: tuple[Limit, int]
        if len(self._processes) >= self._max_ranks:
            reached = "ranks", self._max_ranks
        elif self._max_bytes and self._bytes_with(snapshot) > _SHARE_FOR_NEW * self._max_bytes:
            reached = "memory", self._max_bytes
        else:
            return None
        leaver = run.first_in_rank(snapshot.rank) if run else None
        if leaver is None or leaver.is_live(now):
            raise LimitError(*reached)
        return leaver

    def resize(self, snapshot: Snapshot) -> None:
        """Count a known process anew, or raise LimitError if it has grown too much."""
        if self._max_bytes and (size := self._bytes_with(snapshot)) != self._bytes:
            self._check(size)
            self.add(snapshot)

    def _check(self, size: int) -> None:
        if self._max_bytes and size > self._max_bytes:
            raise LimitError("memory", self._max_bytes)

    def add(self, snapshot: Snapshot) -> None:
        """Count a snapshot's process and run, in place of what they took before."""
        self._bytes = self._bytes_with(snapshot)
        self._processes[snapshot.client_id] = _process_bytes(snapshot)
        if snapshot.run not in self._runs:
            self._runs[snapshot.run] = _run_bytes(snapshot.run)

    def remove_process(self, client_id: str) -> None:
        self._bytes -= self._processes.pop(client_id)

    def remove_run(self, name: str) -> None:
        self._bytes -= self._runs.pop(name)

    def _bytes_with(self, snapshot: Snapshot) -> int:
        more = _process_bytes(snapshot) - self._processes.get(snapshot.client_id, 0)
        return self._bytes + more + (0 if snapshot.run in self._runs else _run_bytes(snapshot.run))


def _run_bytes(name: str) -> int:
    return _RUN_BYTES + _text_bytes(name) * _SERIES_OF_RUN


def _process_bytes(snapshot: Snapshot) -> int:
    name = _text_bytes(snapshot.run)
    texts = "".join((snapshot.host, snapshot.device_name or "", *snapshot.device_uuids))
    texts += "".join(key + value for key, value in (snapshot.labels or {}).items())
    size = _PROCESS_BYTES + name * _SERIES_OF_RANK + _text_bytes(texts)
    for stage in snapshot.stages:
        size += _STAGE_BYTES + (name + _text_bytes(stage.name)) * _SERIES_OF_STAGE
    if snapshot.phases:
        # A phase is also in three series of the run, and a run may have only this process.
        size += _PHASES_BYTES + sum(
            _PHASE_BYTES + 4 * (name + _text_bytes(each)) for each in snapshot.phases.seconds
        )
    return size


def _text_bytes(text: str) -> int:
    """One wide character makes Python store a whole line with four bytes for each character."""
    return len(text) * (1 if text.isascii() else 4) * _COPIES
