"""Finds the records that belong to one launch, and says what state a record is in."""

import math
import os
import socket
from collections.abc import Iterable, Sequence

from perfd._records import Json
from perfd._records.ranks import count_in, have_a_rank_in_common
from perfd._records.summary import ENDED

DID_NOT_END = "did_not_end"
_FRESH_SECONDS = 120.0  # a live record is saved four times in this time
_WHOLE_RATIO, _LAG_SECONDS = 0.95, 30.0  # of the longest record, and less than that


def state_of(record: Json, now: float) -> str:
    """Return the run's state, or DID_NOT_END if nothing keeps its record up to date any more.

    On the writer's host, a reader sees that at once. On another host, it takes two minutes.
    """
    state: str = record["summary"]["state"] if record["summary"] else "starting"
    if record["exit_code"] is not None and state not in (*ENDED, "silent"):
        return "failed" if record["exit_code"] else "exited"
    if record["ended"] or record["end_time"] is not None or _is_being_written(record, now):
        return state
    return DID_NOT_END


def _is_being_written(record: Json, now: float) -> bool:
    if now - record["update_time"] > _FRESH_SECONDS:
        return False
    if os.name == "posix" and record["host"] == socket.gethostname():
        try:
            os.kill(record["pid"], 0)  # signal 0 only checks that the process exists
        except OSError as error:
            return isinstance(error, PermissionError)
    return True


def last_time(record: Json) -> float:
    return float(record["end_time"] or record["update_time"])


def name_of(record: Json) -> str | None:
    return str(record["summary"]["run"]) if record["summary"] else None


def launches_of(records: Iterable[Json]) -> list[list[Json]]:
    """Group records by their launch, in the order of each launch's first record."""
    given = list(records)
    places = {id(record): place for place, record in enumerate(given)}
    launches = [[each] for each in given if each["summary"] is None or each["start_time"] is None]
    timed = [each for each in given if each["summary"] and each["start_time"] is not None]
    for overlapping in _overlapping(timed):
        found: list[list[Json]] = []
        # The longest come first, because they link the parts of a node that was lost for a while.
        for record in sorted(overlapping, key=_seconds, reverse=True):
            launch = next((each for each in found if _belongs_to(record, each)), None)
            if launch is None:
                found.append(launch := [])
            launch.append(record)
        launches += found
    return sorted(launches, key=lambda launch: min(places[id(record)] for record in launch))


def _overlapping(records: list[Json]) -> list[list[Json]]:
    """Divide records into groups of one name, with no gap in time inside a group."""
    groups: list[list[Json]] = []
    until = -math.inf
    for record in sorted(records, key=lambda each: (each["summary"]["run"], each["start_time"])):
        if not groups or name_of(record) != name_of(groups[-1][0]) or record["start_time"] > until:
            groups.append([])
            until = -math.inf
        groups[-1].append(record)
        until = max(until, last_time(record))
    return groups


def _seconds(record: Json) -> float:
    return last_time(record) - float(record["start_time"])


def _belongs_to(record: Json, launch: list[Json]) -> bool:
    is_at_that_time = any(_ran_together(record, other) for other in launch)
    return is_at_that_time and not any(_is_another_job(record, other) for other in launch)


def _ran_together(one: Json, other: Json) -> bool:
    both = min(last_time(one), last_time(other)) - max(one["start_time"], other["start_time"])
    shorter = min(_seconds(one), _seconds(other))
    has_their_size = one["summary"]["world_size"] == other["summary"]["world_size"]
    return bool(has_their_size and both >= shorter / 2)


def _is_another_job(one: Json, other: Json) -> bool:
    """Two jobs may have one name. But two records may also show the same ranks of one job.

    That is so for a daemon's record beside that of `perfd run`, and for nodes that share a daemon.
    """
    if one["id"] == other["id"]:
        return False
    if not have_a_rank_in_common(one["reporting_ranks"], other["reporting_ranks"]):
        return False
    are_two_commands = one["command"] and other["command"] and one["host"] == other["host"]
    return bool(are_two_commands) or not set(one["rank_hosts"]) & set(other["rank_hosts"])


def without_repeats(launch: Sequence[Json]) -> list[Json]:
    """Choose records that cover as many ranks as they can, and each rank only once.

    A record that has missed much of the launch is left out, since its figures are of another time.
    """
    if len(launch) == 1:
        return [*launch]

    def worth(record: Json) -> tuple[int, bool, bool, float]:
        ranks, has_command = count_in(record["reporting_ranks"]), record["command"] is not None
        return ranks, record["ended"], has_command, last_time(record)

    longest = max(record["summary"]["seconds"] for record in launch)
    least = _WHOLE_RATIO * longest - _LAG_SECONDS
    whole = (record for record in launch if record["summary"]["seconds"] >= least)
    first, *others = sorted(whole, key=worth, reverse=True)
    chosen, covered = [first], list(first["reporting_ranks"])
    for record in others:
        ranges = record["reporting_ranks"]
        if ranges and not have_a_rank_in_common(ranges, covered):
            chosen.append(record)
            covered += ranges
    return sorted(chosen, key=lambda record: [first for first, _ in record["reporting_ranks"]])
