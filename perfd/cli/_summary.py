"""Writes a run's summary as text, for `perfd run` and `perfd report`."""

from collections.abc import Iterable, Mapping
from typing import Any

from perfd._records.summary import ENDED, INCOMPLETE
from perfd.cli._evidence import group_lines, groups_of, headline
from perfd.cli._words import duration, figure, money, short

_SHOWN_GROUPS = 4
_SHOWN_LOSSES, _LEAST_SHOWN_RATIO = 3, 0.02
_PEAK_SOURCES = {
    "client": "given by the trainer",
    "file": "from the peaks file",
    "table": "from the built-in table",
    "node": "from the built-in table, for this node's GPUs",
    "measured": "measured, so this MFU is higher than with a datasheet's peak",
}


def as_text(summary: dict[str, Any], reports: Mapping[str, str | None]) -> list[str]:
    """`reports` has the command that shows each run's full report."""
    if not summary["runs"] and summary["exit_code"]:
        return [
            f"perfd: nothing was reported, and the command exited with code {summary['exit_code']}."
            " It may have failed before its first step, so read its output"
        ]
    if not summary["runs"]:
        return [
            "perfd: nothing was reported. perfd counts PyTorch loops and PaddleNLP's Trainer "
            "automatically. In any other loop, call perfd.client.report(step, tokens, flops) after "
            "each step"
        ]
    return [line for run in summary["runs"] for line in _run_lines(run, reports[run["run"]])]


def labelled(label: str, lines: Iterable[str]) -> list[str]:
    return [f"  {label:<10} {line}" for line in lines]


def _run_lines(run: dict[str, Any], report: str | None) -> list[str]:
    notes = [*run["absent"].values(), *(finding["message"] for finding in run["findings"])]
    if not run["complete"]:
        notes.append(INCOMPLETE)
    ending = run["state"] if run["state"] in ENDED else "last reported"
    ending = "was cancelled" if ending == "cancelled" else ending
    step = "" if run["step"] is None else f" at step {run['step']}"
    timed = f" ({figure(run['seconds'])} s after warm-up)" if run["seconds"] else ""
    return [
        f"perfd: {run['run']} {ending}{step}{timed}",
        *(line for name, value in figure_rows(run).items() for line in labelled(name, [value])),
        *labelled("loss", loss_lines(run)),
        *labelled("note", dict.fromkeys(notes)),
        *labelled("earlier", (finding["message"] for finding in run["earlier_findings"])),
        *_evidence_lines(run),
        *labelled("report", [report] if report else []),
    ]


def figure_rows(run: dict[str, Any], nodes: str = "this node's") -> dict[str, str]:
    """Return the run's main figures in words, by their labels. Its energy is from `nodes`."""
    rows = {"MFU": "unknown", "tokens/s": "unknown", "tokens": "unknown", "step time": "unknown"}
    if run["mfu_ratio"] is not None:
        rows["MFU"] = f"{figure(100 * run['mfu_ratio'])}%"
        if (run["hfu_ratio"] or 0) > run["mfu_ratio"]:
            rows["MFU"] += f" (HFU {figure(100 * run['hfu_ratio'])}%)"
        if update := run.get("update_mfu_ratio"):
            rows["MFU"] += f"; {figure(100 * update)}% in the updates alone"
        if run["flops_source"] == "counted":
            rows["MFU"] += ", from counted FLOPs, which include padding and full attention"
    if run["tokens_per_second"] is not None:
        rows["tokens/s"] = f"{figure(run['tokens_per_second'])} in all"
        if run["tokens_per_second_per_device"] is not None:
            rows["tokens/s"] += f", {figure(run['tokens_per_second_per_device'])} per device"
        unsaved = run.get("tokens_per_second_without_checkpoints")
        if unsaved and figure(unsaved) != figure(run["tokens_per_second"]):
            rows["tokens/s"] += f"; {figure(unsaved)} in all without checkpoints"
    elif run["samples_per_second"] is not None:
        rows["tokens/s"] += f"; {figure(run['samples_per_second'])} samples/s in all"
    if run["trained_tokens"] is not None:
        estimated = " (estimated)" if run["trained_estimated"] else ""
        rows["tokens"] = f"{run['trained_tokens']:,}{estimated}"
        if per_day := run.get("tokens_per_day"):
            rows["tokens"] += f", at {short(per_day)} a day"
    if (seconds := run["step_seconds"]) is not None:
        rows["step time"] = (
            f"{figure(seconds)} s" if seconds >= 1 else f"{figure(seconds * 1e3)} ms"
        )
    rows["peak"] = f"unknown, for {run['world_devices']} x {run['device']}"
    if (peak := run["device_peak_flops_per_second"]) is not None:
        rows["peak"] = (
            f"{run['world_devices']} x {peak / 1e12:.5g} TFLOP/s ({run['device']}, "
            f"{run['precision']}), {_PEAK_SOURCES.get(run['peak_source'], run['peak_source'])}"
        )

    if degrees := [f"{name} {n}" for name, n in (run.get("parallelism") or {}).items() if n > 1]:
        rows["parallel"] = ", ".join(degrees)
        if ideal := run.get("ideal_bubble_ratio"):
            rows["parallel"] += f"; the ideal bubble is {figure(100 * ideal)}%"
    if run["mfu_ratio"] is not None:
        rows["attention"] = _attention(run)
    if run["device_hours"] is not None:
        rows["used"] = f"{figure(run['device_hours'])} device-hours"

    if run.get("peak_share_ratio"):
        rows["peak use"] = _parts(run["peak_share_ratio"])
    for row, key in (("unused", "unused_ratio"), ("phases", "phase_ratio")):
        if shares := run.get(key):
            rows[row] = _parts(dict(sorted(shares.items(), key=lambda each: -each[1])))
    if run["goodput_ratio"] is not None and sum((run["lifetime_seconds"] or {}).values()) > 0:
        rows["goodput"] = _goodput(run)

    if joules := run.get("energy_joules"):
        amount = (
            f"{figure(joules / 3.6e6)} kWh" if joules >= 3.6e5 else f"{figure(joules / 1e3)} kJ"
        )
        rows["energy"] = f"{amount} on {nodes} GPUs"
        if (per_joule := run["tokens_per_joule"]) is not None:
            rows["energy"] += f", {figure(per_joule)} tokens per joule"
    return rows


