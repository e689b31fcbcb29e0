"""Builds what `perfd report`, `perfd runs` and the daemon's page show of a launch."""

from collections import Counter
from collections.abc import Iterator, Sequence

from perfd._records import Json
from perfd._records.costs import STARTUP, costs
from perfd._records.launches import DID_NOT_END, last_time, state_of, without_repeats
from perfd._records.merge import merged
from perfd._records.merged_summary import worst_first
from perfd._records.ranks import count_in
from perfd._records.summary import INCOMPLETE

REPORT_VERSION = 1

_FROM_RECORD = ("id", "command", "start_time", "end_time", "update_time", "ended", "exit_code")
_IN_BRIEF = (
    *("run", "simulated", "step", "mfu_ratio", "tokens_per_second", "trained_tokens"),
    *("world_devices", "device", "device_hours"),
)
_MAY_REPEAT = (
    "There is no total, because files with the same run name may come from the same launch. perfd "
    "can merge records, but not summaries."
)
_ENDS = {
    "finished": "The run finished.",
    "exited": "The run's processes exited.",
    "cancelled": "The run was cancelled.",
    "failed": "The run failed.",
    DID_NOT_END: "The record stops here. The run did not end.",
}


def report_of(launches: Sequence[Sequence[Json]], price: float | None, now: float) -> Json:
    """Return the JSON of `perfd report`. Its totals are unknown if those of one run are."""
    runs = [launch_report(launch, price, now) for launch in launches]

    # A summary has no times and no ranks. Another file with its name may be of the same launch.
    names = Counter(run["run"] for run in runs)
    may_repeat = any(run["start_time"] is None and names[run["run"]] > 1 for run in runs)

    def total(key: str) -> float | None:
        values = [run.get(key) for run in runs]
        return None if may_repeat or None in values else sum(filter(None, values))

    priced = {} if price is None else {"price": price, "cost": total("cost")}
    return {
        "version": REPORT_VERSION,
        "device_hours": total("device_hours"),
        **priced,
        "runs": runs,
        "notes": [_MAY_REPEAT] * may_repeat,
    }


def brief_of(record: Json, state: str) -> Json:
    """Return a record's row in a list of runs. It needs no history, events or ranks."""
    summary = record["summary"] or {}
    seconds = record.get("wall_seconds")
    if record["start_time"] is not None:
        seconds = max(last_time(record) - record["start_time"], 0)
    return {
        **{key: summary.get(key) for key in _IN_BRIEF},
        **{key: record[key] for key in _FROM_RECORD},
        "labels": summary.get("labels", {}),
        "state": state,
        "wall_seconds": seconds,
    }


def launch_report(launch: Sequence[Json], price: float | None, now: float) -> Json:
    """Return one entry of a report's `runs`. If nothing was reported, its `run` is None."""
    parts = without_repeats(launch)
    record = merged(launch, parts)
    state = min((state_of(part, now) for part in parts), key=worst_first)
    summary, brief = record["summary"] or {}, brief_of(record, state)
    report = {
        **summary,
        **brief,
        **(costs(summary, brief["wall_seconds"], price) if summary else {}),
        "hosts": list(dict.fromkeys(each["host"] for each in launch if each["host"])),
        "files": [each["file"] for each in launch if "file" in each],
        "history": record["history"],
        "events": _with_start_and_end(record, state),
        **{key: record[key] for key in ("omitted_events", "ranks", "omitted_ranks")},
    }
    return report | {"notes": list(dict.fromkeys(_notes(report, record, len(parts))))}


def _with_start_and_end(record: Json, state: str) -> list[Json]:
    if record["start_time"] is None:
        return []

    def event(kind: str, time: float, step: int | None, message: str) -> Json:
        times = {"time": time, "end_time": None}
        return times | {"kind": kind, "rank": None, "step": step, "message": message}

    what = "The run" if record["command"] is None else "The command"
    events = [event("start", record["start_time"], None, f"{what} started."), *record["events"]]
    if state == DID_NOT_END or (state in _ENDS and record["end_time"] is not None):
        step = record["summary"] and record["summary"]["step"]
        message = _ENDS[state] if record["summary"] or state == DID_NOT_END else ""
        if record["exit_code"] is not None:
            message += f" The command exited with code {record['exit_code']}."
        if state == events[-1]["kind"] == "failed":
            events.pop()
        events.append(event("end", last_time(record), step, message.strip()))
    return events


def _notes(report: Json, record: Json, nodes: int) -> Iterator[str]:
    if report["simulated"]:
        yield "This run is simulated. Its numbers are invented."
    if report["state"] == DID_NOT_END:
        yield (
            "The run did not end while perfd recorded it. perfd was killed or stopped, or its "
            "machine went down. The figures cover the time up to the last save."
        )
    elif report["state"] == "silent":
        yield "The run did not end: one or more ranks stopped reporting. Read the job's log."
    elif record["summary"] and record["ended"] and not report["complete"]:
        yield INCOMPLETE
    if record["summary"] is None:
        yield "No run has reported from this command."
        return
    covered, world = count_in(record["reporting_ranks"]), report["world_size"] or 0
    if 0 < covered < world and report["trained_estimated"]:
        yield (
            f"These figures are scaled from {covered:,} of the run's {world:,} ranks. For exact "
            "figures, perfd needs a complete record from each of the run's nodes."
        )
    if nodes > 1:
        yield f"This report merges {nodes:,} records. Each finding comes from one of them."
    if report["restarts"] and report["processed_tokens"] != report["trained_tokens"]:
        yield "The tokens and the goodput may include earlier launches. The device-hours do not."
    hours = {cause["cause"]: cause["device_hours"] for cause in report["causes"]}
    if report["ended"] and report["seconds"] and hours.get(STARTUP, 0) > sum(hours.values()) / 2:
        yield (
            f"Start-up, restarts and shutdown took {hours[STARTUP] / sum(hours.values()):.0%} of "
            "the launch. The rates and the losses do not include that time."
        )
    if record["start_time"] is None:
        yield "This is a summary, so it has no times and no history."
    told = {finding["message"] for finding in report["findings"]}
    yield from (why for why in report["absent"].values() if why not in told)
