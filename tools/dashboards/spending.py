"""The Run dashboard's charts of throughput, time and memory."""

from grafana_foundation_sdk.builders.common import ScaleDistributionConfig
from grafana_foundation_sdk.models.common import ScaleDistribution

from tools.dashboards import promql
from tools.dashboards.panels import FEW_POINTS, Line, chart, coloured, number
from tools.dashboards.promql import total
from tools.dashboards.words import GREY

ACTIVITY_COLOURS = {
    "step": "green",
    "data": "orange",
    "eval": "purple",
    "checkpoint": "blue",
    "other": "super-light-purple",
    **dict.fromkeys(("stalled", "restart"), "red"),
    "startup": "super-light-blue",
}
_PHASE_COLOURS = {
    "data": "orange",
    "forward": "light-green",
    "backward": "dark-green",
    "optimizer": "yellow",
    "communication": "blue",
    "gc": "red",
    "compile": "purple",
    "rest": GREY,
}
_RECENT = "$__rate_interval"


def throughput() -> list[object]:
    return [
        chart(
            "Tokens per second",
            "The tokens per second of the whole run. Padding is not counted.",
            "sishort",
            Line(f"avg_over_time(run:perfd_tokens:per_second[{_RECENT}])", "tokens/s", "green"),
            width=8,
        ),
        chart(
            "Step time over time",
            "The mean duration of a step. The axis is logarithmic, because a step with a "
            "checkpoint or a hang is much longer.",
            "s",
            Line(f"max(avg_over_time(perfd_run_step_seconds[{_RECENT}]))", "step time", "green"),
            width=8,
            from_zero=False,
        ).scale_distribution(ScaleDistributionConfig().type(ScaleDistribution.LOG).log(2)),
        chart(
            "HFU, counted and estimated",
            "HFU (hardware FLOPs utilization) is MFU plus padding and recomputation. On Hopper "
            "and later, the GPUs' own counters give an estimate of it. If the two lines are far "
            "apart, check the trainer's FLOPs and shared_by.",
            "percentunit",
            Line(promql.mfu(_RECENT, "run:perfd_hardware:flops"), "counted", "yellow"),
            Line(
                f"avg_over_time(run:perfd_gpu_estimate:ratio[{_RECENT}])",
                "estimated by the GPUs",
                "purple",
                is_limit=True,
            ),
            width=8,
        ).max_data_points(FEW_POINTS),
    ]


def time() -> list[object]:
    def shares(title: str, description: str, parts: str, whole: str, label: str) -> object:
        whole = f"sum by (run) ({total(whole, _RECENT)}) > 0"
        line = Line(
            f"clamp_min({total(parts, _RECENT)}, 0) / on (run) group_left () ({whole})", label
        )
        panel = chart(title, description, "percentunit", line, stacked=True, width=10)
        return panel.max(1).max_data_points(FEW_POINTS)

    activities = shares(
        "Time by activity",
        "What the run's GPUs were doing. Waits for data are timed on the host.",
        "run_cause:perfd_activity:devices",
        "run:perfd_used:devices",
        "{{cause}}",
    )
    phases = shares(
        "Step time by phase",
        "The share of step time in each phase. The phases do not overlap. Communication counts "
        "only the time that compute waited for a collective or for another rank.",
        "run_phase:perfd_time:devices",
        "run_phase:perfd_time:devices",
        "{{phase}}",
    )
    return [
        coloured(activities, ACTIVITY_COLOURS),
        coloured(phases, _PHASE_COLOURS),
        number(
            "MFU of updates alone",
            "The MFU since warm-up, without pauses and named phases such as generation. It is "
            "empty if the run has no named phase.",
            "last_over_time(run:perfd_update_mfu:ratio[$__range])",
            "percentunit",
            decimals=1,
            width=4,
            height=8,
        ),
    ]


def memory_and_stages() -> list[object]:
    def stages(title: str, description: str, query: str, unit: str) -> object:
        return chart(title, description, unit, Line(query, "{{stage}}"), width=6)

    return [
        chart(
            "Memory of the fullest rank",
            "The memory of the rank that uses the most. Resident is the process's memory on the "
            "host. Allocated, reserved and peak are memory on its GPU.",
            "bytes",
            Line("run_kind:perfd_fullest_memory:bytes", "{{kind}}"),
        ).max_data_points(FEW_POINTS),
        stages(
            "Preparation: items per second",
            "The rate of each stage that the trainer passes to progress(). Each stage shows its "
            "slowest rank.",
            "run_stage:perfd_slowest_items:per_second",
            "sishort",
        ),
        stages(
            "Preparation: progress",
            "The progress of each stage that has a total. Each stage shows the rank that is "
            "furthest behind.",
            "run_stage:perfd_least_progress:ratio",
            "percentunit",
        ),
    ]
