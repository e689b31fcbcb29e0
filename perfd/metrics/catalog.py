"""Defines every metric once. The scrape and docs/metrics.md are both made from this."""

from collections.abc import Iterable
from operator import attrgetter

from perfd._labels import prometheus_name
from perfd._version import __version__
from perfd.accounting._kinds import BOTTLENECK, SLOWDOWN
from perfd.accounting.views import STATES, RunView
from perfd.metrics import gpus
from perfd.metrics.kinds import Group, Labels, Metric, Scrape

__all__ = ["GROUPS", "Scrape"]

_INFO_LABELS = ("device", "precision", "peak_source", "attention", "flops_source")


def _field(name: str, help: str, attribute: str | None = None) -> Metric:
    read = attrgetter(attribute or name)
    return Metric(name, help, lambda subject: [((), read(subject))])


def _counter(name: str, help: str) -> Metric:
    return _field(f"{name}_total", help, f"counters.{name}")


def _table(name: str, help: str, label: str, attribute: str | None = None) -> Metric:
    read = attrgetter(attribute or name)
    return Metric(
        name, help, lambda subject: [((k,), v) for k, v in (read(subject) or {}).items()], (label,)
    )


def _recent(name: str, help: str) -> Metric:
    return _field(name, help, f"recent.{name}")


def _findings(run: RunView) -> Iterable[tuple[Labels, float]]:
    """Include the kinds that a finding explains, because alerts may ask for any kind."""
    for finding in run.findings:
        for kind in (finding.kind, *finding.explains):
            has_rank = finding.rank is not None and kind != SLOWDOWN.name
            yield (kind, str(finding.rank) if has_rank else ""), 1


def _each_run(scrape: Scrape) -> Iterable[tuple[Labels, RunView]]:
    return (((run.run,), run) for run in scrape.runs)


