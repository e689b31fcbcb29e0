"""The file of `perfd run --summary`. It is never one from an earlier launch."""

import json
import os
import stat
from pathlib import Path

from perfd._records import Json
from perfd._records.folder import replace_file
from perfd.cli._messages import CommandError, say, show


class SummaryFile:
    """Removes an earlier summary at once, because this launch may be killed before it writes.

    Only flags that do not parse, or a wrong output path, stop `perfd run` before that removal.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mode = 0o666
        if not path.is_file() or _is_a_stream(path):
            return
        try:
            self._mode = stat.S_IMODE(path.stat().st_mode)
            try:
                path.resolve().unlink()
            except OSError:  # its folder is read-only, or the file itself is mounted
                path.write_bytes(b"")
        except OSError as error:
            raise CommandError(f"cannot write to {path}: {error.strerror}") from None

    def write(self, summary: Json) -> None:
        data = (json.dumps(summary, indent=2) + "\n").encode()
        try:
            if self._path.exists():
                self._path.write_bytes(data)
            else:
                replace_file(self._path.resolve(), data, self._mode)
        except OSError as error:
            say(f"cannot write to {self._path}: {error.strerror}")
            show(json.dumps(summary))


def _is_a_stream(path: Path) -> bool:
    """/dev/stdout and /dev/fd/3 may lead to an ordinary file, which is not ours to remove."""
    folder = os.path.realpath(path.parent)
    return folder in ("/dev", "/dev/fd") or folder.startswith("/proc/")
