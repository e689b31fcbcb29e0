"""Keeps what has happened to a run and when, from one view of it after another."""

from collections.abc import Iterator

from perfd._records import Json
from perfd.accounting._kinds import FAILED_RANK, HUNG_RANK
from perfd.accounting._summary.evidence import CAUSE_KINDS

MOST_EVENTS = 200
_FIRST_KEPT = 20  # how a run began is worth more than the same trouble for the 100th time
_SAME_EVENT_SECONDS = 120.0  # a finding that comes back within this time goes on
_SETTLING_SECONDS = 120.0
_LATE_SECONDS = 120.0  # from a run's start to its first view, as after a restart of the daemon
_SHORTEST_PAUSE_SECONDS = 10.0
_CLOCK_SECONDS = 1.0  # by which two estimates of a process's start may differ
_PAUSES = {
    "checkpoint": "The run paused to save a checkpoint.",
    "eval": "The run paused for an evaluation.",
    "other": "The run paused.",
}

Key = tuple[str, int | str | None]  # an event's kind, and its rank or its name


class Timeline:
    """An event has a `time`, an `end_time` if it lasts, a `kind`, a `step` and a `message`."""

    def __init__(self) -> None:
        self._events: list[Json] = []
        self._lasting: dict[Key, Json] = {}  # the events that still hold
        self._omitted = 0
        self._evidence_time: float | None = None

    def add(self, earlier: Json | None, view: Json, seen_at: float) -> None:
        """Take the next view, with the run's `stages`, and the time of its latest snapshot."""
        has_restarted = earlier is not None and self._note_restart(earlier, view)
        is_late = seen_at - view["start_time_seconds"] > _LATE_SECONDS
        if earlier is None and is_late and view["step"] is not None:
            message = "The record begins here. The totals also cover the time before this point."
            self._append("recording", seen_at, message, view)
        holding = {key: (since, text) for key, since, text in _conditions(earlier, view, seen_at)}
        for key in list(self._lasting):
            if key not in holding or has_restarted:
                self._close(key)
        for key, (since, message) in holding.items():
            event = self._lasting.get(key) or self._open(key, since, message, view)
            event["end_time"] = max(seen_at, event["time"])
            # A finding's last sentences have the figures of a fault that fades.
            if seen_at - event["time"] < _SETTLING_SECONDS and message != _PAUSES["other"]:
                event["message"] = message
        if earlier is None or earlier["state"] != view["state"] or has_restarted:
            self._note_state(view, seen_at)
        if (evidence := view.get("evidence")) and evidence["earlier"]:
            self._note_evidence(evidence)
        self._trim()

    def _note_restart(self, earlier: Json, view: Json) -> bool:
        started_at = view["start_time_seconds"]
        seen_at = earlier.get("last_seen_time_seconds") or started_at
        least = max(earlier["start_time_seconds"] + _CLOCK_SECONDS, seen_at - _CLOCK_SECONDS)
        had_begun = earlier["step"] is not None or earlier["state"] == "failed"
        count = view["restarts"] - earlier["restarts"] if earlier["step"] is not None else 0
        if not had_begun or not (started_at > least or count > 0):
            return False
        times = f" {count} times" if count > 1 else ""
        self._append("restart", max(started_at, seen_at), f"The run started again{times}.", earlier)
        return True

    def _note_state(self, view: Json, seen_at: float) -> None:
        if view["state"] == "silent":
            message = (
                "One or more ranks stopped reporting. They were killed, or they cannot reach their "
                "daemon."
            )
            self._append("silent", seen_at, message, view)
        elif view["state"] == "failed" and not any(
            kind in CAUSE_KINDS for kind, _ in self._lasting
        ):
            self._append("failed", seen_at, "The run failed.", view)

    def _note_evidence(self, evidence: Json) -> None:
        """Add a hang or a crash that has no event yet. A run may restart between two views."""
        if evidence["time"] == self._evidence_time:
            return
        self._evidence_time = time = evidence["time"]
        causes = (event for event in self._events if event["kind"] in CAUSE_KINDS)
        if not any(
            (event["end_time"] or event["time"]) >= time - _CLOCK_SECONDS for event in causes
        ):
            kind = HUNG_RANK if evidence["kind"] == "hang" else FAILED_RANK
            rank = next(iter(evidence["ranks"]), None)
            self._append(kind.name, time, evidence["message"], evidence, rank)

    def _open(self, key: Key, since: float, message: str, view: Json) -> Json:
        kind, which = key
        rank = which if isinstance(which, int) else None
        is_recurring = kind not in ("pause", "stall", "stage", *CAUSE_KINDS)
        recent = (
            event
            for event in reversed(self._events)
            if is_recurring
            and (event["kind"], event["rank"]) == (kind, rank)
            and since - event["end_time"] < _SAME_EVENT_SECONDS
        )
        event = next(recent, None) or self._append(kind, since, message, view, rank)
        self._lasting[key] = event
        return event

    def _close(self, key: Key) -> None:
        event = self._lasting.pop(key)
        is_short = event["end_time"] - event["time"] < _SHORTEST_PAUSE_SECONDS
        if key[0] == "pause" and is_short:
            self._events.remove(event)

    def _append(
        self, kind: str, time: float, message: str, view: Json, rank: int | None = None
    ) -> Json:
        event = {"time": time, "end_time": None, "kind": kind, "rank": rank}
        self._events.append(event | {"step": view["step"], "message": message})
        return self._events[-1]

    def _trim(self) -> None:
        """Drop pauses first. Then drop the oldest events that follow the first few."""
        while len(self._events) > MOST_EVENTS:
            lasting = {id(event) for event in self._lasting.values()}
            over = [n for n, event in enumerate(self._events) if id(event) not in lasting]
            pauses = (n for n in over if self._events[n]["kind"] == "pause")
            oldest = next(pauses, over[min(_FIRST_KEPT, len(over) - 1)] if over else None)
            if oldest is None:
                return
            del self._events[oldest]
            self._omitted += 1

    @property
    def version(self) -> int:
        """A number that changes when an event is added."""
        return len(self._events) + self._omitted

    def as_json(self) -> Json:
        events = sorted((dict(event) for event in self._events), key=lambda event: event["time"])
        return {"events": events, "omitted_events": self._omitted}


def _conditions(
    earlier: Json | None, view: Json, seen_at: float
) -> Iterator[tuple[Key, float, str]]:
    """Yield what holds now, each with the time since when it does, and its sentence."""
    stepped_at = view.get("last_step_time_seconds") or view["start_time_seconds"]
    if view["state"] == "paused":
        yield ("pause", None), stepped_at, _PAUSES[_pause_of(earlier, view)]
    if view["state"] == "stalled" or view.get("stall"):
        which = (
            "The first step was not reported in time."
            if view["step"] is None
            else "No step was reported."
        )
        yield ("stall", None), stepped_at, f"The run stalled. {which}"
    for finding in view["findings"]:
        yield (finding["kind"], finding["rank"]), seen_at, finding["message"]
    for name in view["stages"]:
        yield ("stage", name), seen_at, f'The preparation stage "{name}" ran.'


def _pause_of(earlier: Json | None, view: Json) -> str:
    now = view["counters"]["device_seconds"]
    before = earlier["counters"]["device_seconds"] if earlier else {}
    rises = {name: now.get(name, 0) - before.get(name, 0) for name in reversed(_PAUSES)}
    return max(rises, key=lambda name: rises[name])
