"""Posts snapshots from a background thread."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from perfd._interrupts import reraise_interrupt
from perfd.client._evidence.collector import Collector
from perfd.client._log import WarnOnce, warn
from perfd.client._notices import Backoff, Notices
from perfd.client._options import Options
from perfd.client._recording.recorder import Recorder
from perfd.client._transport import Connection, DaemonError, RefusedError, tls_fix, why_not_reached
from perfd.protocol import MAX_SECONDS, PAUSE_LIMIT_SECONDS, SNAPSHOTS_PATH, Snapshot, Status

_TIMEOUT_SECONDS = 5.0
_HAND_OVER_SECONDS = 0.02  # the longest time that a pause gives the sender. It takes about 1 ms
_ANSWER_SECONDS = 0.25  # from a request for evidence to its answer, so two looks are this far apart


class _Request(NamedTuple):
    status: Status = "running"
    may_change: bool = False  # the process lives on, and may still fail or finish
    on_sent: Callable[[], None] | None = None  # set at the start of a pause


def _not_delivered(url: str, error: DaemonError) -> str:
    text = f"{why_not_reached(url, error)}. Training goes on, and perfd keeps trying"
    return text if tls_fix(error) else f"{text}. Start `perfd serve`, or set PERFD_DISABLED=1"


class Sender:
    """Posts at once, then every interval, and a last time when told the final status.

    The training thread uses only plain locks and a SimpleQueue here. An exception from a signal
    handler can leave an Event or a Condition locked.
    """

    def __init__(self, options: Options, recorder: Recorder) -> None:
        self.recorder = recorder
        self.reply: tuple[float, dict[str, Any]] | None = None  # when, and the run's figures
        self.error: Exception | None = None  # for PERFD_STRICT to raise on the trainer's thread
        self.has_started = False
        self.evidence = Collector()
        self._options = options
        self._connection: Connection | None = None
        self._backoff, self._notices = Backoff(), Notices()
        self._log = WarnOnce(strict=False)
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._may_announce_a_pause = self._has_stopped = False
        self._turn = threading.Lock()  # the first thread to start keeps it
        self._running = threading.Lock()
        self._running.acquire()

    def start(self) -> None:
        """Start the thread. If the system refuses, a later call tries again."""
        try:
            threading.Thread(target=self._run, name="perfd-sender", daemon=True).start()
        except Exception as error:
            reraise_interrupt(error)
            problem = (
                f"the thread that sends reports cannot start ({error}). Training goes on, and "
                "perfd tries again"
            )
            self._log.warn("thread", problem)
        else:
            self.has_started = True

    def suits(self, options: Options) -> bool:
        names = ("url", "token", "interval", "disabled", "evidence")
        return all(getattr(options, name) == getattr(self._options, name) for name in names)

    def send_now(self, status: Status = "running", *, may_change: bool = False) -> None:
        if self.has_started or status != "running":
            self._requests.put(_Request(status, may_change))
        if not self.has_started:
            self.start()

    def announce_pause(self) -> None:
        """Let the sender tell the daemon of a pause, before the pause can take the GIL for long.

        This waits for the sender's own work, and never for a reply. It happens at most once in an
        interval, and only while the sender is idle and the daemon answers.
        """
        if self._may_announce_a_pause:
            self._may_announce_a_pause, sent = False, queue.SimpleQueue[None]()
            self._requests.put(_Request(on_sent=lambda: sent.put(None)))
            try:
                sent.get(timeout=_HAND_OVER_SECONDS)
            except queue.Empty:
                return

    def close_in_a_child(self) -> None:
        """Close a forked child's copy of the socket. The daemon takes it for a sign of life."""
        if self._connection is not None:
            self._connection.abandon()

    def wait(self, seconds: float) -> bool:
        """Wait for the last snapshot to go. Return whether the thread has ended."""
        if self._has_stopped or not self.has_started:
            return self._has_stopped
        return self._running.acquire(timeout=max(seconds, 0))

    def _run(self) -> None:
        if not self._turn.acquire(blocking=False):
            return  # an interrupted start() had started a thread after all
        if hasattr(signal, "pthread_sigmask"):
            # If the trainer has restored SIGPIPE's default, a closed socket would kill it.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        request = _Request()
        while request.status == "running":
            self._send(request)
            seconds = self._options.interval
            if self.evidence.request:
                seconds = min(seconds, _ANSWER_SECONDS)
            try:
                request = self._requests.get(timeout=seconds)
            except queue.Empty:
                request = _Request()
        self._send_the_last(request)
        while request.may_change:
            earlier, request = request, self._requests.get()
            if request.status not in (earlier.status, "running"):
                self._send_the_last(request)
        self._has_stopped = True
        self._running.release()

    def _send_the_last(self, request: _Request) -> None:
        self._send(request)
        if self._connection is not None:
            self._connection.close()

    def _send(self, request: _Request) -> None:
        self._may_announce_a_pause = False
        try:
            snapshot = self._snapshot(request)
            if self._connection is None:  # made on this thread: loading TLS certificates is slow
                url, token = self._options.url, self._options.token
                self._connection = Connection(url, token, _TIMEOUT_SECONDS)
            reply = self._connection.request(SNAPSHOTS_PATH, snapshot, request.on_sent)
            figures = reply.get("figures")
            if figures is None and reply.get("result") in ("accepted", "stale"):
                return  # the script has taken over from this session, or it never trained
            if not isinstance(figures, dict):
                raise DaemonError("the reply is not from a perfd daemon")
            self.reply = (time.monotonic(), figures)
            limits = [reply.get(key, 0) for key in ("stall_after_seconds", "start_limit_seconds")]
            limits.append(reply.get("pause_limit_seconds", PAUSE_LIMIT_SECONDS))
            if all(type(limit) in (int, float) and 0 < limit < MAX_SECONDS for limit in limits):
                self.recorder.follow_limits(*limits)
            if self._options.evidence:
                self.evidence.request = reply.get("evidence_request")
            self._notices.log(snapshot, figures, time.monotonic())
            is_usual = request == _Request() and snapshot.pause_seconds is None
            self._may_announce_a_pause = is_usual
        except RefusedError as error:
            self.error = error
            self._warn(f"{self._options.url} refuses this rank's snapshots ({error})")
        except DaemonError as error:
            self._warn(_not_delivered(self._options.url, error))
        except Exception as error:
            self.error = error
            self._warn(f"sending a snapshot failed, and training goes on: {error!r}")

    def _snapshot(self, request: _Request) -> Snapshot:
        recorder = self.recorder
        snapshot = recorder.snapshot(
            request.status, pid=os.getpid(), gives_stacks=self._options.evidence
        )
        if request.on_sent:  # most pauses are short, and must not show for a whole interval
            snapshot = replace(snapshot, pause_seconds=None, pause_begins=True)
        return self.evidence.add_to(snapshot, recorder.device_clock.thread or recorder.thread)

    def _warn(self, message: str) -> None:
        if self._backoff.allows(time.monotonic()):
            warn(message)
