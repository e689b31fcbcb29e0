"""The snapshot that a trainer posts to the daemon, defined once for both ends.

Standard library only. The daemon derives its validation and its OpenAPI description from the
field metadata. Released clients must keep working, so a new field needs a default.
"""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from operator import add, attrgetter, sub
from typing import Any, Literal, NamedTuple, get_args

from perfd._evidence import Failure, Stacks
from perfd._fields import MAX_INTEGER as MAX_INTEGER
from perfd._fields import MAX_TEXT as MAX_TEXT
from perfd._fields import Strict
from perfd._fields import described as described
from perfd._interrupts import suppress
from perfd._labels import FOUND_KEYS, MAX_LABELS

DEFAULT_PORT = 9473
SNAPSHOTS_PATH = "/api/v1/snapshots"
ENDINGS_PATH = "/api/v1/endings"
RUNS_PATH = "/api/v1/runs"
RECORDS_PATH = "/api/v1/records"
STACKS_PATH = "/api/v1/stacks"
HEALTH_PATH = "/healthz"
LIVENESS_PATH = "/livez"

MAX_BODY_BYTES = 64 * 1024
MAX_AMOUNT = 1e40  # far above any real total, and low enough that no sum overflows
MAX_RANKS = 10_000_000
MAX_UUIDS = 64
MAX_STAGES = 16
MAX_NAMED_PHASES = 16
MAX_PHASE_NAME = 64
MAX_STEP_TIMES = 16
MAX_SECONDS = 1e10
MIN_PEAK_TFLOPS = 1e-9
MAX_PEAK_TFLOPS = 1e6  # anything larger was typed in FLOP/s

Precision = Literal["fp32", "tf32", "fp16", "bf16", "fp8", "fp4"]
PeakSource = Literal["client", "file", "table", "node", "measured", "unknown"]
FlopsSource = Literal["formula", "counted", "reported"]
Scope = Literal["rank", "job"]
Status = Literal["running", "finished", "exited", "failed"]
Block = Literal["data", "compute"]
Activity = Literal["step", "data", "eval", "checkpoint", "other", "stalled", "startup", "restart"]

ACTIVITIES: tuple[Activity, ...] = get_args(Activity)
PASSES = ("forward", "backward")
# The phases that have no name of the user's. `bubble` is a pipeline's part of `communication`.
PHASES = ("data", *PASSES, "optimizer", "communication", "bubble", "gc", "compile", "rest")
# Causes of lost time that are no phases. A named phase is a cause too, so it must not take these.
OTHER_CAUSES = ("kernels", "waiting", "padding")
# The defaults of the daemon's --stall-after, --start-limit and --pause-limit. Its replies correct
# a client's.
STALL_AFTER_SECONDS = 30.0
START_LIMIT_SECONDS = 1800.0
PAUSE_LIMIT_SECONDS = 900.0
# A process that goes on from a later step than this has evidently been resumed.
LATEST_FRESH_STEP = 10

# With a wrong value in one of these, the default would give wrong counts, or a wrong peak.
COUNT_VARIABLES = (
    *("PERFD_SHARED_BY", "PERFD_SCOPE", "PERFD_REPORTING_RANK"),
    *("PERFD_CUMULATIVE", "PERFD_DEVICES"),
)
PEAK_VARIABLES = ("PERFD_PRECISION", "PERFD_DEVICE_NAME", "PERFD_PEAK_TFLOPS", "DEVICE_TFLOPS")

PRECISIONS: tuple[Precision, ...] = get_args(Precision)
_PRECISION_SPELLINGS: dict[str, Precision] = {
    **{name: name for name in PRECISIONS},
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8": "fp8",
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8",
}


def parse_precision(value: object) -> Precision:
    """Read a precision from its name or from a torch dtype."""
    name = str(value).strip().lower().removeprefix("torch.").removesuffix("-mixed")
    if name not in _PRECISION_SPELLINGS:
        raise ValueError(f"must be one of {', '.join(PRECISIONS)}")
    return _PRECISION_SPELLINGS[name]


def parse_switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("must be true or false")
    return word in ("1", "true", "yes", "on")


def parse_token(text: str) -> str:
    """Trim a bearer token, which often comes from a file with a final newline."""
    token = text.strip()
    if not token or not all("!" <= character <= "~" for character in token):
        raise ValueError("must be printable ASCII without spaces")
    return token


