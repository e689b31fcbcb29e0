"""What accounting shows of a run: to /api/v1/runs as it is, and to the metrics."""

from dataclasses import dataclass
from typing import Literal, get_args

from perfd.protocol import described

State = Literal[
    "failed", "silent", "paused", "stalled", "starting", "running", "exited", "finished"
]
STATES: tuple[State, ...] = get_args(State)  # worst first
PeakSource = Literal["client", "file", "table", "node", "measured", "unknown"]
FindingKind = Literal["unknown_peak", "implausible_mfu", "ambiguous_scope", "duplicate_rank"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: FindingKind
    rank: int | None = described("Null when it is about the whole run.", None)
    message: str = described("The evidence, and what to do.")


@dataclass(frozen=True, kw_only=True)
class Rates:
    """For all of the run's devices, scaled from the ranks heard. Null is unknown."""

    mfu_ratio: float | None = described("Model FLOPs over capacity.", None)
    hfu_ratio: float | None = described("MFU plus reported padding and recomputation.", None)
    tokens_per_second: float | None = None
    tokens_per_second_per_device: float | None = None
    samples_per_second: float | None = None
    model_flops_per_second: float | None = None
    step_seconds: float | None = described("Time over the rise in `step`.", None)
    padding_ratio: float | None = described("Padding's share of the positions run.", None)


@dataclass(frozen=True, kw_only=True)
class Overall(Rates):
    """The rates since warm-up, over every attempt heard. They outlast the run's ranks."""

    seconds: float = described("The time that they cover.", 0.0)
    absent: dict[str, str] = described("Why MFU or tokens/s is null, by field name.")


@dataclass(frozen=True, kw_only=True)
class Figures(Rates):
    """A run in brief. The rates are live: they cover the latest window."""

    run: str
    simulated: bool = described("Whether its work is invented, as by `perfd simulate`.")
    state: State = described("The worst of its ranks' states.")
    step: int | None
    eta_seconds: float | None = described("Time until `total_steps` at the live step time.")
    start_time_seconds: float = described("Unix time at which this attempt started.")
    world_devices: int
    coverage_ratio: float = described("The share of those devices whose ranks are live here.")
    device: str = described('The device\'s name, "mixed" or "unknown".')
    precision: str = described('The precision rated against, "mixed" or "unknown".')
    attention: str = described("The attention convention, if the trainer named one.")
    peak_source: PeakSource | Literal["mixed"]
    peak_flops_per_second: float | None = described("The peak of all its devices together.")
    device_peak_flops_per_second: float | None = described("The mean peak of one device.")
    trained_tokens: int | None = described("Tokens of the whole run, warm-up included.")
    trained_flops: float | None = described("Model FLOPs of the whole run, warm-up included.")
    trained_estimated: bool = described("Whether those totals may be inexact.")
    findings: tuple[Finding, ...]
    absent: dict[str, str] = described("Why MFU or tokens/s is null, by field name.")


@dataclass(kw_only=True)
class Counters:
    """Sums over the ranks heard by this daemon. They only rise."""

    tokens: float = 0.0
    padding_tokens: float = 0.0
    samples: float = 0.0
    model_flops: float = 0.0
    padding_flops: float = 0.0
    recompute_flops: float = 0.0
    capacity_flops: float = 0.0


@dataclass(frozen=True, kw_only=True)
class RankView:
    rank: int
    state: State
    host: str
    device: str | None
    uuids: tuple[str, ...] = described("Its GPUs, as NVML spells them.")
    step: int | None
    last_step_age_seconds: float | None = described("Time since its latest report.")
    model_flops_total: float = described("Its share of model FLOPs since warm-up.")
    dropped_counts: int = described("Bad counts that its client dropped.")


@dataclass(frozen=True, kw_only=True)
class RunView(Figures):
    """All that this daemon knows of a run."""

    overall: Overall
    local_devices: int = described("The devices whose ranks are live here.")
    local_ended_devices: int = described("The devices whose ranks have finished or exited here.")
    local_peak_flops_per_second: float | None = described("The peak of those devices.")
    counters: Counters
    ranks: tuple[RankView, ...]
