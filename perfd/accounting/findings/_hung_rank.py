"""Finds the rank that a hang began with: by the stacks, or else by its snapshots.

The first of these rules that applies decides:

1. Some ranks fell silent while their peers still reported.
2. The stacks and collectives show the cause, by the rules in `_evidence/hang.py`.
3. A minority is a step behind, or is inside its loader or a pause. On a CPU, it may also be inside
   a pass or compute(). This needs no stacks, so it works with older clients too.

In rule 3, a minority is up to half of a pipeline stage's ranks if the whole run reports to this
daemon. Otherwise it is up to a quarter.
"""

from collections.abc import Sequence

from perfd.accounting._evidence.words import has_a_gpu
from perfd.accounting._kinds import HUNG_RANK
from perfd.accounting._pipelines import by_stage
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting.findings._facts import RunFacts
from perfd.accounting.views import Finding

_GONE = "Look in its node's logs for a kill, a lack of memory or a reboot."
_FROZEN = (
    "Its connection is still open. So the process is stopped or holds Python's GIL, or its node is "
    "down. `py-spy dump` can read its stack."
)


def find(facts: RunFacts) -> list[Finding]:
    roster, now, trouble = facts.roster, facts.now, facts.trouble
    processes = roster.reporting_ranks
    may_compare = len(processes) > 1 and roster.state in ("failed", "silent", "stalled")
    if may_compare and (silent := _silent(processes, now)):
        return silent
    if verdicts := trouble.hang.verdicts:
        return [Finding(kind=HUNG_RANK.name, **verdict._asdict()) for verdict in verdicts]
    if not may_compare or trouble.is_collecting:
        return []
    # A rank that is known to wait in a collective is behind only because of another.
    waiting = {process.rank for process in trouble.hang.waiting if not has_a_gpu(process)}
    if len(processes) < processes[0].reporters:
        return []  # the cause is likely to have gone with the rank that is missing
    is_whole = len(processes) == processes[0].snapshot.world_size
    found = (f for ranks in by_stage(processes).values() for f in _stopped_first(ranks, is_whole))
    return [each for each in found if each.rank not in waiting]


def _silent(processes: Sequence[RankProcess], now: float) -> list[Finding]:
    """Name the ranks that fell silent while others still sent snapshots."""
    silent = [
        process for process in processes if not process.has_ended and not process.is_live(now)
    ]
    if not silent:
        return []
    margin = 3 * processes[0].snapshot.interval_seconds
    first_at = min(process.last_seen for process in silent)
    first = [process for process in silent if process.last_seen - first_at <= margin]
    ended_before = any(
        p.snapshot.status == "failed" and p.last_seen <= first_at + margin for p in processes
    )
    if ended_before or max(process.last_seen for process in processes) - first_at <= 2 * margin:
        return []  # a launcher has killed them
    return [
        _finding(
            process,
            f"stopped reporting {now - process.last_seen:.0f} s ago, while its peers still "
            f"reported.{_last_step(process)} {_FROZEN if process.may_be_frozen else _GONE}",
        )
        for process in first
    ]


def _stopped_first(processes: Sequence[RankProcess], is_whole: bool) -> list[Finding]:
    """Name a minority that is a step behind, or that is stuck in another place than the rest."""
    waiting = [process for process in processes if process.is_halted and not process.has_ended_well]
    if not waiting:
        return []
    # Among a part of the ranks, half of them may differ by chance, in a hang that began elsewhere.
    most = len(processes) // 2 if is_whole else len(processes) // 4

    steps = {process: process.snapshot.step for process in processes}
    known = [step for step in steps.values() if step is not None]
    lowest = min(known) if len(known) == len(processes) else None
    behind = [process for process in processes if steps[process] == lowest]
    if known and len(behind) <= most:
        ahead = (process for process in processes if steps[process] != lowest)
        peer = min(ahead, key=lambda process: (steps[process], process.reported_at))
        if all(_has_stopped_before(process, peer) for process in behind):
            return [_behind(process, peer.snapshot.step) for process in behind]

    places = {process: place for process in waiting if (place := _place(process))}
    if len(places) > most or len(waiting) < len(processes):
        return []
    return [
        _finding(
            process,
            f"has reported no step for {process.idle_seconds:.0f} s{_at_step(process)}, and is "
            f"inside {place}, unlike its peers. {_advice(process)}",
        )
        for process, place in places.items()
    ]


def _has_stopped_before(process: RankProcess, peer: RankProcess) -> bool:
    """Return whether a rank really stopped first. It may only have the older snapshot."""
    if process.has_ended or not process.is_halted:
        return process.has_ended
    stepped_on = peer.timed.time_spent.step - process.timed.time_spent.step
    # A single long step shows nothing: this rank's next snapshot may end it too.
    has_left_it = (
        stepped_on > process.stall_limit_seconds and peer.timed.steps > process.timed.steps + 1
    )
    return (
        has_left_it or process.last_seen - peer.reported_at > 2 * process.snapshot.interval_seconds
    )


def _behind(process: RankProcess, peers_step: int | None) -> Finding:
    step, place = process.snapshot.step, _place(process)
    evidence = "has reported no step" if step is None else f"last reported step {step}"
    advice = _advice(process)
    if process.has_ended:
        evidence += f" and has {process.snapshot.status}"
        advice = "Read its log, and check that every rank gets the same number of batches."
    elif place:
        evidence += f" and is inside {place}"
    return _finding(process, f"{evidence}, while its peers reached step {peers_step}. {advice}")


def _place(process: RankProcess) -> str | None:
    if process.snapshot.pause_seconds is not None:
        return "a pause"
    if process.snapshot.inside_seconds < process.stall_limit_seconds:
        return None  # it may be just passing through, as a long gap ends
    compute = (
        "compute()" if process.snapshot.compute or not process.snapshot.phases else "the model"
    )
    return {"data": "its loader", "compute": compute}.get(process.snapshot.inside or "")


def _advice(process: RankProcess) -> str:
    if process.snapshot.inside == "data":
        return "Check the storage that holds the data, and the sample that the loader reads."
    look = "`perfd stacks`" if process.snapshot.gives_stacks else "`py-spy dump`"
    xids = ", and look for Xid errors on its node" * has_a_gpu(process)
    return f"Read its stack with {look}{xids}."


def _last_step(process: RankProcess) -> str:
    step = process.snapshot.step
    return "" if step is None else f" Its last snapshot had step {step}."


def _at_step(process: RankProcess) -> str:
    return "" if process.snapshot.step is None else f" after step {process.snapshot.step}"


def _finding(process: RankProcess, rest: str) -> Finding:
    return Finding(kind=HUNG_RANK.name, rank=process.rank, message=f"{process.whereabouts} {rest}")
