"""Finds the cause of a hang from the ranks' stacks and collectives.

The first of these rules that applies decides:

1. The same collective of a group is another operation on some ranks, or an all-reduce or broadcast
   of another size. A stray barrier() or a skipped all-reduce causes this mismatch. Ranks are named
   only if the other side is a majority, so never in a run of two.
2. Some ranks wait in a collective that another rank has not entered. That rank is named.
3. Each rank waits in a group that another waiting rank has not entered. No rank is named.
4. No collective is known, as in JAX, and a minority has another stack. That minority is named.

The flight recorder is a private part of torch. If it is missing, turned off or changed, only the
stacks count, and a collective has no number.
"""

from collections.abc import Sequence
from functools import cached_property

from perfd._evidence import Collectives
from perfd.accounting._evidence import words
from perfd.accounting._evidence.groups import by_stack, grouped, pending, waits_in, where
from perfd.accounting._evidence.words import Verdict
from perfd.accounting._kinds import MOST_OF_A_KIND
from perfd.accounting._pipelines import by_stage
from perfd.accounting._state.process import Process

_MOST_PLACES = 3  # in one message
_SAME_ORDER = "Make every rank call the same collectives in the same order."
_MISMATCH = "Mismatch: the ranks are in different collectives."
_PLAIN_MISMATCH = f"{_MISMATCH} {_SAME_ORDER}"
_THREADS = ("threading.py", "queue.py", "concurrent/futures/_base.py")