def read_variable(environ: Mapping[str, str], name: str) -> str:
    """Without the quotes around it, which `docker run --env-file` keeps. A token keeps its own."""
    text = environ.get(name, "").strip()
    is_quoted = text[:1] in ("'", '"') and text.find(text[0], 1) == len(text) - 1
    is_a_token = name in ("PERFD_TOKEN", "PERFD_READ_TOKEN")
    return text[1:-1].strip() if is_quoted and not is_a_token else text


def read_boot_id() -> str:
    """The kernel's boot id, the same in all of a machine's containers; empty off Linux."""
    path = "/proc/sys/kernel/random/boot_id"
    with suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
        return file.read(MAX_TEXT).strip()
    return ""


def printable(text: str) -> str:
    """Escape whatever a terminal or a log would act on instead of showing."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _amount(description: str, default: Any = 0) -> Any:
    return described(description, default, ge=0, le=MAX_AMOUNT)


def _seconds(description: str, default: Any = MISSING) -> Any:
    return described(description, default, ge=0, le=MAX_SECONDS)


def _number_of(description: str, default: int | None = 1) -> Any:
    return described(description, default, ge=1, le=MAX_RANKS)


@dataclass(frozen=True, kw_only=True, slots=True)
class Work(Strict):
    """Running totals of one process, not yet divided by `shared_by`. They must never fall."""

    tokens: float = _amount("Tokens, without padding.", MISSING)
    flops: float = _amount(
        "The whole model's forward and backward FLOPs over those tokens, without recomputation. If "
        "there are tokens and this is 0, the FLOPs count as unknown and there is no MFU."
    )
    padding_tokens: float = _amount("Padding positions that were run.")
    padding_flops: float = _amount("FLOPs spent on padding.")
    recompute_flops: float = _amount("FLOPs spent on recomputing activations.")
    samples: float = _amount("Samples.")


@dataclass(frozen=True, kw_only=True, slots=True)
class TimedWork(Work):
    """Running totals from the report that ended warm-up (left out) to a later one (included)."""

    seconds: float = _seconds("Monotonic time between those two reports.")
    steps: float = _amount("The increase in `step` between those two reports.")
    token_seconds: float | None = _seconds(
        "The part of `seconds` whose tokens are known. Default: all.", None
    )
    flops_seconds: float | None = _seconds(
        "The part of `seconds` whose FLOPs are known. Default: all, if `flops` is not 0.", None
    )
    step_seconds: float | None = _seconds(
        "The part of `seconds` that `steps` took. Default: all.", None
    )
    data_seconds: float = _seconds("The part of `seconds` spent waiting for data.", 0)
    eval_seconds: float = _seconds("The part of `seconds` spent on evaluation.", 0)
    checkpoint_seconds: float = _seconds("The part of `seconds` spent on checkpoints.", 0)
    other_seconds: float = _seconds("The part of `seconds` spent in other pauses.", 0)
    stalled_seconds: float = _seconds("The part of `seconds` spent in stalls.", 0)


@dataclass(frozen=True, kw_only=True, slots=True)
class LastStep(Strict):
    """The values of `timed` at the start and the end of the latest whole step or steps."""

    start: TimedWork
    end: TimedWork


@dataclass(frozen=True, kw_only=True, slots=True)
class TimeSpent(Strict):
    """Seconds by activity, up to the snapshot, open pauses included. They sum to wall time."""

    step: float = _seconds(
        "Time between reports after warm-up that belongs to no other activity.", 0
    )
    data: float = _seconds("Waiting for data.", 0)
    eval: float = _seconds("Evaluating.", 0)
    checkpoint: float = _seconds("Saving checkpoints.", 0)
    other: float = _seconds("In other pauses, or between the last report and the end.", 0)
    stalled: float = _seconds(
        "Gaps between reports that exceeded the stall limit, minus the usual gap.", 0
    )
    startup: float = _seconds("From the start of the process to the end of warm-up.", 0)
    restart: float = _seconds("From a checkpoint to the start of the process that loaded it.", 0)
    undecided: float = _seconds(
        "Time since the latest report. It counts as step time unless it turns into a stall.", 0
    )

    @classmethod
    def from_values(cls, values: Iterable[float]) -> "TimeSpent":
        return cls(**dict(zip(_TIME_FIELDS, values, strict=True)))

    def values(self) -> tuple[float, ...]:
        values: tuple[float, ...] = _get_time_fields(self)
        return values

    def by_activity(self) -> dict[Activity, float]:
        """Return the form that JSON shows, which leaves out `undecided`."""
        return {activity: getattr(self, activity) for activity in ACTIVITIES}

    @property
    def paused(self) -> float:
        return self.eval + self.checkpoint + self.other

    @property
    def since_warmup(self) -> float:
        return self.step + self.data + self.paused + self.stalled + self.undecided

    def __add__(self, other: "TimeSpent") -> "TimeSpent":
        return self.from_values(map(add, self.values(), other.values()))

    def since(self, earlier: "TimeSpent") -> "TimeSpent":
        """Subtract earlier totals. A fall, such as by rounding, counts as 0."""
        return self.from_values(max(s, 0.0) for s in map(sub, self.values(), earlier.values()))

    def plus(self, name: str, seconds: float) -> "TimeSpent":
        values = list(self.values())
        values[_TIME_FIELDS.index(name)] += seconds
        return self.from_values(values)

    def moved(self, seconds: float, source: str, target: str) -> "TimeSpent":
        if not seconds:
            return self
        values = list(self.values())
        values[_TIME_FIELDS.index(source)] -= seconds
        values[_TIME_FIELDS.index(target)] += seconds
        return self.from_values(values)


_TIME_FIELDS = tuple(each.name for each in fields(TimeSpent))
_get_time_fields = attrgetter(*_TIME_FIELDS)


@dataclass(frozen=True, kw_only=True, slots=True)
class Compute(Strict):
    """Running totals of this rank's own work before it meets a collective, since warm-up."""

    seconds: float = _seconds("The time that this work took.")
    flops: float = _amount("FLOPs of the same steps, with padding and recomputation.")
    flops_seconds: float = _seconds("The part of `seconds` whose FLOPs are known.", 0)


