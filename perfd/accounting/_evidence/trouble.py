"""Builds a run's `evidence`, `stall` and `stacks` from its processes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from perfd.accounting._evidence import words
from perfd.accounting._evidence.crash import Crash
from perfd.accounting._evidence.groups import stack_groups
from perfd.accounting._evidence.hang import Hang
from perfd.accounting._evidence_views import Evidence, LiveStacks, Stall
from perfd.accounting._state.process import Process
from perfd.accounting._state.rank_evidence import LOOKS_FOR_A_VERDICT
from perfd.accounting._state.roster import Roster

_ANSWERS_SHOWN_SECONDS = 60.0
_SLACK_SECONDS = 2.0
_SAME_SECONDS = 20.0  # the ranks of one stall send their first stacks within this time
_STUCK_STATES = ("stalled", "silent", "failed", "cancelled")
_NO_STACKS = (
    " No rank has sent its stack. A rank sends it only if its client is new enough and "
    "PERFD_EVIDENCE is not 0."
)


class Trouble:
    """The hang and the crash of one attempt. `processes` has one for each rank, in order."""

    def __init__(self, processes: Sequence[Process], now: float, *, is_stuck: bool = True) -> None:
        self._processes, self._now, self._is_stuck = processes, now, is_stuck

    @classmethod
    def of(cls, roster: Roster, now: float) -> "Trouble":
        processes = [process for process, _ in roster.ranks]
        return cls(processes, now, is_stuck=roster.state in _STUCK_STATES)

    @classmethod
    def of_ended(cls, processes: Iterable[Process], now: float) -> "Trouble":
        """For the processes of an attempt that is over, which has no roster any more."""
        latest = sorted(processes, key=lambda process: (process.has_reported, process.started_at))
        by_rank = {process.rank: process for process in latest}
        return cls([by_rank[rank] for rank in sorted(by_rank)], now)

    @cached_property
    def hang(self) -> Hang:
        return Hang(self._processes if self._is_stuck and not self.is_collecting else ())

    @cached_property
    def crash(self) -> Crash:
        return Crash(self._processes, self._now)

    @cached_property
    def is_collecting(self) -> bool:
        """Whether stacks are about to arrive. A verdict from some of them could be wrong."""
        if not self._is_stuck:
            return False
        looked = [at for p in self._processes if (at := p.evidence.first_look_at) is not None]
        since_first = self._now - min(looked, default=self._now)
        return any(
            process.snapshot.gives_stacks
            and process.evidence.looks < LOOKS_FOR_A_VERDICT
            and process.shares_a_stall
            and not process.final_state
            and max(self._now - process.last_seen, since_first / 2)
            <= process.snapshot.interval_seconds + _SLACK_SECONDS
            for process in self._processes
        ) and any(process.is_halted for process in self._processes)

    def evidence(self, unix_offset: float, hung: Sequence[words.Verdict] = ()) -> Evidence | None:
        """`hung` are the run's `hung_rank` findings. They may name a rank that sends no stack."""
        hang, crash = self.hang, self.crash
        if not (hang.stuck or crash.message):
            return None
        # Peers that time out in a hang, or lose the hung rank to a kill, add nothing to its cause.
        is_a_crash = crash.first is not None or not hang.stuck
        if is_a_crash:
            verdicts, message = [crash.verdict] if crash.verdict else [], crash.message or ""
        elif hung and hung[0] not in hang.verdicts:
            verdicts, message = list(hung), f"{hung[0].message} {hang.places}"
        else:
            verdicts, message = hang.verdicts, hang.message
        ranks = tuple(each.rank for each in verdicts if each.rank is not None)
        stacks, omitted_stacks = stack_groups(hang.stuck, ranks)
        failures, omitted_failures = crash.groups()
        looked = (at for p in hang.stuck if (at := p.evidence.first_look_at) is not None)
        steps = (process.snapshot.step for process in self._processes)
        return Evidence(
            kind="crash" if is_a_crash else "hang",
            message=message,
            ranks=ranks,
            step=max((step for step in steps if step is not None), default=None),
            time=(crash.began_at if is_a_crash else min(looked)) + unix_offset,
            failures=failures,
            stacks=stacks,
            omitted_ranks=omitted_stacks + omitted_failures,
            memory_bytes=crash.memory_bytes,
        )

    def stall(self, roster: Roster, cause: words.Verdict | None) -> Stall | None:
        """`cause` is a finding that explains it."""
        states = {state for _, state in roster.ranks}
        reporting = set(roster.reporting_ranks)
        stalled = [p for p, state in roster.ranks if state == "stalled" and p in reporting]
        if not stalled or "paused" in states:  # they wait for the rank that is in a pause
            return None
        latest = max(stalled, key=lambda process: process.reported_at)
        seconds = self._now - latest.reported_at
        head = f"No step has come for {seconds:.0f} s{words.at_step(latest)}."
        if not latest.has_reported:
            head = f"The first step has not come after {seconds:.0f} s."
        if cause is None:
            can_answer = any(process.snapshot.gives_stacks for process in stalled)
            told = f" {self.hang.message}" if self.hang.stuck else _NO_STACKS * (not can_answer)
            told, plain = head + told, head
        else:
            told, plain = f"{head} {cause.message}", f"{head} {cause.plain_message}"
        return Stall(
            seconds=seconds, message=told, plain_message=plain, collecting=self.is_collecting
        )

    def live_stacks(self) -> LiveStacks | None:
        """Return the answers to the latest `perfd stacks`."""
        since = self._now - _ANSWERS_SHOWN_SECONDS
        asked = [
            process
            for process in self._processes
            if process.evidence.asked_at is not None and process.evidence.asked_at > since
        ]
        if not asked:
            return None
        groups, omitted = stack_groups(each for each in asked if each.evidence.has_answered)
        rest = [process for process in asked if not process.evidence.has_answered]
        return LiveStacks(
            groups=groups,
            omitted_ranks=omitted,
            awaited_ranks=tuple(p.rank for p in rest if p.snapshot.gives_stacks),
            unable_ranks=tuple(p.rank for p in rest if not p.snapshot.gives_stacks),
        )


def to_keep(kept: Evidence | None, new: Evidence | None) -> Evidence | None:
    """Choose the evidence that stays once a run goes on.

    The ranks leave a stall one by one, so the last evidence of it has only some of them.
    """
    if new is None or new.earlier:
        return kept
    return kept if kept and _is_a_part_of(new, kept) else replace(new, earlier=True)


def _is_a_part_of(new: Evidence, kept: Evidence) -> bool:
    """Return whether it is of the same hang, and has fewer ranks or no longer names the cause."""
    is_the_same = kept.kind == new.kind == "hang" and new.time - kept.time < _SAME_SECONDS
    return is_the_same and (_ranks_in(new) < _ranks_in(kept) or bool(kept.ranks and not new.ranks))


def _ranks_in(evidence: Evidence) -> int:
    return evidence.omitted_ranks + sum(len(group.ranks) for group in evidence.stacks)