class Hang:
    """`processes` has one process for each rank that is known, in order."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self._processes = processes
        # The ranks that have sent stacks in a stall, and have made no progress since.
        self.stuck = [
            process
            for process in processes
            if process.evidence.looks and process.final_state not in ("finished", "exited")
        ]
        self.waiting = [process for process in self.stuck if _is_waiting(process)]

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """What the evidence proves. It is empty if that is only where the ranks are."""
        found = self._same_number() or self._not_entered() or self._deadlock() or self._odd_ones()
        return found[:MOST_OF_A_KIND]

    @cached_property
    def message(self) -> str:
        if self.verdicts:
            named = [each.rank for each in self.verdicts[1:] if each.rank is not None]
            more = f" Also see rank{'s' * (len(named) > 1)} {words.rank_ranges(named)}."
            return self.verdicts[0].message + more * bool(named)
        return self.places + self._advice_for_all()

    @cached_property
    def places(self) -> str:
        return _places(by_stack(self.stuck))

    def _advice_for_all(self) -> str:
        stuck = set(self.stuck)
        if others := [process for process in self._processes if process not in stuck]:
            what = "ended" if all(each.has_ended for each in others) else "sent no stack"
            return f" {words.subject(others, 'has', 'have')} {what}."
        if not self.waiting:
            is_alike = len(by_stack(self.stuck)) == 1 or _is_at_work(self.stuck[0])
            return f" {advice(self.stuck[0])}" * is_alike
        if elsewhere := words.others_elsewhere(self._processes):
            return elsewhere
        if len(self.waiting) < len(self.stuck):
            return ""
        xids = ", and look for Xid errors on the nodes" * words.has_a_gpu(self.stuck[0])
        return f" Every rank waits for the others. Check the network between them{xids}."

    def _same_number(self) -> list[Verdict]:
        """Find ranks that have called different operations as the same collective of a group."""
        calls = [(p, s) for p in self.waiting for s in pending(p) if s.number is not None]
        for same in grouped(calls, lambda call: (call[1].group, call[1].number)):
            sides = grouped(same, lambda call: (call[1].pending, _size_to_match(call[1])))
            if len(sides) > 1:
                has_one_name = len({state.pending for _, state in same}) < len(sides)
                return _mismatch(
                    [([p for p, _ in side], _call(side[0][1], has_one_name)) for side in sides]
                )
        return []

    def _not_entered(self) -> list[Verdict]:
        """Name the ranks that wait for nobody, while others wait for them."""
        waiting = set(self.waiting)
        free = [process for process in self.stuck if process not in waiting]
        if not (waiting and free):
            return []
        groups = by_stack(self.waiting)
        awaited = {state.group for process in self.waiting for state in pending(process)}
        missing = [(p, g) for p in free if (g := self._group_that_misses(p, groups))]
        # A rank that has entered all that its peers wait in is only on its way again.
        unknown = [p for p in free if not awaited & {s.group for s in p.evidence.collectives or ()}]
        if any(process.has_reported for process in self.waiting):
            unknown = [p for p in unknown if p.has_reported]  # others may only evaluate, or serve
        pairs = missing or [(process, groups[0]) for process in unknown]
        return [self._absent(p, group, bool(missing)) for p, group in pairs[:MOST_OF_A_KIND]]

    def _group_that_misses(
        self, process: Process, groups: list[list[Process]]
    ) -> list[Process] | None:
        fronts = ((group, pending(group[0])[:1]) for group in groups[: 4 * MOST_OF_A_KIND])
        return next((g for g, front in fronts if front and _misses(process, front[0])), None)

    def _absent(self, process: Process, group: list[Process], is_proved: bool) -> Verdict:
        stacks, who = process.evidence.stacks, words.address(process)
        rest = len(self.waiting) - len(group)
        others = f", and {rest:,} more wait{'s' * (rest == 1)} elsewhere" * bool(rest)
        claim = "has not entered it, and is" if is_proved else "is"
        place = words.in_function(stacks) if stacks else "elsewhere"
        return Verdict(
            process.rank,
            f"{where(group)}{others}. {who} {claim} {place}. {advice(process)}",
            f"{who} holds up {words.count(len(self.waiting), 'rank')}{words.at_step(process)}.",
        )

    def _deadlock(self) -> list[Verdict]:
        """Find ranks that each wait in a collective which another waiting rank has not entered."""
        if not self.waiting or len(self.waiting) < len(self.stuck):
            return []
        fronts = [(p, states[0]) for p in self.waiting if (states := pending(p))]
        if not fronts:  # without the flight recorder, only the functions' names show it
            sides = grouped(self.waiting, waits_in)
            names = [waits_in(side[0]) or "" for side in sides]
            is_whole = len(self.stuck) == self.stuck[0].snapshot.world_size
            # Each stage of a pipeline has collectives of its own.
            differ = any(len(grouped(s, waits_in)) > 1 for s in by_stage(self.waiting).values())
            if not (is_whole and differ and all(map(_is_a_collective, names))):
                return []
            return _mismatch(list(zip(sides, names, strict=True)))
        least: dict[str, int] = {}
        for state in (state for p in self.waiting for state in p.evidence.collectives or ()):
            least[state.group] = min(state.entered, least.get(state.group, state.entered))
        is_missed = (s.number is not None and least[s.group] < s.number for _, s in fronts)
        if len(fronts) < len(self.waiting) or not all(is_missed):
            return []
        # Here the larger side is only the larger group, so it may well hold the rank at fault.
        told = [
            self._side_of_a_deadlock([process for process, _ in side], side[0][1])
            for side in grouped(fronts, lambda f: (f[1].group, f[1].number))[:_MOST_PLACES]
        ]
        return [Verdict(None, " ".join((_MISMATCH, *told, _SAME_ORDER)), _PLAIN_MISMATCH)]

    def _side_of_a_deadlock(self, side: list[Process], call: Collectives) -> str:
        absent = [process for process in self.waiting if _misses(process, call)]
        waits = _side(side, f"{words.collective_name(call)} of group {call.group}")
        return f"{waits} {words.subject(absent, 'has', 'have')} not entered it."

    def _odd_ones(self) -> list[Verdict]:
        """Name a minority with another stack, in a framework whose collectives perfd cannot see."""
        if self.waiting or not self.stuck or any(p.evidence.collectives for p in self.stuck):
            return []
        is_whole = len(self.stuck) == self.stuck[0].snapshot.world_size
        stages = by_stage(self.stuck).values()
        return [verdict for stage in stages for verdict in _odd_ones_of(stage, is_whole)]


def _odd_ones_of(stage: list[Process], is_whole: bool) -> list[Verdict]:
    usual, *odd = by_stack(stage)
    if len(usual) <= len(stage) * (0.5 if is_whole else 0.74):
        return []
    return [
        Verdict(
            process.rank,
            f"{where(usual)}. {where([process])}. {advice(process)}",
            f"{words.address(process)} is at a different place in the code than the other "
            f"ranks{words.at_step(process)}.",
        )
        for process in [process for group in odd for process in group][:MOST_OF_A_KIND]
    ]


def _is_waiting(process: Process) -> bool:
    """DDP's wait shows in a stack only as the backward pass, so the flight recorder goes first."""
    stacks, is_recorded = process.evidence.stacks, process.evidence.collectives is not None
    may_be_ddp = stacks is not None and stacks.is_in_autograd and process.snapshot.world_size > 1
    return waits_in(process) is not None or (may_be_ddp and not is_recorded)


