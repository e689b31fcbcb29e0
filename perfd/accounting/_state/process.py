"""Holds what the daemon knows about one reporting process."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from perfd._evidence import EvidenceRequest
from perfd.accounting._state.rank_evidence import RankEvidence
from perfd.accounting._windows.phase_times import PhaseTimes
from perfd.accounting._windows.stages import StageRates
from perfd.accounting._windows.step_stats import StepStats
from perfd.accounting._windows.throttling import Throttling
from perfd.accounting._windows.window import SHORTEST_RATE_SECONDS, Window, WorkInterval
from perfd.accounting.views import RunState
from perfd.protocol import (
    PAUSE_LIMIT_SECONDS,
    STALL_AFTER_SECONDS,
    START_LIMIT_SECONDS,
    PeakSource,
    Snapshot,
    TimedWork,
)

# A state that comes from the end of a `perfd run` command, and not from the process itself.
Outcome = Literal["cancelled", "failed", "silent"]
_IDLE_SECONDS = 50.0  # below the usual limits for an idle connection, which are 60 s and 75 s
_JOINING_SECONDS = 120.0  # under NCCL, torch gives up after 600 s, long before --start-limit


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The daemon's time limits, all in seconds."""

    window: float = 30.0
    stall_after: float = STALL_AFTER_SECONDS
    pause_limit: float = PAUSE_LIMIT_SECONDS
    start_limit: float = START_LIMIT_SECONDS
    expire_after: float = 300.0


class DevicePeakLike(Protocol):
    """What accounting reads of a perfd.devices.rating.DevicePeak."""

    @property
    def device(self) -> str | None: ...
    @property
    def precision(self) -> str | None: ...
    @property
    def peak_flops_per_second(self) -> float | None: ...
    @property
    def source(self) -> PeakSource: ...
    @property
    def problem(self) -> str | None: ...
    @property
    def uuids(self) -> tuple[str, ...]: ...
    @property
    def gpu_indices(self) -> tuple[int, ...]: ...
    @property
    def throttled(self) -> frozenset[str]: ...
    @property
    def gpu_uuids(self) -> tuple[str, ...]: ...
    @property
    def energy(self) -> tuple[tuple[str, float, float | None], ...]: ...


@dataclass
class Link:
    """A client's connection. The kernel closes it when the process dies."""

    closed_at: float = math.inf
    stays_open_seconds: float | None = None  # if set, it must be kept although it is idle


