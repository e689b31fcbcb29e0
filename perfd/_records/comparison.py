"""Says what has changed between two launches, and which causes explain a change of MFU."""

import math
from collections.abc import Iterator

from perfd._records import Json
from perfd._records.costs import peak_by_cause
from perfd._records.launches import DID_NOT_END

COMPARISON_VERSION = 1

FIGURES = (
    *("mfu_ratio", "tokens_per_second", "tokens_per_second_per_device", "samples_per_second"),
    *("model_flops_per_second", "step_seconds", "goodput_ratio", "device_hours"),
)
_SETTINGS = (
    *("device", "world_devices", "precision", "device_peak_flops_per_second"),
    *("attention", "flops_source", "command"),
)
_CONVENTIONS = {"attention": "attention convention", "flops_source": "source of FLOPs"}
_SAME_PEAK = 1e-6  # a mean over nodes is rounded
_LEAST_CHANGE = 0.0005  # of the peak
_SAME_WORK = 0.02
_IN_WORDS = {
    "unused": "time inside the steps",
    "kernels": "kernels (the forward and backward passes)",
    "data": "waiting for data",
    "waiting": "waiting for slower ranks",
    "stalled": "stalls",
    "eval": "evaluation",
    "checkpoint": "checkpoints",
    "other": "other pauses",
    "gc": "garbage collection",
    "rest": "code outside the model and the optimizer",
}


def compare(baseline: Json, candidate: Json) -> Json:
    """Both are entries of a report's `runs`. Return the JSON of `perfd compare`."""
    sides = {"baseline": baseline, "candidate": candidate}
    refusal = next(_refusals(sides), None)
    figures = {key: _change(baseline.get(key), candidate.get(key)) for key in FIGURES}
    if refusal:
        figures["mfu_ratio"]["change_ratio"] = None
    causes = [] if refusal else _causes(baseline, candidate)
    return {
        "version": COMPARISON_VERSION,
        **{
            side: {key: run[key] for key in ("run", "id", "files", "state", "start_time")}
            for side, run in sides.items()
        },
        "comparable": refusal is None,
        "message": refusal or _sentence(baseline["mfu_ratio"], candidate["mfu_ratio"], causes),
        "figures": figures,
        "causes": causes,
        "settings": {
            key: {side: run[key] for side, run in sides.items()}
            for key in _SETTINGS
            if _differs(baseline.get(key), candidate.get(key))
        },
        "new_findings": _new_findings(baseline, candidate),
        "notes": list(_notes(sides)),
    }


def why_no_mfu(run: Json) -> str | None:
    """Return why a gate cannot use a run's MFU, as the end of a sentence."""
    if run["run"] is None:
        return "has no MFU: nothing was reported."
    if run["mfu_ratio"] is None:
        return f"has no MFU. {run['absent'].get('mfu_ratio', '')}".strip()
    if run["mfu_ratio"] > 1:
        return f"has an MFU of {run['mfu_ratio']:.0%}, so its FLOPs or its peak are wrong."
    return None


def problem_of(run: Json) -> str | None:
    """Say how a launch has gone wrong. A cancel is how people end a benchmark, so it is fine."""
    if run["state"] == "failed" or (run["exit_code"] and run["state"] != "cancelled"):
        return "failed"
    return "did not end" if run["state"] in (DID_NOT_END, "silent") or not run["ended"] else None


def _refusals(sides: dict[str, Json]) -> Iterator[str]:
    for side, run in sides.items():
        if why := why_no_mfu(run):
            yield f"perfd cannot compare the MFUs. The {side} {why}"
    peaks = [run["device_peak_flops_per_second"] or 0 for run in sides.values()]
    if not math.isclose(*peaks, rel_tol=_SAME_PEAK):
        old, new = (
            f"{peak / 1e12:.6g} TFLOP/s ({run['device']}, {run['precision']})"
            for peak, run in zip(peaks, sides.values(), strict=True)
        )
        is_measured = any(run["peak_source"] == "measured" for run in sides.values())
        advice = " Set PERFD_PEAK_TFLOPS to give both runs the same peak." * is_measured
        yield (
            f"perfd does not compare MFUs that are divided by different peaks: {old} and "
            f"{new}.{advice}"
        )
    for key, what in _CONVENTIONS.items():
        old, new = (run[key] for run in sides.values())
        if _differs(old, new):
            yield (
                f"perfd does not compare MFUs that follow different conventions: the {what} was "
                f'"{old}", and is now "{new}".'
            )


