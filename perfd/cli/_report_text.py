"""Writes the JSON of `perfd report` as lines of text. The caller makes each line printable."""

import math
import shlex
from collections.abc import Iterator

from perfd._records import Json
from perfd._records.costs import STARTUP
from perfd._records.launches import DID_NOT_END
from perfd.accounting._kinds import SLOW_DEVICE
from perfd.cli._columns import columns
from perfd.cli._evidence import group_lines, groups_of, headline
from perfd.cli._summary import figure_rows, labelled, loss_lines
from perfd.cli._words import clock, duration, figure, money, or_dash

_CHART_WIDTH, _CHART_HEIGHT = 64, 6
_MOST_EVENTS, _MOST_RANKS, _MOST_GROUPS, _MOST_HOSTS = 30, 8, 6, 4
_LEAST_SHOWN_RATIO = 0.0005
_IN_THE_TABLE = ("peak use", "unused")
_VERBS = {
    **{state: state for state in ("finished", "exited", "failed")},
    "cancelled": "was cancelled",
    "silent": "stopped reporting",
    DID_NOT_END: "did not end. It was last saved",
}
_CAUSE_NAMES = {"model": "model (useful work)", STARTUP: "start-up and shutdown"}


def report_lines(report: Json) -> Iterator[str]:
    for number, run in enumerate(report["runs"]):
        yield from [""] * bool(number)
        yield from _run_lines(run, report.get("price"))
    if len(report["runs"]) > 1 and report["device_hours"] is not None:
        cost = "" if report.get("cost") is None else f", which cost {money(report['cost'])}"
        yield ""
        hours = figure(report["device_hours"])
        yield f"All {len(report['runs']):,} runs: {hours} device-hours{cost}"
    for note in report["notes"]:
        yield from ("", note)


def _run_lines(run: Json, price: float | None) -> Iterator[str]:
    verb = _VERBS.get(run["state"], f"has not ended. It is {run['state']}")
    step = "" if run["step"] is None else f" at step {run['step']:,}"
    is_bare = run["state"] == DID_NOT_END and not step
    yield f"{run['run'] or 'The command'} {'did not end' if is_bare else verb}{step}"
    for label, text in _launch_rows(run).items():
        yield from labelled(label, [text])
    if run["run"] is not None:
        for label, text in figure_rows(run, "the recorded nodes'").items():
            if label not in _IN_THE_TABLE or not run["causes"]:
                yield from labelled(label, [text])
        yield from labelled("cost", _cost_lines(run, price))
    yield from labelled("note", run["notes"])
    sections = {"What happened": _event_lines(run)}
    if run["run"] is not None:
        key, name = ("mfu_ratio", "MFU") if run["mfu_ratio"] else ("tokens_per_second", "Tokens/s")
        sections |= {
            f"{name} over time": _chart_lines(run["history"], key),
            f"Where the {'peak' if run['peak_share_ratio'] else 'time'} went": _cause_lines(run),
            "What to fix first": loss_lines(run, "findings"),
            "Findings": [each["message"] for each in run["findings"]],
            "Findings that had cleared": [] if run["events"] else _earlier_lines(run),
            "Ranks that stand out": _rank_lines(run["ranks"]),
            "Evidence": _evidence_lines(run["evidence"]),
        }
    for title, lines in sections.items():
        if lines:
            yield from ("", title, *(f"  {line}" for line in lines))


def _launch_rows(run: Json) -> dict[str, str]:
    rows = {}
    if run["start_time"] is not None:
        rows["started"] = clock(run["start_time"])
    if run["wall_seconds"] is not None:
        code = "" if run["exit_code"] is None else f", exit code {run['exit_code']}"
        rows["took"] = f"{duration(run['wall_seconds'])}{code}"
    if hosts := run["hosts"]:
        more = f" and {len(hosts) - _MOST_HOSTS:,} more" * (len(hosts) > _MOST_HOSTS)
        rows["host"] = ", ".join(hosts[:_MOST_HOSTS]) + more
    if run["labels"]:
        rows["labels"] = ", ".join(f"{key}={value}" for key, value in run["labels"].items())
    if run["command"]:
        rows["command"] = shlex.join(run["command"])
    first, *others = run["files"]
    return rows | {"file": first + f" and {len(others):,} more" * bool(others)}


def _cost_lines(run: Json, price: float | None) -> list[str]:
    if price is None or run["cost"] is None:
        return ["add --price PER_DEVICE_HOUR to see it"] if price is None else []
    text = f"{money(run['cost'])}, at {price:g} per device-hour"
    per_million = run["cost_per_million_tokens"]
    return [text if per_million is None else f"{text}; {money(per_million)} per million tokens"]


