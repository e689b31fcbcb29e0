"""Which runs could save the most GPU-hours, who owns them, and what needs attention now?"""

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models.dashboard import VariableOption

from perfd._labels import FOUND_KEYS
from tools.dashboards import overlay, panels, promql, words
from tools.dashboards.owners import LARGEST, OWNERS, owned
from tools.dashboards.panels import Line, chart, number, timeline
from tools.dashboards.promql import HOURS, total
from tools.dashboards.tables import Column, table
from tools.rules.promql import copied, labelled

_GPU_HOURS = f"{total('run:perfd_used:devices')} {HOURS}"
_LOSSES = f"clamp_min({total('run_cause:perfd_recoverable:devices')}, 0)"
_RECOVERABLE = f"sum by (run) ({_LOSSES}) {HOURS}"
_PRICED = "* ($price + 0) > 0"  # without a price, there is no cost
_ABOUT_RECOVERABLE = (
    "Recoverable time is the most that the usual fixes could save. It includes stalls, "
    "checkpoints, padding, garbage collection, compilation, and waits for data or slower ranks. "
    "It also includes any other phase that takes 20% or more of a step, and kernels that reach "
    "under 20% of the peak. For those kernels, it is the time that they would save at 40%. It "
    "leaves out evaluation, start-up and the time between attempts. Without FLOPs, it also leaves "
    "out padding and kernels."
)

_ZERO_IF_SCRAPED = "0 * group(perfd_build_info)"
_IDLE = """topk by (uuid) (1,
    max_over_time(perfd_gpu_utilization_ratio[5m]) < 0.05 and perfd_gpu_utilization_ratio)"""
_STOPPED = owned(f"{promql.state_or_ending('1h')} {promql.STOPPED}", "1h")
# Several daemons may see one GPU. If NVML is stuck, perfd sees no GPU either.
_HARDWARE = """group by (instance, gpu, problem) (
    topk by (gpu, uuid, problem) (1, instance_gpu_problem:perfd_gpu:info)
    or instance_problem:perfd_node:info) unless on (instance, problem) {}""".format(
    labelled("max_over_time(perfd_nvml_up[6h]) == 1", "problem", "PerfdNoGpus")
)


def _or_none(rows: str, label: str) -> str:
    return f"({rows}) or on () {labelled(_ZERO_IF_SCRAPED, label, 'none')}"


def _headlines() -> list[object]:
    plausible = "(perfd_run_mfu_ratio <= 1)"
    peaks = f"({owned('perfd_local_peak_flops_per_second', '5m')})"
    recoverable = f"sum({owned(_RECOVERABLE)})"
    return [
        number(
            "Runs stopped",
            "Runs that are stalled now, and runs that failed or lost contact in the last hour.",
            f"count({_STOPPED}) or {_ZERO_IF_SCRAPED}",
            colours=panels.RED_IF_ANY,
        ),
        number(
            "Hardware faults",
            "The number of GPUs and nodes in the table 'Hardware that needs attention'.",
            f"count(group by (instance, gpu) ({_HARDWARE})) or {_ZERO_IF_SCRAPED}",
            colours=panels.RED_IF_ANY,
        ),
        number(
            "Recoverable GPU-h",
            f"The recoverable GPU-hours in this time range. {_ABOUT_RECOVERABLE}",
            recoverable,
            "short",
            decimals=1,
        ),
        number(
            "Recoverable cost",
            "The recoverable GPU-hours, multiplied by the price at the top of the page.",
            f"{recoverable} {_PRICED}",
            "short",
            decimals=1,
        ),
        number(
            "MFU now",
            "The MFU of all runs together, weighted by their peak FLOP/s. Runs above 100% are "
            "left out.",
            f"sum({plausible} * {peaks}) / sum({peaks} and {plausible})",
            "percentunit",
            decimals=1,
        ),
        number(
            "GPUs in runs",
            "GPUs whose ranks report to perfd now.",
            f"sum({owned('run:perfd_live:devices', '5m')}) or {_ZERO_IF_SCRAPED}",
        ),
        number(
            "GPUs idle",
            "GPUs that have stayed under 5% utilization for five minutes. The filters at the top "
            "do not apply.",
            f"count({_IDLE}) or 0 * group(perfd_gpu_utilization_ratio)",
        ),
        panels.source(promql.ANY_SIMULATED),
    ]


