"""What is each GPU of this node doing, for which run, and does it have errors?"""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from tools.dashboards import panels
from tools.dashboards.panels import Line, chart, number, timeline
from tools.dashboards.tables import Column, table
from tools.rules.promql import labelled

_NODE = 'instance="$instance"'
_GPUS = f'{_NODE}, gpu=~"$gpu"'
_CONDITIONS = {
    1: ("lost", "red"),
    2: ("slowed by heat", "orange"),
    3: ("hardware slowdown", "purple"),
    4: ("at its power cap", "blue"),
    5: ("fine", "green"),
}
_REASONS = {2: "sw_thermal|hw_thermal", 3: "hw_slowdown|hw_power_brake", 4: "sw_power_cap"}

# Joined by UUID, so that the ranks may report to another daemon than this node's.
_USERS = f"""
    (
        group by (run, rank, uuid) (
            perfd_rank_info{{uuid!=""}} and on (uuid) perfd_gpu_info{{{_GPUS}}}
            and on (run, instance) perfd_local_devices > 0)
        or on (run, uuid) group by (run, uuid) (perfd_local_gpu_info))
    * on (uuid) group_left (gpu, name) topk by (uuid) (1, perfd_gpu_info{{{_GPUS}}})"""


def _each(name: str) -> str:
    return f"max by (gpu) (perfd_gpu_{name}{{{_GPUS}}})"


def _condition(window: str = "") -> str:
    """A key of _CONDITIONS for each GPU: now, or the worst in a window."""

    def series(function: str, selector: str) -> str:
        return f"{function}({selector}[{window}])" if window else selector

    up = series("min_over_time", f"perfd_gpu_up{{{_GPUS}}}")
    throttled = (
        f"{code} * " + series("max_over_time", f'perfd_gpu_throttled{{{_GPUS}, reason=~"{why}"}}')
        for code, why in _REASONS.items()
    )
    return f"min by (gpu) ((1 + 4 * {up} or {' or '.join(throttled)}) > 0)"


def _headlines() -> list[object]:
    seen = f"last_over_time(perfd_build_info{{{_NODE}}}[$__range])"
    return [
        number(
            "Daemon",
            "Whether Prometheus's latest scrape of this daemon worked.",
            f"min(up{{{_NODE}}} and on (job) {seen}) or 2 * group({seen})",
            words={0: ("down", "red"), 1: ("up", "green"), 2: ("not scraped", "text")},
        ),
        number(
            "NVML",
            "Whether the NVIDIA driver gives current GPU readings. If it does not, the daemon's "
            "/healthz shows the cause.",
            f"min(perfd_nvml_up{{{_NODE}}})",
            words={0: ("no readings", "orange"), 1: ("up", "green")},
        ),
        number(
            "GPUs that answer",
            "The number of selected GPUs that answer the driver.",
            f"sum({_each('up')})",
        ),
        number(
            "Utilization",
            "The share of time in which a kernel was running, as a mean over the GPUs. A kernel "
            "that only waits also counts.",
            f"avg({_each('utilization_ratio')})",
            "percentunit",
            decimals=0,
        ),
        number(
            "Memory used",
            "The share of the GPUs' total memory that is in use.",
            f"sum({_each('memory_used_bytes')}) / sum({_each('memory_total_bytes')})",
            "percentunit",
            decimals=0,
        ),
        number(
            "Power",
            "The total power draw of the selected GPUs.",
            f"sum({_each('power_watts')})",
            "watt",
            decimals=1,
        ),
        number(
            "Hottest GPU",
            "The chip temperature of the hottest selected GPU.",
            f"max({_each('temperature_celsius')})",
            "celsius",
        ),
        panels.source(
            f"""group(last_over_time(perfd_gpu_info{{{_NODE}, driver="simulated"}}[$__range]))
            or max(max_over_time(perfd_run_simulated{{{_NODE}}}[$__range])) or 0 * group({seen})"""
        ),
    ]


