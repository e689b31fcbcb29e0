"""Follows a command's runs on the daemon, tells of their stalls, and writes the interval log."""

import json
import threading
import time
from collections import defaultdict
from typing import Any

from perfd.accounting._kinds import KINDS
from perfd.cli._messages import say
from perfd.client._notices import StallLog
from perfd.client._transport import Connection, DaemonError
from perfd.protocol import RUNS_PATH

LOG_VERSION = 1

# Findings about the numbers say nothing once they have cleared. These are still worth knowing.
_CAUSES = {kind.name for kind in KINDS.values() if kind.is_cause}
_MOST_EARLIER = 16
_NOT_LOGGED = ("ranks", "evidence", "stacks")  # these are large, and seldom change
# Of a run without a live rank, only a change in these is worth a new line in the log.
_PROGRESS = ("state", "step", "trained_tokens", "start_time_seconds")
# Each look also covers this much time before the previous one, for a request's way to the daemon.
_OVERLAP_SECONDS = 10.0


class Watcher:
    """Keeps each run's last view, since the daemon may forget a run before the command ends."""

    def __init__(
        self, connection: Connection, tag: str, interval_seconds: float, log_path: str | None
    ) -> None:
        self.runs: dict[str, dict[str, Any]] = {}
        self.problem: str | None = None  # with the latest look
        self._seen: dict[str, dict[tuple[str, int | None], dict[str, Any]]] = {}
        self._stalls: defaultdict[str, StallLog] = defaultdict(StallLog)
        self._connection = connection
        self._path = f"{RUNS_PATH}?tag={tag}&ranks=false"
        self._interval_seconds = interval_seconds
        self._log_path = log_path
        self._log_has_failed = False
        self._looked_at = time.monotonic()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="perfd-watcher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Take a last look, and end."""
        self._stopped.set()
        self._thread.join()

    def earlier_findings(self) -> dict[str, list[dict[str, Any]]]:
        """By run, the latest of those that have cleared, each as it last read."""
        earlier = {}
        for name, seen in self._seen.items():
            held = {(each["kind"], each["rank"]) for each in self.runs[name]["findings"]}
            earlier[name] = [each for key, each in seen.items() if key not in held][-_MOST_EARLIER:]
        return earlier

    def _run(self) -> None:
        while not self._stopped.wait(self._interval_seconds):
            self._look()
        self._look()

    def _look(self) -> None:
        """Read the runs that may have changed. A sweep can have thousands that ended long ago."""
        now = time.monotonic()
        path = f"{self._path}&ended_within={now - self._looked_at + _OVERLAP_SECONDS:.0f}"
        try:
            runs = {run["run"]: run for run in self._connection.request(path)["runs"]}
        except (DaemonError, KeyError, TypeError) as error:
            self.problem = f"{self._connection.url} did not answer ({error})"
            return
        self.problem, self._looked_at = None, now
        news = [run for name, run in runs.items() if _is_news(run, self.runs.get(name))]
        # A process may change its run's name before its first step, or end without one.
        for name in [n for n, run in self.runs.items() if n not in runs and _is_starting(run)]:
            del self.runs[name]
            self._seen.pop(name, None)
        self.runs.update(runs)
        for name, run in runs.items():
            if line := self._stalls[name].line(run, now):
                say(line)
            for finding in run["findings"]:
                if finding["kind"] in _CAUSES:
                    self._seen.setdefault(name, {})[finding["kind"], finding["rank"]] = finding
        if self._log_path is not None and news:
            self._log(self._log_path, news)

    def _log(self, path: str, runs: list[dict[str, Any]]) -> None:
        head = {"version": LOG_VERSION, "time": round(time.time(), 3)}
        lines = [
            head | {key: value for key, value in run.items() if key not in _NOT_LOGGED}
            for run in runs
        ]
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write("".join(json.dumps(line) + "\n" for line in lines))
        except OSError as error:
            if not self._log_has_failed:
                say(f"cannot write to {path}: {error.strerror}. The command goes on")
            self._log_has_failed = True


def _is_starting(run: dict[str, Any]) -> bool:
    return run["step"] is None and run["state"] == "starting" and not run["trained_tokens"]


def _is_news(run: dict[str, Any], earlier: dict[str, Any] | None) -> bool:
    if earlier is None or run["local_devices"] or earlier["local_devices"]:
        return True
    return any(run[key] != earlier[key] for key in _PROGRESS)
