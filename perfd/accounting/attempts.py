"""Tells a run's attempts apart, from the processes that turn up under its name."""

from perfd.accounting.counting import Meter
from perfd.accounting.process import Limits, Process, Rating
from perfd.protocol import Snapshot


class Attempt:
    """The processes of one launch, as far as this daemon has heard them."""

    def __init__(self, first: Process) -> None:
        self.world_size = first.snapshot.world_size
        self.started_at = first.started_at
        self.heard_at = first.heard_at
        self.reporters: set[int] = set()
        self.has_two_reporters_on_a_node = False
        self._claims: dict[int, str] = {}
        self._launch_ids: dict[str, str] = {}
        self._first_reporters: dict[str, int] = {}

    def excludes(self, process: Process, limits: Limits) -> bool:
        """Whether a process heard for the first time must belong to another launch."""
        snapshot = process.snapshot
        return (
            snapshot.world_size != self.world_size
            or self._claims.get(snapshot.rank, snapshot.client_id) != snapshot.client_id
            or self._launch_ids.get(snapshot.host, snapshot.launch_id) != snapshot.launch_id
            or process.started_at - self.heard_at > limits.stall_after
        )

    def note(self, process: Process) -> None:
        snapshot = process.snapshot
        self.heard_at = process.heard_at
        self._claims.setdefault(snapshot.rank, snapshot.client_id)
        if process.has_reported:
            self._launch_ids.setdefault(snapshot.host, snapshot.launch_id)
            self.reporters.add(snapshot.rank)
            node = snapshot.boot_id or snapshot.host
            if self._first_reporters.setdefault(node, snapshot.rank) != snapshot.rank:
                self.has_two_reporters_on_a_node = True

    def release(self, process: Process) -> None:
        if self._claims.get(process.rank) == process.snapshot.client_id:
            del self._claims[process.rank]


class Member(Process):
    """A process within its run."""

    def __init__(self, snapshot: Snapshot, rating: Rating, limits: Limits, now: float) -> None:
        super().__init__(snapshot, rating, limits, now)
        self.meter = Meter()
        self.attempt = Attempt(self)
        self.heard_in = 0  # the number of the run's newest attempt when this was last heard
        self._most_reporters = 1
        self._had_local_peer = False

    def join(self, attempt: Attempt) -> None:
        """Move to a later attempt, having outlived its own, and keep what that one showed."""
        self._most_reporters = self.reporters
        self._had_local_peer |= self.attempt.has_two_reporters_on_a_node
        self.attempt = attempt

    @property
    def reporters(self) -> int:
        """How many ranks have been heard reporting beside it, itself included."""
        return max(self._most_reporters, len(self.attempt.reporters))

    @property
    def is_ambiguous(self) -> bool:
        """Whether this could be `if rank == 0: report(...)`, of its own batch or the job's."""
        return (
            self.snapshot.scope is None
            and self.has_reported
            and (self.snapshot.local_world_size or 1) > 1
            and not (self._had_local_peer or self.attempt.has_two_reporters_on_a_node)
        )
