"""Finds the rank that a crash began with, and tells it from the peers that failed because of it.

A peer's exception says that a collective lost a rank. A rank that is killed sends nothing, but the
kernel closes its connection to the daemon before its launcher stops the others.

The ranks of a cancelled job are killed too. So a killed rank is named only with one more sign: a
peer's exception, peers that live on, or an error code under `perfd run`. Without one, the evidence
gives the order in which the ranks ended, and there is no finding. Behind a proxy, the order in
which connections close is the proxy's.
"""

from collections.abc import Sequence
from functools import cached_property

from perfd.accounting._evidence import words
from perfd.accounting._evidence.groups import MOST_GROUPS, grouped
from perfd.accounting._evidence.words import Verdict
from perfd.accounting._evidence_views import RankGroup
from perfd.accounting._state.process import Process

# A rank may close its process group this long before it sends its own last snapshot.
_CLEAN_UP_SECONDS = 2.0
# A dying process closes its sockets one by one. A launcher needs longer than this to kill a peer.
_CLOSING_SECONDS = 0.05
# NCCL's default timeout is 600 s. Its watchdog then aborts a rank that has only waited.
_TIMED_OUT_SECONDS = 570.0
_KILLED = (
    "A signal killed it, or it crashed in native code. The launcher's log names the signal. After "
    "SIGKILL, look in the node's dmesg for the out-of-memory killer."
)
_LESS_MEMORY = "Use a smaller micro-batch, or activation checkpointing."
_MEMORY = {"allocated": "allocated", "reserved": "reserved", "peak": "allocated at the peak"}


class Crash:
    """`processes` has one process for each rank that is known, in order."""

    def __init__(self, processes: Sequence[Process], now: float) -> None:
        self._processes, self._now = processes, now
        ends = [p for p in processes if p.final_state != "cancelled"]
        self.raised = sorted((p for p in ends if p.evidence.failure), key=ended_at)
        self._own = [process for process in self.raised if not _is_a_consequence(process)]
        self._peers = [process for process in self.raised if _is_a_consequence(process)]
        self._lost = sorted(
            (p for p in ends if p.disconnected_at is not None and not p.evidence.failure),
            key=ended_at,
        )

    @cached_property
    def first(self) -> Process | None:
        """The rank that ended first, if it is known to be the cause."""
        lost = self._lost[0] if self._lost else None
        if lost and (lost.is_halted or lost.evidence.looks):
            lost = None  # a timeout ends a hang on any rank, so the hang is the cause
        if self._own:
            is_earlier = lost and ended_at(lost) < ended_at(self._own[0]) - _CLEAN_UP_SECONDS
            return lost if is_earlier else self._own[0]
        if self._peers:
            at = ended_at(self._peers[0])
            if lost and ended_at(lost) <= at + _CLOSING_SECONDS:
                return lost
            left = min((p for p in self._processes if p.has_ended_well), key=ended_at, default=None)
            return left if left and ended_at(left) <= at + _CLEAN_UP_SECONDS else None
        return lost if lost and self._is_no_cancel(lost) else None

    def _is_no_cancel(self, lost: Process) -> bool:
        """Return whether the command failed, or the other ranks lived on without this one."""
        has_failed = any(process.outcome == "failed" for process in self._processes)
        return not lost.is_live(self._now) and (has_failed or self._is_outlived(lost))

    def _is_outlived(self, lost: Process) -> bool:
        lived_on_at = ended_at(lost) + 2 * lost.snapshot.interval_seconds
        return any(p.last_seen > lived_on_at and not p.has_ended for p in self._processes)

    def _doubt(self, lost: Process) -> str | None:
        """Return why a rank that died first may only have been stopped because of another."""
        world_size = lost.snapshot.world_size
        if world_size > 1 and lost.idle_seconds >= _TIMED_OUT_SECONDS:
            return (
                f"It had reported no step for {lost.idle_seconds:.0f} s. NCCL's timeout ends a "
                "rank that waits too long, so the cause may be a hang on another rank."
            )
        if len(self._processes) < world_size and not (self._peers or self._is_outlived(lost)):
            return "A launcher also stops its ranks when another node fails."
        return None

    @cached_property
    def verdict(self) -> Verdict | None:
        if (first := self.first) is None:
            return self._only_peers() if self._peers else None
        is_whole = len(self._processes) >= first.snapshot.world_size
        order = (
            ""
            if len(self._processes) == 1
            else " first" + " of this daemon's ranks" * (not is_whole)
        )
        who, when, rest = words.address(first), words.at_step(first), self._consequences(first)
        if first.evidence.failure:
            head = f"{who} failed{order}{',' * bool(order and when)}{when}"
            told = f"{head}{_with_exception(first)}.{_memory(first)}{rest}"
            return Verdict(first.rank, told, f"{head}.{rest}")
        elsewhere = words.others_elsewhere(self._processes)
        if first.has_ended:
            told = (
                f"{who} {first.snapshot.status}{order}{when}, with no exception. Read its log, and "
                f"check that every rank gets the same number of batches.{rest}{elsewhere}"
            )
            return Verdict(first.rank, told, told)
        doubt = self._doubt(first)
        # It has made steps since its last snapshot, so its step is not known.
        told = f"{who} died{order}, with no exception. {doubt or _KILLED}{rest}{elsewhere}"
        return Verdict(None if doubt else first.rank, told, told)

    def _consequences(self, first: Process) -> str:
        own = [process for process in self._own if process is not first]
        same = [process for process in own if _key(process) == _key(first)]
        parts = (
            (same, "raised the same exception"),
            (
                [process for process in own if _key(process) != _key(first)],
                "raised another exception",
            ),
            (self._peers, "then failed in a collective as a result"),
            ([p for p in self._lost if p is not first], "then ended without a last snapshot"),
        )
        return "".join(f" {_ranks(some)} {what}." for some, what in parts if some)

    def _only_peers(self) -> Verdict:
        head = f"{_ranks(self._peers)} lost a peer in a collective, or timed out in it"
        first = self._peers[0]
        rest = f" {_ranks(self._lost)} ended later, without a last snapshot." if self._lost else ""
        rest += words.others_elsewhere(self._processes)
        return Verdict(None, f"{head}{_with_exception(first)}.{rest}", f"{head}.{rest}")

    @property
    def message(self) -> str | None:
        """The verdict. Without one, the order in which all ranks died, if they have."""
        if self.verdict:
            return self.verdict.message
        if len(self._lost) < max(len(self._processes), 2) or self._lost[0].evidence.looks:
            return None
        first, second = self._lost[:2]
        return (
            f"All ranks ended without a last snapshot. {words.address(first)} ended first, "
            f"{(ended_at(second) - ended_at(first)) * 1000:.0f} ms before the next. If nobody "
            "cancelled the job, that rank was killed or crashed, and the launcher stopped the rest."
        )

    @property
    def began_at(self) -> float:
        return min(map(ended_at, (*self.raised, *self._lost, *filter(None, [self.first]))))

    @property
    def memory_bytes(self) -> dict[str, float] | None:
        return _memory_bytes(self.first) if self.first else None

    def groups(self) -> tuple[tuple[RankGroup, ...], int]:
        """Return the exceptions to show, and the number of ranks that have others."""
        groups = grouped(self.raised, _key)
        groups.sort(key=lambda group: (_is_a_consequence(group[0]), ended_at(group[0])))
        views = tuple(
            RankGroup(
                title=words.subject(sorted(group, key=lambda p: p.rank), "failed", "failed")
                + _with_exception(group[0]),
                ranks=tuple(process.rank for process in group),
                host=group[0].snapshot.host,
                pid=group[0].snapshot.pid,
                exception=_exception(group[0]),
                threads=stacks.unpack() if (stacks := group[0].evidence.traceback) else (),
            )
            for group in groups[:MOST_GROUPS]
        )
        return views, sum(map(len, groups[MOST_GROUPS:]))


