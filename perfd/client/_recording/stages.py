"""Tracks the stages that `progress()` reports. Time is an argument."""

from collections.abc import Mapping
from typing import NamedTuple

from perfd.protocol import MAX_STAGES, Stage


class StageProgress(NamedTuple):
    began_at: float
    first_done: float
    updated_at: float
    done: float
    total: float | None


def with_progress(
    stages: Mapping[str, StageProgress], name: str, done: float, total: float | None, now: float
) -> dict[str, StageProgress]:
    """Return the stages after one call to `progress()`. Only the latest few are kept."""
    stages, earlier = dict(stages), stages.get(name)
    if earlier is None and len(stages) == MAX_STAGES:
        del stages[min(stages, key=lambda each: stages[each].updated_at)]
    if earlier is None or done < earlier.done:
        stages[name] = StageProgress(now, done, now, done, total)
    else:
        total = earlier.total if total is None else total
        stages[name] = StageProgress(earlier.began_at, earlier.first_done, now, done, total)
    return stages


def for_snapshot(stages: Mapping[str, StageProgress], now: float) -> tuple[Stage, ...]:
    return tuple(
        Stage(
            name=name,
            done=stage.done,
            total=stage.total,
            first_done=stage.first_done,
            seconds=stage.updated_at - stage.began_at,
            idle_seconds=now - stage.updated_at,
        )
        for name, stage in stages.items()
    )
