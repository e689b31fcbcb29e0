"""Keeps the records of the latest runs that the daemon has removed, for its page."""

import asyncio
import contextlib
import json
import socket
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import CancelledError
from itertools import islice
from pathlib import Path

from perfd._records import Json
from perfd._records.encoding import encode
from perfd._records.folder import files_in
from perfd._records.launches import last_time, state_of
from perfd._records.reading import UnreadableError, read
from perfd._records.report import brief_of

MOST_PAST_RUNS = 200
_MOST_BYTES = 8 * 2**20  # compressed
_MOST_FILES_READ = 2000  # other nodes may share the folder
NO_WRITER = float("inf")  # as the present time: nothing writes a past record any more


class PastRuns:
    def __init__(self) -> None:
        self._runs: OrderedDict[str, tuple[Json, bytes]] = OrderedDict()  # by id, the oldest first
        self._bytes = 0

    def __contains__(self, record_id: str) -> bool:
        return record_id in self._runs

    def add(self, record: Json, *, is_oldest: bool = False) -> None:
        if record["id"] in self:
            return
        data = zlib.compress(encode(record), 1)
        self._runs[record["id"]] = brief_of(record, state_of(record, NO_WRITER)), data
        self._runs.move_to_end(record["id"], last=not is_oldest)
        self._bytes += len(data)
        while len(self._runs) > MOST_PAST_RUNS or self._bytes > _MOST_BYTES:
            self._bytes -= len(self._runs.popitem(last=False)[1][1])

    def briefs(self, only: str | None = None) -> list[Json]:
        """Return the runs in brief, the one that ended last first."""
        briefs = (brief for brief, _ in self._runs.values() if only in (None, brief["run"]))
        return sorted(briefs, key=last_time, reverse=True)

    def record(self, record_id: str) -> Json | None:
        if record_id not in self._runs:
            return None
        record: Json = json.loads(zlib.decompress(self._runs[record_id][1]))
        return record


def load_in_background(past: PastRuns, folder: Path) -> None:
    """Add the records that earlier daemons on this host have saved. Call it on the event loop."""
    loop, began_at = asyncio.get_running_loop(), time.time()

    async def add(record: Json) -> None:
        past.add(record, is_oldest=True)

    def load() -> None:
        # The writer warns of a folder that does not work. The other two errors mean that we stop.
        with contextlib.suppress(OSError, RuntimeError, CancelledError):
            for record in islice(_earlier_records(folder, began_at), MOST_PAST_RUNS):
                asyncio.run_coroutine_threadsafe(add(record), loop).result()

    threading.Thread(target=load, name="perfd-past-runs", daemon=True).start()


def _earlier_records(folder: Path, before: float) -> Iterator[Json]:
    for path, status in files_in(folder)[:_MOST_FILES_READ]:
        if path.suffix != ".json" or status.st_mtime >= before:
            continue
        with contextlib.suppress(UnreadableError):  # `perfd runs` names such a file
            record = read(path)[0]
            if (
                record["host"] == socket.gethostname()
                and record["summary"]
                and not record["command"]
            ):
                yield {key: value for key, value in record.items() if key != "file"}
