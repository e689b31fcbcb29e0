"""Chooses a run's summary from the daemon's view of it. `perfd run` and records share it."""

from collections.abc import Sequence

from perfd._records import Json

SUMMARY_VERSION = 1
ENDED = ("finished", "exited", "failed", "cancelled")
INCOMPLETE = "Not every rank sent a last snapshot, so the last seconds may be missing."

_FROM_VIEW = (
    "simulated",
    "step",
    "trained_tokens",
    "trained_flops",
    "trained_estimated",
    "world_size",
    "world_devices",
    "parallelism",
    "ideal_bubble_ratio",
    "device",
    "precision",
    "attention",
    "peak_source",
    "flops_source",
    "device_peak_flops_per_second",
    "goodput_ratio",
    "lifetime_seconds",
    "restarts",
    "redone_steps",
    "compared_ranks",
    "findings",
    "evidence",
)


def summary_of(view: Json, earlier_findings: Sequence[Json], device_seconds: float) -> Json:
    """Return one entry of a summary's `runs`. The rates in it are the daemon's."""
    return {
        "run": view["run"],
        "state": view["state"],
        "complete": view.get("complete", view["state"] in ENDED and not view["local_devices"]),
        **view["overall"],
        **{key: view.get(key) for key in _FROM_VIEW},  # a daemon may be older than we are
        "labels": view.get("labels", {}),
        "device_hours": device_seconds / 3600,
        "earlier_findings": list(earlier_findings),
        "absent": {
            **view["overall"]["absent"],
            **{key: why for key, why in view["absent"].items() if key in _FROM_VIEW},
        },
    }
