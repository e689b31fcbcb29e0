"""List the recorded runs, the latest first."""

import argparse
import contextlib
import fnmatch
import json
import re
import shlex
import time
from datetime import datetime

from perfd._labels import parse_labels
from perfd._records import Json
from perfd._records.launches import DID_NOT_END
from perfd._records.report import launch_report
from perfd.accounting.views import STATES
from perfd.cli._arguments import within
from perfd.cli._columns import columns
from perfd.cli._messages import print_lines, say
from perfd.cli._stored import Store, add_folder_flag
from perfd.cli._words import clock, duration, figure, or_dash, short

JSON_VERSION = 1
_DEFAULT_LIMIT = 20
_COMMAND_CHARACTERS = 40
_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_KEYS = (
    *("id", "run", "state", "simulated", "start_time", "end_time", "ended", "wall_seconds"),
    *("exit_code", "step", "mfu_ratio", "tokens_per_second", "trained_tokens", "world_devices"),
    *("device", "device_hours", "hosts", "labels", "command", "files"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "name",
        nargs="?",
        metavar="NAME",
        help="list only runs whose name contains this text, or matches this pattern with * "
        "(default: all runs)",
    )
    add(
        "--state",
        action="append",
        type=lambda text: re.sub("[- ]", "_", text.strip().lower()),
        choices=(*STATES, DID_NOT_END),
        metavar="STATE",
        help=f"list only runs in this state, such as finished, failed or {DID_NOT_END}. You can "
        "repeat it",
    )
    add(
        "--since",
        type=_moment,
        metavar="WHEN",
        help="list only runs that ran after this time. Give an age such as 30m, 12h or 7d, or a "
        "date such as 2026-01-31",
    )
    add(
        "--host",
        metavar="HOST",
        help="list only runs that were recorded on a host whose name contains this text",
    )
    add(
        "--label",
        action="append",
        type=_labels,
        metavar="KEY=VALUE",
        help="list only runs with this label, such as team=vision. You can repeat it",
    )
    add(
        "--limit",
        type=within(0, 10**9, int),
        metavar="N",
        help=f"list at most this many runs, or all with 0 (default: {_DEFAULT_LIMIT}, or all with "
        "--json)",
    )
    add("--json", action="store_true", help="print JSON instead of a table")
    add_folder_flag(parser)


def _moment(text: str) -> float:
    with contextlib.suppress(ValueError, KeyError, OverflowError):
        if ago := re.fullmatch(r"([0-9.]+) ?([a-z]+)", text.strip()):
            return time.time() - float(ago[1]) * _UNITS[ago[2]]
        return datetime.fromisoformat(text.strip()).timestamp()
    raise argparse.ArgumentTypeError(
        f"must be an age such as 30m, 12h or 7d, or a date such as 2026-01-31, not {text!r}"
    )


def _labels(text: str) -> dict[str, str]:
    try:
        return parse_labels(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None


def main(arguments: argparse.Namespace) -> int:
    store, now = Store(arguments.records), time.time()
    every = [launch_report(launch, None, now) for launch in store.launches()]
    runs = [run for run in every if _is_chosen(run, arguments)]
    limit = _DEFAULT_LIMIT if arguments.limit is None and not arguments.json else arguments.limit
    shown = runs[: limit or None]
    if arguments.json:
        rows = [{key: run[key] for key in _KEYS} for run in shown]
        print_lines([json.dumps({"version": JSON_VERSION, "runs": rows})])
    elif shown:
        print_lines(_table(shown))
    elif every:
        say(f"none of the {len(every):,} launches in {store.folder} matches")
    else:
        say(f"there is no record in {store.folder}. `perfd run` saves one for each run")
    if len(shown) < len(runs):
        say(
            f"these are the latest {len(shown):,} of {len(runs):,} launches. `--limit 0` lists "
            "them all"
        )
    return 0


def _is_chosen(run: Json, arguments: argparse.Namespace) -> bool:
    def matches(text: str, pattern: str | None) -> bool:
        text, pattern = text.casefold(), (pattern or "").casefold()
        return pattern in text or fnmatch.fnmatchcase(text, pattern)

    wanted = (pair for labels in arguments.label or () for pair in labels.items())
    return (
        matches(run["run"] or "", arguments.name)
        and any(matches(host, arguments.host) for host in run["hosts"] or [""])
        and all(run["labels"].get(key, "") == value for key, value in wanted)
        and run["state"] in (arguments.state or [run["state"]])
        and (arguments.since is None or run["start_time"] + run["wall_seconds"] >= arguments.since)
    )


def _table(runs: list[Json]) -> list[str]:
    head = ("ID", "STARTED", "TOOK", "STATE", "MFU", "TOKENS/S", "DEVICES", "DEVICE-H", "RUN")
    rows = [
        (
            run["id"],
            clock(run["start_time"], "%Y-%m-%d %H:%M"),
            duration(run["wall_seconds"]),
            run["state"].replace("_", " "),
            or_dash(lambda ratio: f"{ratio:.1%}", run["mfu_ratio"]),
            or_dash(short, run["tokens_per_second"]),
            or_dash("{:,}".format, run["world_devices"]),
            or_dash(figure, run["device_hours"]),
            _name(run),
        )
        for run in runs
    ]
    return columns([head, *rows], "<<><>>>><")


def _name(run: Json) -> str:
    if run["run"] is None:
        return f"(no report from {shlex.join(run['command'] or ())[:_COMMAND_CHARACTERS]})"
    return str(run["run"] + " (simulated)" * bool(run["simulated"]))
