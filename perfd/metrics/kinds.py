"""What a metric's definition is made of."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from perfd.accounting.views import RunView
from perfd.devices.readings import NodeStatus

Labels = tuple[str, ...]


@dataclass(frozen=True)
class Scrape:
    runs: list[RunView]
    node: NodeStatus
    snapshots: Mapping[str, int]  # by result
    refusals: Mapping[str, int] = field(default_factory=dict)  # by limit
    detector_errors: Mapping[str, int] = field(default_factory=dict)  # by kind of finding
    expected_gpus: int | None = None


@dataclass(frozen=True)
class Metric:
    """A counter if its name ends in `_total`, else a gauge."""

    name: str
    help: str
    # A value of None is left out. Labels whose names vary come as a dict.
    samples: Callable[[Any], Iterable[tuple[Labels | dict[str, str], float | None]]]
    labels: Labels = ()

    @property
    def kind(self) -> str:
        return "counter" if self.name.endswith("_total") else "gauge"


@dataclass(frozen=True)
class Group:
    prefix: str
    labels: Labels
    note: str
    subjects: Callable[[Scrape], Iterable[tuple[Labels, Any]]]
    metrics: tuple[Metric, ...]
    more_labels: Callable[[Any], dict[str, str]] = (
        lambda _: {}
    )  # those that only some subjects have
