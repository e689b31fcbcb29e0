"""Is this run healthy, where did its peak go, who is at fault, and what should you do?"""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from tools.dashboards import energy, panels, promql, ranks, spending, totals, words
from tools.dashboards.panels import Line, chart, number, timeline
from tools.dashboards.promql import total
from tools.dashboards.tables import Column, table
from tools.rules.promql import copied, labelled

_MOST_BACKSLASHES = 8  # apart from each other, in a run's name


def _headlines() -> list[object]:
    joined = f'label_join({promql.labels()}, "owner", ", ", "label_team", "label_user")'
    trimmed = f'label_replace({joined}, "owner", "$1", "owner", "(?:,.)?(.*?)(?:,.)?")'
    owner = number(
        "Owner",
        "The values of the run's labels `team` and `user`. Set them with PERFD_LABELS.",
        f"group by (owner) ({trimmed}) unless on (owner) vector(1)",  # which has no owner
        legend="{{owner}}",
        width=6,
    )
    return [
        number(
            "State",
            f"The worst state among the run's ranks. {words.ABOUT_ENDS}",
            promql.state_or_ending("$__range"),
            words=words.STATES,
        ),
        number(
            "MFU in this range",
            "Model FLOP/s divided by the GPUs' peak FLOP/s. The time includes checkpoints and "
            "stalls, but not start-up.",
            promql.mfu(),
            "percentunit",
            decimals=1,
            colours=panels.MFU_COLOURS,
        ),
        number(
            "Tokens/s now",
            "The tokens per second of the whole run. Padding is not counted.",
            "run:perfd_tokens:per_second",
            "sishort",
            decimals=1,
        ),
        number(
            "Step time now",
            "The mean duration of the latest steps. It is unknown during a stall.",
            "max(perfd_run_step_seconds)",
            "s",
            decimals=2,
        ),
        number(
            "GPUs reporting",
            "The share of the run's GPUs whose ranks report to perfd now. Below 100%, throughput "
            "is an estimate. Above 100%, two jobs use the same run name.",
            "run:perfd_coverage:ratio",
            "percentunit",
            decimals=0,
            colours=((None, "orange"), (1, "text"), (1.000001, "red")),
        ),
        panels.name_only(owner),
        panels.source(promql.ANY_SIMULATED),
    ]


def _problems() -> object:
    def rows(record: str, none: str) -> str:
        nothing = labelled("0 * group(last_over_time(perfd_local_devices[$__range]))", "kind", none)
        every = f"2 * {record} or last_over_time({record}[$__range]) or on () {nothing}"
        advised = copied(every, "advice", "kind")
        return f'count_values by (kind, rank, node, gpu, advice) ("when", {advised})'

    when = {0: ("in this range", "text"), 1: ("earlier", "text"), 2: ("now", "red")}
    return table(
        "Who is at fault, and what to do",
        "The run's problems. Current problems come first, then earlier ones in this time range. "
        "`perfd top` shows the evidence for each.",
        Column("Problem", label="kind", words=words.PROBLEMS, width=260),
        Column("When", label="when", words=when, width=110),
        Column("Node", label="node", opens="node", width=220),
        Column("GPU", label="gpu", width=70),
        Column("Rank", label="rank", width=70),
        Column("What to do", label="advice", words=words.PROBLEM_ADVICE),
        rows=[
            rows("run_kind_node:perfd_outage:info", "no_outage"),
            rows("run_kind_node:perfd_finding:info", "no_finding"),
        ],
        sort_by=("-When", "Node"),
        height=7,
    )


def _peak() -> object:
    work, time = total("run_cause:perfd_work:flops"), total("run_cause:perfd_time:devices")
    shares = f"""sum by (cause) (
        {work} / on (run) group_left () ({total("run:perfd_capacity:flops")} > 0)
        or {time} / on (run) group_left () ({total("run:perfd_after_startup:devices")} > 0))"""
    return table(
        "Where the peak went in this time range",
        "The breakdown of the GPUs' peak FLOP/s by cause. It leaves out start-up, the time "
        "between attempts, and causes under 1%.",
        Column("Cause", label="cause", words=words.CAUSES, width=200),
        Column(
            "Share of the peak",
            query=copied(f"{shares} >= 0.01", "advice", "cause"),
            unit="percentunit",
            decimals=1,
            colours=((None, "blue"),),
            is_bar=True,
            width=220,
        ),
        Column("What to do", label="advice", words=words.CAUSE_ADVICE),
        sort_by=("-Share of the peak",),
        width=14,
        height=11,
    )


def _history() -> list[object]:
    utilization = "avg_over_time(run:perfd_gpu_utilization:ratio[$__rate_interval])"
    return [
        chart(
            "MFU over time",
            "The run's MFU, and the utilization of its GPUs. GPU utilization also counts kernels "
            "that only wait. So it stays at 100% in a hang, while MFU falls to 0.",
            "percentunit",
            Line(promql.MFU_OVER_TIME, "MFU", "green"),
            Line(utilization, "GPU utilization", "blue", is_limit=True),
            width=10,
            height=11,
        ).max_data_points(panels.FEW_POINTS),
        timeline(
            "State over time",
            f"The state of the run. {words.ABOUT_SHORT_PROBLEMS}",
            Line(promql.STATE_OVER_TIME, "state"),
            words.STATES,
            height=4,
        ),
    ]


def _run_variable() -> object:
    """Return a list of runs whose values have each backslash doubled.

    Grafana's format `doublequote` escapes only quotes, and none of its formats escapes both.
    """
    pairs = range(1, 2 * _MOST_BACKSLASHES, 2)
    doubled = "".join(f"${{{n}}}${{{n + 1}}}${{{n + 1}}}" for n in pairs) + f"${{{pairs.stop + 1}}}"
    parts = r"([^\\]*)(\\*)" * _MOST_BACKSLASHES + r"([^\\]*)"
    runs = f"group by (run) ({total('run:perfd_live:devices')})"
    query = f'query_result(label_replace({runs}, "value", "{doubled}", "run", `{parts}`))'
    picker = panels.variable("run", "Run", query).description(
        f"A name with a line break, or with backslashes in more than {_MOST_BACKSLASHES} places, "
        "is not listed."
    )
    return picker.regex('/^.run="(?<text>.*)",value="(?<value>.*)"/')


def build() -> Dashboard:
    rows = {
        "Ranks and GPUs": ranks.build(),
        "Throughput": spending.throughput(),
        "Time by activity and phase": spending.time(),
        "Progress, goodput and restarts": totals.build(),
        "Energy": energy.of_the_run(),
        "Memory and preparation": spending.memory_and_stages(),
    }
    first_screen = [*_headlines(), _problems(), _peak(), *_history()]
    return panels.page("run", "Run", __doc__, [_run_variable()], first_screen, rows)
