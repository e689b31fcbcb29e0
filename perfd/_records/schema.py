"""Defines the stored formats: a record, and the summary of `perfd run`.

Within a version, keys are only added. So each key that a released file lacks has a default.
Both files also have `version`. Times are Unix seconds, and an unknown figure is null.
docs/run.md groups the keys of `Run` by subject.
"""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

# Rounding may leave a difference of two sums just below 0.
Amount = Annotated[float, Field(ge=-1e-3, le=1e60), AfterValidator(lambda value: max(value, 0.0))]
Count = Annotated[int, Field(ge=0, le=10**60)]
Time = Annotated[float, Field(ge=-1e10, le=1e11)]  # Unix time
Shares = dict[str, Amount]


class _Model(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Finding(_Model):
    kind: str
    rank: Count | None = None
    message: str
    cause: str | None = None
    step_time_ratio: float | None = None
    explains: list[str] = []


class Loss(_Model):
    cause: str
    time_ratio: Amount
    mfu_ratio: Amount | None
    advice: str


class Frame(_Model):
    file: str
    line: Count
    function: str
    library: bool


class Stack(_Model):
    thread: str
    frames: list[Frame]
    omitted: Count
    omitted_at: Count


class RankGroup(_Model):
    title: str
    ranks: list[Count]
    host: str
    pid: Count | None
    collective: str | None
    exception: str | None
    threads: list[Stack]


class Evidence(_Model):
    kind: str
    message: str
    ranks: list[Count]
    step: Count | None
    time: Time
    earlier: bool
    failures: list[RankGroup]
    stacks: list[RankGroup]
    omitted_ranks: Count
    memory_bytes: Shares | None


class Run(_Model):
    """One entry of a summary's `runs`."""

    run: str
    state: str
    complete: bool = True  # false if a rank sent no last snapshot: its last seconds may be missing
    simulated: bool | None = None
    labels: dict[str, str] = {}
    step: Count | None
    mfu_ratio: Amount | None
    hfu_ratio: Amount | None = None
    update_mfu_ratio: Amount | None = None
    tokens_per_second: Amount | None
    tokens_per_second_per_device: Amount | None = None
    tokens_per_second_without_checkpoints: Amount | None = None
    tokens_per_day: Amount | None = None
    samples_per_second: Amount | None = None
    model_flops_per_second: Amount | None = None
    step_seconds: Amount | None = None
    padding_ratio: Amount | None = None
    peak_share_ratio: Shares | None = None
    phase_ratio: Shares | None = None
    unused_ratio: Shares | None = None
    losses: list[Loss] = []
    seconds: float = Field(le=1e12)  # that the rates cover
    energy_joules: Amount | None = None  # of this node's GPUs
    tokens_per_joule: Amount | None = None
    processed_tokens: Count | None = None  # of this launch alone, with its redone steps
    trained_tokens: Count | None = None
    trained_flops: Amount | None = None
    trained_estimated: bool = False
    world_size: Count | None = None
    world_devices: Count = Field(ge=1)
    parallelism: dict[str, Count] | None = None
    ideal_bubble_ratio: Amount | None = None
    device_hours: Amount | None = None
    device: str
    precision: str
    attention: str | None = None  # empty if the trainer named no convention
    peak_source: str
    flops_source: str | None = None
    device_peak_flops_per_second: Amount | None
    goodput_ratio: Amount | None = None
    lifetime_seconds: Shares | None = None
    restarts: Count = 0
    redone_steps: Count | None = None
    compared_ranks: Count | None = None
    findings: list[Finding] = []  # that held at the end
    earlier_findings: list[Finding] = []  # the last 16 that had cleared
    evidence: Evidence | None = None  # of the latest hang or crash
    absent: dict[str, str] = {}  # why a figure is null, by its key


class Summary(_Model):
    exit_code: int
    wall_seconds: float = Field(ge=0, le=1e12)
    runs: list[Run]


class Point(_Model):
    """The mean rates of the interval that begins at `time`."""

    time: Time
    mfu_ratio: Amount | None
    tokens_per_second: Amount | None


class History(_Model):
    """Up to 512 points, whose interval grows with the run. An older daemon gives no points."""

    interval_seconds: int = Field(ge=1, le=10**10)
    points: list[Point]


class Event(_Model):
    """Something that happened to the run. It has an `end_time` if it lasted.

    `kind` is that of a finding, or `recording`, `stage`, `pause`, `stall`, `silent`, `failed` or
    `restart`. A report adds events of the kinds `start` and `end`.
    """

    time: Time
    end_time: Time | None
    kind: str
    rank: Count | None
    step: Count | None
    message: str


class Rank(_Model):
    """A row in the table of ranks. Its time per FLOP is the latest that was known."""

    rank: Count
    pipeline_stage: Count | None = None
    host: str
    state: str
    step: Count | None
    seconds_per_flop: Amount | None
    seconds_per_flop_to_median_ratio: Amount | None
    data_ratio: Amount | None
    communication_ratio: Amount | None
    findings: list[str]


class Record(_Model):
    """One launch of one run.

    Under `perfd run`, it covers the command from its start to its end, also if nothing reports.
    A daemon's record goes from the start of the run's first process to its last snapshot. A restart
    after a crash continues it. A new one begins after the run has finished, exited, been cancelled
    or expired.
    """

    id: str
    perfd_version: str
    host: str  # with `pid`, the process that wrote the record
    pid: int = Field(ge=1, lt=2**31)
    command: list[str] | None  # null in a daemon's record
    start_time: Time
    update_time: Time  # of the latest save
    end_time: Time | None  # null until the end
    # False if the run goes on, if perfd was killed, or if the run went silent with no exit code.
    ended: bool
    exit_code: int | None  # null in a daemon's record
    summary: Run | None  # null until a run reports
    # These three are for merging the records of several nodes.
    rank_hosts: list[str]  # up to 64
    reporting_ranks: list[tuple[Count, Count]]  # pairs of a first and a last rank
    dropped_counts: bool  # whether a rank dropped a bad count
    history: History
    events: list[Event]  # up to 200
    omitted_events: Count
    ranks: list[Rank]  # the worst 1,024
    omitted_ranks: Count