def _event_lines(run: Json) -> list[str]:
    events, omitted = run["events"], run["omitted_events"]
    if len(events) > _MOST_EVENTS:
        events = [event for event in events if event["kind"] != "pause"]
    if len(events) > _MOST_EVENTS:
        events = events[: _MOST_EVENTS // 3] + events[-2 * _MOST_EVENTS // 3 :]
    form = _time_form(run["wall_seconds"] or 0)
    rows = [
        (
            clock(event["time"], form),
            "" if event["step"] is None else f"step {event['step']:,}",
            f"for {duration(seconds)}" if seconds >= 1 else "",
            event["message"],
        )
        for event in events
        for seconds in [(event["end_time"] or event["time"]) - event["time"]]
    ]
    lines = columns(rows, "<<<<")
    if hidden := len(run["events"]) - len(events):
        lines.append(f"{hidden:,} more events are in --html and --json.")
    return lines + [f"The record has dropped {omitted:,} other events."] * bool(omitted)


def _time_form(span_seconds: float) -> str:
    return "%H:%M:%S" if span_seconds < 12 * 3600 else "%b %d %H:%M"


def _chart_lines(history: Json | None, key: str) -> list[str]:
    """Draw columns of # from 0 to the highest value. A time without a value stays blank."""
    points = [point for point in (history or {}).get("points", ()) if point[key] is not None]
    if not history or len(points) < 2 or not any(point[key] for point in points):
        return []
    start, length = min(point["time"] for point in points), history["interval_seconds"]
    span = max(point["time"] for point in points) + length - start
    groups: list[list[float]] = [[] for _ in range(_CHART_WIDTH)]
    for point in points:
        first = int((point["time"] - start) / span * _CHART_WIDTH)
        last = int((point["time"] + length - start) / span * _CHART_WIDTH)
        for group in groups[first : max(last, first + 1)]:
            group.append(point[key])
    means = [sum(group) / len(group) if group else None for group in groups]
    top = max(filter(None, means), default=1)
    heights = [None if mean is None else round(2 * _CHART_HEIGHT * mean / top) for mean in means]

    def cell(height: int | None, row: int) -> str:
        if height is None or (row and height <= 2 * row):
            return " "
        return "_.#"[min(height - 2 * row, 2)]

    label = f"{figure(100 * top)}%" if key == "mfu_ratio" else figure(top)
    labels = {_CHART_HEIGHT - 1: label, 0: "0"}
    lines = [
        f"{labels.get(row, ''):>{len(label)}} |{''.join(cell(h, row) for h in heights)}"
        for row in reversed(range(_CHART_HEIGHT))
    ]
    began, ended = (clock(time, _time_form(span)) for time in (start, start + span))
    return [
        *map(str.rstrip, lines),
        f"{'':{len(label) + 2}}{began}{ended:>{_CHART_WIDTH - len(began)}}",
    ]


def _cause_lines(run: Json) -> list[str]:
    rows = [
        (
            _CAUSE_NAMES.get(cause["cause"], cause["cause"]),
            or_dash("{:.1%}".format, cause["peak_ratio"]),
            *(_part_of(run[key], cause[key]) for key in ("device_hours", "cost")),
        )
        for cause in run["causes"]
        if cause["device_hours"] >= _LEAST_SHOWN_RATIO * run["device_hours"]
    ]
    table = [("cause", "of the peak", "device-hours", "cost"), *rows]
    shown = [0, *[1] * bool(run["peak_share_ratio"]), 2, *[3] * (run["cost"] is not None)]
    return columns([[row[n] for n in shown] for row in table], "<>>>") if rows else []


def _part_of(total: float | None, part: float) -> str:
    """Give a column the decimals that its total needs for four digits."""
    return (
        f"{part:,.{max(3 - math.floor(math.log10(total or 1)), 0)}f}" if total is not None else ""
    )


def _earlier_lines(run: Json) -> list[str]:
    return [finding["message"] for finding in run["earlier_findings"]]


def _rank_lines(ranks: list[Json]) -> list[str]:
    rows = [
        (
            str(rank["rank"]),
            rank["host"],
            rank["state"],
            or_dash("{:.0%}".format, slowness),
            ", ".join(rank["findings"]).replace("_", " "),
        )
        for rank in ranks
        for slowness in [rank["seconds_per_flop_to_median_ratio"]]
        if rank["findings"] or (slowness or 0) >= SLOW_DEVICE.threshold
    ]
    head = ("rank", "host", "state", "time per FLOP vs. median", "findings")
    return columns([head, *rows[:_MOST_RANKS]], "><<><") if rows else []


def _evidence_lines(evidence: Json | None) -> list[str]:
    if not evidence:
        return []
    groups = groups_of(evidence)
    lines = [line for group in groups[:_MOST_GROUPS] for line in group_lines(group, is_brief=True)]
    return [headline(evidence), *lines, "The full stacks are in --html and --json."]
