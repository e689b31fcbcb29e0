"""Defines what accounting shows of a hang or a crash. None of it is in the metrics."""

from dataclasses import dataclass, field
from typing import Literal

from perfd._evidence import Stack
from perfd.protocol import described


@dataclass(frozen=True, kw_only=True)
class RankGroup:
    """Ranks that have equal stacks, or that raised the same exception at the same place."""

    title: str = described("Which ranks these are and where they are in the code, in words.")
    ranks: tuple[int, ...]
    host: str = described("The host of the group's first rank.")
    pid: int | None = described("The process id of the group's first rank.")
    collective: str | None = described(
        "The collective that the ranks wait in, such as `all-reduce 26`.", None
    )
    exception: str | None = described(
        "The exception's type and the first line of its message.", None
    )
    threads: tuple[Stack, ...] = described("The stacks of the group's first rank.", ())


@dataclass(frozen=True, kw_only=True)
class Evidence:
    kind: Literal["hang", "crash"] = described(
        "It stays `hang` if a timeout ends a hang whose stacks the daemon has."
    )
    message: str = described("What the evidence shows.")
    ranks: tuple[int, ...] = described("The ranks that the evidence names as the cause.", ())
    step: int | None
    time: float = described("Unix time of the first piece of evidence.")
    earlier: bool = described("Whether the run has continued or restarted since then.", False)
    failures: tuple[RankGroup, ...] = described(
        "The ranks that failed, in groups. The first failure comes first.", ()
    )
    stacks: tuple[RankGroup, ...] = described(
        "The ranks, grouped by stack. Those in `ranks` come first, then small groups.", ()
    )
    omitted_ranks: int = described(
        "The number of ranks in further groups. Each list has at most 16 groups.", 0
    )
    memory_bytes: dict[str, float] | None = described(
        "The memory of the first rank that failed, after an out-of-memory error. It has the same "
        "keys as a rank's `memory_bytes`.",
        None,
    )


@dataclass(frozen=True, kw_only=True)
class LiveStacks:
    groups: tuple[RankGroup, ...] = described(
        "The ranks, grouped by stack. Small groups come first."
    )
    omitted_ranks: int = described("The number of ranks in further groups, which are not listed.")
    awaited_ranks: tuple[int, ...] = described("The ranks that have not answered yet.")
    unable_ranks: tuple[int, ...] = described(
        "The ranks that cannot answer, because they have PERFD_EVIDENCE=0 or an older client."
    )


@dataclass(frozen=True, kw_only=True)
class Stall:
    seconds: float = described("Time since the latest report of a stalled rank.")
    message: str = described("How long the stall has lasted and where the ranks are, in words.")
    collecting: bool = described("Whether the daemon still waits for the ranks' stacks.")
    # For a reader who may not see evidence.
    plain_message: str = field(default="", metadata={"exclude": True})