_RUN = Group(
    "perfd_run_",
    ("run",),
    "Each daemon estimates the whole run from the ranks that report to it. Never sum these "
    "across daemons. Recent steps are those in the daemon's `--window`.",
    _each_run,
    (
        Metric(
            "info",
            "Always 1. The labels name the run's device, precision, source of the peak, "
            "attention convention and source of the FLOPs (formula, counted or reported).",
            lambda run: [(tuple(getattr(run, name) for name in _INFO_LABELS), 1)],
            _INFO_LABELS,
        ),
        Metric(
            "labels",
            "Always 1. Each label of the run's owner is a label here, such as label_team.",
            lambda run: [({prometheus_name(k): v for k, v in run.labels.items() if v}, 1)],
            ("label_*",),
        ),
        Metric(
            "state",
            "1 for the run's current state, and 0 for the other states.",
            lambda run: [((state,), state == run.state) for state in STATES],
            ("state",),
        ),
        Metric(
            "finding",
            "1 while the run has this finding. The rank label is empty if the finding is about "
            "the whole run.",
            _findings,
            ("kind", "rank"),
        ),
        Metric(
            "bottleneck_ratio",
            "Share of recent step time that the run's bottleneck takes. Absent without that "
            "finding.",
            lambda run: [
                ((finding.cause or "",), finding.step_time_ratio)
                for finding in run.findings
                if finding.kind == BOTTLENECK.name
            ],
            ("cause",),
        ),
        _field(
            "step", "Latest training step of the run: the highest that any of its ranks reported."
        ),
        _field("start_time_seconds", "Unix time at which the run's current attempt started."),
        _field(
            "world_devices", "Number of devices in the run: world size times devices per process."
        ),
        _field(
            "coverage_ratio",
            "Share of the run's devices whose ranks are live and report to this daemon.",
        ),
        _field(
            "mfu_ratio",
            "Model FLOPs utilization (MFU) of the run's recent steps: model FLOP/s divided by "
            "peak FLOP/s.",
        ),
        _field(
            "hfu_ratio",
            "Hardware FLOPs utilization (HFU) of the run's recent steps: MFU plus reported "
            "padding and recomputation.",
        ),
        _field(
            "tokens_per_second",
            "Tokens per second of the whole run in recent steps, without padding.",
        ),
        _field("samples_per_second", "Samples per second of the whole run in recent steps."),
        _field("model_flops_per_second", "Model FLOP/s of the whole run in recent steps."),
        _field("peak_flops_per_second", "Dense peak FLOP/s of all the run's devices together."),
        _field("step_seconds", "Mean duration of the run's recent training steps, in seconds."),
        _field(
            "padding_ratio",
            "Share of token positions that were padding, in the run's recent steps.",
        ),
        _field(
            "eta_seconds",
            "Estimated seconds until the run reaches total_steps, with its usual pauses.",
        ),
        _table(
            "peak_share_ratio",
            "Share of the run's peak FLOP/s that went to each use, since this attempt's warm-up. "
            "The shares sum to 1.",
            "use",
        ),
        _table(
            "unused_ratio",
            "Share of the run's peak FLOP/s that each cause left unused, since this attempt's "
            "warm-up. The shares sum to the unused part of perfd_run_peak_share_ratio.",
            "cause",
        ),
        _table(
            "phase_ratio",
            "Share of the run's step time that each phase took, since this attempt's warm-up. It "
            "is a mean over the ranks, and the shares sum to 1.",
            "phase",
        ),
        _field(
            "ideal_bubble_ratio",
            "Share of the pipeline's schedule that each pipeline stage would wait, if all stages "
            "had equal work. Absent without a pipeline, or if the schedule has no such formula.",
        ),
        _field(
            "update_mfu_ratio",
            "MFU of the run's updates alone, since this attempt's warm-up: without pauses and "
            "named phases such as generation. Absent if the run has no named phase.",
        ),
        _field(
            "overall_tokens_per_second",
            "Mean tokens per second of the whole run since warm-up.",
            "overall.tokens_per_second",
        ),
        _field(
            "overall_tokens_per_second_without_checkpoints",
            "Mean tokens per second of the whole run since warm-up, without the time spent on "
            "checkpoints.",
            "overall.tokens_per_second_without_checkpoints",
        ),
        _field(
            "tokens_per_day",
            "Tokens that the run trains in a day, at its mean rate since warm-up.",
            "overall.tokens_per_day",
        ),
        _field(
            "tokens_per_joule",
            "Tokens per joule of GPU energy since the run's first report, on the GPUs that this "
            "daemon reads.",
            "overall.tokens_per_joule",
        ),
        _field(
            "goodput_ratio",
            "Share of the time since the run's first start that went to training steps whose work"
            " was kept.",
        ),
        _table(
            "lifetime_seconds",
            "Seconds that the run spent on each activity since its first start, across restarts.",
            "activity",
        ),
        Metric(
            "goodput_known",
            "1 if the run's goodput is known now, else 0. Use it to tell a final goodput from a "
            "stale one.",
            lambda run: [((), run.goodput_ratio is not None)],
        ),
        _field("restarts", "Number of known restarts of the run. There may have been more."),
        _field(
            "redone_steps",
            "Training steps that the run repeated after going back to a checkpoint, as seen by "
            "this daemon.",
        ),
        _field("trained_tokens", "Tokens that the whole run has trained on, warm-up included."),
        _field("trained_flops", "Model FLOPs that the whole run has done, warm-up included."),
        _field(
            "trained_estimated",
            "1 if the run's trained tokens and FLOPs are estimates, and 0 if they are exact.",
        ),
        _field("simulated", "1 if the run is simulated, as by `perfd simulate`, else 0."),
    ),
)

