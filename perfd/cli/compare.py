"""Compare two recorded runs, and show what changed and why. It can fail a CI job if MFU fell."""

import argparse
import json
import shlex
import time
from collections.abc import Callable, Iterator
from typing import Any

from perfd._records import Json
from perfd._records.comparison import compare, percent, problem_of
from perfd._records.report import launch_report
from perfd.cli._arguments import GATE_FAILED, parse_share
from perfd.cli._columns import columns
from perfd.cli._messages import CommandError, print_lines
from perfd.cli._stored import Store, add_folder_flag
from perfd.cli._words import clock, duration, figure, or_dash

_SIDES = ("baseline", "candidate")
_ROUNDING = 1e-9
_EPILOG = """\
Give one name twice to compare its latest launch with the one before. A file
must hold one run.

The points of the causes sum to the change of MFU. They come from each cause's
time per FLOP, not from its share: when one cause grows, all other shares
shrink. Time inside the steps is divided only if both runs have phases.

perfd does not compare MFUs that differ in the peak, the attention convention
or the source of the FLOPs. It still compares the other figures. If only one
run names a convention, perfd compares the MFUs and adds a note. A measured
peak differs each time, so give both runs the same --peaks file or
PERFD_PEAK_TFLOPS.

--max-drop also fails if the candidate did not end. A cancelled one may pass."""


def _tflops(flops_per_second: float) -> str:
    return f"{flops_per_second / 1e12:.5g}"


_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "mfu_ratio": ("MFU", percent),
    "tokens_per_second": ("tokens/s", figure),
    "tokens_per_second_per_device": ("tokens/s per device", figure),
    "samples_per_second": ("samples/s", figure),
    "model_flops_per_second": ("model TFLOP/s", _tflops),
    "step_seconds": ("step time", duration),
    "goodput_ratio": ("goodput", percent),
    "device_hours": ("device-hours", figure),
}
_SETTINGS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "world_devices": ("devices", str),
    "device_peak_flops_per_second": ("peak TFLOP/s", _tflops),
    "flops_source": ("source of FLOPs", str),
    "command": ("command", shlex.join),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add = parser.add_argument
    for side in _SIDES:
        help = f"the {side} run: its name or id, or a record file or summary file"
        add(side, metavar=side.upper(), help=help)
    add(
        "--max-drop",
        metavar="SHARE",
        help="exit with code 3 if MFU fell by more than this share of the baseline's MFU, such as "
        "0.05 or 5%%. Also exit with code 3 if the MFUs cannot be compared, or if the candidate "
        "failed (default: no check)",
    )
    add("--json", action="store_true", help="print JSON instead of text")
    add_folder_flag(parser)


def main(arguments: argparse.Namespace) -> int:
    max_drop, store = parse_share(arguments.max_drop, "--max-drop"), Store(arguments.records)
    names = arguments.baseline, arguments.candidate
    launches = store.latest_two(names[0]) if names[0] == names[1] else []
    baseline, candidate = (
        launch_report(launch, None, time.time())
        for launch in launches or [_one_launch(store, name) for name in names]
    )
    result = compare(baseline, candidate)
    result["gate"] = None if max_drop is None else _gate(result, problem_of(candidate), max_drop)
    print_lines([json.dumps(result)] if arguments.json else _lines(result))
    return GATE_FAILED if result["gate"] and not result["gate"]["passed"] else 0


def _one_launch(store: Store, name: str) -> list[Json]:
    launch, *others = store.find([name])
    if others:
        raise CommandError(
            f"{name} has {len(others) + 1:,} runs, but perfd compares only one run with another. "
            "Name one run from `perfd runs`"
        )
    return launch


def _gate(result: Json, problem: str | None, max_drop: float) -> Json:
    change = result["figures"]["mfu_ratio"]["change_ratio"]
    has_passed = change is not None and -change <= max_drop + _ROUNDING
    why = "the MFUs cannot be compared"
    if change is not None:
        why = (
            f"MFU fell by {percent(-change)} of the baseline's MFU"
            if change < 0
            else "MFU did not fall"
        )
    if has_passed and problem:
        has_passed, why = False, f"the candidate {problem}"
    message = f"--max-drop {percent(max_drop)} {'passed' if has_passed else 'failed'}: {why}."
    return {"max_drop_ratio": max_drop, "passed": has_passed, "message": message}


def _lines(result: Json) -> Iterator[str]:
    yield result["message"]
    yield ""
    yield from columns([(side, *_named(result[side])) for side in _SIDES], "<<<<")
    figures = [
        (
            label,
            *(or_dash(show, change[side]) for side in _SIDES),
            or_dash("{:+.1%}".format, change["change_ratio"]),
        )
        for key, (label, show) in _FIGURES.items()
        for change in [result["figures"][key]]
        if any(change[side] is not None for side in _SIDES)
    ]
    causes = [
        (
            cause["cause"],
            *(f"{cause[f'{side}_peak_ratio']:.1%}" for side in _SIDES),
            f"{100 * cause['mfu_change']:+.1f}",
        )
        for cause in result["causes"]
    ]
    settings = [
        row
        for key, values in result["settings"].items()
        for label, show in [_SETTINGS.get(key, (key, str))]
        for row in ((label, "was", show(values["baseline"])), ("", "is", show(values["candidate"])))
    ]
    sections = [
        figures and columns([("", *_SIDES, "change"), *figures], "<>>>"),
        causes and columns([("share of the peak", *_SIDES, "points of MFU"), *causes], "<>>>"),
        columns(settings, "<<<"),
        [f"New finding: {finding['message']}" for finding in result["new_findings"]],
        [f"Note: {note}" for note in result["notes"]],
        [result["gate"]["message"]] if result["gate"] else [],
    ]
    for lines in filter(None, sections):
        yield ""
        yield from map(str, lines)


def _named(run: Json) -> tuple[str, str, str]:
    started = "" if run["start_time"] is None else clock(run["start_time"], "%Y-%m-%d %H:%M")
    return run["run"] or "(no report)", run["id"] or run["files"][0], started
