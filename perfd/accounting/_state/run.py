"""Holds one run: its processes, its attempts and its counters."""

import math
from collections import defaultdict, deque
from itertools import pairwise

from perfd.accounting._evidence_views import Evidence
from perfd.accounting._state.attempts import Attempt, RankProcess
from perfd.accounting._state.phases import RunPhases
from perfd.accounting._state.process import Limits
from perfd.accounting._state.redone_steps import MOST_ATTEMPTS, RedoneSteps
from perfd.accounting._state.totals import (
    Share,
    Total,
    add_up,
    as_one,
    count_attempts,
    share_of,
    total_of,
)
from perfd.accounting._windows.recent_rates import RecentRates
from perfd.accounting.views import Counters, RankCounters, RunView
from perfd.protocol import Snapshot

_MOST_TAGS = MOST_ATTEMPTS // 2
_GAP_INTERVALS = 3  # without a snapshot from any rank, after which the fault may be the daemon's
_MOST_RESTART_TIMES = 32

# Selects the attempts from the first one with this tag, or from the one with this number.
Since = str | int | None


class Run:
    def __init__(self, name: str, serial: int, limits: Limits) -> None:
        self.name = name
        self.serial = serial  # tells it from an earlier, forgotten run of that name
        self.processes: dict[str, RankProcess] = {}
        self.counters = Counters()
        self.rank_counters: defaultdict[int, RankCounters] = defaultdict(RankCounters)
        self.redone = RedoneSteps()
        self.recent_rates = RecentRates()
        self.view: RunView | None = None  # from the latest refresh, for replies
        self.refreshed_at = -math.inf
        self.kept_evidence: Evidence | None = None  # shown once the run has gone on or restarted
        self.is_provisional = True  # so far, all its processes have been
        self.attempt_number = 0
        self.launch_began_in = 0  # the first attempt after one that ended on purpose
        self.restarted_at: deque[float] = deque(maxlen=_MOST_RESTART_TIMES)
        self.least_restarts = 0  # that are known from elsewhere
        self.first_attempt_by_tag: dict[str, int] = {}
        self._limits = limits
        self._phases = RunPhases(limits.window)
        self._attempt: Attempt | None = None
        self._reporting_attempt: Attempt | None = None  # the latest in which a rank has reported
        self._latecomers: Attempt | None = None
        self._processes_by_rank: dict[int, list[RankProcess]] = {}
        self._forgotten: dict[int, Share] = {}  # by attempt

    def admit(self, process: RankProcess) -> None:
        """Add a process at its first snapshot."""
        self.processes[process.snapshot.client_id] = process
        self._processes_by_rank.setdefault(process.rank, []).append(process)
        attempt = self._attempt
        if attempt is None or attempt.excludes(process, self._limits):
            if attempt is None or not attempt.reporters or process.started_at >= attempt.started_at:
                if attempt is not None:
                    self._note_successor(attempt, process)
                self._attempt = process.attempt
                self.attempt_number += 1
                if attempt is not None and attempt.reporters:
                    self._reporting_attempt = attempt
                if self._reporting_attempt is not None:
                    process.attempt.follow(self._reporting_attempt, self.attempt_number)
            else:
                self._admit_latecomer(process)
                return
        process.started_in_attempt = self.attempt_number
        self.update(process)

    def _note_successor(self, attempt: Attempt, process: RankProcess) -> None:
        """Note whether the process that replaces an attempt begins a new launch, or a restart."""
        if attempt.has_ended_on_purpose:
            self.launch_began_in = self.attempt_number + 1
            is_a_restart = process.snapshot.restarts > 0
        else:  # processes that do not know their ranks yet also replace each other
            states = (each.final_state for each in self.in_attempt(self.attempt_number))
            is_a_restart = bool(attempt.reporters) or "failed" in states
        if is_a_restart:
            self.restarted_at.append(process.started_at)

    def has_processes(self, since: Since) -> bool:
        """Return False if only earlier attempts are left, because later processes withdrew."""
        first = self.first_attempt(since)
        return any(process.seen_in_attempt >= first for process in self.processes.values())

    @property
    def has_ended_on_purpose(self) -> bool:
        return self._attempt is not None and self._attempt.has_ended_on_purpose

    def _admit_latecomer(self, process: RankProcess) -> None:
        """Add a process that is older than the attempt it clashes with.

        It stays retired, unless it sends another snapshot.
        """
        if self._latecomers is None or self._latecomers.excludes(process, self._limits):
            self._latecomers = process.attempt
        process.join(self._latecomers)
        process.seen_in_attempt = self.attempt_number - 1
        self._count(process)

    def update(self, process: RankProcess) -> None:
        """Count a process's latest snapshot.

        A process that outlives its attempt joins the newest.
        """
        attempt = self._attempt
        process.seen_in_attempt = self.attempt_number
        if attempt is not None and attempt.world_size == process.snapshot.world_size:
            process.join(attempt)
        if process.started_in_attempt == self.attempt_number:
            self.redone.note(self.attempt_number, process.snapshot)
            process.attempt.note_start(process.snapshot)
        if process.snapshot.tag:
            tags = self.first_attempt_by_tag
            tags.setdefault(process.snapshot.tag, self.attempt_number)
            if len(tags) > _MOST_TAGS:
                del tags[next(iter(tags))]
        self._count(process)

    def excuse_gap(self, process: RankProcess, now: float) -> None:
        """Give the other ranks time to report, if `process` is the first after a gap.

        When no rank gets through, the daemon or the network may have stopped. Their snapshots then
        come back one by one, and the later ones must not look dead.
        """
        heard_at = process.attempt.last_seen
        if now - heard_at > _GAP_INTERVALS * process.snapshot.interval_seconds:
            for peer in self.processes.values():
                # Only once for each silence, or a slow peer would keep a dead rank alive.
                is_owed = peer.is_live(heard_at) and peer.last_seen >= peer.excused_until
                if peer.attempt is process.attempt and is_owed:
                    peer.excused_until = now

    def _count(self, process: RankProcess) -> None:
        attempt = process.attempt
        self.is_provisional &= process.snapshot.provisional
        was_settled = attempt.has_two_reporters_on_a_node
        attempt.note(process)
        if not process.unreadable_count_variables:
            process.deltas.count_tokens(process, self.counters)
        self._phases.add(process)
        process.deltas.count_rank(process, self.rank_counters[process.rank])
        process.deltas.count_phases(process, self.counters, self.rank_counters[process.rank])
        transfer = process.peers.waits.recent_transfer_seconds if process.has_peers else None
        process.deltas.count_waiting(process, transfer, self.counters)
        # A rank that leaves the reporting to others would be starting for good.
        if process.times is not None and (process.has_reported or not attempt.reporters):
            times = process.with_peers_pauses(lambda each: each.deltas.times_since_baseline(each))
            process.deltas.count_time(times, process.devices, self.counters)
        # FLOPs wait while their scope is in doubt, and all are counted once it is not.
        just_settled = attempt.has_two_reporters_on_a_node and not was_settled
        for each in self.processes.values() if just_settled else (process,):
            if not each.is_ambiguous:
                flops = each.deltas.count_flops(each, self.counters)
                self.rank_counters[each.rank].model_flops += flops

    def remove(self, process: RankProcess) -> None:
        del self.processes[process.snapshot.client_id]
        process.attempt.forget(process, self._limits)
        self._processes_by_rank[process.rank].remove(process)
        if not self._processes_by_rank[process.rank]:
            del self._processes_by_rank[process.rank]
            self.rank_counters.pop(process.rank, None)

    def keep(self, attempt_number: int, share: Share) -> None:
        """Keep a forgotten process's share in the run's totals."""
        earlier = self._forgotten.get(attempt_number, Share())
        self._forgotten[attempt_number] = add_up((earlier, share))
        if len(self._forgotten) > MOST_ATTEMPTS:  # as in a loop of crashes
            starts = {*self.first_attempt_by_tag.values(), self._began_in}
            pairs = pairwise(sorted(self._forgotten))
            first, second = next((a, b) for a, b in pairs if not any(a < n <= b for n in starts))
            self._forgotten[second] = as_one(self._forgotten.pop(first), self._forgotten[second])

    def unexpired(self, now: float) -> list[RankProcess]:
        """Return the processes that a read may show. Only a write removes the expired ones."""
        expired = set(self.expired(now))
        return [process for process in self.processes.values() if process not in expired]

    def expired(self, now: float) -> list[RankProcess]:
        """Return the processes that are past `--expire-after`, unless they explain some trouble.

        While an attempt has other ranks, it keeps those that failed or went silent. While those
        ranks hang, it also keeps those that ended well, because they may have left too early.
        So it never holds more processes than ranks that it has had.
        """
        overdue = [process for process in self.processes.values() if process.has_expired(now)]
        if not overdue:
            return overdue
        attempt = self._attempt
        rest = [
            p for p in self.processes.values() if p.attempt is attempt and not p.has_expired(now)
        ]
        is_hanging = any(process.is_halted and not process.has_ended_on_purpose for process in rest)

        def is_kept(process: RankProcess) -> bool:
            is_current = process.attempt is attempt and process.attempt.is_held_by(process)
            return is_current and (is_hanging or not process.has_ended_on_purpose)

        return [process for process in overdue if not (rest and is_kept(process))]

    def ended_before(self, moment: float) -> bool:
        return all(
            process.final_state and max(process.last_seen, process.excused_until) < moment
            for process in self.processes.values()
        )

    def in_attempt(self, number: int) -> list[RankProcess]:
        return [process for process in self.processes.values() if process.seen_in_attempt == number]

    def first_in_rank(self, rank: int) -> RankProcess | None:
        return next(iter(self._processes_by_rank.get(rank, ())), None)

    def would_outgrow(self, snapshot: Snapshot, most_ranks: int) -> bool:
        """Return whether a new rank would pass the limit.

        An attempt also remembers expired ranks.
        """
        return any(
            attempt.world_size == snapshot.world_size
            and attempt.size >= most_ranks
            and not attempt.has_seen(snapshot.rank)
            for attempt in (self._attempt, self._latecomers)
            if attempt is not None
        )

    @property
    def has_forgotten_some(self) -> bool:
        return bool(self._forgotten)

    def first_attempt(self, tag: Since) -> int:
        return self.first_attempt_by_tag.get(tag, 0) if isinstance(tag, str) else tag or 0

    @property
    def _began_in(self) -> int:
        """The first attempt since an earlier run under this name ended on purpose."""
        return self._attempt.run_began_in if self._attempt else 0

    def redone_steps(self, tag: Since, restarts: int) -> int | None:
        return self.redone.redone_steps(self.first_attempt(tag), restarts, self._began_in)

    def total(self, now: float, tag: Since = None) -> Total:
        """Add up the whole run, or the attempts that `tag` selects."""
        shares = defaultdict(list, {number: [share] for number, share in self._forgotten.items()})
        for process in self.processes.values():
            shares[process.seen_in_attempt].append(
                share_of(process, is_lost=not process.is_live(now))
            )
        first = self.first_attempt(tag)
        attempts = {number: add_up(shares[number]) for number in sorted(shares) if number >= first}
        ranks = len(self._attempt.reporters) if self._attempt else 0
        own = [share for number, share in attempts.items() if number >= self._began_in]
        return total_of(list(attempts.values()), ranks)._replace(attempts=count_attempts(own))
