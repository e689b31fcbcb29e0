"""Follows one launch of a run, view by view, and makes its record."""

import math
import os
import socket
from dataclasses import dataclass, field

from perfd._records import Json, ranks
from perfd._records.history import RateHistory
from perfd._records.summary import summary_of
from perfd._records.timeline import Timeline
from perfd._version import __version__
from perfd.accounting._evidence.words import as_ranges
from perfd.accounting._kinds import KINDS

RECORD_VERSION = 1

# Findings about the numbers say nothing once they have cleared. These are still worth knowing.
_CAUSES = {kind.name for kind in KINDS.values() if kind.is_cause}
# A later attempt that has made no step cannot say how the run's figures came about.
_OF_THE_WORK = (
    *("step", "world_size", "device", "precision", "attention", "flops_source", "peak_source"),
    *("device_peak_flops_per_second", "trained_tokens"),
)
_MOST_EARLIER = 16
_MOST_HOSTS = 64
_SECONDS_PER_RANK = 0.05  # between two reads of all the ranks
_LONGEST_SAVE_SECONDS = 30.0


def new_id() -> str:
    return os.urandom(4).hex()


@dataclass
class Header:
    """What a record says about the launch. The journal adds what it knows about the run."""

    start_time: float
    id: str = field(default_factory=new_id)
    command: list[str] | None = None
    end_time: float | None = None
    exit_code: int | None = None


