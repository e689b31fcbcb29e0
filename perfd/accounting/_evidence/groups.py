"""Groups the ranks that have equal stacks, and finds what each rank waits in."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from perfd._evidence import Collectives
from perfd.accounting._evidence import words
from perfd.accounting._evidence_views import RankGroup
from perfd.accounting._state.process import Process

MOST_GROUPS = 16
_Item = TypeVar("_Item")


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """Return the groups of equal keys, the largest first."""
    groups: defaultdict[Hashable, list[_Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return sorted(groups.values(), key=len, reverse=True)


def pending(process: Process) -> list[Collectives]:
    """Return a rank's oldest unfinished operation in each group, the oldest first."""
    return [state for state in process.evidence.collectives or () if state.pending]


def waits_in(process: Process) -> str | None:
    """Name what a rank waits in, from the flight recorder or else from its stack."""
    if states := pending(process):
        return words.collective_name(states[0])
    stacks = process.evidence.stacks
    return f"{stacks.collective}()" if stacks and stacks.collective else None


def by_stack(processes: Iterable[Process]) -> list[list[Process]]:
    """Ranks of different pipeline stages have different work, so they are never in one group."""
    return grouped(
        processes,
        lambda p: (p.pipeline_stage, p.evidence.stacks and p.evidence.stacks.key, waits_in(p)),
    )


def where(group: Sequence[Process]) -> str:
    """Say where a group of ranks is, in a sentence without its full stop."""
    stacks = group[0].evidence.stacks
    if collective := waits_in(group[0]):
        return f"{words.subject(group, 'waits', 'wait')} in {collective}{words.at_line(stacks)}"
    place = words.in_function(stacks) if stacks else "in an unknown place"
    return f"{words.subject(group, 'is', 'are')} {place}"


def stack_groups(
    processes: Iterable[Process], first: Sequence[int] = ()
) -> tuple[tuple[RankGroup, ...], int]:
    """Return the groups to show, and the number of ranks in the others.

    Groups with a rank of `first` lead, and small ones follow. The largest is always shown.
    """
    groups = by_stack(processes)
    ordered = sorted(groups, key=lambda g: (not any(p.rank in first for p in g), len(g), g[0].rank))
    shown = ordered[:MOST_GROUPS]
    if groups and groups[0] not in shown:
        shown[-1] = groups[0]
    views = tuple(
        RankGroup(
            title=where(group),
            ranks=tuple(process.rank for process in group),
            host=group[0].snapshot.host,
            pid=group[0].snapshot.pid,
            collective=waits_in(group[0]),
            threads=stacks.unpack() if (stacks := group[0].evidence.stacks) else (),
        )
        for group in shown
    )
    return views, sum(map(len, groups)) - sum(map(len, shown))
