"""Turns a record into the bytes of its file, within the limit on its size."""

import json
from collections.abc import Callable
from typing import Any

from perfd._records import Json

MOST_BYTES = 900_000
_MOST_COMMAND_CHARACTERS = 16_000
_FREE_TEXTS = ("message", "exception", "title")  # they may repeat a part of the command


def encode(record: Json, hide: Callable[[str], str] | None = None) -> bytes:
    """Halve the record's largest list until it fits. `hide` takes secrets out of a text."""
    record = _copy(record, hide)
    if record["command"] is not None:
        record["command"] = _shortened(record["command"])
    while len(data := _dump(record)) > MOST_BYTES:
        _halve(record)
    return data + b"\n"


def _dump(value: object) -> bytes:
    # A file name in a command may be no valid Unicode.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def _copy(value: Any, hide: Callable[[str], str] | None, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _copy(each, hide, name) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(each, hide) for each in value]
    return hide(value) if hide and key in _FREE_TEXTS and isinstance(value, str) else value


def _shortened(command: list[str]) -> list[str]:
    kept: list[str] = []
    room = _MOST_COMMAND_CHARACTERS
    for argument in command:
        if len(argument) > room:
            return [*kept, argument[: max(room, 0)] + "..."]
        kept.append(argument)
        room -= len(argument) + 1
    return kept


def _halve(record: Json) -> None:
    """The first entries of each list are the most important ones, except for the events."""
    summary = record["summary"]
    evidence = summary["evidence"] or {"stacks": [], "failures": []}
    lists = [
        (record, "ranks"),
        (record, "events"),
        (evidence, "stacks"),
        (evidence, "failures"),
        (summary, "findings"),
        (summary, "earlier_findings"),
        (record, "reporting_ranks"),
    ]
    owner, key = max(lists, key=lambda each: len(_dump(each[0][each[1]])))
    half = len(owner[key]) // 2
    kept, dropped = owner[key][:half], owner[key][half:]
    if key == "events":
        kept = kept[: half // 4] + owner[key][len(owner[key]) - (half - half // 4) :]
    owner[key] = kept
    if key in ("ranks", "events"):
        record[f"omitted_{key}"] += len(dropped)
    elif owner is evidence:
        evidence["omitted_ranks"] += sum(len(group["ranks"]) for group in dropped)