def _attention(run: dict[str, Any]) -> str:
    if run["attention"]:
        return f"{run['attention']} (the convention that the FLOPs follow)"
    return "full, as counted" if run["flops_source"] == "counted" else "the convention is not named"


def _evidence_lines(run: dict[str, Any]) -> list[str]:
    """List the groups of ranks. The message is left out if a finding has given it."""
    if not (evidence := run.get("evidence")):
        return []
    findings = (*run["findings"], *run["earlier_findings"])
    is_told = any(evidence["message"].startswith(finding["message"]) for finding in findings)
    lines, groups = [] if is_told else [headline(evidence)], groups_of(evidence)
    for group in groups[:_SHOWN_GROUPS]:
        lines += group_lines(group, is_brief=True)
    if len(groups) > _SHOWN_GROUPS:
        lines.append(f"{len(groups) - _SHOWN_GROUPS} more groups are in the full report.")
    return [f"  {'' if number else 'evidence':<10} {line}" for number, line in enumerate(lines)]


def loss_lines(run: dict[str, Any], finding_label: str = "note") -> list[str]:
    """List the largest avoidable losses. A finding that gives the advice is not repeated."""
    advised = {each.get("cause") for each in run["findings"]}
    if any(each["rank"] is not None for each in run["findings"]):
        advised.add("waiting")
    lines = []
    for loss in run.get("losses", ())[:_SHOWN_LOSSES]:
        if loss["time_ratio"] >= _LEAST_SHOWN_RATIO:
            mfu, name = loss["mfu_ratio"], loss["cause"]
            gain = "" if mfu is None else f"; without it, MFU would be {figure(100 * mfu)}%"
            advice = f"See the {finding_label} below." if name in advised else loss["advice"]
            what = "slow kernels" if name == "kernels" else name
            cost = "" if loss.get("cost") is None else f", which cost {money(loss['cost'])}"
            lines.append(f"{what}, {loss['time_ratio']:.0%} of the time{cost}{gain}. {advice}")
    return lines


def _goodput(run: dict[str, Any]) -> str:
    seconds = run["lifetime_seconds"]
    wall = sum(seconds.values())
    text = f"{100 * run['goodput_ratio']:.1f}% of {duration(wall)}"
    if restarts := run["restarts"]:
        text += f", with {restarts} restart{'s' * (restarts > 1)}"
    if run["redone_steps"]:
        text += f" and {run['redone_steps']:,} steps redone"
    rest = _parts({name: part / wall for name, part in seconds.items() if name != "step"})
    return f"{text}; {rest}" if rest else text


def _parts(shares: dict[str, float]) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in shares.items() if share >= 0.0005)
