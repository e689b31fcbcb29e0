"""Names ranks, places and collectives in the sentences of evidence."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from perfd._evidence import Collectives, Frame
from perfd.accounting._state.packed_stacks import PackedStacks, base_name
from perfd.accounting._state.process import Process

_MOST_RANGES = 6


class Verdict(NamedTuple):
    """A sentence about one rank, or about no single rank."""

    rank: int | None
    message: str
    plain_message: str  # without file names, functions and exceptions


def as_ranges(ranks: Iterable[int]) -> list[list[int]]:
    """Return sorted ranks as pairs of a first and a last one: 0, 1, 2, 5 is [[0, 2], [5, 5]]."""
    ranges = []
    for _, run in groupby(enumerate(ranks), lambda each: each[1] - each[0]):
        numbers = [rank for _, rank in run]
        ranges.append([numbers[0], numbers[-1]])
    return ranges


def rank_ranges(ranks: Iterable[int]) -> str:
    """Write sorted ranks as `0-36, 38`."""
    ranges = [f"{first}-{last}" if last > first else str(first) for first, last in as_ranges(ranks)]
    return ", ".join(ranges[:_MOST_RANGES]) + ", ..." * (len(ranges) > _MOST_RANGES)


def address(process: Process) -> str:
    """Return the rank with what it takes to find its process: `Rank 37 (node-5, GPU 5, pid 42)`."""
    peak, pid = process.device_peak, process.snapshot.pid
    gpus = f"GPU {' and '.join(map(str, peak.gpu_indices))}" if peak.gpu_indices else None
    gpus = gpus or next(iter(peak.uuids), None)
    parts = (_stage_of([process]), process.snapshot.host, gpus, pid and f"pid {pid}")
    details = ", ".join(str(part) for part in parts if part)
    return f"Rank {process.rank}" + f" ({details})" * bool(details)


def subject(processes: Sequence[Process], one: str, many: str) -> str:
    """Return some ranks with the verb that fits their number."""
    if len(processes) == 1:
        return f"{address(processes[0])} {one}"
    ranks = f"{len(processes):,} ranks ({rank_ranges(each.rank for each in processes)})"
    return f"{ranks} of {stage} {many}" if (stage := _stage_of(processes)) else f"{ranks} {many}"


def _stage_of(processes: Sequence[Process]) -> str | None:
    """Name the pipeline stage that all these ranks are in, if there is one."""
    stage, *others = {process.pipeline_stage for process in processes}
    return None if others or stage is None else f"pipeline stage {stage}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def line_of(frame: Frame) -> str:
    return f"{frame.file if frame.library else base_name(frame.file)}:{frame.line}"


def at_line(stacks: PackedStacks | None) -> str:
    return f" at {line_of(stacks.place)}" if stacks and stacks.place else ""


def in_function(stacks: PackedStacks) -> str:
    """Return the user's innermost function, and the library's function that it has called."""
    if stacks.place is None or stacks.innermost is None:
        return "in no Python code that perfd can read"
    text = f"in `{stacks.place.function}`, {line_of(stacks.place)}"
    if stacks.innermost != stacks.place:
        text += f", inside `{stacks.innermost.function}`, {line_of(stacks.innermost)}"
    return text


def collective_name(state: Collectives) -> str:
    """Return a name such as `all-reduce 26`. NCCL's barrier is an all-reduce with its own name."""
    name = (state.pending or "").removeprefix("all_reduce_") if is_barrier(state) else state.pending
    words = (name or "").strip("_").replace("_", "-")
    return words if state.number is None else f"{words} {state.number}"


def is_barrier(state: Collectives) -> bool:
    return "barrier" in (state.pending or "")


def at_step(process: Process) -> str:
    step = process.snapshot.step
    if step is None:
        return "" if process.has_reported else " before its first step"
    return f" after step {step}"


def has_a_gpu(process: Process) -> bool:
    return bool(process.device_peak.uuids) or process.snapshot.device_name not in (None, "cpu")


def others_elsewhere(processes: Sequence[Process]) -> str:
    """Return a sentence about the run's ranks that are not among these, if it has any."""
    world_size = processes[0].snapshot.world_size
    if (missing := world_size - len(processes)) <= 0:
        return ""
    here = {process.rank for process in processes}
    which = rank_ranges(rank for rank in range(min(world_size, 1 << 17)) if rank not in here)
    return (
        f" The cause may be on one of the ranks that do not report to this daemon ({missing:,} of "
        f"{world_size:,}: {which}). Pass the daemons of all nodes to `perfd stacks`."
    )
