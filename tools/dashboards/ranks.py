"""The Run dashboard's panels on single ranks and their GPUs."""

from tools.dashboards import panels
from tools.dashboards.panels import Line, chart, number
from tools.dashboards.tables import Column, table

_CURRENT = "unless on (run, instance) instance_run:perfd_abandoned:info"
_RANKS = f"group by (rank, host, uuid) (perfd_rank_info {_CURRENT})"
# Ranks are joined to GPUs by UUID, whichever daemons export the two.
_GPUS = """group by (rank, uuid) (
    perfd_rank_info{uuid!=""} and on (run, instance) perfd_local_devices > 0)"""


def _reading(title: str, name: str, unit: str, decimals: int = 0) -> Column:
    query = f"max by (rank) ({_GPUS} * on (uuid) group_left () max by (uuid) (perfd_gpu_{name}))"
    return Column(title, query=query, unit=unit, decimals=decimals)


def _own(title: str, series: str, unit: str, decimals: int = 0) -> Column:
    query = f"max by (rank) (perfd_rank_{series} {_CURRENT})"
    return Column(title, query=query, unit=unit, decimals=decimals)


def _table() -> object:
    located = f"""group by (rank, host, instance, gpu) (
        {_RANKS} * on (uuid) group_left (instance, gpu)
        topk by (uuid) (1, perfd_gpu_up{{uuid!=""}}))"""
    per_flop = "max by (run, rank, pipeline_stage) (perfd_rank_compute_seconds_per_flop)"
    slowness = f"""{per_flop} / on (run, pipeline_stage) group_left ()
        run:perfd_peers_seconds_per_flop:median"""
    waits, steps = (
        f"sum by (rank) (increase(perfd_rank_phase_seconds_total{matcher}[5m]))"
        for matcher in ('{phase="communication"}', "")
    )
    order = f"""max by (rank) (
        10 * run_rank:perfd_findings:count or round(run_rank:perfd_busy:ratio, 0.02))
        or 0 * group by (rank) (perfd_rank_info {_CURRENT})"""
    return table(
        "Ranks, worst first",
        "Ranks with a problem come first. Next are the ranks that work longest in a step, because "
        "the others wait for them. Time per FLOP covers the forward and backward passes. It is "
        "relative to the median rank of the same pipeline stage. Memory is the most that the "
        "rank's tensors have used. A rank with several GPUs shows only the first.",
        Column("Rank", label="rank", unit="none", width=70),
        Column("Host", label="host", width=150),
        Column("Node", label="instance", opens="node", width=150),
        Column("GPU", label="gpu", width=60),
        Column("Order", query=order, is_hidden=True),
        Column("Step", query=f"max by (rank) (perfd_rank_step {_CURRENT})", width=70),
        _own("Last report", "last_step_age_seconds", "s", 1),
        Column(
            "Time per FLOP",
            query=f"max by (rank) ({slowness})",
            unit="percentunit",
            decimals=0,
            width=120,
        ),
        _own("Data wait", "data_ratio", "percentunit"),
        Column(
            "Waits for others",
            query=f"{waits} / ({steps} > 0) and on (rank) perfd_rank_step",
            unit="percentunit",
            decimals=0,
            width=130,
        ),
        _own("FLOPs/step", "step_flops", "sishort", 1),
        _own("Memory", 'memory_bytes{kind="peak"}', "bytes", 1),
        _reading("Utilization", "utilization_ratio", "percentunit"),
        _reading("Power", "power_watts", "watt"),
        _reading("Temp.", "temperature_celsius", "celsius"),
        _reading("SM clock", "sm_clock_hertz", "hertz", 2),
        rows=[f"{located} or on (rank, host) group by (rank, host) ({_RANKS})"],
        key="rank",
        sort_by=("-Order", "Rank"),
        height=10,
    )


def build() -> list[object]:
    def extreme(title: str, description: str, query: str, unit: str) -> object:
        panel = chart(
            title, description, unit, Line(query, title, "orange"), width=7, from_zero=False
        )
        return panel.max_data_points(panels.FEW_POINTS)

    return [
        _table(),
        extreme(
            "Clock of the slowest GPU",
            "The lowest SM clock among the run's GPUs. All ranks wait for that GPU.",
            "run:perfd_lowest_clock:hertz",
            "hertz",
        ),
        extreme(
            "Temperature of the hottest GPU",
            "The highest temperature among the run's GPUs.",
            "run:perfd_highest_temperature:celsius",
            "celsius",
        ),
        chart(
            "GPUs reporting over time",
            "The share of the run's GPUs whose ranks report to perfd.",
            "percentunit",
            Line("run:perfd_coverage:ratio", "reporting", "green"),
            width=7,
        ),
        number(
            "Ranks compared",
            "The number of ranks whose speed perfd can compare. At 0, perfd cannot find a slow "
            "rank, and the daemon's web page says why.",
            """sum(count by (pipeline_stage) (
                count by (rank, pipeline_stage) (perfd_rank_compute_seconds_per_flop)) > 1)
            or sum(perfd_local_compared_ranks and perfd_run_world_devices > 1)""",
            decimals=0,
            colours=((None, "orange"), (2, "text")),
            height=8,
        ),
    ]
