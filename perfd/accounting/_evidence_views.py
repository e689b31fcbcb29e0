"""Defines what accounting shows of a hang or a crash. None of it is in the metrics."""

from dataclasses import dataclass, field
from typing import Literal

from perfd._evidence import Stack
from perfd.protocol import described


@dataclass(frozen=True, kw_only=True)
class RankGroup:
    """Ranks that have equal stacks, or that raised the same exception at the same place."""

    title: str = described("Who they are and where they are, in words.")
    ranks: tuple[int, ...]
    host: str = described("That of the first of them.")
    pid: int | None = described("That of the first of them.")
    collective: str | None = described("What they wait in, such as `all-reduce 26`.", None)
    exception: str | None = described("Its type and its first line.", None)
    threads: tuple[Stack, ...] = described("The stacks of the first of them.", ())


@dataclass(frozen=True, kw_only=True)
class Evidence:
    kind: Literal["hang", "crash"]
    message: str = described("What the evidence shows.")
    ranks: tuple[int, ...] = described("Those that it names as the cause.", ())
    step: int | None
    time: float = described("Unix time of its first piece.")
    earlier: bool = described("Whether the run has gone on or restarted since.", False)
    failures: tuple[RankGroup, ...] = described("The first one comes first.", ())
    stacks: tuple[RankGroup, ...] = described("The named ranks first, then small groups.", ())
    omitted_ranks: int = described("Ranks in further groups, which are not listed.", 0)
    memory_bytes: dict[str, float] | None = described(
        "After an out-of-memory error, the first rank's memory, as in a rank's view.", None
    )


@dataclass(frozen=True, kw_only=True)
class LiveStacks:
    groups: tuple[RankGroup, ...] = described("Small groups first.")
    omitted_ranks: int = described("Ranks in further groups, which are not listed.")
    awaited_ranks: tuple[int, ...] = described("Those that have not answered yet.")
    unable_ranks: tuple[int, ...] = described("Those with PERFD_EVIDENCE=0, or an older client.")


@dataclass(frozen=True, kw_only=True)
class Stall:
    seconds: float = described("Time since the latest report of a stalled rank.")
    message: str = described("That time, and where the ranks are.")
    collecting: bool = described("Whether the daemon still waits for the ranks' stacks.")
    # For a reader who may not see evidence.
    plain_message: str = field(default="", metadata={"exclude": True})
