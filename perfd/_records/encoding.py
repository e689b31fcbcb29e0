"""Turns a record into the bytes of its file, within the limit on its size."""

import copy
import json

from perfd._records import Json

MOST_BYTES = 900_000
_MOST_COMMAND_CHARACTERS = 16_000


def encode(record: Json) -> bytes:
    """Halve the record's largest list until it fits."""
    record = record | {"command": record["command"] and _shortened(record["command"])}
    while len(data := _dump(record)) > MOST_BYTES:
        _halve(record := copy.deepcopy(record))
    return data + b"\n"


def _dump(value: object) -> bytes:
    # A file name in a command may be no valid Unicode.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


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