class Journal:
    """Takes views in the JSON form of `/api/v1/runs`."""

    def __init__(self) -> None:
        self.view: Json | None = None  # the latest, without its ranks
        self.stages: dict[str, Json] = {}  # those that are under way
        self.start_time = self.client_start_time = math.inf  # a process starts before its client
        self.seen_at = -math.inf  # the time of its latest snapshot
        self._of_the_work: Json = {}
        self._history = RateHistory()
        self._timeline = Timeline()
        self._findings: dict[tuple[str, int | None], Json] = {}  # each as it last read
        self._rows: dict[int, Json] = {}  # by rank
        self._attempt: object = None  # that the rows are of
        self._has_dropped_counts = False
        self._ranks_read_at = -math.inf
        self._resized_device_seconds = 0.0  # corrects for an earlier number of devices
        self._saved: tuple[float, object] = (-math.inf, None)

    def wants_ranks(self, now: float) -> bool:
        """Reading the ranks takes time in proportion to their number, so large runs do it less."""
        return now - self._ranks_read_at >= _SECONDS_PER_RANK * len(self._rows)

    def add(self, view: Json, now: float) -> None:
        earlier = self.view
        if seen_at := view.get("last_seen_time_seconds"):
            self.seen_at = seen_at
        elif earlier is None or self.is_live or view["local_devices"]:  # an older daemon
            self.seen_at = now
        if earlier is None:
            self.start_time = _start_of(view, self.seen_at)
            self.client_start_time = view["start_time_seconds"]
        elif earlier["step"] is not None and earlier["world_devices"] != view["world_devices"]:
            seconds = max(view["start_time_seconds"] - self.start_time, 0)
            fewer = earlier["world_devices"] - view["world_devices"]
            self._resized_device_seconds += fewer * seconds
        if view["ranks"]:
            self._add_ranks(view, now)
        self.view = view | {"ranks": (), "stacks": None, "stages": list(self.stages)}
        if (evidence := view.get("evidence")) and evidence["time"] < self.start_time:
            self.view["evidence"] = None  # of an earlier launch under the same name
        if view["step"] is not None:
            self._of_the_work = {key: view.get(key) for key in _OF_THE_WORK}
        self._history.add(view)
        self._timeline.add(earlier, self.view, self.seen_at)
        for finding in view["findings"]:
            if finding["kind"] in _CAUSES:
                self._findings[finding["kind"], finding["rank"]] = finding
        for key in list(self._findings)[: -(_MOST_EARLIER + len(view["findings"]))]:
            del self._findings[key]

    def _add_ranks(self, run: Json, now: float) -> None:
        """A rank keeps its row when it expires, and until a later attempt has made a step."""
        self._ranks_read_at, views = now, run["ranks"]
        attempt, rows = (run["restarts"], run.get("world_size")), self._rows
        if run["step"] is not None or all(row["step"] is None for row in rows.values()):
            fresh = {view["rank"]: ranks.row_of(view, rows.get(view["rank"])) for view in views}
            self._rows, self._attempt = (rows if attempt == self._attempt else {}) | fresh, attempt
        self._has_dropped_counts |= any(view["dropped_counts"] for view in views)
        self.stages = {
            stage["name"]: stage
            for view in reversed(views)
            for stage in view["stages"]
            if stage["items_per_second"] is not None
        }

    @property
    def is_live(self) -> bool:
        return bool(self.view and self.view["local_devices"])

    @property
    def has_news(self) -> bool:
        """Whether the run has done anything. A process may start, and end without training."""
        view = self.view or {}
        has_work = self._of_the_work or view.get("trained_tokens")
        return bool(has_work or view.get("findings") or view.get("evidence") or self._findings)

    def is_due(self, now: float, header: Header) -> bool:
        """Return whether to save the record now. If so, the caller must save it."""
        view = self.view or {}
        marks = view.get("state"), self._timeline.version, header.end_time, header.exit_code
        saved_at, saved_marks = self._saved
        period = min((now - header.start_time) / 10, _LONGEST_SAVE_SECONDS)
        if marks == saved_marks and (header.end_time or now - saved_at < period):
            return False
        self._saved = now, marks
        return True

    def summary(self, seconds: float) -> Json | None:
        """Return the run's summary, for a launch that has held its devices for this long."""
        if (view := self.view) is None:
            return None
        held = {(finding["kind"], finding["rank"]) for finding in view["findings"]}
        earlier = [each for key, each in self._findings.items() if key not in held]
        device_seconds = view["world_devices"] * seconds + self._resized_device_seconds
        # The attempt's last snapshot may have brought tokens that no view has shown with a step.
        tokens = {"trained_tokens": view["trained_tokens"]} if view["trained_tokens"] else {}
        view = view | self._of_the_work | tokens
        return summary_of(view, earlier[-_MOST_EARLIER:], max(device_seconds, 0))

    def head(self, header: Header, now: float) -> Json:
        """Return the record without its history, its events and its ranks."""
        seconds = max((header.end_time or now) - header.start_time, 0)
        is_silent = self.view is not None and self.view["state"] == "silent"
        return {
            "version": RECORD_VERSION,
            "id": header.id,
            "perfd_version": __version__,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "command": header.command,
            "start_time": header.start_time,
            "update_time": now,
            "end_time": header.end_time,
            "ended": header.end_time is not None and not (is_silent and header.exit_code is None),
            "exit_code": header.exit_code,
            "summary": self.summary(seconds),
        }

    def record(self, header: Header, now: float) -> Json:
        every = list(self._rows.values())
        rows = ranks.worst_first(ranks.with_relative_speeds(every))[: ranks.MOST_RANKS]
        return {
            **self.head(header, now),
            "rank_hosts": list(dict.fromkeys(row["host"] for row in every))[:_MOST_HOSTS],
            "reporting_ranks": as_ranges(sorted(r["rank"] for r in every if r["step"] is not None)),
            "dropped_counts": self._has_dropped_counts,
            "history": self._history.as_json(),
            **self._timeline.as_json(),
            "ranks": rows,
            "omitted_ranks": len(self._rows) - len(rows),
        }


def _start_of(view: Json, seen_at: float) -> float:
    """The run's lifetime begins with its first process, but it may hold earlier launches."""
    lifetime = {} if view["restarts"] else view["lifetime_seconds"] or {}
    return float(min(view["start_time_seconds"], seen_at - sum(lifetime.values())))
