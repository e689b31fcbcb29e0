"""Divides a launch's device-hours among their causes, and puts a price on them."""

import math

from perfd._records import Json

STARTUP = "startup"
# A named phase may have any of these names.
_RESERVED = {*("model", "recompute", "eval", "checkpoint", "other", "stalled", "unused"), STARTUP}
# `other` is left out: most of it follows the last step.
_MARKED = ("data", "eval", "checkpoint", "stalled")
_SAME_TIME = 0.05


def peak_by_cause(run: Json, *, divides_unused: bool = True) -> dict[str, float] | None:
    """Return the shares of the peak since warm-up, with `unused` divided by cause if it can be."""
    if not (uses := run["peak_share_ratio"]):
        return None
    if not (divides_unused and run["unused_ratio"]):
        return dict(uses)
    return {name: share for name, share in uses.items() if name != "unused"} | _renamed(
        run["unused_ratio"]
    )


def _renamed(by_phase: dict[str, float]) -> dict[str, float]:
    return {f"{name} (phase)" if name in _RESERVED else name: x for name, x in by_phase.items()}


def _time_by_cause(run: Json) -> dict[str, float]:
    """Without an MFU, return the shares of the time since warm-up."""
    # After a restart, the lifetime may hold earlier launches.
    lifetime = {} if run["restarts"] else run["lifetime_seconds"] or {}
    shares = {name: lifetime.get(name, 0) / run["seconds"] for name in _MARKED}
    if run["phase_ratio"]:
        del shares["data"]
    if (marked := sum(shares.values())) > 1:
        return {name: share / marked for name, share in shares.items()}
    steps = _renamed(run["phase_ratio"] or {"steps": 1})
    return shares | {name: share * (1 - marked) for name, share in steps.items()}


def costs(run: Json, wall_seconds: float | None, price: float | None) -> Json:
    """Return the keys that a report adds to a run's summary. `price` is for one device-hour."""
    absent, hours = {}, run["device_hours"]
    if wall_seconds is None and hours is None and not run["restarts"] and run["lifetime_seconds"]:
        wall_seconds = sum(run["lifetime_seconds"].values())
    if hours is None and wall_seconds is not None:
        hours = run["world_devices"] * wall_seconds / 3600
    if hours is None:
        absent["device_hours"] = (
            "The summary has several runs, and does not say how long this one took."
        )
    wall_seconds = wall_seconds or 3600 * (hours or 0) / run["world_devices"]

    def priced(device_hours: float | None) -> float | None:
        return None if price is None or device_hours is None else price * device_hours

    timed = min(run["seconds"] / wall_seconds, 1) if wall_seconds > 0 else 0
    of_peak = peak_by_cause(run)
    shares = of_peak or (_time_by_cause(run) if run["seconds"] > 0 else {})
    parts = {name: share * timed for name, share in shares.items()} | {STARTUP: 1 - timed}
    causes = [
        {
            "cause": name,
            "peak_ratio": (of_peak or {}).get(name),
            "device_hours": hours * part,
            "cost": priced(hours * part),
        }
        for name, part in sorted(parts.items(), key=lambda each: (each[0] != "model", -each[1]))
        if hours and part > 0
    ]

    def part_lost(loss: Json) -> float:
        """A loss that is its whole cause must cost the same, although it is timed apart."""
        own, whole = timed * float(loss["time_ratio"]), parts.get(loss["cause"], 0)
        return whole if math.isclose(own, whole, rel_tol=_SAME_TIME) else own

    tokens = run["processed_tokens"]
    if tokens is None and not run["restarts"]:
        tokens = run["trained_tokens"]
    cost = priced(hours)
    if cost is not None and not tokens:
        is_resumed = tokens is None and run["trained_tokens"]
        why = (
            "the run's tokens may include earlier launches"
            if is_resumed
            else "the run has no tokens"
        )
        absent["cost_per_million_tokens"] = f"The cost per token is unknown: {why}."
    return {
        "device_hours": hours,
        "cost": cost,
        "cost_per_million_tokens": cost / tokens * 1e6 if cost is not None and tokens else None,
        "causes": causes,
        "losses": [
            loss | {"cost": priced(hours and hours * part_lost(loss))} for loss in run["losses"]
        ],
        "absent": run["absent"] | absent,
    }
