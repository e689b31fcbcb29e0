"""Writes evidence as lines of text. The caller makes each line printable."""

from collections.abc import Iterator
from typing import Any

_BRIEF_FRAMES = 4

Json = dict[str, Any]


def groups_of(evidence: Json) -> list[Json]:
    return [*evidence["failures"], *evidence["stacks"]]


def headline(evidence: Json) -> str:
    """Return the evidence's message. If the run has gone on since, say so first."""
    if not evidence["earlier"]:
        return str(evidence["message"])
    when = "before the first step" if evidence["step"] is None else f"after step {evidence['step']}"
    kind = "stall" if evidence["kind"] == "hang" else "crash"
    return f"An earlier {kind}, {when}: {evidence['message']}"


def group_lines(group: Json, *, is_brief: bool = False) -> Iterator[str]:
    """Yield a group's title and its frames. A brief form has the last few of the user's own."""
    yield group["title"]
    for stack in group["threads"]:
        frames = stack["frames"]
        lines = [f"  {frame['file']}:{frame['line']} in {frame['function']}" for frame in frames]
        if is_brief:
            own = (
                line for line, each in zip(lines[:-1], frames, strict=False) if not each["library"]
            )
            lines = [*own, *lines[-1:]][-_BRIEF_FRAMES:]
        elif stack["omitted"]:
            lines.insert(stack["omitted_at"], f"  ... {stack['omitted']:,} more frames")
        if len(group["threads"]) > 1:
            lines = [f"  thread {stack['thread']}", *(f"  {line}" for line in lines)]
        yield from lines
