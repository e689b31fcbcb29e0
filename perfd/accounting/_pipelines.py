"""Groups ranks by their pipeline stage, and works out a pipeline's ideal bubble."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

from perfd.protocol import Parallelism


class _InAStage(Protocol):
    @property
    def pipeline_stage(self) -> int | None: ...


_Rank = TypeVar("_Rank", bound=_InAStage)
_Value = TypeVar("_Value")


def by_stage(ranks: Iterable[_Rank]) -> dict[int | None, list[_Rank]]:
    """Return the ranks of each stage. Without a pipeline, all ranks are under None."""
    stages: defaultdict[int | None, list[_Rank]] = defaultdict(list)
    for rank in ranks:
        stages[rank.pipeline_stage].append(rank)
    return dict(stages)


def split_by_stage(values: Mapping[_Rank, _Value]) -> list[dict[_Rank, _Value]]:
    return [{rank: values[rank] for rank in ranks} for ranks in by_stage(values).values()]


def medians_by_stage(pairs: Iterable[tuple[int | None, float | None]]) -> dict[int | None, float]:
    """Return the lower median of each stage that has two or more known values."""
    stages: defaultdict[int | None, list[float]] = defaultdict(list)
    for stage, value in pairs:
        if value:
            stages[stage].append(value)
    return {stage: statistics.median_low(each) for stage, each in stages.items() if len(each) > 1}


def level_of_peers(values: Sequence[float]) -> float:
    """Return the lower median of the values without the highest one. One value gives itself."""
    return sorted(values)[max(len(values) - 2, 0) // 2]


def ideal_bubble_ratio(parallelism: Parallelism | None) -> float | None:
    """Return the share of its schedule for which each stage would wait, if all were equal."""
    if parallelism is None or parallelism.microbatches is None or parallelism.pipeline == 1:
        return None
    waits = parallelism.pipeline - 1
    return waits / (parallelism.chunks * parallelism.microbatches + waits)


def ideal_bubble_sentence(parallelism: Parallelism | None) -> str:
    """Return the ideal bubble in words, with a space after it. Return "" if it is unknown."""
    if parallelism is None or (ideal := ideal_bubble_ratio(parallelism)) is None:
        return ""
    count, chunks = parallelism.microbatches, parallelism.chunks
    return (
        f"The ideal bubble is {ideal:.0%}, for {parallelism.pipeline} equal stages"
        f"{f' of {chunks} chunks' * (chunks > 1)} and {count} micro-batch{'es' * (count != 1)}. "
    )
