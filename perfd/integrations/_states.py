"""Each rank's state as a small file of its own, so that saving it takes no collective."""

import json
from pathlib import Path
from typing import Any

from perfd._interrupts import reraise_interrupt, suppress

_LARGEST_BYTES = 1 << 16


def _path(folder: Path, rank: int | str) -> Path:
    return folder / f"perfd_state_{rank}.json"


def write(folder: Path, rank: int, state: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".perfd_state_{rank}.tmp"
    draft.write_text(json.dumps(state, indent=2) + "\n")
    draft.replace(_path(folder, rank))


def read(folder: Path, rank: int) -> object:
    """The rank's own, or else another's. None if there is none."""
    path: Path | None = _path(folder, rank)
    if not _path(folder, rank).is_file():
        path = next(folder.glob(_path(folder, "*").name), None)
    if path is None:
        return None
    with path.open("rb") as file:
        data = file.read(_LARGEST_BYTES)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        reraise_interrupt(error)
        raise ValueError(f"{path} is not valid JSON") from error


def discard(folder: Path, rank: int) -> None:
    _path(folder, rank).unlink(missing_ok=True)


def remove(folder: Path, rank: int) -> None:
    discard(folder, rank)
    with suppress(OSError):  # until the last rank has been
        folder.rmdir()
