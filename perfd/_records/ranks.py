"""Makes a record's table of ranks, and the list of the ranks that it covers."""

from collections.abc import Sequence
from itertools import pairwise

from perfd._records import Json
from perfd.accounting._pipelines import medians_by_stage

MOST_RANKS = 1024  # rows in a record. The worst are kept


def row_of(rank: Json, earlier: Json | None) -> Json:
    """Return a rank's row. A rank that has ended keeps the speed that it last had."""
    phases = rank.get("phase_ratio") or {}
    speed = earlier["seconds_per_flop"] if earlier and earlier["host"] == rank["host"] else None
    return {
        **{key: rank[key] for key in ("rank", "host", "state", "step", "findings")},
        "pipeline_stage": rank.get("pipeline_stage"),
        "seconds_per_flop": rank["recent"]["compute_seconds_per_flop"] or speed,
        "data_ratio": phases.get("data", rank["recent"]["data_ratio"]),
        "communication_ratio": phases.get("communication"),
    }


def with_relative_speeds(rows: Sequence[Json]) -> list[Json]:
    """Add each rank's time per FLOP, divided by that of the median rank of its stage."""
    medians = medians_by_stage((row["pipeline_stage"], row["seconds_per_flop"]) for row in rows)
    return [
        row | {"seconds_per_flop_to_median_ratio": speed / median if speed and median else None}
        for row in rows
        for speed, median in [(row["seconds_per_flop"], medians.get(row["pipeline_stage"]))]
    ]


def worst_first(rows: Sequence[Json]) -> list[Json]:
    def badness(row: Json) -> tuple[bool, bool, float]:
        is_down = row["state"] in ("failed", "silent")
        return not row["findings"], not is_down, -(row["seconds_per_flop_to_median_ratio"] or 0)

    return sorted(rows, key=badness)


def count_in(ranges: Sequence[Sequence[int]]) -> int:
    return sum(last - first + 1 for first, last in ranges)


def have_a_rank_in_common(one: Sequence[Sequence[int]], other: Sequence[Sequence[int]]) -> bool:
    ordered = sorted(map(tuple, (*one, *other)))
    return any(later[0] <= earlier[1] for earlier, later in pairwise(ordered))
