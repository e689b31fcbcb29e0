"""Defines what accounting shows of a run. /api/v1/runs and the metrics both read these."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, get_args

from perfd._compat import forward
from perfd.accounting._evidence_views import Evidence, LiveStacks, Stall
from perfd.accounting._kinds import KINDS
from perfd.protocol import Activity, FlopsSource, PeakSource, described

RunState = Literal[
    "failed",
    "silent",
    "paused",
    "stalled",
    "starting",
    "running",
    "exited",
    "finished",
    "cancelled",
]
# Worst first. The rules number them from 1, and those numbers are public: add a new state last.
STATES: tuple[RunState, ...] = get_args(RunState)
if TYPE_CHECKING:
    FindingKind = str
else:  # so that the API's description lists the kinds
    FindingKind = Literal[tuple(KINDS)]
Use = Literal[
    "model", "padding", "recompute", "data", "eval", "checkpoint", "other", "stalled", "unused"
]


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: FindingKind
    rank: int | None = described("Null when it is about the whole run.", None)
    message: str = described("The evidence, and what to do.")
    cause: str | None = described("The phase or cause at fault, if the kind names one.", None)
    step_time_ratio: float | None = described("The share of recent step time that it takes.", None)
    explains: tuple[FindingKind, ...] = described(
        "Other kinds that hold too. They are not listed, because this one's sentence covers them.",
        (),
    )
    # For a reader who may not see evidence, if `message` holds some.
    plain_message: str | None = field(default=None, metadata={"exclude": True})


@dataclass(frozen=True, kw_only=True)
class Loss:
    """Time that a run could save."""

    cause: str
    time_ratio: float = described("Its share of the time since warm-up.")
    mfu_ratio: float | None = described("The MFU that the run would have without it.")
    advice: str


@dataclass(frozen=True, kw_only=True)
class Rates:
    """For all of the run's devices, scaled from the ranks that report here. Null is unknown."""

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
    """The rates since warm-up, over all known attempts. They stay after the ranks end."""

    tokens_per_second_without_checkpoints: float | None = None
    tokens_per_day: float | None = None
    peak_share_ratio: dict[Use, float] | None = described("The peak by its use.", None)
    phase_ratio: dict[str, float] | None = described("Step time by phase.", None)
    unused_ratio: dict[str, float] | None = described("The unused peak by its cause.", None)
    update_mfu_ratio: float | None = described("MFU of the step time outside named phases.", None)
    losses: tuple[Loss, ...] = described("The avoidable ones, the largest first.", ())
    seconds: float = described("The time that they cover.", 0.0)
    processed_tokens: int | None = described(
        "Tokens of these attempts, with warm-up and redone steps, and without a loaded state's.",
        None,
    )
    energy_joules: float | None = described("Its share on this node's GPUs, from report 1.", None)
    tokens_per_joule: float | None = described("Of the ranks on those GPUs.", None)
    absent: dict[str, str] = described("Why one of these is null, by field name.")


@dataclass(frozen=True, kw_only=True)
class Figures(Rates):
    """A run in brief. The rates are live: they cover the latest window."""

    run: str
    simulated: bool = described("Whether its work is invented, as by `perfd simulate`.")
    state: RunState = described("The worst of its ranks' states.")
    step: int | None
    eta_seconds: float | None = described("Time until `total_steps`, with the usual pauses.")
    start_time_seconds: float = described("Unix time at which this attempt started.")
    world_devices: int
    coverage_ratio: float = described("The share of those devices whose ranks are live here.")
    device: str = described('The device\'s name, "mixed" or "unknown".')
    precision: str = described('The precision rated against, "mixed" or "unknown".')
    attention: str = described("The attention convention, if the trainer named one.")
    flops_source: FlopsSource | Literal["mixed", ""] = described(
        "Where the FLOPs come from. Empty if there are none, or if the client does not say.", ""
    )
    peak_source: PeakSource | Literal["mixed"]
    peak_flops_per_second: float | None = described("The peak of all its devices together.")
    device_peak_flops_per_second: float | None = described("The mean peak of one device.")
    trained_tokens: int | None = described("Tokens of the whole run, warm-up included.")
    trained_flops: float | None = described("Model FLOPs of the whole run, warm-up included.")
    trained_estimated: bool = described("Whether those totals may be inexact.")
    peak_share_ratio: dict[Use, float] | None = described("This attempt's peak, by its use.")
    phase_ratio: dict[str, float] | None = described(
        "This attempt's step time by phase, as a mean over the ranks. The shares sum to 1.", None
    )
    unused_ratio: dict[str, float] | None = described(
        "This attempt's unused peak by its cause. The shares sum to `peak_share_ratio.unused`.",
        None,
    )
    update_mfu_ratio: float | None = described(
        "This attempt's MFU of the step time outside named phases. Null if it has none.", None
    )
    compared_ranks: int = described("Ranks that this daemon can compare by their speed.", 0)
    goodput_ratio: float | None = described("Step time that was kept, over `lifetime_seconds`.")
    lifetime_seconds: dict[Activity, float] | None = described("Wall time since the first start.")
    restarts: int = described("A lower bound.")
    redone_steps: int | None = described("Steps that this daemon saw the run go back by.")
    findings: tuple[Finding, ...]
    stall: Stall | None = described("Set while ranks are past the stall limit.", None)
    absent: dict[str, str] = described(
        "Why a main figure is null, by field name. `compared_ranks` is here if it is not all ranks."
    )
    absent_codes: dict[str, str] = field(
        default_factory=dict,
        metadata={"description": "A stable code for each reason in `absent`, such as `no_flops`."},
    )


