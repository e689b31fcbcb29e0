"""Follows a command's runs on the daemon, tells of their stalls, and writes the interval log."""

import json
import threading
import time
from collections import defaultdict
from typing import Any

from perfd._records.journal import Journal
from perfd._records.secrets import Secrets
from perfd.cli._launch import Launch
from perfd.cli._messages import say
from perfd.client._notices import StallLog
from perfd.client._transport import Connection, DaemonError
from perfd.protocol import RUNS_PATH

LOG_VERSION = 1

_NOT_LOGGED = ("ranks", "evidence", "stacks")  # these are large, and seldom change
# Of a run without a live rank, only a change in these is worth a new line in the log.
_PROGRESS = ("state", "step", "trained_tokens", "start_time_seconds")
# Each look also covers this much time before the previous one, for a request's way to the daemon.
_OVERLAP_SECONDS = 10.0


class Watcher:
    """Gives each view to the launch, since the daemon may remove a run before the command ends."""

    def __init__(
        self,
        connection: Connection,
        tag: str,
        launch: Launch,
        interval_seconds: float,
        log_path: str | None,
        secrets: Secrets,
    ) -> None:
        self.problem: str | None = None  # with the latest look
        self._launch = launch
        self._daemon_time = 0.0
        self._stalls: defaultdict[str, StallLog] = defaultdict(StallLog)
        self._connection = connection
        self._path = f"{RUNS_PATH}?tag={tag}"
        self._interval_seconds = interval_seconds
        self._log_path = log_path
        self._secrets = secrets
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

    def _run(self) -> None:
        while not self._stopped.wait(self._interval_seconds):
            self._look()
            self._launch.save()
        self._look()

    def _look(self) -> None:
        """Read the runs that may have changed. A sweep can have thousands that ended long ago."""
        now, journals = time.monotonic(), self._launch.journals
        wants_ranks = self._stopped.is_set() or all(
            journal.wants_ranks(self._daemon_time) for journal in journals.values()
        )
        path = f"{self._path}&ended_within={now - self._looked_at + _OVERLAP_SECONDS:.0f}"
        try:
            reply = self._connection.request(f"{path}&ranks={str(wants_ranks).lower()}")
            runs, self._daemon_time = {run["run"]: run for run in reply["runs"]}, reply["time"]
        except (DaemonError, KeyError, TypeError) as error:
            self.problem = f"{self._connection.url} did not answer ({error})"
            return
        self.problem, self._looked_at = None, now
        news = [run for name, run in runs.items() if _is_news(run, journals.get(name))]
        self._launch.add(runs, self._daemon_time, reply["limits"]["expire_after"])
        for name, run in runs.items():
            if line := self._stalls[name].line(run, now):
                say(line)
        if self._log_path is not None and news:
            self._log(self._log_path, news)

    def _log(self, path: str, runs: list[dict[str, Any]]) -> None:
        head = {"version": LOG_VERSION, "time": round(time.time(), 3)}
        logged = [{key: run[key] for key in run if key not in _NOT_LOGGED} for run in runs]
        lines = [head | run for run in self._secrets.hide(logged)]
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write("".join(json.dumps(line) + "\n" for line in lines))
        except OSError as error:
            if not self._log_has_failed:
                say(f"cannot write to {path}: {error.strerror}. The command keeps running")
            self._log_has_failed = True


def _is_news(run: dict[str, Any], journal: Journal | None) -> bool:
    earlier = journal.view if journal else None
    if earlier is None or run["local_devices"] or earlier["local_devices"]:
        return True
    return any(run[key] != earlier[key] for key in _PROGRESS)