class StepTimes(NamedTuple):
    """One step of one rank, or the steps between two reports. All ranks send the same steps."""

    after_step: int
    steps: int
    communication_seconds: float
    pass_seconds: float
    data_seconds: float
    gc_seconds: float
    flops: float


def _by_phase(description: str) -> Any:
    limits = {"description": description, "max_length": len(PHASES) + MAX_NAMED_PHASES}
    return field(default_factory=dict, metadata=limits)


@dataclass(frozen=True, kw_only=True, slots=True)
class Phases(Strict):
    """This rank's step time by phase, from the end of warm-up to the latest report."""

    seconds: dict[str, float] = _by_phase("Seconds by phase. Their sum is the step time.")
    during_data_seconds: dict[str, float] = _by_phase(
        "The part of each phase's seconds that was inside a wait for data."
    )
    outside_update_seconds: float = _seconds(
        "Time in named phases that contain no training pass.", 0
    )
    passes: Compute | None = described(
        "Forward and backward time of the steps in which those passes were timed.", None
    )
    waited_steps: float = _amount("The number of steps that had any communication.")
    steps: tuple[StepTimes, ...] = described(
        "The times of the latest few steps.", (), max_length=MAX_STEP_TIMES
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class LongPhases(Strict):
    """Named phases and compilations. They count as a stall only after --pause-limit."""

    seconds: float = _seconds("The time in such phases so far. Each counts up to --pause-limit.")
    open_seconds: float | None = _seconds(
        "How long the current phase has lasted without a report.", None
    )
    seconds_since: float = _seconds(
        "Time since the latest such phase ended, or exceeded the limit.", 0
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class Memory(Strict):
    """Memory in bytes. All but `resident` come from the allocator of this process's devices."""

    resident: float | None = _amount("The process's resident size.", None)
    allocated: float | None = _amount("Memory that tensors hold.", None)
    reserved: float | None = _amount("Memory that the allocator holds.", None)
    peak: float | None = _amount("The most memory that tensors have held.", None)


@dataclass(frozen=True, kw_only=True, slots=True)
class Stage(Strict):
    """A preparation stage, such as tokenizing, as of its latest update."""

    name: str = described(
        "The preparation stage's name. It must be unique within a snapshot.", min_length=1
    )
    done: float = _amount("Items done. If the number falls, the stage starts again.", MISSING)
    total: float | None = _amount("The total number of items, if known.", None)
    first_done: float = _amount("The value of `done` at the stage's first update.")
    seconds: float = _seconds("Time from the stage's first update to its latest update.")
    idle_seconds: float = _seconds("Time since the stage's latest update.", 0)


@dataclass(frozen=True, kw_only=True, slots=True)
class Resumed(Strict):
    """This rank's totals over the whole run: those of the state that it loaded, and its own."""

    tokens: float = _amount("Tokens, counted like `total.tokens`.", MISSING)
    flops: float | None = _amount(
        "FLOPs, counted like `total.flops`. Unset if some are not known.", None
    )
    estimated: bool = described(
        "Whether these totals are estimates, for example because they come from another rank's "
        "state.",
        False,
    )
    spent: TimeSpent = described("Time by activity since the run's first process started.")
    redone_steps: float = _amount(
        "Steps that this process has repeated after going back to an earlier step."
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class Parallelism(Strict):
    """How the model is divided among ranks, and this rank's place in the pipeline."""

    tensor: int = _number_of("Ranks that split the weights of a layer.")
    pipeline: int = _number_of("Ranks in one pipeline.")
    context: int = _number_of("Ranks that split a sequence.")
    expert: int = _number_of("Ranks that split the experts of a layer.")
    stage: int = described("This rank's pipeline stage, from 0.", 0, ge=0, le=MAX_RANKS)
    chunks: int = _number_of(
        "Parts of the model on each rank, if the pipeline stages are interleaved."
    )
    microbatches: int | None = _number_of(
        "Micro-batches in one run of the schedule. Unset if the usual formula for the bubble does "
        "not apply to the schedule.",
        None,
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class Snapshot(Strict):
    """Everything that one process has done so far. Unknown fields are ignored."""

    run: str = described("The run's name, the same on all its ranks.", min_length=1)
    client_id: str = described("A random id that is new for every process.", min_length=1)
    sequence: int = described(
        "A number that rises with every snapshot. The daemon ignores a snapshot whose number is "
        "not above the last one that it received.",
        ge=0,
        le=MAX_INTEGER,
    )
    age_seconds: float = _seconds("Monotonic time since this client started.")
    interval_seconds: float = described("Time between snapshots.", 2.0, gt=0, le=3600)
    status: Status = described("`running` in every snapshot but the last.", "running")

    rank: int = described("This process's rank, below `world_size`.", 0, ge=0, le=MAX_RANKS)
    world_size: int = _number_of("Processes in the run.")
    local_world_size: int | None = _number_of("Processes of the run on this node.", None)
    host: str = described("The node's name.", "")
    pid: int | None = described("The process's id.", None, ge=0, le=MAX_INTEGER)
    boot_id: str = described("/proc/sys/kernel/random/boot_id, to recognise the node.", "")
    launch_id: str = described(
        "An id of the launch, if known. It is the same for all processes on a node, and a restart "
        "changes it.",
        "",
    )
    tag: str = described("Free text that selects this process in a query or an ending.", "")
    simulated: bool = described("Whether the work is simulated, as by `perfd simulate`.", False)
    labels: dict[str, str] | None = described(
        'Who owns the run, such as {"team": "vision"}.',
        None,
        max_length=MAX_LABELS + len(FOUND_KEYS),
    )

    scope: Scope | None = described("Whose work the counts are: this rank's or the job's.", None)
    shared_by: int = _number_of(
        "The number of ranks that report the same work. Each of N such ranks counts 1/N."
    )
    parallelism: Parallelism | None = described(
        "How the model is divided among the ranks. Unset if the trainer does not report it.", None
    )
    devices: int = _number_of("Devices that each process drives.")
    device_name: str | None = described(
        "The device's name, as the driver or torch spells it. If unset, a daemon on the same node "
        "finds the name.",
        None,
    )
    device_uuids: tuple[str, ...] = described(
        "The UUIDs of this process's GPUs.", (), max_length=MAX_UUIDS
    )
    device_units: int | None = _number_of("The number of the device's SMs or compute units.", None)
    precision: Precision | None = described(
        "The precision whose peak the FLOP/s are divided by. Default: bf16, or fp16 on devices "
        "without bf16.",
        None,
    )
    peak_tflops: float | None = described(
        "Dense peak TFLOP/s of one device. It overrides the daemon's tables.",
        None,
        ge=MIN_PEAK_TFLOPS,
        le=MAX_PEAK_TFLOPS,
    )
    peak_measured: bool = described("Whether `peak_tflops` comes from timing matmuls.", False)
    attention: str | None = described("The attention convention that `flops` follows.", None)
    flops_source: FlopsSource | None = described("Where `flops` comes from.", None)
    why_uncounted: str | None = described("Why an integration gives no FLOPs, or no work.", None)
    automatic: bool = described(
        "Whether perfd counted the work automatically, in a plain PyTorch loop.", False
    )
    provisional: bool = described(
        "Whether perfd has only attached to this process, which may never train. The daemon "
        "removes such a process if it ends without an error. /metrics leaves out a run that has "
        "had only such processes.",
        False,
    )
    joining_seconds: float | None = described(
        "How long a provisional process has been inside init_process_group.",
        None,
        ge=0,
        le=MAX_SECONDS,
    )
    takes_over: str | None = described(
        "The name of the run that perfd counted automatically before the script began to report. "
        "The daemon removes that run's `automatic` counts of this launch, and ignores further "
        "ones.",
        None,
    )
    unreadable_variables: tuple[str, ...] = described(
        "Variables such as PERFD_SHARED_BY whose value is wrong. The figures that depend on them "
        "are absent.",
        (),
        max_length=16,
    )
    total_steps: int | None = described(
        "The step at which the run ends.", None, ge=1, le=MAX_INTEGER
    )

    step: int | None = described("The latest report's step.", None, ge=0, le=MAX_INTEGER)
    seconds_since_report: float | None = _seconds(
        "Time since the latest report. It is unset before the first report, and required after it.",
        None,
    )
    usual_gap_seconds: float | None = _seconds(
        "The usual time between reports. A burst of reports counts as one. Default: the step time.",
        None,
    )
    pause_seconds: float | None = _seconds(
        "How long the current pause has lasted, if there is one.", None
    )
    seconds_since_pause: float | None = _seconds("Time since the latest pause ended.", None)
    pause_begins: bool = described(
        "Whether this snapshot is sent early, at the start of a pause that may block the sender. "
        "If no snapshot follows and the connection stays open, the process counts as paused.",
        False,
    )
    dropped_counts: int = described(
        "The number of invalid counts that the client dropped.", 0, ge=0, le=MAX_INTEGER
    )
    flops_incomplete: bool = described("Whether some tokens came without their FLOPs.", False)

    total: Work = described("All work, warm-up included.", Work(tokens=0))
    timed: TimedWork | None = described(
        "Work and time since warm-up, up to the latest report. Unset during warm-up.", None
    )
    late_warmup: TimedWork | None = described(
        "The first part of `timed`, if later steps have shown that it was still warm-up, such as a "
        "compilation. The rates then leave that part out, but the FLOPs counters keep it.",
        None,
    )
    last_step: LastStep | None = described(
        "`timed` at the start and the end of the latest whole step. With it, a restarted daemon "
        "has a rate at once, and live rates cover whole steps even if a step has several reports. "
        "If unset, live rates come from the differences of `timed`.",
        None,
    )

    spent: TimeSpent | None = described(
        "This process's time by activity. If unset, there is no breakdown of the peak and no "
        "goodput.",
        None,
    )
    inside: Block | None = described("What the process is doing now, not counting pauses.", None)
    inside_seconds: float = _seconds(
        "How long the process has been in the activity that `inside` names.", 0
    )
    compute: Compute | None = described(
        "The totals of the compute() timing calls. Unset if the trainer makes none.", None
    )
    phases: Phases | None = described("The step time by phase. Unset if no phase is timed.", None)
    phases_off: bool = described(
        "Whether PERFD_PHASES=0 has turned off the timing of phases.", False
    )
    long_phases: LongPhases | None = described(
        "The time in named phases and compilations. Unset before the first of them.", None
    )
    memory: Memory | None = described(
        "The process's memory at about the time of this snapshot.", None
    )
    stages: tuple[Stage, ...] = described(
        "The latest few preparation stages.", (), max_length=MAX_STAGES
    )
    restarts: int = described("Known restarts of the run so far.", 0, ge=0, le=MAX_INTEGER)
    start_step: int | None = described(
        "The step that the process resumed from.", None, ge=0, le=MAX_INTEGER
    )
    resumed: Resumed | None = described(
        "The totals of the whole run. Set once a state has been loaded.", None
    )

    gives_stacks: bool = described(
        "Whether this client answers a reply's `evidence_request`.", False
    )
    stacks: Stacks | None = described(
        "The process's stacks. Set only in the snapshot that answers an `evidence_request`.", None
    )
    failure: Failure | None = described("The exception that is ending the process.", None)


@dataclass(frozen=True, kw_only=True, slots=True)
class Ending(Strict):
    """How a command ended, as seen by the program that started it. Unknown fields are ignored."""

    tag: str = described("The `tag` in the snapshots of the command's processes.", min_length=1)
    exit_code: int = described("The command's exit code.", ge=0, le=MAX_INTEGER)
    seconds_since_cancel: float | None = _seconds(
        "Time since the command first got SIGTERM or SIGINT. Unset if it got neither.", None
    )