def _gpu_table() -> object:
    return table(
        "GPUs",
        "The current state of each GPU, with a row for each rank that uses it. A job that does "
        "not report to perfd shows only in the readings. The last column is how long the GPU has "
        "been idle with memory in use.",
        Column("GPU", label="gpu", unit="none", width=60),
        Column("Model", label="name", width=290),
        Column("Run", label="run", opens="run", width=250),
        Column("Rank", label="rank", width=60),
        Column("Condition", query=_condition(), words=_CONDITIONS, width=150),
        Column("Utilization", query=_each("utilization_ratio"), unit="percentunit", decimals=0),
        Column("Memory", query=_each("memory_used_bytes"), unit="bytes", decimals=1),
        Column("Power", query=_each("power_watts"), unit="watt", decimals=0),
        Column("Temperature", query=_each("temperature_celsius"), unit="celsius"),
        Column("SM clock", query=_each("sm_clock_hertz"), unit="hertz", decimals=2),
        Column(
            "Idle with memory", query=_each("held_idle_seconds"), unit="s", decimals=0, width=140
        ),
        rows=[
            f"""group by (gpu, name, run, rank) ({_USERS})
        or on (gpu) group by (gpu, name) (perfd_gpu_info{{{_GPUS}}})"""
        ],
        sort_by=("GPU",),
        height=10,
    )


def _history() -> list[object]:
    def readings(title: str, description: str, name: str, unit: str, limit: str = "") -> object:
        lines = [Line(_each(name), "GPU {{gpu}}")]
        if limit:
            lines.append(Line(f"max({_each(limit)})", "limit", "text", is_limit=True))
        return chart(title, description, unit, *lines, width=8)

    return [
        chart(
            "GPUs by run",
            "The number of this node's GPUs that each run used. Click a run to open it.",
            "none",
            Line(f"count by (run) (group by (run, gpu) ({_USERS}))", "{{run}}"),
            stacked=True,
        )
        .decimals(0)
        .data_links([panels.link("run", "__field.labels.run")]),
        timeline(
            "Condition",
            "The worst condition of each GPU in each interval of the time axis. A gap means that "
            "there were no readings.",
            Line(_condition("$__rate_interval"), "GPU {{gpu}}"),
            _CONDITIONS,
            width=12,
            height=8,
        ),
        readings(
            "Utilization by GPU",
            "The share of time in which a kernel was running. A GPU in a hung collective shows "
            "100%.",
            "utilization_ratio",
            "percentunit",
        ),
        readings(
            "Power by GPU",
            "The power draw of each GPU. High utilization at low power means that the GPU is "
            "waiting.",
            "power_watts",
            "watt",
            "power_limit_watts",
        ),
        readings(
            "Memory by GPU",
            "The memory in use on each GPU.",
            "memory_used_bytes",
            "bytes",
            "memory_total_bytes",
        ),
        readings(
            "Temperature by GPU",
            "The chip temperature of each GPU.",
            "temperature_celsius",
            "celsius",
        ),
        readings(
            "SM clock by GPU",
            "The SM clock of each GPU. It falls when the GPU is idle or throttled.",
            "sm_clock_hertz",
            "hertz",
        ),
        chart(
            "Snapshots received",
            "The snapshots that trainers send to this daemon each second, by result. A snapshot "
            "is denied if it lacks the right token, or if it comes from outside --allow-from.",
            "reqps",
            Line(
                f"sum by (result) (rate(perfd_snapshots_total{{{_NODE}}}[$__rate_interval]))",
                "{{result}}",
            ),
            width=8,
        ),
    ]


def _rate(name: str, by: str = "gpu") -> str:
    return f"sum by ({by}) (rate(perfd_gpu_{name}{{{_GPUS}}}[$__rate_interval]))"


