"""Decides which of a daemon's findings and stalls to log, and when."""

from typing import Any

from perfd.client._log import WarnOnce, warn
from perfd.protocol import Snapshot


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


class StallLog:
    """Gives a line when a run stalls, further ones while the stall lasts, and one at its end."""

    def __init__(self) -> None:
        self._backoff: Backoff | None = None  # set while a stall that was logged goes on
        self._seconds: float | None = None
        self._causes: set[str] = set()  # that its lines have named

    def line(
        self, figures: dict[str, Any], now: float, idle_seconds: float | None = None
    ) -> str | None:
        """`idle_seconds` is the stall's length, for an older daemon that does not give it."""
        stall, state, name = figures.get("stall"), figures.get("state"), figures.get("run")
        if state == "stalled" and "stall" not in figures:
            length = "" if idle_seconds is None else f" No step has come for {idle_seconds:.0f} s."
            stall = {"seconds": idle_seconds, "message": length.strip()}
        if stall:
            self._seconds = stall["seconds"]
            if stall.get("collecting"):
                return None
            self._backoff = self._backoff or Backoff()
            told = (f for f in figures.get("findings", ()) if f["message"] in stall["message"])
            causes = {_topic(finding) for finding in told if _is_a_cause(finding)}
            is_due = self._backoff.allows(now) or not causes <= self._causes
            self._causes |= causes
            return f"{name} is stalled. {stall['message']}".strip() if is_due else None
        was_logged, self._backoff = self._backoff is not None, None
        self._causes.clear()
        if not was_logged or state != "running":
            return None
        length = "" if self._seconds is None else f", after a stall of {self._seconds:.0f} s"
        return f"{name} is running again{length}"


class Notices:
    """Logs stalls on rank 0. Logs each finding on rank 0, and on the rank that it names."""

    def __init__(self) -> None:
        self._log = WarnOnce(strict=False)
        self._stalls = StallLog()

    def log(self, snapshot: Snapshot, figures: dict[str, Any], now: float) -> None:
        told = ""
        if snapshot.rank == 0:
            idle_seconds = snapshot.seconds_since_report or snapshot.age_seconds
            if line := self._stalls.line(figures, now, idle_seconds):
                warn(line)
            told = (figures.get("stall") or {}).get("message", "")
        for finding in figures.get("findings", ()):
            is_mine = finding.get("rank") == snapshot.rank or finding["kind"] == "ambiguous_scope"
            # Python prints a process's own exception, and the first rank may not be known yet.
            is_early = finding["kind"] == "failed_rank" and snapshot.failure is not None
            if (snapshot.rank == 0 or is_mine) and not is_early and finding["message"] not in told:
                self._log.warn(_topic(finding), str(finding["message"]))


def _is_a_cause(finding: dict[str, Any]) -> bool:
    return finding["kind"] in ("hung_rank", "failed_rank")


def _topic(finding: dict[str, Any]) -> str:
    """Return what a finding is logged once for. That is mostly its kind."""
    kind = finding["kind"]
    if _is_a_cause(finding):  # one rank's trouble must not hide a later one's
        return f"{kind} {finding.get('rank')}"
    if kind == "implausible_mfu":  # the note on the first steps must not hide the later advice
        return f"{kind} {finding['message'].partition(' ')[0]}"
    if kind == "bottleneck":
        return f"{kind} {finding.get('cause')}"
    return str(kind)
