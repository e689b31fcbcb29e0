"""Adds the evidence to a snapshot, and keeps that snapshot within the daemon's body limit."""

import contextlib
from dataclasses import replace

from perfd._evidence import MAX_FRAMES, Failure, Stack, Stacks, shortened
from perfd.client._evidence.collectives import FlightRecorder
from perfd.client._evidence.stacks import training_stacks
from perfd.client._transport import encode
from perfd.protocol import MAX_BODY_BYTES, Snapshot

MAX_EVIDENCE_BYTES = 16 * 1024


class Collector:
    def __init__(self) -> None:
        self.request: object = None  # from the daemon's latest reply
        self.failure: Failure | None = None  # set by the training thread
        self._recorder = FlightRecorder()

    def add_to(self, snapshot: Snapshot, training_thread: int | None) -> Snapshot:
        """Return the snapshot with the failure, and with the stacks if the daemon has asked."""
        request, self.request, stacks = self.request, None, None
        if request and snapshot.status == "running" and not snapshot.pause_begins:
            threads: tuple[Stack, ...] = ()
            with contextlib.suppress(Exception):  # then the daemon shows that there is no stack
                threads = training_stacks(training_thread)
            collectives = self._recorder.look(may_read_entries=request == "collectives")
            stacks = Stacks(threads=threads, collectives=collectives)
        failure = self.failure if snapshot.status in ("running", "failed") else None
        return _fitted(snapshot, stacks, failure) if stacks or failure else snapshot


def _fitted(snapshot: Snapshot, stacks: Stacks | None, failure: Failure | None) -> Snapshot:
    """Halve the stacks until the evidence fits. The totals matter more than any of it."""
    limit, most = min(len(encode(snapshot)) + MAX_EVIDENCE_BYTES, MAX_BODY_BYTES), MAX_FRAMES
    while most:
        if stacks:
            stacks = replace(stacks, threads=tuple(shortened(t, most) for t in stacks.threads))
        if failure:
            failure = replace(failure, traceback=shortened(failure.traceback, most))
        if len(encode(whole := replace(snapshot, stacks=stacks, failure=failure))) <= limit:
            return whole
        most //= 2
    bare = replace(
        snapshot,
        stacks=stacks and Stacks(),
        failure=failure and Failure(from_a_peer=failure.from_a_peer),
    )
    return bare if len(encode(bare)) <= limit else replace(snapshot, gives_stacks=False)
