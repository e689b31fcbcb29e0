"""Works out a whole run's summary from those of its nodes.

Each node has scaled its own ranks to the whole run. So the run's figure is the mean of the nodes'
figures, weighted by their numbers of ranks.
"""

from collections.abc import Sequence
from typing import Any

from perfd._records import Json
from perfd._records.ranks import count_in
from perfd.accounting._causes import cause_of
from perfd.accounting._state.peer_pauses import PAUSES
from perfd.accounting._summary.phases import LEAST_LOSS_RATIO
from perfd.accounting.views import STATES

Shares = dict[str, float]

_MEANS = (
    *("tokens_per_second", "tokens_per_second_per_device", "tokens_per_day", "samples_per_second"),
    *("model_flops_per_second", "step_seconds", "padding_ratio", "seconds", "device_hours"),
    *("trained_flops", "device_peak_flops_per_second"),
)
_OF_THE_PEAK = ("mfu_ratio", "hfu_ratio", "update_mfu_ratio")
_NAMES = ("device", "precision", "attention", "peak_source", "flops_source")
_WAITS = ("communication", "waiting")


def merged_summary(records: Sequence[Json]) -> Json:
    """`records` have no rank in common. The caller merges their evidence."""
    parts = [record["summary"] for record in records]
    weights = [float(count_in(record["reporting_ranks"])) for record in records]
    peaks = [
        w * (p["device_peak_flops_per_second"] or 1) for w, p in zip(weights, parts, strict=True)
    ]

    def column(key: str) -> list[Any]:
        return [part[key] for part in parts]

    run = dict(parts[0])
    run |= {key: _mean(column(key), weights) for key in _MEANS}
    run |= {key: _mean(column(key), peaks) for key in _OF_THE_PEAK}
    run |= {key: "mixed" for key in _NAMES if len(set(column(key))) > 1}
    for key in ("trained_tokens", "processed_tokens"):
        mean = _mean(column(key), weights)
        run[key] = None if mean is None else round(mean)
    for key in ("step", "restarts", "redone_steps"):
        run[key] = max((part[key] for part in parts if part[key] is not None), default=None)
    for key in ("findings", "earlier_findings"):
        found = {(f["kind"], f["rank"]): f for part in reversed(parts) for f in part[key]}
        run[key] = list(found.values())

    is_whole = sum(weights) == run["world_size"]
    is_exact = is_whole and not run["restarts"] and not any(r["dropped_counts"] for r in records)
    run["complete"] = all(column("complete"))
    run["trained_estimated"] = not (
        is_exact and run["complete"] and all(column("lifetime_seconds"))
    )
    run["state"] = min((part["state"] for part in parts), key=worst_first)
    run["compared_ranks"] = sum(part["compared_ranks"] or 0 for part in parts)
    run |= _energy(parts) | _times(parts, weights, peaks, run["tokens_per_second"])
    reasons = {key: why for part in reversed(parts) for key, why in part["absent"].items()}
    run["absent"] = {key: why for key, why in reasons.items() if run.get(key) is None}
    return run


def worst_first(state: str) -> int:
    return STATES.index(state) if state in STATES else 1  # an unknown end is as bad as a silent one


