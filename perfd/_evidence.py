"""Defines the evidence in a snapshot: stacks, collectives and an exception.

Evidence holds file names, lines, function names, and an exception's type and first line. It never
holds a variable. Standard library only.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from perfd._fields import MAX_INTEGER, Strict, described

MAX_THREADS = 4
MAX_FRAMES = 64
MAX_GROUPS = 16

# What a daemon's reply asks for. `collectives` includes the stacks, and is asked only in a stall.
EvidenceRequest = Literal["stacks", "collectives"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Frame(Strict):
    file: str = described("The file's path. For a library, it is the path below site-packages.")
    line: int = described("The line number, or 0 if it is unknown.", ge=0, le=MAX_INTEGER)
    function: str
    library: bool = described(
        "Whether the file is in an installed package or in Python's standard library.", False
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class Stack(Strict):
    thread: str = described("The thread's name.", "")
    frames: tuple[Frame, ...] = described(
        "The stack's frames. The innermost is last.", (), max_length=MAX_FRAMES
    )
    omitted: int = described(
        "The number of middle frames that were left out.", 0, ge=0, le=MAX_INTEGER
    )
    omitted_at: int = described(
        "The number of frames that come before the omitted ones.", 0, ge=0, le=MAX_FRAMES
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class Collectives(Strict):
    """How far this rank has come in one process group, by torch's flight recorder."""

    group: str = described(
        "The backend and the group's name. It is the same on all members of the group."
    )
    entered: int = described(
        "The number of the latest collective that this rank entered.", ge=0, le=MAX_INTEGER
    )
    pending: str | None = described(
        "This rank's oldest unfinished operation, such as all_reduce.", None
    )
    number: int | None = described(
        "The number of the `pending` operation. Unset for a send or a receive.",
        None,
        ge=0,
        le=MAX_INTEGER,
    )
    elements: int | None = described(
        "The input size of the `pending` operation, in elements.", None, ge=0, le=MAX_INTEGER
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class Stacks(Strict):
    """Where this process is, as of this snapshot."""

    threads: tuple[Stack, ...] = described(
        "The stack of the training thread, and then those of the threads that run its backward "
        "pass.",
        (),
        max_length=MAX_THREADS,
    )
    collectives: tuple[Collectives, ...] | None = described(
        "This rank's progress in each process group. Groups with an unfinished operation come "
        "first, the oldest first. Unset if unknown.",
        None,
        max_length=MAX_GROUPS,
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class Failure(Strict):
    """An exception. Under PERFD_EVIDENCE=0, only `from_a_peer` is set."""

    exception: str = described("The exception's type. Empty if it is unknown.", "")
    message: str = described("The first line of the exception's message.", "")
    traceback: Stack = described("Where the exception was raised.", Stack())
    from_a_peer: bool = described("Whether a collective lost a peer or timed out.", False)
    out_of_memory: bool = described(
        "Whether the process ran out of memory. If so, the snapshot's `memory` was read after the "
        "error.",
        False,
    )


def stack_of(thread: str, frames: Sequence[Frame]) -> Stack:
    return shortened(Stack(thread=thread, frames=tuple(frames)), MAX_FRAMES)


def shortened(stack: Stack, most: int) -> Stack:
    """Keep at most this many frames: a quarter of them outermost, and the rest innermost."""
    if (extra := len(stack.frames) - most) <= 0:
        return stack
    outer = most // 4
    frames = stack.frames[:outer] + stack.frames[outer + extra :]
    return replace(stack, frames=frames, omitted=stack.omitted + extra, omitted_at=outer)
