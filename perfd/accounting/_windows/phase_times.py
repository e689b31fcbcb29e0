"""Keeps one rank's step time by phase: since warm-up, and in its recent steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from perfd.accounting._windows.window import WorkInterval

# Recent steps fade over this many of the daemon's windows, or over this many steps if that is more.
_FADING_WINDOWS, _FADING_STEPS = 4, 30
_NO_WORK = WorkInterval()


def fading_seconds(window_seconds: float, work: WorkInterval) -> float:
    """Return the time after which a step's weight has fallen to 1/e."""
    step_seconds = work.working_seconds / max(work.steps, 1)
    return max(_FADING_WINDOWS * window_seconds, _FADING_STEPS * step_seconds)


@dataclass(frozen=True, slots=True)
class PhaseTimes:
    """A rank's wait for a peer's pause is no step time, so `seconds` and `recent` leave it out."""

    seconds: dict[str, float] = field(default_factory=dict)
    recent: dict[str, float] = field(default_factory=dict)
    recent_work: WorkInterval = _NO_WORK
    recent_waited_steps: float = 0
    # As of the latest snapshot:
    sent: dict[str, float] = field(default_factory=dict)
    work: WorkInterval = _NO_WORK
    waited_steps: float = 0
    removed_seconds: float = 0

    def after(
        self,
        sent: dict[str, float],
        work: WorkInterval,
        waited_steps: float,
        not_steps: float,
        window_seconds: float,
    ) -> "PhaseTimes":
        """Add a snapshot. Of the time in `sent`, the daemon knows `not_steps` to be no steps."""
        new = {name: max(seconds - self.sent.get(name, 0), 0) for name, seconds in sent.items()}
        # The rank has waited in a collective. If perfd sees none, take the longest phase.
        # In a step that was not sampled, the wait is in `rest`.
        waited_in = "communication" if "communication" in new else max(new, key=new.__getitem__)
        removed = 0.0
        for name in (waited_in, "bubble", "rest"):
            if name in new:
                taken = min(not_steps - self.removed_seconds - removed, new[name])
                new[name], removed = new[name] - taken, removed + taken
        age = sum(new.values()) / fading_seconds(window_seconds, work)
        kept, weight = math.exp(-age), -math.expm1(-age) / age if age else 1
        recent_work = zip(self.recent_work, work.since(self.work), strict=True)
        new_steps = max(waited_steps - self.waited_steps, 0)
        return PhaseTimes(
            seconds=_mixed(self.seconds, 1, new, 1),
            recent=_mixed(self.recent, kept, new, weight),
            recent_work=WorkInterval._make([a * kept + b * weight for a, b in recent_work]),
            recent_waited_steps=self.recent_waited_steps * kept + new_steps * weight,
            sent=sent,
            work=work,
            waited_steps=waited_steps,
            removed_seconds=self.removed_seconds + removed,
        )


def _mixed(
    old: Mapping[str, float], kept: float, new: Mapping[str, float], weight: float
) -> dict[str, float]:
    return {name: old.get(name, 0) * kept + new.get(name, 0) * weight for name in {**old, **new}}


def as_shown(seconds: Mapping[str, float]) -> dict[str, float]:
    """Return seconds by phase, with a pipeline's waits as the communication that they are."""
    shown = dict(seconds)
    if "bubble" in shown:
        shown["communication"] = shown.get("communication", 0) + shown.pop("bubble")
    return shown


def ratios(seconds: Mapping[str, float]) -> dict[str, float] | None:
    whole = math.fsum(seconds.values())
    return {name: max(part / whole, 0) for name, part in seconds.items()} if whole > 1e-9 else None
