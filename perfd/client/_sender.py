"""Posts snapshots from a background thread."""

import queue
import signal
import threading
import time
from typing import Any

from perfd.client._log import WarnOnce, warn
from perfd.client._options import Options
from perfd.client._recording.recorder import Recorder
from perfd.client._transport import Connection, DaemonError, RefusedError
from perfd.protocol import MAX_SECONDS, SNAPSHOTS_PATH, Snapshot, Status

_TIMEOUT_SECONDS = 5.0


class Backoff:
    """Allows a warning at once, then after a minute, then ever more rarely, down to hourly."""

    def __init__(self) -> None:
        self._next_at = float("-inf")
        self._wait_seconds = 60.0

    def allows(self, now: float) -> bool:
        if now < self._next_at:
            return False
        self._next_at = now + self._wait_seconds
        self._wait_seconds = min(2 * self._wait_seconds, 3600.0)
        return True


class Sender:
    """Posts at once, then every interval, and a last time when told the final status."""

    def __init__(self, options: Options, recorder: Recorder) -> None:
        self.reply: tuple[float, dict[str, Any]] | None = None  # when, and the run's figures
        self.error: Exception | None = None  # for PERFD_STRICT to raise on the trainer's thread
        self._options = options
        self._recorder = recorder
        self._connection: Connection | None = None
        self._backoff = Backoff()
        self._log = WarnOnce(strict=False)
        # Unlike an Event's, a SimpleQueue's put() is safe inside a signal handler.
        self._requests: queue.SimpleQueue[Status] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="perfd-sender", daemon=True)
        self._thread.start()

    def suits(self, options: Options) -> bool:
        names = ("url", "token", "interval", "disabled")
        return all(getattr(options, name) == getattr(self._options, name) for name in names)

    def switch_to(self, recorder: Recorder) -> None:
        """Post another recorder's snapshots from now on, under the same client id."""
        recorder.take_id_of(self._recorder)
        self._recorder = recorder

    def send_now(self, status: Status = "running") -> None:
        self._requests.put(status)

    def wait(self, seconds: float) -> bool:
        """Wait for the last snapshot to go. Return whether the thread has ended."""
        self._thread.join(max(seconds, 0))
        return not self._thread.is_alive()

    def _run(self) -> None:
        if hasattr(signal, "pthread_sigmask"):
            # If the trainer has restored SIGPIPE's default, a closed socket would kill it.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        status: Status = "running"
        while True:
            self._send(status)
            if status != "running":
                break
            try:
                status = self._requests.get(timeout=self._options.interval)
            except queue.Empty:
                continue
        if self._connection is not None:
            self._connection.close()

    def _send(self, status: Status) -> None:
        try:
            snapshot = self._recorder.snapshot(status)
            if self._connection is None:  # made on this thread: loading TLS certificates is slow
                url, token = self._options.url, self._options.token
                self._connection = Connection(url, token, _TIMEOUT_SECONDS)
            reply = self._connection.request(SNAPSHOTS_PATH, snapshot)
            figures = reply.get("figures")
            if not isinstance(figures, dict):
                raise DaemonError("the reply is not a perfd daemon's")
            self.reply = (time.monotonic(), figures)
            limits = [reply.get(key, 0) for key in ("stall_after_seconds", "start_limit_seconds")]
            if all(type(limit) in (int, float) and 0 < limit < MAX_SECONDS for limit in limits):
                self._recorder.follow_limits(*limits)
            self._log_findings(snapshot, figures)
        except RefusedError as error:
            self.error = error
            self._warn(f"{self._options.url} refuses this rank's snapshots ({error})")
        except DaemonError as error:
            self._warn(
                f"no daemon answers at {self._options.url} ({error}). Training goes on, and "
                "delivery resumes by itself. Start `perfd serve`, or set PERFD_DISABLED=1"
            )
        except Exception as error:
            self.error = error
            self._warn(f"sending a snapshot failed, and training goes on: {error!r}")

    def _warn(self, message: str) -> None:
        if self._backoff.allows(time.monotonic()):
            warn(message)

    def _log_findings(self, snapshot: Snapshot, figures: dict[str, Any]) -> None:
        """Log the daemon's findings on rank 0, and on the rank that each one names."""
        for finding in figures.get("findings", ()):
            is_mine = finding.get("rank") == snapshot.rank or finding["kind"] == "ambiguous_scope"
            if snapshot.rank == 0 or is_mine:
                self._log.warn(finding["kind"], str(finding["message"]))