def _misses(process: Process, call: Collectives) -> bool:
    own = (state for state in process.evidence.collectives or () if state.group == call.group)
    return any(call.number is not None and state.entered < call.number for state in own)


def _size_to_match(state: Collectives) -> int | None:
    """In a gather or an all-to-all, the ranks' inputs may differ."""
    return state.elements if state.pending in ("all_reduce", "broadcast") else None


def _call(state: Collectives, with_size: bool) -> str:
    size = _size_to_match(state) if with_size else None
    return words.collective_name(state) + (
        "" if size is None else f" of {words.count(size, 'value')}"
    )


def _is_a_collective(name: str) -> bool:
    """Sends and receives differ between ranks by design. So may the ways to make a group."""
    return name.startswith(("all_", "barrier", "broadcast", "reduce", "gather", "scatter"))


def _side(side: list[Process], collective: str) -> str:
    line = words.at_line(by_stack(side)[0][0].evidence.stacks)
    return f"{words.subject(side, 'waits', 'wait')} in {collective}{line}."


def _mismatch(sides: list[tuple[list[Process], str]]) -> list[Verdict]:
    """Show each side, the largest first. Name the other ranks if that one is a majority."""
    message = " ".join((_MISMATCH, *(_side(*each) for each in sides[:_MOST_PLACES]), _SAME_ORDER))
    others = [process for side, _ in sides[1:] for process in side]
    if len(sides[0][0]) <= len(others):
        return [Verdict(None, message, _PLAIN_MISMATCH)]
    return [
        Verdict(each.rank, message, f"{_MISMATCH} {words.address(each)} differs from most ranks.")
        for each in others[:MOST_OF_A_KIND]
    ]


def _places(groups: list[list[Process]]) -> str:
    rest = sum(map(len, groups[_MOST_PLACES:]))
    more = f" {words.count(rest, 'more rank')} {'is' if rest == 1 else 'are'} elsewhere."
    return " ".join(f"{where(group)}." for group in groups[:_MOST_PLACES]) + more * bool(rest)


def _is_at_work(process: Process) -> bool:
    return process.evidence.changed_at is not None


def advice(process: Process) -> str:
    """Say what to check, from where a rank is."""
    stacks = process.evidence.stacks
    file = stacks.innermost.file if stacks and stacks.innermost else ""
    if process.snapshot.inside == "data" or (stacks and stacks.is_in_a_loader):
        if file.startswith(("multiprocessing/", "selectors.py", *_THREADS)):
            return (
                "It waits for its loader's workers. Check the storage that holds the data. With "
                "num_workers=0, the stack shows the line in the dataset's own code."
            )
        return (
            "That is in the data loader. Check the storage that holds the data, and the sample "
            "that the loader reads."
        )
    if _is_at_work(process):
        return (
            "The stack changes, so the code is still running. If you expect this work to take "
            "long, wrap it in pause() or phase()."
        )
    if file in _THREADS:
        return "It waits for another thread. `py-spy dump` shows all threads."
    xids = " If it waits for the GPU, look for Xid errors on the node." * words.has_a_gpu(process)
    return f"Check what that line waits for, such as a lock, a file or a socket.{xids}"