@dataclass(kw_only=True)
class Counters:
    """Sums over the ranks that report to this daemon. They only rise."""

    tokens: float = 0.0
    padding_tokens: float = 0.0
    samples: float = 0.0
    model_flops: float = 0.0
    padding_flops: float = 0.0
    recompute_flops: float = 0.0
    capacity_flops: float = 0.0
    energy_joules: float | None = None  # until a rank is joined to a GPU of this node
    device_seconds: dict[Activity, float] = field(default_factory=dict)
    phase_seconds: dict[str, float] = field(default_factory=dict)  # times the devices
    waiting_seconds: float = 0.0  # the part of `communication` that was a wait for a slower rank
    bubble_seconds: float | None = None  # the part that was a wait for another pipeline stage
    # These rise only with reports after warm-up, together with `model_flops`.
    timed_capacity_flops: float = 0.0
    timed_tokens: float = 0.0
    timed_token_seconds: float = 0.0  # times the devices


@dataclass
class RankCounters:
    """Over the processes that have held one rank. A time is None until some has been marked."""

    model_flops: float = 0.0
    compute_seconds: float | None = None
    data_seconds: float | None = None
    phase_seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class StageView:
    name: str
    done: float
    total: float | None
    items_per_second: float | None = described("In the live window. Null once it is over.")
    progress_ratio: float | None


@dataclass(frozen=True, kw_only=True)
class RecentSteps:
    """What ranks are compared by. Each is typical of the latest few dozen steps or snapshots."""

    compute_seconds_per_flop: float | None = described("Its time in passes or compute().", None)
    compute_ratio: float | None = described("The share of a step that is such time.", None)
    data_ratio: float | None = described("Its share of a step spent waiting for data.", None)
    step_flops: float | None = described("In a step, with padding and recomputation.", None)
    step_flops_error_ratio: float | None = described("The standard error of that.", None)


@dataclass(frozen=True, kw_only=True)
class RankView:
    rank: int
    state: RunState
    host: str
    device: str | None
    uuids: tuple[str, ...] = described("Its GPUs, as NVML spells them.")
    step: int | None
    last_step_age_seconds: float | None = described("Time since its latest report.")
    model_flops_total: float = described("Its share of model FLOPs since warm-up.")
    compute_seconds_total: float | None = described("Its time in compute(), or else in passes.")
    data_seconds_total: float | None = described("Its waits for data since warm-up.")
    recent: RecentSteps
    memory_bytes: dict[str, float] = described("Resident, allocated, reserved and peak, if known.")
    stages: tuple[StageView, ...]
    dropped_counts: int = described("Bad counts that its client dropped.")
    pipeline_stage: int | None = described("From 0. Null without a known pipeline.", None)
    findings: tuple[FindingKind, ...] = described("The kinds that name it.", ())
    seconds_per_flop_to_median_ratio: float | None = described(
        "Divided by that of the median rank of its pipeline stage.", None
    )
    phase_ratio: dict[str, float] | None = described("Its step time since warm-up, by phase.", None)
    phase_seconds_total: dict[str, float] | None = described("The seconds behind that.", None)


@dataclass(frozen=True, kw_only=True)
class RunView(Figures):
    """All that this daemon knows of a run."""

    overall: Overall
    local_ranks: int = described("The ranks that are known here, listed or not.")
    local_devices: int = described("The devices whose ranks are live here.")
    local_ended_devices: int = described(
        "The devices whose ranks here have finished, exited or been cancelled."
    )
    local_peak_flops_per_second: float | None = described("The peak of those devices.")
    local_gpus: tuple[str, ...] = described("The UUIDs of their GPUs, where known.")
    counters: Counters
    ranks: tuple[RankView, ...]
    labels: dict[str, str] = field(
        default_factory=dict, metadata={"description": "Who owns it, as its lowest rank here says."}
    )
    complete: bool = described("Whether each of its ranks here has sent a last snapshot.", False)
    world_size: int = described("The number of its ranks, on all nodes.", 1)
    parallelism: dict[str, int] | None = described(
        "The `tensor`, `pipeline`, `context` and `expert` degrees, if the trainer says.", None
    )
    ideal_bubble_ratio: float | None = described(
        "The share of its schedule that each pipeline stage would wait, if all were equal.", None
    )
    last_step_time_seconds: float | None = described("Unix time of its latest report.", None)
    last_seen_time_seconds: float | None = described("Unix time of its latest snapshot.", None)
    evidence: Evidence | None = described(
        "Of its latest hang or crash. Reading it takes the permission to write.", None
    )
    stacks: LiveStacks | None = described(
        "The answers to POST /api/v1/stacks, for a minute. They take the same permission.", None
    )
    # Only for the metrics. Without them, the JSON of a run that has ended never changes.
    provisional: bool = field(default=False, metadata={"exclude": True})
    snapshot_age_seconds: float | None = field(default=None, metadata={"exclude": True})
    overdue_seconds: float | None = field(default=None, metadata={"exclude": True})


forward(__name__)
