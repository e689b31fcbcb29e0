"""Defines and reads the format of `state_dict()`. Every released version must stay readable."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from perfd._interrupts import reraise_interrupt
from perfd.client._recording.counts import to_plain
from perfd.protocol import ACTIVITIES, MAX_AMOUNT, MAX_INTEGER, MAX_RANKS, MAX_SECONDS, TimeSpent

VERSION = 1

# With room for what is added to them, so that no snapshot is ever refused over a state.
_MOST_WORK = MAX_AMOUNT / MAX_RANKS / 10
_MOST_SECONDS = MAX_SECONDS / 2


class StateError(ValueError):
    """A state cannot be used. The text completes the words "the state ..."."""


@dataclass(frozen=True, kw_only=True)
class SavedState:
    """One rank's totals since the run's first start."""

    saved_at: float  # Unix time
    rank: int
    world_size: int
    shared_by: int  # the world size, if the counts are the whole job's
    counted: bool = True  # False from a client that ignores reports
    step: int | None
    tokens: float
    flops: float | None  # None if some are not known
    estimated: bool
    restarts: int
    seconds: TimeSpent

    def as_dict(self) -> dict[str, Any]:
        # Flags are numbers, so that they survive a format that turns every leaf into an array.
        flags = {"counted": int(self.counted), "estimated": int(self.estimated)}
        return {"version": VERSION, **asdict(self), **flags, "seconds": self.seconds.by_activity()}


def parse_state(state: object) -> SavedState:
    if not isinstance(state, Mapping):
        raise StateError(f"is a {type(state).__name__}, not what state_dict() returned")
    version = _number(state, "version", 1, MAX_INTEGER)
    if version > VERSION:
        raise StateError(f"has version {version:g}, and this perfd reads up to {VERSION}")
    seconds = state.get("seconds")
    if not isinstance(seconds, Mapping):
        raise StateError("is damaged: it has no table of seconds")

    if not _number(state, "counted", 0, 1):
        raise StateError(
            "was saved by a rank whose reports were ignored, or with perfd disabled, or with a "
            "wrong PERFD_* variable"
        )

    def is_null(key: str) -> bool:
        return state.get(key, 0) is None

    return SavedState(
        saved_at=_number(state, "saved_at", 1, _MOST_SECONDS),
        rank=int(_number(state, "rank", 0, MAX_RANKS)),
        world_size=int(_number(state, "world_size", 1, MAX_RANKS)),
        shared_by=int(_number(state, "shared_by", 1, MAX_RANKS)),
        step=None if is_null("step") else int(_number(state, "step", 0, MAX_INTEGER)),
        tokens=_number(state, "tokens", 0, _MOST_WORK),
        flops=None if is_null("flops") else _number(state, "flops", 0, _MOST_WORK),
        estimated=bool(_number(state, "estimated", 0, 1)),
        restarts=int(_number(state, "restarts", 0, MAX_INTEGER - 1)),
        seconds=TimeSpent(**{n: _number(seconds, n, 0, _MOST_SECONDS / 10) for n in ACTIVITIES}),
    )


def _number(table: Mapping[Any, Any], key: str, low: float, high: float) -> float:
    if key not in table:
        raise StateError(f"is damaged: it has no {key!r}")
    try:
        number = to_plain(table[key])  # a checkpoint library may hand back arrays
    except Exception as error:
        reraise_interrupt(error)
        number = None
    if number is None or not low <= number <= high:
        raise StateError(f"is damaged: {key!r} is not a number from {low:g} to {high:g}")
    return number