def _hours(title: str, query: str, *, is_bar: bool = False) -> Column:
    colours = ((None, "orange"),) if is_bar else None
    width = 190 if is_bar else None
    return Column(
        title, query=query, unit="short", decimals=1, colours=colours, is_bar=is_bar, width=width
    )


def _runs() -> object:
    causes = f"topk by (run) (1, {_LOSSES} {HOURS} > on (run) group_left () 0.02 * {_GPU_HOURS})"
    size = "max by (run) (max_over_time(perfd_run_world_devices[$__range]))"
    return table(
        "Runs, by recoverable GPU-hours",
        f"Every run in this time range. {_ABOUT_RECOVERABLE} The main cause is the largest "
        "part, if it takes at least 2% of the run's time. GPU-hours and the cost include "
        f"start-up. {words.ABOUT_ENDS}",
        Column("Run", label="run", opens="run", width=270),
        Column(
            "State", query=owned(promql.state_or_ending("$__range")), words=words.STATES, width=110
        ),
        _hours("Recoverable GPU-hours", owned(f"{_RECOVERABLE} or 0 * {_GPU_HOURS}"), is_bar=True),
        Column("Main cause", label="cause", words=words.CAUSES, width=190),
        Column("Team", label="label_team", width=170),
        Column("User", label="label_user", width=190),
        _hours("GPU-hours", owned(_GPU_HOURS)),
        _hours("Cost", owned(f"{_GPU_HOURS} {_PRICED}")),
        Column(
            "MFU",
            query=owned(promql.mfu()),
            unit="percentunit",
            decimals=1,
            colours=panels.MFU_COLOURS,
        ),
        Column("GPUs", query=owned(size), width=70),
        rows=[f"group by (run, label_team, label_user) ({OWNERS})", owned(causes)],
        key="run",
        sort_by=("-Recoverable GPU-hours",),
        height=9,
    )


def _attention() -> list[object]:
    # count_values turns a state's code into a label, which the words then spell out.
    problems = f"""group by (run, kind) (
        count_values by (run) ("kind", {_STOPPED})
        or {owned("run_kind:perfd_problem:info", "5m")})"""
    return [
        table(
            "Runs that need attention",
            "Runs that have stopped, are slow, or have figures that may be wrong. A run that has "
            "failed or lost contact stays in this table for an hour. Open a run to see who is at "
            "fault.",
            Column("Problem", label="kind", words=words.PROBLEMS, width=210),
            Column("Run", label="run", opens="run"),
            rows=[_or_none(problems, "kind")],
            sort_by=("Problem", "Run"),
            width=12,
            height=7,
        ),
        table(
            "Hardware that needs attention",
            "The problems that raise alerts about nodes and GPUs. This table shows a problem at "
            "once, while its alert may wait a few minutes.",
            Column("Problem", label="problem", words=words.HARDWARE, width=210),
            Column("Node", label="instance", opens="node"),
            Column("GPU", label="gpu", width=70),
            rows=[_or_none(_HARDWARE, "problem")],
            sort_by=("Node",),
            width=12,
            height=7,
        ),
    ]


def _usage(title: str, column: str, label: str) -> object:
    owners = copied(labelled(f"1 + 0 * {OWNERS}", "owner", "none"), "owner", label)

    def summed(query: str) -> str:
        return f"sum by (owner) ({query} * on (run) group_left (owner) {owners})"

    return table(
        title,
        "The total usage of the runs in this time range. Set a run's labels with PERFD_LABELS.",
        Column(column, label="owner", words={"none": ("(no label)", "text")}, width=200),
        Column("Runs", query=f"count by (owner) ({owners})", width=70),
        _hours("GPU-hours", summed(_GPU_HOURS)),
        _hours("Cost", f"{summed(_GPU_HOURS)} {_PRICED}"),
        _hours("Recoverable GPU-hours", summed(_RECOVERABLE), is_bar=True),
        key="owner",
        sort_by=("-GPU-hours",),
        width=12,
        height=7,
    )