def _differs(old: object, new: object) -> bool:
    """Return whether both are known, and differ."""
    if isinstance(old, float) and isinstance(new, float):
        return not math.isclose(old, new, rel_tol=_SAME_PEAK)
    return bool(old and new and old != new)


def _change(old: float | None, new: float | None) -> Json:
    ratio = new / old - 1 if old and new is not None else None
    return {"baseline": old, "candidate": new, "change_ratio": ratio}


def _causes(baseline: Json, candidate: Json) -> list[Json]:
    """Divide the change of MFU among the causes, the one that explains most of it first.

    Shares of the peak cannot be subtracted: when one cause grows, all other shares shrink. But a
    share divided by the model's share is a time per FLOP, and those times add up to 1 / MFU.
    """
    divides_unused = bool(baseline["unused_ratio"] and candidate["unused_ratio"])
    old, new = (peak_by_cause(run, divides_unused=divides_unused) for run in (baseline, candidate))
    if not (old and new and old.get("model") and new.get("model")):
        return []
    old_mfu, new_mfu = baseline["mfu_ratio"], candidate["mfu_ratio"]
    changes = {
        name: old_mfu
        * new_mfu
        * (old.get(name, 0) / old["model"] - new.get(name, 0) / new["model"])
        for name in old | new
    }
    sign = 1 if new_mfu < old_mfu else -1
    return [
        {
            "cause": name,
            "mfu_change": change,
            "baseline_peak_ratio": old.get(name, 0),
            "candidate_peak_ratio": new.get(name, 0),
        }
        for name, change in sorted(changes.items(), key=lambda each: sign * each[1])
        if abs(change) >= _LEAST_CHANGE
    ]


def _sentence(old: float, new: float, causes: list[Json]) -> str:
    before, after, change = percent(old), percent(new), new - old
    if before == after:
        return f"MFU stayed at {after}."
    text = f"MFU {'fell' if change < 0 else 'rose'} from {before} to {after}"
    if not causes or causes[0]["mfu_change"] * change <= 0:
        return f"{text}."
    name, points = causes[0]["cause"], abs(causes[0]["mfu_change"])
    amount = f"{percent(points)[:-1]} point{'s' * (percent(points) != '1%')}"
    if (others := points - abs(change)) > _LEAST_CHANGE:
        return (
            f"{text}. The main cause is {_IN_WORDS.get(name, name)}, with {amount}. Other causes "
            f"{'gained' if change < 0 else 'lost'} {percent(others)[:-1]}."
        )
    return f"{text}; {amount} of that is {_IN_WORDS.get(name, name)}."


def percent(ratio: float) -> str:
    return f"{float(f'{100 * ratio:.3g}') if ratio < 0.01 else round(100 * ratio, 1):g}%"


def _new_findings(baseline: Json, candidate: Json) -> list[Json]:
    old, new = (
        [*run.get("findings", ()), *run.get("earlier_findings", ())]
        for run in (baseline, candidate)
    )
    known = {(each["kind"], each["cause"]) for each in old}
    return [each for each in new if (each["kind"], each["cause"]) not in known]


def _notes(sides: dict[str, Json]) -> Iterator[str]:
    for side, run in sides.items():
        if run["simulated"]:
            yield f"The {side} is simulated."
        if problem := problem_of(run):
            yield f"The {side} {problem}."
    if sides["baseline"]["files"] == sides["candidate"]["files"]:
        yield "The baseline and the candidate are the same launch."
    if any(run["run"] is None for run in sides.values()):
        return
    for key, what in _CONVENTIONS.items():
        unnamed = [side for side, run in sides.items() if not run[key]]
        if len(unnamed) == 1:
            yield f"The {unnamed[0]} does not name its {what}. perfd assumes that it is the same."
    if not all(run["phase_ratio"] for run in sides.values()):
        yield (
            "perfd cannot break down the time inside the steps, because one of the runs has no "
            "timed phases."
        )
    old, new = (
        (run["model_flops_per_second"] or 0) / (run["tokens_per_second"] or math.inf)
        for run in sides.values()
    )
    if old and new and abs(new / old - 1) > _SAME_WORK:
        yield (
            f"The FLOPs per token changed by {new / old - 1:+.0%}. The runs differ in the model, "
            "the sequence lengths or the way of counting."
        )
