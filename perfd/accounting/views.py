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
_ABSENT_CODES = """\
A stable code for each reason in `absent`, whose words may change.

- `too_early`: too few steps have been timed after warm-up, or they took too little time.
- `waiting_for_ranks`: only one of the node's ranks has reported so far.
- `no_live_rank`: every rank has ended or is silent.
- `no_flops`, `no_tokens`: a rank reports no valid FLOPs, or the run reports no valid tokens.
- `unknown_peak`, `ambiguous_scope`, `duplicate_rank`: the run has that finding.
- `above_peak`: the reported FLOPs exceed the peak.
- `untimed`: a rank's snapshots have no `spent`. For `compared_ranks`, the passes are not timed.
- `no_state`: the run was resumed without a saved state.
- `not_allowed`: this reader may not see the evidence.
- `no_phases`, `some_phases`, `phases_off`: no rank times phases, only some do, or PERFD_PHASES=0.
- `no_common_step`: no single step was timed by all ranks.
- `all_is_update`: every named phase is a part of the update.
- `one_rank`, `some_ranks`: this daemon has no two ranks to compare, or compares only some.
- `unseen_waits`: perfd sees no collective, so it cannot compare the ranks.
"""


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: FindingKind
    rank: int | None = described(
        "The rank that the finding is about. Null if it is about the whole run.", None
    )
    message: str = described("The evidence, and what to do.")
    cause: str | None = described("The phase or cause at fault, if the kind names one.", None)
    step_time_ratio: float | None = described(
        "The share of recent step time that the cause takes.", None
    )
    explains: tuple[FindingKind, ...] = described(
        "Other kinds of finding that also apply. They are not listed separately, because this "
        "finding's message covers them. `perfd_run_finding` still has them.",
        (),
    )
    # For a reader who may not see evidence, if `message` holds some.
    plain_message: str | None = field(default=None, metadata={"exclude": True})


@dataclass(frozen=True, kw_only=True)
class Loss:
    """Time that a run could save."""

    cause: str
    time_ratio: float = described("The share of the time since warm-up that this loss takes.")
    mfu_ratio: float | None = described("The MFU that the run would have without this loss.")
    advice: str


@dataclass(frozen=True, kw_only=True)
class Rates:
    """Rates of the whole run, scaled from the ranks that report to this daemon. Null is unknown."""

    mfu_ratio: float | None = described("Model FLOP/s divided by the peak FLOP/s.", None)
    hfu_ratio: float | None = described("MFU plus reported padding and recomputation.", None)
    tokens_per_second: float | None = None
    tokens_per_second_per_device: float | None = None
    samples_per_second: float | None = None
    model_flops_per_second: float | None = None
    step_seconds: float | None = described(
        "Mean seconds per step: the time divided by the increase in `step`.", None
    )
    padding_ratio: float | None = described("The share of token positions that were padding.", None)


@dataclass(frozen=True, kw_only=True)
class Overall(Rates):
    """The rates since warm-up, over all known attempts. They stay after the ranks end.

    The time between attempts does not count. A hang at the end counts once it exceeds the stall
    limit, unless the process then ends as `finished` or `exited`.
    """

    tokens_per_second_without_checkpoints: float | None = None
    tokens_per_day: float | None = None
    peak_share_ratio: dict[Use, float] | None = described(
        "The breakdown of the peak: the share that went to each use.", None
    )
    phase_ratio: dict[str, float] | None = described(
        "The share of step time that each phase took.", None
    )
    unused_ratio: dict[str, float] | None = described(
        "The share of the peak that each cause left unused.", None
    )
    update_mfu_ratio: float | None = described("MFU of the step time outside named phases.", None)
    losses: tuple[Loss, ...] = described(
        "Up to eight avoidable losses, the largest first. If one rank spends longer in a phase "
        "than its peers, that loss includes their waiting.",
        (),
    )
    seconds: float = described("The time that these rates cover.", 0.0)
    processed_tokens: int | None = described(
        "Tokens that these attempts processed, including warm-up and redone steps. Tokens from a "
        "loaded state are not included.",
        None,
    )
    energy_joules: float | None = described(
        "The run's share of the energy that this node's GPUs have used since its first report.",
        None,
    )
    tokens_per_joule: float | None = described(
        "Tokens per joule of the ranks on this node's GPUs.", None
    )
    absent: dict[str, str] = described("Why a field of this object is null, by field name.")