def _mean(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    """What one node does not know is unknown for the run."""
    known = [
        value * weight for value, weight in zip(values, weights, strict=True) if value is not None
    ]
    return sum(known) / sum(weights) if len(known) == len(values) and sum(weights) > 0 else None


def _mean_shares(tables: Sequence[Shares | None], weights: Sequence[float]) -> Shares | None:
    known = [table for table in tables if table]
    if len(known) < len(tables):
        return None
    names = dict.fromkeys(name for table in known for name in table)
    return {name: _mean([t.get(name, 0) for t in known], weights) or 0 for name in names}


def _times(
    parts: Sequence[Json], weights: list[float], peaks: list[float], tokens: float | None
) -> Json:
    """Merge the breakdowns of the time and of the peak."""
    lifetime = _with_all_pauses([part["lifetime_seconds"] for part in parts], weights, "step")
    uses = _with_all_pauses([part["peak_share_ratio"] for part in parts], peaks, "unused")
    causes = _causes([part["unused_ratio"] for part in parts], peaks, uses)
    wall, saving = sum((lifetime or {}).values()), (uses or {}).get("checkpoint", 1)
    return {
        "lifetime_seconds": lifetime,
        "goodput_ratio": lifetime.get("step", 0) / wall if lifetime and wall > 0 else None,
        "peak_share_ratio": uses,
        "unused_ratio": causes,
        "phase_ratio": _mean_shares([part["phase_ratio"] for part in parts], weights),
        "tokens_per_second_without_checkpoints": tokens / (1 - saving)
        if tokens and saving < 1
        else None,
        "losses": _losses(parts, weights, uses, causes),
    }


def _with_all_pauses(
    tables: Sequence[Shares | None], weights: Sequence[float], rest: str
) -> Shares | None:
    """Often only rank 0 marks a save. The other nodes then see a stall, or more of `rest`."""
    if (mean := _mean_shares(tables, weights)) is None:
        return None
    least_stalled = min(table.get("stalled", 0) for table in tables if table)
    for name in PAUSES:
        lacking = max(table.get(name, 0) for table in tables if table) - mean.get(name, 0)
        for source, floor in (("stalled", least_stalled), (rest, 0)):
            if (moved := min(lacking, mean.get(source, 0) - floor)) > 0:
                mean |= {source: mean[source] - moved, name: mean.get(name, 0) + moved}
                lacking -= moved
    return mean


def _causes(
    tables: Sequence[Shares | None], peaks: list[float], uses: Shares | None
) -> Shares | None:
    if (mean := _mean_shares(tables, peaks)) is None or uses is None:
        return None
    # A node counts its wait for a slower node as communication. The least of those is the transfer.
    transfer = min(table.get("communication", 0) for table in tables if table)
    paused = max(sum(mean.values()) - uses.get("unused", 0), 0)  # a wait for another node's pause
    if waits := sum(mean.get(name, 0) for name in _WAITS):
        mean |= {"communication": transfer, "waiting": max(waits - transfer - paused, 0)}
    whole = sum(mean.values())
    return (
        {name: share * uses.get("unused", 0) / whole for name, share in mean.items()}
        if whole > 0
        else None
    )


def _losses(
    parts: Sequence[Json], weights: list[float], uses: Shares | None, causes: Shares | None
) -> list[Json]:
    advice = {loss["cause"]: loss["advice"] for part in parts for loss in part["losses"]}
    tables = [{"": 0, **{x["cause"]: x["time_ratio"] for x in part["losses"]}} for part in parts]
    ratios = _mean_shares(tables, weights) or {}
    if uses and causes:  # these have moved between the causes
        ratios |= {name: causes.get(name, 0) for name in _WAITS}
        ratios |= {name: uses.get(name, 0) for name in (*PAUSES, "stalled")}
    return [
        {
            "cause": name,
            "time_ratio": ratio,
            "mfu_ratio": min(uses.get("model", 0) / (1 - ratio), 1) if uses else None,
            "advice": advice.get(name) or cause_of(name).advice,
        }
        for name, ratio in sorted(ratios.items(), key=lambda each: -each[1])
        if LEAST_LOSS_RATIO <= ratio < 1
    ]


def _energy(parts: Sequence[Json]) -> Json:
    """Energy is each node's own, and is not scaled."""
    joules = [part["energy_joules"] for part in parts]
    if not all(joules):
        return {"energy_joules": None, "tokens_per_joule": None}
    per_joule = _mean([part["tokens_per_joule"] for part in parts], joules)
    return {"energy_joules": sum(joules), "tokens_per_joule": per_joule}