class Process:
    """One process: its latest snapshot, and the series made from its earlier ones."""

    def __init__(
        self, snapshot: Snapshot, device_peak: DevicePeakLike, limits: Limits, now: float
    ) -> None:
        self.started_at = now - snapshot.age_seconds
        self.first_seen = now
        self.window = Window(limits.window)
        self.step_stats = StepStats(limits.window)
        self.phases = PhaseTimes()
        self.stages = StageRates(limits.window, limits.stall_after)
        self.throttling = Throttling(limits.window, snapshot.interval_seconds)
        self.outcome: Outcome | None = None
        self.excused_until = -math.inf  # its silence up to this time does not count
        self.evidence = RankEvidence()
        self._connection: Link | None = None  # of its latest snapshot
        self._keeps_connection = self._is_asked_in_a_stall = False
        self._limits = limits
        self._late_warmup: TimedWork | None = None
        self.update(snapshot, device_peak, now)

    def update(self, snapshot: Snapshot, device_peak: DevicePeakLike, now: float) -> None:
        self.snapshot = snapshot
        self.device_peak = device_peak
        self.last_seen = now
        self._link: Link | None = None
        self._take_evidence(now)
        if snapshot.late_warmup != self._late_warmup:
            self._late_warmup, seconds = snapshot.late_warmup, self._limits.window
            self.window, self.step_stats = Window(seconds), StepStats(seconds)
            self.phases = PhaseTimes()
        self.all_timed = WorkInterval.of(snapshot.timed)  # for counters, which must never fall
        self.timed = self._after_warmup(self.all_timed)
        self.times = snapshot.spent
        start = end = self.timed
        if (last_step := snapshot.last_step) is not None:
            end = self._after_warmup(WorkInterval.of(last_step.end))
            end = self.timed if end == self.timed else end  # it mostly is, and takes memory
            is_first = self.window.is_empty
            start = self._after_warmup(WorkInterval.of(last_step.start)) if is_first else end
        before = start if self.window.is_empty else self.window.latest
        self.window.extend(start, end)
        self.new_steps = self.window.latest.since(before)  # that this snapshot has brought
        self.step_stats.extend(
            self.window.latest, snapshot.compute, snapshot.phases, snapshot.shared_by
        )
        self.stages.update(snapshot)
        self.throttling.add(device_peak.throttled)

        # What a view asks of every rank, many times over.
        self.rank = snapshot.rank
        place = snapshot.parallelism
        self.pipeline_stage = place.stage if place and place.pipeline > 1 else None
        self.has_reported = snapshot.seconds_since_report is not None
        self.has_ended = snapshot.status != "running"
        self.has_rate = self.window.span.seconds >= SHORTEST_RATE_SECONDS
        self.world_devices = snapshot.world_size * snapshot.devices
        # The devices that this process reports for, and their peak together.
        self.devices = self.world_devices if snapshot.scope == "job" else snapshot.devices
        peak = device_peak.peak_flops_per_second
        self.peak_flops_per_second = None if peak is None else peak * self.devices
        # Past the stall limit, whether in a pause or not: its rates are 0.
        self.is_halted = self.idle_seconds > self.stall_limit_seconds
        self._silent_after = max(self._limits.stall_after, 3 * snapshot.interval_seconds)
        # A process can outlive its command: briefly while it shuts down, or for good. In the
        # second case, it gets its own state back after --stall-after.
        has_lived_on = now - self.excused_until > self._silent_after
        if has_lived_on or snapshot.status == "finished":
            self.outcome = None

    def _take_evidence(self, now: float) -> None:
        """Move the evidence out of the snapshot, which any reader may get."""
        snapshot, evidence = self.snapshot, self.evidence
        if evidence.looks:
            paused_at = now - (
                math.inf if snapshot.pause_seconds is None else snapshot.pause_seconds
            )
            reported_at = -math.inf if snapshot.seconds_since_report is None else self.reported_at
            moments = reported_at, paused_at, self.pause_ended_at, self.in_long_phase_at
            evidence.note_progress(max(*moments, self.progressed_at))
        if snapshot.stacks:
            evidence.take_stacks(snapshot.stacks, now, in_a_stall=self._is_asked_in_a_stall)
            if snapshot.provisional and evidence.changed_at == now:
                evidence.progressed_at = now  # it may be a program that works and never trains
        self._is_asked_in_a_stall = False
        evidence.take_failure(snapshot.failure, now)
        if snapshot.stacks or snapshot.failure:
            self.snapshot = replace(snapshot, stacks=None, failure=None)

    def ask(self, now: float, *, run_has_stalled: bool) -> EvidenceRequest | None:
        """Return what the reply to its latest snapshot is to ask for."""
        if not self.snapshot.gives_stacks or self.has_ended:
            return None
        self._is_asked_in_a_stall = run_has_stalled and self.shares_a_stall
        return self.evidence.request(now, in_a_stall=self._is_asked_in_a_stall)

    @property
    def shares_a_stall(self) -> bool:
        """Whether a stall of its run includes it. It may have reported later than its peers."""
        return self.idle_seconds >= self._limits.stall_after / 2

    @property
    def disconnected_at(self) -> float | None:
        """When its connection closed, if that shows that it has died without a last snapshot."""
        if self.has_ended or not (self._connection and self._keeps_connection):
            return self.evidence.disconnected_at
        at = self._connection.closed_at
        # Later than this, the daemon or a proxy may have closed it for being idle.
        return at if at - self.last_seen <= min(self._silent_after, _IDLE_SECONDS) else None

    @property
    def may_be_frozen(self) -> bool:
        """Whether its connection has outlasted its snapshots."""
        return self._keeps_connection and self.disconnected_at is None

    def watch(self, link: Link) -> None:
        """Count a paused process as alive while the connection of its latest snapshot is open.

        A save may hold the GIL for minutes. The client cannot send anything in that time.
        """
        self._keeps_connection, self._connection = link is self._connection, link
        is_paused = self.snapshot.pause_begins or self.snapshot.pause_seconds is not None
        self._link = link if is_paused else None
        link.stays_open_seconds = self._limits.pause_limit if is_paused else None

    def _alive_at(self, now: float) -> float:
        """Return the latest time at which the process counts as alive."""
        seen_at = max(self.last_seen, self.excused_until)
        if self._link is None:
            return seen_at
        limit_at = self.last_seen - (self.snapshot.pause_seconds or 0) + self._limits.pause_limit
        return max(seen_at, min(now, self._link.closed_at, limit_at - self._silent_after))

    def is_blocked_in_a_pause(self, now: float) -> bool:
        return self._link is not None and now - self.last_seen > 2 * self.snapshot.interval_seconds

    def end_with_command(self, outcome: Outcome, now: float) -> None:
        self.outcome, self.excused_until = outcome, now

    def _after_warmup(self, work: WorkInterval) -> WorkInterval:
        return work.since(WorkInterval.of(self._late_warmup)) if self._late_warmup else work

    @property
    def whereabouts(self) -> str:
        """The rank, its host and its GPU, as the subject of a finding's sentence."""
        host, gpus = self.snapshot.host, self.device_peak.gpu_indices
        name = f"Rank {self.rank} on {host}" if host else f"Rank {self.rank}"
        if gpus:
            return f"{name}, GPU {' and '.join(map(str, gpus))},"
        return f"{name}, {self.device_peak.uuids[0]}," if self.device_peak.uuids else name

    @property
    def has_ended_well(self) -> bool:
        return self.snapshot.status in ("finished", "exited")

    @property
    def final_state(self) -> RunState | None:
        """The state that the process has ended in, or None if it may still be there."""
        status = self.snapshot.status
        if status == "running":
            return self.outcome
        return self.outcome if self.outcome in ("cancelled", "failed") else status

    @property
    def has_ended_on_purpose(self) -> bool:
        return self.final_state in ("finished", "exited", "cancelled")

    @property
    def closing_seconds(self) -> float:
        """The part of `times.other` that lies between its last report and its end."""
        if self.times is None or not self.has_ended:
            return 0
        return max(self.times.other - self.timed.other_seconds, 0)

    @property
    def gives_flops(self) -> bool:
        if self.has_rate:
            return self.window.span.flops_seconds >= SHORTEST_RATE_SECONDS
        return self.snapshot.total.flops > 0

    @property
    def idle_seconds(self) -> float:
        """The time without a report, as of the latest snapshot."""
        idle = self.snapshot.seconds_since_report
        return self.snapshot.age_seconds if idle is None else idle

    @property
    def reported_at(self) -> float:
        return self.last_seen - self.idle_seconds

    @property
    def progressed_at(self) -> float:
        stages = self.snapshot.stages
        idle_seconds = min((stage.idle_seconds for stage in stages), default=math.inf)
        moved_at = self.evidence.progressed_at
        return max(self.last_seen - idle_seconds, -math.inf if moved_at is None else moved_at)

    @property
    def stall_limit_seconds(self) -> float:
        if (joining := self.snapshot.joining_seconds) is not None:
            return min(self._limits.start_limit, self.idle_seconds - joining + _JOINING_SECONDS)
        if not self.has_rate:
            return self._limits.start_limit
        gap, span = self.snapshot.usual_gap_seconds, self.window.span
        if gap is None:
            gap = span.seconds / max(span.steps, 1)
        return max(self._limits.stall_after, 3 * gap)

    @property
    def pause_ended_at(self) -> float:
        since = self.snapshot.seconds_since_pause
        return float("-inf") if since is None else self.last_seen - since

    @property
    def in_long_phase_at(self) -> float:
        """The latest time at which it was in a named phase or a compilation, within the limit."""
        long = self.snapshot.long_phases
        return -math.inf if long is None else self.last_seen - long.seconds_since

    def is_live(self, now: float) -> bool:
        if self.has_ended or self.outcome:
            return False
        return now - self._alive_at(now) <= self._silent_after

    def has_expired(self, now: float) -> bool:
        """Return whether it is past `--expire-after`. Its run may still keep it."""
        # Never between two snapshots of a client whose interval is the longer.
        return now - self._alive_at(now) > max(
            self._limits.expire_after, 0 if self.has_ended else 2 * self.snapshot.interval_seconds
        )

    def state(self, now: float, pause_ended_at: float, progressed_at: float) -> RunState:
        """Return the process's state.

        `pause_ended_at` and `progressed_at` are the latest of the whole run. After a save, every
        rank needs time for a step. Before the first step, all ranks may wait for one that prepares
        data.
        """
        snapshot = self.snapshot
        if final_state := self.final_state:
            return final_state
        if not self.is_live(now):
            return "silent"
        if snapshot.pause_seconds is not None:
            return "paused" if snapshot.pause_seconds < self._limits.pause_limit else "stalled"
        if self.is_blocked_in_a_pause(now):
            return "paused"
        excused_at = pause_ended_at if self.has_rate else max(pause_ended_at, progressed_at)
        if self.is_halted and self.last_seen - excused_at > self.stall_limit_seconds:
            return "stalled"
        return "running" if self.has_rate else "starting"