def _history() -> list[object]:
    to_run = panels.link("run", "__field.labels.run")
    return [
        chart(
            "MFU over time",
            f"{overlay.WHICH} A hang shows as 0. Values above 100% are left out.",
            "percentunit",
            Line(f"{promql.MFU_OVER_TIME} <= 1 and {LARGEST}", "{{run}}"),
            height=9,
        ).data_links([to_run]),
        timeline(
            "State over time",
            f"{overlay.WHICH} {words.ABOUT_SHORT_PROBLEMS}",
            Line(f"{promql.STATE_OVER_TIME} and {LARGEST}", "{{run}}"),
            words.STATES,
            width=12,
            height=9,
        ).data_links([to_run]),
    ]


def _gpus() -> list[object]:
    training = "sum(run:perfd_training:devices)"
    return [
        chart(
            "What the GPUs are doing",
            "The number of GPUs in each state. The filters at the top do not apply. The gap below "
            "the dashed line is the GPUs on which no run reports to perfd.",
            "none",
            Line(training, "training", "green"),
            Line(
                f"sum(run:perfd_live:devices) - {training}", "stalled, paused or starting", "orange"
            ),
            Line("cluster:perfd_gpus_up:count", "GPUs that answer", "text", is_limit=True),
            stacked=True,
        ).max_data_points(panels.FEW_POINTS),
        table(
            "Idle GPUs",
            "GPUs that have stayed under 5% utilization for five minutes. If an idle GPU has "
            "memory in use, a process holds that GPU without using it.",
            Column("Node", label="instance", opens="node"),
            Column(
                "Idle",
                query=f"""count by (instance) ({_IDLE})
                or 0 * group by (instance) (perfd_gpu_utilization_ratio)""",
                width=70,
            ),
            Column(
                "Idle with memory in use",
                query="""count by (instance) (
                    topk by (uuid) (1, perfd_gpu_held_idle_seconds >= 300))
                or 0 * group by (instance) (perfd_gpu_held_idle_seconds)""",
                width=190,
            ),
            key="instance",
            sort_by=("-Idle", "Node"),
            width=9,
            height=8,
        ),
        number(
            "GPU power",
            "The total power draw of all GPUs that report their power.",
            "sum(max by (uuid) (perfd_gpu_power_watts))",
            "watt",
            decimals=1,
            height=8,
        ),
    ]


def _variables() -> list[object]:
    def values(name: str, title: str, label: str) -> object:
        return panels.choices(name, title, f"label_values(perfd_run_labels, {label})")

    keys = ("project", *FOUND_KEYS[1:])
    label = dashboard.CustomVariable("label").label("Other label").values(",".join(keys))
    price = dashboard.TextBoxVariable("price").label("Price per GPU-hour").default_value("0")
    price.description("A number such as 2.5. At 0, the dashboard shows no costs.")
    return [
        values("team", "Team", "label_team"),
        values("user", "User", "label_user"),
        label.current(VariableOption(text=keys[0], value=keys[0])),
        values("value", "Its value", "label_$label"),
        price.current(VariableOption(text="0", value="0")),
        panels.choices("runs", "Runs to compare", "label_values(perfd_local_devices, run)"),
    ]


def build() -> dashboard.Dashboard:
    rows = {
        "Usage by owner": [
            _usage("Usage by team", "Team", "label_team"),
            _usage("Usage by $label", "Value", "label_$label"),
        ],
        "Compare runs": [*_history(), *overlay.by_step()],
        "Idle GPUs and power": _gpus(),
    }
    first_screen = [*_headlines(), _runs(), *_attention()]
    return panels.page("fleet", "Fleet", __doc__, _variables(), first_screen, rows)
