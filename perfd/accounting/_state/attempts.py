"""Sorts the processes that report under one name into attempts. Each launch is one attempt."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from perfd.accounting._state.counters import CounterDeltas
from perfd.accounting._state.long_phases import LongPhaseExcuse
from perfd.accounting._state.peer_pauses import with_pauses_of
from perfd.accounting._state.process import DevicePeakLike, Limits, Process
from perfd.accounting._state.slowdown import RunSlowdown
from perfd.accounting._windows.waits import Waits
from perfd.protocol import COUNT_VARIABLES, Scope, Snapshot, StepTimes, TimeSpent

_NO_TIME = TimeSpent()

Terms = tuple[Scope | None, int]  # whose work a rank reports: its scope and shared_by


@dataclass
class Peers:
    """The reporting ranks of one pipeline stage. Without a pipeline, all are in one."""

    count: int = 0
    waits: Waits = field(default_factory=Waits)


class Attempt:
    """The processes of one launch that have reported to this daemon."""

    def __init__(self, first: Process, limits: Limits) -> None:
        self.world_size = first.snapshot.world_size
        self.started_at = first.started_at
        self.last_seen = first.last_seen
        self.reporters: dict[int, Terms] = {}  # by rank
        self.has_two_reporters_on_a_node = False
        self.ranks_disagree = False
        self.pausing_rank: RankProcess | None = None  # the one that has marked the most pauses
        self.slowdown = RunSlowdown(limits.window)
        self.long_phases = LongPhaseExcuse()
        self.stages: dict[int | None, Peers] = {}
        # The numbers of the attempts with which its run began, and would have if it is a restart.
        self.run_began_in = self.earlier_run_began_in = 0
        self._unfinished: set[int] = set()  # the reporters that have not ended on purpose
        self._terms: Counter[Terms] = Counter()
        self._stage_of: dict[int, int | None] = {}  # by rank
        self._claims: dict[int, str] = {}
        self._launch_ids: dict[str, str] = {}
        self._first_reporters: dict[str, int] = {}

    def excludes(self, process: Process, limits: Limits) -> bool:
        """Return whether a new process must belong to another launch."""
        snapshot = process.snapshot
        return (
            snapshot.world_size != self.world_size
            or self._claims.get(snapshot.rank, snapshot.client_id) != snapshot.client_id
            or self._launch_ids.get(snapshot.host, snapshot.launch_id) != snapshot.launch_id
            or process.started_at - self.last_seen > limits.stall_after
        )

    def note(self, process: "RankProcess") -> None:
        snapshot = process.snapshot
        self.last_seen = process.last_seen
        self._claims.setdefault(snapshot.rank, snapshot.client_id)
        self.long_phases.note(process)
        if process.has_reported:
            if snapshot.rank not in self.reporters:
                self._launch_ids.setdefault(snapshot.host, snapshot.launch_id)
                node = snapshot.boot_id or snapshot.host
                if self._first_reporters.setdefault(node, snapshot.rank) != snapshot.rank:
                    self.has_two_reporters_on_a_node = True
            self._note_terms(snapshot.rank, (snapshot.scope, snapshot.shared_by))
            self._note_stage(snapshot.rank, process.pipeline_stage)
            self.note_end(process)
            self.slowdown.add(process, self.pausing_rank)
        if process.paused_seconds > (self.pausing_rank.paused_seconds if self.pausing_rank else 0):
            self.pausing_rank = process

    def note_end(self, process: Process) -> None:
        """Track whether a process that has reported has ended on purpose."""
        if process.has_ended_on_purpose:
            self._unfinished.discard(process.rank)
        elif process.has_reported:
            self._unfinished.add(process.rank)

    @property
    def has_ended_on_purpose(self) -> bool:
        return bool(self.reporters) and not self._unfinished

    def follow(self, earlier: "Attempt", number: int) -> None:
        """Begin a new run if `earlier` ended on purpose, and otherwise go on with its run."""
        self.earlier_run_began_in = earlier.run_began_in
        self.run_began_in = number if earlier.has_ended_on_purpose else earlier.run_began_in

    def note_start(self, snapshot: Snapshot) -> None:
        """Go on with the earlier run after all, if a process shows that it was resumed."""
        if snapshot.resumed or snapshot.restarts or (snapshot.start_step or 0) > 1:
            self.run_began_in = self.earlier_run_began_in

    def _note_stage(self, rank: int, stage: int | None) -> None:
        """A rank may learn its stage only after its first report."""
        if rank in self._stage_of:
            if (earlier := self._stage_of[rank]) == stage:
                return
            self.stages[earlier].count -= 1
            if not self.stages[earlier].count:
                del self.stages[earlier]
        self._stage_of[rank] = stage
        self.stages.setdefault(stage, Peers()).count += 1

    def _note_terms(self, rank: int, terms: Terms) -> None:
        """Track whether the ranks differ in scope or shared_by, as after `if rank == 0: init(...)`.

        With scope="rank" on all of them, a difference is meant.
        """
        if (earlier := self.reporters.get(rank)) == terms:
            return
        self.reporters[rank] = terms
        self._terms[terms] += 1
        if earlier is not None:
            self._terms -= Counter([earlier])
        scopes, sharings = (set(column) for column in zip(*self._terms, strict=True))
        self.ranks_disagree = ("job" in scopes and len(scopes) > 1) or (
            None in scopes and len(sharings) > 1
        )

    @property
    def size(self) -> int:
        """The number of ranks that it has seen, expired ones included."""
        return max(len(self._claims), len(self.reporters))

    def has_seen(self, rank: int) -> bool:
        return rank in self._claims

    def forget(self, process: "RankProcess", limits: Limits) -> None:
        """Keep only a copy of a pausing rank that leaves, without its link back to this attempt.

        That cycle would wait for a full garbage collection, which is rare in a daemon.
        """
        if process is self.pausing_rank:
            self.pausing_rank = copy.copy(process)
            self.pausing_rank.attempt = Attempt(process, limits)

    def is_held_by(self, process: Process) -> bool:
        """Return whether a process is the first that had its rank in this attempt."""
        return self._claims.get(process.rank) == process.snapshot.client_id

    def release(self, process: Process) -> None:
        if self.is_held_by(process):
            del self._claims[process.rank]


class RankProcess(Process):
    """A process that holds a rank in a run."""

    def __init__(
        self, snapshot: Snapshot, device_peak: DevicePeakLike, limits: Limits, now: float
    ) -> None:
        super().__init__(snapshot, device_peak, limits, now)
        self.deltas = CounterDeltas()
        self.attempt = Attempt(self, limits)
        # The number of the run's newest attempt when this process was last seen, and first seen.
        self.seen_in_attempt = 0
        self.started_in_attempt = -1  # stays -1 if it came too late for that attempt
        self.joules = 0.0
        # Both over the time in which the energy of all its GPUs was known.
        self.joules_with_tokens = self.tokens_with_energy = 0.0
        self.metered_tokens: float | None = None  # at its latest snapshot, if it was known then
        self.latest_step_times: StepTimes | None = None  # the latest that `peers.waits` has
        self._most_reporters = 1
        self._had_local_peer = False

    def join(self, attempt: Attempt) -> None:
        """Move to a later attempt after outliving its own, and keep what is known from that one."""
        self._most_reporters = self.reporters
        self._had_local_peer |= self.attempt.has_two_reporters_on_a_node
        self.attempt = attempt

    @property
    def reporters(self) -> int:
        """The number of ranks that have reported in its attempt, itself included."""
        return max(self._most_reporters, len(self.attempt.reporters))

    @property
    def peers(self) -> Peers:
        """The ranks of its stage, itself included. Other stages have other collectives."""
        return self.attempt.stages.get(self.pipeline_stage) or Peers()

    @property
    def has_peers(self) -> bool:
        return (self.reporters if self.pipeline_stage is None else self.peers.count) > 1

    @property
    def paused_seconds(self) -> float:
        return self.times.paused - self.closing_seconds if self.times else 0

    def with_peers_pauses(
        self,
        read: Callable[["RankProcess"], TimeSpent | None],
        pausing_rank: "RankProcess | None" = None,
    ) -> TimeSpent:
        """Return the times that `read` gives, with waits for a peer's pause as that pause."""
        times = self._with_pauses_of(read, pausing_rank or self.attempt.pausing_rank)
        return self.attempt.long_phases.without_false_stall(self, times)

    def _with_pauses_of(
        self, read: Callable[["RankProcess"], TimeSpent | None], pausing_rank: "RankProcess | None"
    ) -> TimeSpent:
        own = read(self) or _NO_TIME
        if (
            pausing_rank is None
            or pausing_rank is self
            or self.times is None
            or pausing_rank.times is None
        ):
            return own
        lag_seconds = 2 * self.snapshot.interval_seconds
        # A process that joined later has not been through the same pauses.
        head_start = pausing_rank.times.since_warmup - self.times.since_warmup
        if abs(head_start - (pausing_rank.last_seen - self.last_seen)) > self._limits.stall_after:
            return own
        is_waiting = (
            pausing_rank.snapshot.pause_seconds is not None
            or pausing_rank.pause_ended_at > self.reported_at
        )
        return with_pauses_of(
            own, read(pausing_rank) or _NO_TIME, lag_seconds, is_waiting=is_waiting
        )

    @property
    def unreadable_count_variables(self) -> list[str]:
        return [name for name in self.snapshot.unreadable_variables if name in COUNT_VARIABLES]

    @property
    def is_ambiguous(self) -> bool:
        """Whether it is unclear whose work the counts are.

        That is so if a variable that says so is wrong, if the ranks disagree, or if one rank
        reports alone, as in `if rank == 0: report(...)`.
        """
        if not self.has_reported:
            return False
        if self.unreadable_count_variables:
            return True
        return self.attempt.ranks_disagree or (
            self.snapshot.scope is None
            and (self.snapshot.local_world_size or 1) > 1
            and not (self._had_local_peer or self.attempt.has_two_reporters_on_a_node)
        )
