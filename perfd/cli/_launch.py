"""Keeps the journals of a command's runs, saves their records, and makes the summary."""

import time

from perfd._records import Json
from perfd._records.folder import Writer
from perfd._records.journal import Header, Journal, new_id
from perfd._records.summary import SUMMARY_VERSION

_CLOCK_SECONDS = 0.5  # by which two estimates of a process's start may differ


class Launch:
    """A command with one run gives it all of its time. In a sweep, each run has only its own.

    The first record is saved before any run reports. The first run takes that record over.
    """

    def __init__(self, command: list[str], writer: Writer | None) -> None:
        self.journals: dict[str, Journal] = {}
        self._writer = writer
        self._started_at = time.monotonic()
        self._header = Header(time.time(), command=command)
        self._ids: dict[str, str] = {}  # of the records, by run
        self._starts: dict[str, float] = {}  # of the runs of a sweep
        self._before_any_run = Journal()
        self._last_runs: set[str] = set()  # that the latest look has shown

    def start(self) -> None:
        """Note that the command starts now, and save the first record."""
        self._started_at, self._header.start_time = time.monotonic(), time.time()
        self.save()

    def add(self, views: dict[str, Json], now: float, expire_after: float) -> None:
        """Take the runs of one look, by name. The other arguments are the daemon's."""
        has_a_new_run = bool(views.keys() - self.journals.keys())
        for name in self._last_runs - views.keys():
            journal = self.journals[name]
            # A script that begins to report by itself replaces the run that the probe has counted.
            has_left_early = journal.is_live and now - journal.seen_at < expire_after
            # A process may also change its run's name before its first step, or end without one.
            if (has_left_early and has_a_new_run) or not journal.has_news:
                del self.journals[name]
                if (record_id := self._ids.pop(name, None)) and self._writer:
                    self._writer.forget(record_id, delete=True)
        self._last_runs = set(views)
        for name, view in views.items():
            self.journals.setdefault(name, Journal()).add(view, now)

    def end(self, exit_code: int, ended_at: float) -> None:
        """`ended_at` is a reading of time.monotonic()."""
        self._header.end_time = self._header.start_time + ended_at - self._started_at
        self._header.exit_code = exit_code
        self.save()

    def save(self) -> None:
        now = time.time()
        for journal, header in self._runs() or [(self._before_any_run, self._header)]:
            if self._writer and journal.is_due(now, header):
                self._writer.save(journal.record(header, now))

    def summary(self) -> Json:
        """Return the JSON of `--summary`, once the command has ended."""
        runs = [
            journal.summary((header.end_time or 0) - header.start_time)
            for journal, header in self._runs()
        ]
        return {
            "version": SUMMARY_VERSION,
            "exit_code": self._header.exit_code,
            "wall_seconds": round((self._header.end_time or 0) - self._header.start_time, 3),
            "device_hours": sum(run["device_hours"] for run in runs if run),
            "runs": runs,
        }

    def record_id(self, name: str) -> str:
        return self._ids[name]

    def _runs(self) -> list[tuple[Journal, Header]]:
        runs = {name: journal for name, journal in self.journals.items() if journal.has_news}
        if len(runs) == 1:
            self._ids = dict.fromkeys(runs, self._header.id)
            return [(journal, self._header) for journal in runs.values()]
        return [(journal, self._own_header(name, journal)) for name, journal in runs.items()]

    def _own_header(self, name: str, journal: Journal) -> Header:
        if name not in self._ids:
            self._ids[name] = new_id() if self._ids else self._header.id
        if journal.is_live or name not in self._starts:
            self._starts[name] = self._start_of(journal)
        header = Header(self._starts[name], self._ids[name], self._header.command)
        if not journal.is_live:
            header.end_time = journal.seen_at
        elif self._header.end_time is not None:
            header.end_time, header.exit_code = journal.seen_at, self._header.exit_code
        return header

    def _start_of(self, journal: Journal) -> float:
        """A shell may exec its last trial, whose process then looks as old as the shell."""
        ends = (
            other.seen_at
            for other in self.journals.values()
            if other is not journal
            and journal.start_time <= other.start_time + _CLOCK_SECONDS
            and other.seen_at <= journal.client_start_time
        )
        return max((end for end in ends if end > journal.start_time), default=journal.start_time)
