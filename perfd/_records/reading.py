"""Reads a record or a summary from a file, and checks it."""

import json
from pathlib import Path

from pydantic import ValidationError

from perfd._records import Json, schema
from perfd._records.journal import RECORD_VERSION
from perfd._records.summary import SUMMARY_VERSION


class UnreadableError(Exception):
    """Its message names the file and the cause."""


def read(path: Path) -> list[Json]:
    """Return the file's record. A summary gives one for each of its runs, without any times."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise UnreadableError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"{path} is damaged, or is not one JSON object: {error}") from None

    is_summary = isinstance(document, dict) and "runs" in document and "wall_seconds" in document
    is_record = isinstance(document, dict) and ("summary" in document or "start_time" in document)
    version = document.get("version") if isinstance(document, dict) else None
    latest = SUMMARY_VERSION if is_summary else RECORD_VERSION
    if isinstance(version, int) and version > latest:
        raise UnreadableError(
            f"{path} is from a newer perfd: it has version {version}, and this perfd reads up to "
            f"{latest}. Upgrade perfd"
        )
    if version != latest or not (is_summary or is_record):
        raise UnreadableError(f"{path} is neither a record nor a file from `perfd run --summary`")
    try:
        checked = (schema.Summary if is_summary else schema.Record).model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise UnreadableError(f"{path} is damaged: {where}: {first['msg']}") from None
    data = checked.model_dump()
    return [each | {"file": str(path)} for each in (_records_of(data) if is_summary else [data])]


def _records_of(summary: Json) -> list[Json]:
    runs = summary["runs"]
    blank: Json = {
        **dict.fromkeys(schema.Record.model_fields),
        **{key: [] for key in ("rank_hosts", "reporting_ranks", "events", "ranks")},
        "omitted_events": 0,
        "omitted_ranks": 0,
        "ended": True,
        "exit_code": summary["exit_code"],
        # The command's time is a run's own only if there was no other run.
        "wall_seconds": summary["wall_seconds"] if len(runs) <= 1 else None,
    }
    return [blank | {"summary": run} for run in runs or [None]]