def ended_at(process: Process) -> float:
    moments = (process.evidence.failed_at, process.disconnected_at, process.last_seen)
    return next(at for at in moments if at is not None)


def _is_a_consequence(process: Process) -> bool:
    return process.evidence.failure is not None and process.evidence.failure.from_a_peer


def _key(process: Process) -> object:
    failure, traceback = process.evidence.failure, process.evidence.traceback
    return failure and (failure.exception, failure.from_a_peer, traceback and traceback.key)


def _ranks(processes: Sequence[Process]) -> str:
    ranges = words.rank_ranges(sorted(process.rank for process in processes))
    return f"Rank {ranges}" if len(processes) == 1 else f"{len(processes):,} ranks ({ranges})"


def _exception(process: Process) -> str | None:
    failure = process.evidence.failure
    return (failure and ": ".join(filter(None, (failure.exception, failure.message)))) or None


def _with_exception(process: Process) -> str:
    exception, traceback = _exception(process), process.evidence.traceback
    if exception is None:
        return ""
    place = f", {words.in_function(traceback)}" if traceback and traceback.place else ""
    return f"{place}, with {exception.rstrip('.')}"


def _memory_bytes(process: Process) -> dict[str, float] | None:
    failure, memory = process.evidence.failure, process.snapshot.memory
    if not (failure and failure.out_of_memory and memory):
        return None
    sizes = {name: getattr(memory, name) for name in ("resident", *_MEMORY)}
    return {name: size for name, size in sizes.items() if size is not None}


def _memory(process: Process) -> str:
    if (sizes := _memory_bytes(process)) is None:
        return ""
    parts = [f"{sizes[n] / 2**30:.1f} GiB {what}" for n, what in _MEMORY.items() if n in sizes]
    if not parts:
        resident = sizes.get("resident")
        return "" if resident is None else f" Its process held {resident / 2**30:.1f} GiB."
    is_fragmented = sizes.get("allocated", 0) < 0.8 * sizes.get("reserved", 0)
    fragments = (
        " Much memory is reserved but unused: try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    )
    return f" Its allocator had {', '.join(parts)}. {_LESS_MEMORY}{fragments * is_fragmented}"
