"""Collects the rules that only the dashboards read. They make its queries short and quick."""

import textwrap

from tools.rules import latest, problems, usage
from tools.rules.promql import Record


def _reading(name: str, pick: str, reading: str) -> Record:
    """Return a reading of each run's GPUs. Several daemons may export one GPU."""

    def of_runs(readings: str) -> str:
        joined = f"perfd_local_gpu_info * on (uuid) group_left () max by (uuid) ({readings})"
        return f"{pick} by (run) ({joined})"

    series = f"perfd_gpu_{reading}"
    comment = f"The {pick} of {series} over the run's GPUs."
    return Record(name, comment, of_runs(series), lambda s: of_runs(f"avg_over_time({series}{s})"))


_DEVICE_PEAK = """max by (run, device, precision, peak_source) (
    perfd_run_info{peak_source!="unknown"}
    * ignoring (device, precision, peak_source, attention, flops_source) group_left ()
    (perfd_local_peak_flops_per_second / (perfd_local_devices > 0)))"""


def _device_peaks(span: str) -> str:
    return f"{_DEVICE_PEAK} or max_over_time({_DEVICE_PEAK}{span.replace(']', ':$__interval]')})"


RECORDS = {
    record.name: record
    for record in (
        *usage.RECORDS,
        *latest.RECORDS,
        *problems.RECORDS,
        _reading("run:perfd_gpu_utilization:ratio", "avg", "utilization_ratio"),
        _reading("run:perfd_gpu_estimate:ratio", "avg", "estimated_flops_utilization_ratio"),
        _reading("run:perfd_lowest_clock:hertz", "min", "sm_clock_hertz"),
        _reading("run:perfd_highest_temperature:celsius", "max", "temperature_celsius"),
        Record(
            "run_device:perfd_peak:flops", "The peak of one device.", _DEVICE_PEAK, _device_peaks
        ),
        Record(
            "run:perfd_live:devices",
            "Devices whose ranks are live.",
            "sum by (run) (perfd_local_devices)",
            lambda span: f"sum by (run) (sum_over_time(perfd_local_devices{span}))",
        ),
        Record(
            "run:perfd_training:devices",
            "Devices whose ranks are making steps.",
            """sum by (run) (
                perfd_local_devices * ignoring (state) perfd_run_state{state="running"})""",
        ),
        Record(
            "run_kind:perfd_fullest_memory:bytes",
            "The most memory that one rank has.",
            "max by (run, kind) (perfd_rank_memory_bytes)",
        ),
        Record(
            "run_stage:perfd_slowest_items:per_second",
            "Each stage's rate on its slowest rank.",
            "min by (run, stage) (perfd_stage_items_per_second)",
        ),
        Record(
            "run_stage:perfd_least_progress:ratio",
            "Each stage's progress on the rank that is furthest behind.",
            "min by (run, stage) (perfd_stage_progress_ratio)",
        ),
        Record(
            "cluster:perfd_gpus_up:count",
            "GPUs that answer.",
            "sum(max by (uuid) (perfd_gpu_up))",
        ),
    )
}


def on_one_line(expression: str) -> str:
    return " ".join(expression.split()).replace("( ", "(").replace(" )", ")")


def as_yaml() -> str:
    def rule(record: Record) -> str:
        lines = textwrap.wrap(on_one_line(record.expr), 100, break_long_words=False)
        expr = textwrap.indent("\n".join(lines), " " * 4)
        return f"# {record.comment}\n- record: {record.name}\n  expr: |\n{expr}\n"

    return "\n".join(map(rule, RECORDS.values()))
