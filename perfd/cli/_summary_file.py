"""The file of `perfd run --summary`. It is never one from an earlier launch."""

import json
import os
from pathlib import Path

from perfd._records import Json
from perfd._records.folder import replace_file
from perfd.cli._messages import CommandError, say, show


def remove_stale(path: Path) -> None:
    """Remove an earlier summary, because this launch may be killed before it writes its own."""
    if _is_a_stream(path) or not path.exists():
        return
    try:
        try:
            path.resolve().unlink()
        except OSError:  # its folder is read-only, or the file itself is mounted
            path.write_bytes(b"")
    except OSError as error:
        raise CommandError(f"cannot write to {path}: {error.strerror}") from None


def write(path: Path, summary: Json) -> None:
    data = (json.dumps(summary, indent=2) + "\n").encode()
    try:
        if path.exists():
            path.write_bytes(data)
        else:
            replace_file(path.resolve(), data)
    except OSError as error:
        say(f"cannot write to {path}: {error.strerror}")
        show(json.dumps(summary))


def _is_a_stream(path: Path) -> bool:
    """/dev/stdout and /dev/fd/3 may lead to an ordinary file, which is not ours to remove."""
    folder = os.path.realpath(path.parent)
    return folder in ("/dev", "/dev/fd") or folder.startswith("/proc/") or not path.is_file()