_LOCAL = Group(
    "perfd_local_",
    ("run",),
    "These cover only the ranks that report to this daemon. Sum these across daemons.",
    _each_run,
    (
        _field(
            "devices",
            "Number of the run's devices whose ranks are live and report to this daemon.",
            "local_devices",
        ),
        _field(
            "peak_flops_per_second",
            "Dense peak FLOP/s of the run's devices whose ranks are live and report to this "
            "daemon.",
            "local_peak_flops_per_second",
        ),
        _field(
            "ended_devices",
            "Number of the run's devices whose ranks have finished, exited or been cancelled on "
            "this daemon, until they expire.",
            "local_ended_devices",
        ),
        _field(
            "compared_ranks",
            "Number of the run's ranks that this daemon compares by their speed. At 0, it cannot "
            "find a slow device.",
        ),
        _field(
            "snapshot_age_seconds",
            "Seconds since this daemon last received a snapshot from any rank of the run.",
        ),
        _field(
            "overdue_seconds",
            "Seconds by which the run's most overdue rank on this daemon is late with its next "
            "snapshot. Absent once all ranks have ended.",
        ),
        _counter("tokens", "Tokens reported to this daemon, without padding. Warm-up is included."),
        _counter(
            "padding_tokens", "Padding positions reported to this daemon. Warm-up is included."
        ),
        _counter("samples", "Samples reported to this daemon. Warm-up is included."),
        _counter(
            "model_flops",
            "Model FLOPs reported to this daemon after warm-up, by ranks whose peak is known.",
        ),
        _counter(
            "padding_flops",
            "FLOPs spent on padding after warm-up, by this daemon's ranks whose peak is known.",
        ),
        _counter(
            "recompute_flops",
            "FLOPs spent on recomputing activations after warm-up, by this daemon's ranks whose "
            "peak is known.",
        ),
        _counter(
            "capacity_flops",
            "FLOPs that this daemon's ranks could have done at their peak, stalls included. "
            "Divide perfd_local_model_flops_total by it for MFU.",
        ),
        _counter(
            "energy_joules", "The run's share of the energy used by this node's GPUs, in joules."
        ),
        Metric(
            "gpu_info",
            "Always 1. A live rank of the run is on the GPU with this UUID. Use it to join GPU "
            "series to runs.",
            lambda run: [((uuid,), 1) for uuid in run.local_gpus],
            ("uuid",),
        ),
        _table(
            "device_seconds_total",
            "Device-seconds that this daemon's ranks spent on each activity. A step's time is "
            "added when the step is reported. It stays if a restart loses that step.",
            "activity",
            "counters.device_seconds",
        ),
        _table(
            "phase_seconds_total",
            "Device-seconds that this daemon's ranks spent in each phase of a step, after warm-up.",
            "phase",
            "counters.phase_seconds",
        ),
        Metric(
            "waiting_seconds_total",
            "Device-seconds that this daemon's ranks waited for a slower rank of the same daemon. "
            "They are a part of the phase communication.",
            lambda run: [((), run.counters.waiting_seconds)] * bool(run.counters.phase_seconds),
        ),
        _counter(
            "bubble_seconds",
            "Device-seconds that this daemon's ranks waited for another pipeline stage. They are a "
            "part of the communication phase. Absent without a pipeline.",
        ),
        Metric(
            "all_device_seconds_total",
            "Device-seconds of this daemon's ranks, summed over all activities.",
            lambda run: [((), sum(s.values()) if (s := run.counters.device_seconds) else None)],
        ),
    ),
)

