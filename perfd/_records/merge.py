"""Merges the records that several nodes have written of one launch."""

from collections.abc import Callable, Iterator, Sequence

from perfd._records import Json, ranks
from perfd._records.history import Buckets, Rates
from perfd._records.launches import last_time
from perfd._records.merged_summary import merged_summary
from perfd.accounting._summary.evidence import CAUSE_KINDS

_SAME_EVENT_SECONDS = 30.0


def merged(launch: Sequence[Json], parts: Sequence[Json]) -> Json:
    """Return one record of the whole launch. `parts` are its records without repeats."""
    if len(launch) == 1:
        return parts[0]
    # A record that repeats others' ranks may have seen more, such as before a daemon's restart.
    events = _events(launch)
    record = parts[0] | events | {"history": _history(launch)}
    if len(parts) > 1:
        record |= _totals(parts)
    witnesses = [*parts, *_early_leavers(launch, record)]
    return record | {"summary": _with_evidence(record["summary"], witnesses)}


def _early_leavers(launch: Sequence[Json], record: Json) -> Iterator[Json]:
    """Yield the other nodes of a run that went wrong. The first to crash has a short record."""
    if record["summary"]["state"] in ("finished", "exited"):
        return
    restarts = [event["time"] for event in record["events"] if event["kind"] == "restart"]
    for other in launch:
        is_covered = ranks.have_a_rank_in_common(
            other["reporting_ranks"], record["reporting_ranks"]
        )
        if not is_covered and all(time < last_time(other) for time in restarts):
            yield other


def _with_evidence(summary: Json, records: Sequence[Json]) -> Json:
    """Lead with the node that first names a cause, and add the others' groups of ranks."""
    parts = [record["summary"] for record in records if record["summary"]["evidence"]]
    if not parts:
        return summary
    parts.sort(key=lambda part: _order(part["evidence"]))
    lead = parts[0]["evidence"]
    same = [part["evidence"] for part in parts if part["evidence"]["earlier"] == lead["earlier"]]
    groups = {
        key: list({group["title"]: group for each in same for group in each[key]}.values())
        for key in ("failures", "stacks")
    }
    causes = [finding for finding in parts[0]["findings"] if finding["kind"] in CAUSE_KINDS]
    return summary | {
        "evidence": lead | groups | {"omitted_ranks": sum(each["omitted_ranks"] for each in same)},
        "findings": [*causes, *(each for each in summary["findings"] if each not in causes)],
    }


def _order(evidence: Json) -> tuple[bool, bool, float]:
    return evidence["earlier"], not evidence["ranks"], evidence["time"]


def _totals(parts: Sequence[Json]) -> Json:
    def of_all(choose: Callable[[list[float]], float], key: str) -> float | None:
        values = [part[key] for part in parts]
        return None if None in values else choose(values)

    ranges = sorted(tuple(each) for part in parts for each in part["reporting_ranks"])
    rows = ranks.with_relative_speeds([row for part in parts for row in part["ranks"]])
    codes = [part["exit_code"] for part in parts]
    return {
        "start_time": of_all(min, "start_time"),
        "update_time": of_all(max, "update_time"),
        "end_time": of_all(max, "end_time"),
        "ended": all(part["ended"] for part in parts),
        "exit_code": next(filter(None, codes), of_all(max, "exit_code")),
        "summary": merged_summary(parts),
        "reporting_ranks": ranges,
        "ranks": ranks.worst_first(rows),
        "omitted_ranks": sum(part["omitted_ranks"] for part in parts),
    }


def _history(launch: Sequence[Json]) -> Json:
    spans = [
        (point["time"], record["history"]["interval_seconds"], point, record["reporting_ranks"])
        for record in launch
        for point in record["history"]["points"]
    ]
    buckets = Buckets(max(record["history"]["interval_seconds"] for record in launch))
    for time, seconds, point, ranges in sorted(spans, key=lambda span: span[0]):
        rates = Rates(point["mfu_ratio"], point["tokens_per_second"])
        buckets.add(time, time + seconds, rates, ranks.count_in(ranges))
    return buckets.as_json()


def _events(launch: Sequence[Json]) -> Json:
    """Every node sees a stall or a restart. Keep one event for it."""
    events: list[Json] = []
    latest: dict[tuple[str, int | None], tuple[Json, set[str]]] = {}  # with the records that had it
    every = ((event, record["id"]) for record in launch for event in record["events"])
    for event, record_id in sorted(every, key=lambda each: each[0]["time"]):
        key = event["kind"], event["rank"]
        kept, ids = latest.get(key, (event, {record_id}))
        if record_id in ids or event["time"] - kept["time"] > _SAME_EVENT_SECONDS:
            events.append(dict(event))
            latest[key] = events[-1], {record_id}
        else:
            ids.add(record_id)
            kept["end_time"] = max(
                filter(None, (kept["end_time"], event["end_time"])), default=None
            )
    late = [event for event in events if event["kind"] == "recording"]
    are_all_late = all(any(e["kind"] == "recording" for e in each["events"]) for each in launch)
    events = [event for event in events if event not in late[are_all_late:]]
    pauses = [event for event in events if event["kind"] == "pause"]
    events = [event for event in events if not any(_is_a_wait_for(p, event) for p in pauses)]
    return {"events": events, "omitted_events": max(each["omitted_events"] for each in launch)}


def _is_a_wait_for(pause: Json, event: Json) -> bool:
    """Often only rank 0 marks a save. To the other nodes, it looks like a stall."""
    times = ((each[key] or each["time"] for each in (pause, event)) for key in ("time", "end_time"))
    return event["kind"] == "stall" and all(abs(a - b) <= _SAME_EVENT_SECONDS for a, b in times)
