"""Writes records into their folder, and keeps that folder within its bounds."""

import contextlib
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from perfd._records import Json
from perfd._records.encoding import encode
from perfd._records.secrets import Secrets

MOST_FILES = 10_000
MOST_FOLDER_BYTES = 256 * 10**6

# perfd deletes only files with names like its own. A record that was renamed stays.
_OWN_NAME = re.compile(r"[0-9]{8}T[0-9]{6}Z-[0-9a-f]{8}\.json")
_DRAFT_NAME = re.compile(rf"\.{_OWN_NAME.pattern}\.[0-9]+")
_DRAFT_SECONDS = 3600.0  # an older draft was left by a process that was killed
_PRUNE_SECONDS = 60.0
_CLOSE_SECONDS = 5.0


def default_folder(environ: Mapping[str, str]) -> Path:
    state = environ.get("XDG_STATE_HOME", "")
    return Path(
        state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "perfd/runs"
    )


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Give a file to write, which then takes the place of `path`. A kill leaves `path` whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield draft
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def replace_file(path: Path, data: bytes, mode: int = 0o666) -> None:
    with (
        draft_of(path) as draft,
        open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file,
    ):
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def files_in(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """Return the folder's files, the most recently written one first."""
    files = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process may have deleted it
            if entry.is_file():
                files.append((Path(entry.path), entry.stat()))
    return sorted(files, key=lambda each: -each[1].st_mtime)


def prune(folder: Path, most_files: int = MOST_FILES, most_bytes: int = MOST_FOLDER_BYTES) -> None:
    """Delete the records that were written longest ago, until the others are within the bounds."""
    count = size = 0
    for path, status in files_in(folder):
        if _OWN_NAME.fullmatch(path.name):
            count, size = count + 1, size + status.st_size
            is_over = count > most_files or size > most_bytes
        else:
            is_old = time.time() - status.st_mtime > _DRAFT_SECONDS
            is_over = is_old and bool(_DRAFT_NAME.fullmatch(path.name))
        if is_over:
            with contextlib.suppress(OSError):
                path.unlink()


class Writer:
    """Saves records on a thread of its own, so that a disk that hangs holds up nothing else.

    It warns of the first failure only, and tries again with each later version of a record.
    """

    def __init__(
        self,
        folder: Path,
        warn: Callable[[str], None],
        *,
        is_private: bool = False,
        secrets: Secrets | None = None,
    ) -> None:
        self.folder = folder
        self._warn: Callable[[str], None] | None = warn
        self._mode = 0o600 if is_private else 0o666
        self._secrets = secrets or Secrets((), {})
        self._paths: dict[str, Path] = {}  # by id, until the record is forgotten
        self._waiting: dict[Path, Json | None] = {}  # None deletes the file
        self._failed: set[Path] = set()  # whose latest version is not on the disk
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="perfd-records", daemon=True)
        self._thread.start()

    def save(self, record: Json) -> None:
        when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(record["start_time"]))
        path = self._paths.setdefault(record["id"], self.folder / f"{when}-{record['id']}.json")
        self._submit(path, record)

    def forget(self, record_id: str, *, delete: bool = False) -> None:
        if (path := self._paths.pop(record_id, None)) and delete:
            self._submit(path, None)

    def saved_path(self, record_id: str) -> Path | None:
        """After `close`, return the record's file if that is up to date."""
        path = self._paths.get(record_id)
        return None if path in self._failed or self._thread.is_alive() else path

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            self._fail(f"the file system has not answered for {_CLOSE_SECONDS:g} s")

    def _submit(self, path: Path, record: Json | None) -> None:
        with self._changed:
            self._waiting[path] = record
            if len(self._waiting) > MOST_FILES:  # the disk hangs
                del self._waiting[next(iter(self._waiting))]
            self._changed.notify()

    def _run(self) -> None:
        pruned_at, has_grown = -math.inf, False
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if not self._waiting:
                    return
                path = next(iter(self._waiting))
                record = self._waiting.pop(path)
            # Pruning reads the whole folder, which hundreds of nodes may share.
            has_grown |= not os.path.exists(path)
            self._write(path, record)
            if has_grown and time.monotonic() - pruned_at > _PRUNE_SECONDS:
                pruned_at, has_grown = time.monotonic(), False
                with contextlib.suppress(OSError):
                    prune(self.folder)

    def _write(self, path: Path, record: Json | None) -> None:
        try:
            if record is None:
                path.unlink(missing_ok=True)
            else:
                self.folder.mkdir(parents=True, exist_ok=True)
                replace_file(path, encode(self._secrets.hide(record)), self._mode)
            self._failed.discard(path)
        except Exception as error:  # the other records must still be saved
            self._failed.add(path)
            cause = getattr(error, "strerror", None) or repr(error)
            self._fail("it is a file" if isinstance(error, FileExistsError) else cause)

    def _fail(self, cause: str) -> None:
        warn, self._warn = self._warn, None
        if warn:
            warn(f"cannot save records in {self.folder}: {cause}. Training is not affected")