@dataclass(frozen=True, kw_only=True)
class Figures(Rates):
    """A run's main figures. The rates are live: they cover the daemon's latest --window.

    They use whole steps, so they stay the same between steps. They need 10 ms of steps, and leave
    out ranks that have ended or are silent.
    """

    run: str
    simulated: bool = described("Whether the run is simulated, as by `perfd simulate`.")
    state: RunState = described("The worst state of any of the run's ranks.")
    step: int | None
    eta_seconds: float | None = described(
        "Time until `total_steps`. Each step that is left counts with the live step time outside "
        "pauses and stalls, plus the mean pause for each step so far."
    )
    start_time_seconds: float = described("Unix time at which this attempt started.")
    world_devices: int
    coverage_ratio: float = described(
        "The share of `world_devices` whose ranks are live and report to this daemon."
    )
    device: str = described('The device\'s name, "mixed" or "unknown".')
    precision: str = described(
        'The precision whose peak the FLOP/s are divided by, "mixed" or "unknown".'
    )
    attention: str = described("The attention convention, if the trainer named one.")
    flops_source: FlopsSource | Literal["mixed", ""] = described(
        "Where the FLOPs come from. Empty if there are none, or if the client does not say.", ""
    )
    peak_source: PeakSource | Literal["mixed"] = described(
        "Where the peak comes from. `unknown` if there is none, and `mixed` if the ranks differ."
    )
    peak_flops_per_second: float | None = described("The peak of all the run's devices together.")
    device_peak_flops_per_second: float | None = described("The mean peak of one device.")
    trained_tokens: int | None = described(
        "Tokens of the whole run, warm-up included. They go on from a loaded state. Without one, "
        "they add up all launches that the daemon has seen under this name, until the run "
        "expires."
    )
    trained_flops: float | None = described(
        "Model FLOPs of the whole run, counted like `trained_tokens`. Null if some tokens came "
        "without FLOPs."
    )
    trained_estimated: bool = described(
        "Whether `trained_tokens` and `trained_flops` are estimates. They are if they are scaled "
        "from some ranks, if a count was dropped, or if a rank went silent. They also are if the "
        "run was resumed without each rank's own state, or if two processes had the same rank."
    )
    peak_share_ratio: dict[Use, float] | None = described(
        "The breakdown of the peak in this attempt: the share that went to each use."
    )
    phase_ratio: dict[str, float] | None = described(
        "This attempt's step time by phase, as a mean over the ranks. The shares sum to 1. A "
        "phase that has never occurred has no key.",
        None,
    )
    unused_ratio: dict[str, float] | None = described(
        "This attempt's unused peak by its cause. The shares sum to `peak_share_ratio.unused`. If "
        "the passes are not timed, there is no `kernels`, and that time is in `rest`. `bubble` is "
        "a pipeline's measured bubble. It includes sends, receives and collectives between "
        "stages, such as that for the gradient's norm.",
        None,
    )
    update_mfu_ratio: float | None = described(
        "This attempt's MFU of the step time outside named phases. Null if the run has no named "
        "phase outside the update.",
        None,
    )
    compared_ranks: int = described(
        "The number of ranks that this daemon can compare by their speed.", 0
    )
    goodput_ratio: float | None = described(
        "The time of the steps whose work was kept, divided by the sum of `lifetime_seconds`. "
        "Null if the run has restarted, or goes on from a step above 10, and has loaded no state."
    )
    lifetime_seconds: dict[Activity, float] | None = described(
        "Wall time since the run's first start, by activity. It is a mean over the ranks."
    )
    restarts: int = described(
        "The number of known restarts. There may have been more. perfd knows them from a saved "
        "state, from torchrun's or Slurm's count, or because this daemon saw an earlier attempt. "
        "A launch from step 1 is no restart if all earlier ranks had finished, exited or been "
        "cancelled, and it has no state and no such count."
    )
    redone_steps: int | None = described(
        "Steps that the run repeated after going back to a checkpoint, as seen by this daemon. "
        "Null if it saw none of the restarts."
    )
    findings: tuple[Finding, ...] = described(
        "The problems that hold now, at most 16 of a kind. A run that has ended keeps its findings."
    )
    stall: Stall | None = described(
        "The current stall. It is set while ranks exceed the stall limit.", None
    )
    absent: dict[str, str] = described(
        "Why a main figure is null, by field name. `compared_ranks` also has an entry if the "
        "daemon compares only some of the ranks."
    )
    absent_codes: dict[str, str] = field(
        default_factory=dict,
        metadata={"description": _ABSENT_CODES},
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
    # These include steps that were lost later, so `restart` stays 0.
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
    """Totals of all processes that have been one rank. A time is None until it has been timed."""

    model_flops: float = 0.0
    compute_seconds: float | None = None
    data_seconds: float | None = None
    phase_seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class StageView:
    name: str
    done: float
    total: float | None
    items_per_second: float | None = described(
        "The preparation stage's rate in the daemon's --window. Null once it has reached its "
        "total. After --stall-after without an update, the rate is 0. It is null instead if the "
        "stage may be over, because it has no total or something else has begun."
    )
    progress_ratio: float | None


@dataclass(frozen=True, kw_only=True)
class RecentSteps:
    """The figures that compare ranks. Each is typical of the last few dozen steps or snapshots."""

    compute_seconds_per_flop: float | None = described(
        "Seconds per FLOP in the forward and backward passes, or in compute().", None
    )
    compute_ratio: float | None = described(
        "The share of a step that the rank spends in those passes, or in compute().", None
    )
    data_ratio: float | None = described("The share of a step that the rank waits for data.", None)
    step_flops: float | None = described(
        "The rank's FLOPs in one step, with padding and recomputation.", None
    )
    step_flops_error_ratio: float | None = described(
        "The standard error of `step_flops`, as a share of its value.", None
    )


@dataclass(frozen=True, kw_only=True)
class RankView:
    rank: int
    state: RunState
    host: str
    device: str | None
    uuids: tuple[str, ...] = described("The UUIDs of the rank's GPUs, as NVML spells them.")
    step: int | None
    last_step_age_seconds: float | None = described("Time since the rank's latest report.")
    model_flops_total: float = described("The rank's share of the model FLOPs since warm-up.")
    compute_seconds_total: float | None = described(
        "The rank's time in compute(). Without compute(), its time in the forward and backward "
        "passes."
    )
    data_seconds_total: float | None = described(
        "The time that the rank has waited for data since warm-up."
    )
    recent: RecentSteps
    memory_bytes: dict[str, float] = described(
        "The rank's resident, allocated, reserved and peak memory, where known."
    )
    stages: tuple[StageView, ...]
    dropped_counts: int = described("The number of invalid counts that the rank's client dropped.")
    pipeline_stage: int | None = described(
        "The rank's pipeline stage, from 0. Null if no pipeline is known.", None
    )
    findings: tuple[FindingKind, ...] = described(
        "The kinds of the findings that name this rank.", ()
    )
    seconds_per_flop_to_median_ratio: float | None = described(
        "The rank's time per FLOP, divided by that of the median rank of its pipeline stage.", None
    )
    phase_ratio: dict[str, float] | None = described(
        "The share of the rank's step time that each phase took since warm-up.", None
    )
    phase_seconds_total: dict[str, float] | None = described(
        "The seconds that the rank spent in each phase since warm-up.", None
    )


@dataclass(frozen=True, kw_only=True)
class RunView(Figures):
    """Everything that this daemon knows about a run."""

    overall: Overall
    local_ranks: int = described(
        "The number of ranks that this daemon knows, even if `ranks` does not list them all."
    )
    local_devices: int = described(
        "The number of devices whose ranks are live and report to this daemon."
    )
    local_ended_devices: int = described(
        "The number of devices whose ranks have finished, exited or been cancelled on this daemon."
    )
    local_peak_flops_per_second: float | None = described(
        "The peak of the `local_devices` together."
    )
    local_gpus: tuple[str, ...] = described("The UUIDs of the `local_devices`, where known.")
    counters: Counters
    ranks: tuple[RankView, ...]
    labels: dict[str, str] = field(
        default_factory=dict,
        metadata={
            "description": "Who owns the run, as reported by its lowest rank on this daemon."
        },
    )
    complete: bool = described(
        "Whether each of the run's ranks on this daemon has sent a last snapshot.", False
    )
    world_size: int = described("The number of the run's ranks, on all nodes.", 1)
    parallelism: dict[str, int] | None = described(
        "The `tensor`, `pipeline`, `context` and `expert` degrees, if the trainer reports them.",
        None,
    )
    ideal_bubble_ratio: float | None = described(
        "The share of the schedule that each pipeline stage would wait, if all stages had equal "
        "work.",
        None,
    )
    last_step_time_seconds: float | None = described("Unix time of the run's latest report.", None)
    last_seen_time_seconds: float | None = described(
        "Unix time of the run's latest snapshot.", None
    )
    evidence: Evidence | None = described(
        "The evidence of the run's latest hang or crash. Only a client that may write can read it.",
        None,
    )
    stacks: LiveStacks | None = described(
        "The ranks' answers to POST /api/v1/stacks, kept for a minute. Only a client that may "
        "write can read them.",
        None,
    )
    # Only for the metrics. Without them, the JSON of a run that has ended never changes.
    provisional: bool = field(default=False, metadata={"exclude": True})
    snapshot_age_seconds: float | None = field(default=None, metadata={"exclude": True})
    overdue_seconds: float | None = field(default=None, metadata={"exclude": True})


forward(__name__)