_RANK = Group(
    "perfd_rank_",
    ("run", "rank"),
    "One set for each rank that reports to this daemon. `--no-rank-metrics` leaves them out. In a "
    "pipeline, each series also has the label `pipeline_stage`.",
    lambda scrape: (((run.run, str(rank.rank)), rank) for run in scrape.runs for rank in run.ranks),
    (
        Metric(
            "info",
            "Always 1. The labels name the rank's host and, if known, the UUID of its first GPU.",
            lambda rank: [((rank.host, next(iter(rank.uuids), "")), 1)],
            ("host", "uuid"),
        ),
        _field("step", "Training step in the rank's latest report."),
        _field(
            "last_step_age_seconds",
            "Seconds since the rank's latest report. Absent once the rank has ended.",
        ),
        _field("model_flops_total", "The rank's share of the run's model FLOPs after warm-up."),
        _field(
            "compute_seconds_total",
            "Seconds that the rank spent inside compute() after warm-up. Without compute(), the "
            "seconds of its forward and backward passes.",
        ),
        _table(
            "phase_seconds_total",
            "Seconds that the rank spent in each phase of a step, after warm-up.",
            "phase",
        ),
        _field("data_seconds_total", "Seconds that the rank waited for data after warm-up."),
        _recent(
            "compute_seconds_per_flop",
            "Seconds of the forward and backward passes for each FLOP, in the rank's recent steps. "
            "If the passes are not timed, the seconds inside compute().",
        ),
        _recent(
            "compute_ratio",
            "Share of recent step time that the rank spent in its forward and backward passes, or "
            "else inside compute().",
        ),
        _recent(
            "data_ratio",
            "Share of recent step time that the rank waited for data, without rare long waits.",
        ),
        _recent(
            "step_flops",
            "Typical FLOPs in one of the rank's recent steps, with padding and recomputation.",
        ),
        _recent(
            "step_flops_error_ratio",
            "Standard error of perfd_rank_step_flops, as a share of its value.",
        ),
        _table(
            "memory_bytes",
            "Memory of the rank's process, in bytes: resident on a Linux host, and allocated, "
            "reserved and peak on all its devices.",
            "kind",
        ),
    ),
    lambda rank: (
        {} if rank.pipeline_stage is None else {"pipeline_stage": str(rank.pipeline_stage)}
    ),
)

_STAGE = Group(
    "perfd_stage_",
    ("run", "rank", "stage"),
    "One set for each preparation stage that a rank has passed to `progress()`. "
    "`--no-rank-metrics` leaves them out.",
    lambda scrape: (
        ((run.run, str(rank.rank), stage.name), stage)
        for run in scrape.runs
        for rank in run.ranks
        for stage in rank.stages
    ),
    (
        _field(
            "items_per_second",
            "Recent rate of a preparation stage such as tokenizing, in items per second. Absent "
            "once the stage is over.",
        ),
        _field(
            "progress_ratio",
            "Share of a preparation stage's items that are done, if its total is known.",
        ),
    ),
)

_DAEMON = Group(
    "perfd_",
    (),
    "These describe the daemon itself.",
    lambda scrape: [((), scrape)],
    (
        Metric(
            "build_info",
            "Always 1. The label names the daemon's version.",
            lambda _: [((__version__,), 1)],
            ("version",),
        ),
        _field(
            "nvml_up", "1 if the daemon has current GPU readings from NVML, else 0.", "node.nvml_up"
        ),
        _field(
            "nvml_poll_age_seconds",
            "Seconds since the daemon last finished a poll of NVML.",
            "node.poll_age_seconds",
        ),
        _field(
            "expected_gpus",
            "Number of NVIDIA GPUs that this node has, even if NVML shows none. It comes from the "
            "PCI bus, from the node's own ranks, or from an earlier poll.",
        ),
        Metric(
            "snapshots_total",
            "Snapshots that the daemon received, by result: accepted, stale, invalid, denied or "
            "refused.",
            lambda scrape: [((result,), count) for result, count in scrape.snapshots.items()],
            ("result",),
        ),
        _table(
            "refusals_total",
            "Requests and connections that the daemon refused, by the limit that they exceeded.",
            "limit",
            "refusals",
        ),
        _table(
            "detector_errors_total",
            "Errors in the code that detects one kind of finding. Each is a bug in perfd, and "
            "hides only that finding.",
            "kind",
            "detector_errors",
        ),
    ),
)

GROUPS = (_RUN, _LOCAL, _RANK, _STAGE, *gpus.GROUPS, _DAEMON)
