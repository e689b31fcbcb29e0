"""Merges the records that several nodes have written of one launch."""

from collections.abc import Callable, Sequence

from perfd._records import Json, ranks
from perfd._records.history import Buckets, Rates
from perfd._records.launches import without_repeats
from perfd._records.merged_summary import merged_summary

_SAME_EVENT_SECONDS = 30.0


def merged(launch: Sequence[Json]) -> Json:
    """Return one record of the whole launch."""
    parts = without_repeats(launch)
    if len(launch) == 1:
        return parts[0]
    # A record that repeats others' ranks may have seen more, such as before a daemon's restart.
    events = _events(launch)
    record = parts[0] | events | {"history": _history(launch)}
    if len(parts) == 1:
        return record

    def of_all(choose: Callable[[list[float]], float], key: str) -> float | None:
        values = [part[key] for part in parts]
        return None if None in values else choose(values)

    ranges = sorted(tuple(each) for part in parts for each in part["reporting_ranks"])
    rows = ranks.with_relative_speeds([row for part in parts for row in part["ranks"]])
    codes = [part["exit_code"] for part in parts]
    return record | {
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
    pauses = [event for event in events if event["kind"] == "pause"]
    events = [event for event in events if not any(_is_a_wait_for(p, event) for p in pauses)]
    return {"events": events, "omitted_events": max(each["omitted_events"] for each in launch)}


def _is_a_wait_for(pause: Json, event: Json) -> bool:
    """Often only rank 0 marks a save. To the other nodes, it looks like a stall."""
    times = ((each[key] or each["time"] for each in (pause, event)) for key in ("time", "end_time"))
    return event["kind"] == "stall" and all(abs(a - b) <= _SAME_EVENT_SECONDS for a, b in times)
