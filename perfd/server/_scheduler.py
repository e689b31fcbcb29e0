"""Runs long work in turns with incoming snapshots, on the one thread that may use the ledger."""

import asyncio
import time
from typing import Any, TypeVar

from fastapi import Request, Response

from perfd.accounting._incremental import Incremental

_Result = TypeVar("_Result")
_TURN_SECONDS = 0.15
_LONGEST_TURN_SECONDS = 0.75  # well under the 5 s for which a client waits
_LOOP_PASSES = 3  # a waiting snapshot needs these to be read, routed and answered


async def _run_in_turns(work: Incremental[_Result]) -> _Result:
    """Do the work in turns, and let other requests in between them.

    Within its two bounds, a turn is as long as the other requests took since the last one. So a
    scrape gets up to half of a busy core. A scrape that times out is lost, but a late snapshot is
    not: the next one has the running totals.
    """
    others_took = 0.0
    while True:
        until = time.thread_time() + min(max(others_took, _TURN_SECONDS), _LONGEST_TURN_SECONDS)
        try:
            while time.thread_time() < until:
                next(work)
        except StopIteration as end:
            result: _Result = end.value
            return result
        paused_at = time.thread_time()
        for _ in range(_LOOP_PASSES):
            await asyncio.sleep(0)
        others_took = time.thread_time() - paused_at


class CooperativeScheduler:
    """Runs incremental work on the event loop, and lets other requests in between its turns."""

    def __init__(self) -> None:
        self._one_reader = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop keeps only weak references

    async def answer(self, request: Request, work: Incremental[Response]) -> Response:
        """Answer a read. Reads run one at a time, so that many take no more memory than one."""
        async with self._one_reader:
            if await request.is_disconnected():  # the reader has stopped waiting
                return Response()
            return await _run_in_turns(work)

    def start(self, work: Incremental[_Result]) -> asyncio.Task[_Result]:
        """Run work in the background."""
        task = asyncio.create_task(_run_in_turns(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