def _depth() -> list[object]:
    def small(title: str, description: str, unit: str, *lines: Line) -> object:
        panel = chart(title, description, unit, *lines, width=8)
        return panel.axis_soft_max(1) if unit == "percentunit" else panel

    def mean(name: str, legend: str) -> Line:
        return Line(f"avg({_each(name)})", legend)

    pcie = f"sum by (direction) (perfd_gpu_pcie_bytes_per_second{{{_GPUS}}})"
    return [
        small(
            "Activity (GPM)",
            "How busy the parts of a GPU are, as a mean over the GPUs. This needs Hopper or "
            "later. FLOP utilization is an estimate of HFU, from the tensor activity and the "
            "clock.",
            "percentunit",
            mean("sm_active_ratio", "SMs"),
            mean("tensor_active_ratio", "tensor cores"),
            mean("dram_active_ratio", "memory bandwidth"),
            mean("estimated_flops_utilization_ratio", "FLOP utilization (estimate)"),
        ),
        small(
            "Traffic",
            "The total NVLink and PCIe traffic of the GPUs. The GPUs send tx and receive rx.",
            "Bps",
            Line(_rate("nvlink_bytes_total", "direction"), "NVLink {{direction}}"),
            Line(pcie, "PCIe {{direction}}"),
        ),
        small(
            "Time throttled",
            "The share of time that a GPU was throttled. Each reason shows the GPU with the "
            "highest share. A power cap is normal under load.",
            "percentunit",
            Line(
                f"max by (reason) ({_rate('throttled_seconds_total', 'gpu, reason')})", "{{reason}}"
            ),
        ),
    ]


def _errors() -> list[object]:
    def of(name: str, label: str) -> str:
        return f"max by (gpu) (perfd_gpu_{name}{{{_GPUS}, {label}}})"

    no_or_yes = {0: ("no", "text"), 1: ("yes", "red")}
    seen = f"max_over_time(perfd_gpu_xid_last_seen_timestamp_seconds{{{_GPUS}}}[$__range])"
    none = labelled(f"group(perfd_gpu_up{{{_GPUS}}})", "xid", "none")
    return [
        table(
            "Memory errors",
            "ECC errors since the driver was loaded, and rows replaced over the GPU's life.",
            Column("GPU", label="gpu", unit="none", width=60),
            Column("Corrected", query=of("ecc_errors_total", 'kind="corrected"')),
            Column("Uncorrected", query=of("ecc_errors_total", 'kind="uncorrected"')),
            Column("Rows remapped", query=f"sum by (gpu) (perfd_gpu_remapped_rows{{{_GPUS}}})"),
            Column("Remap pending", query=_each("remap_pending"), words=no_or_yes),
            Column("Remap failed", query=_each("remap_failed"), words=no_or_yes),
            rows=[f"group by (gpu) (perfd_gpu_up{{{_GPUS}}})"],
            sort_by=("GPU",),
            width=14,
            height=10,
        ),
        table(
            "Xid errors",
            "Each Xid error code that a GPU has reported since the daemon started.",
            Column("GPU", label="gpu", width=60),
            Column("Xid", label="xid", width=70),
            Column("Kind", label="kind"),
            Column(
                "Last seen", query=f"1000 * max by (gpu, xid, kind) ({seen})", unit="dateTimeAsIso"
            ),
            rows=[f"group by (gpu, xid, kind) ({seen}) or on () {none}"],
            sort_by=("-Last seen",),
            width=10,
            height=10,
        ),
    ]


def build() -> Dashboard:
    gpu = panels.variable("gpu", "GPU", f"label_values(perfd_gpu_up{{{_NODE}}}, gpu)")
    variables = [
        panels.variable("instance", "Node", "label_values(perfd_build_info, instance)"),
        gpu.multi(True).include_all(True).all_value(".*").current(panels.ALL),
    ]
    parts = [*_headlines(), _gpu_table(), *_history(), *_depth(), *_errors()]
    return panels.page("node", "Node and GPU", __doc__, variables, parts)
