"""Where does this run's peak go, and is it healthy?"""

from grafana_foundation_sdk.builders.common import ScaleDistributionConfig
from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.models.common import ScaleDistribution

from tools.dashboards import energy, panels, promql, spending
from tools.dashboards.panels import Line, chart, number, timeline
from tools.dashboards.promql import labelled
from tools.dashboards.promql import of_one_run as mine
from tools.dashboards.tables import Column, table

_CURRENT = "unless on (run, instance) instance_run:perfd_abandoned:info"
_RANKS = f"group by (rank, host, uuid) (perfd_rank_info {_CURRENT})"
# Ranks are joined to GPUs by UUID, whichever daemons export the two.
_LIVE = "and on (run, instance) perfd_local_devices > 0"
_GPUS = f'perfd_rank_info{{uuid!=""}} {_LIVE}'
_SEEN_IN_RANGE = "group by (run) (last_over_time(perfd_local_devices[$__range]))"
_SHOWN_RANKS = 8


def _by_rank(reading: str) -> str:
    gpus = f"group by (rank, uuid) ({_GPUS})"
    return f"max by (rank) ({gpus} * on (uuid) group_left () max by (uuid) ({reading}))"


def _mean(reading: str) -> str:
    return f"avg({reading} and on (uuid) perfd_local_gpu_info)"


def _smoothed(query: str) -> str:
    return promql.over_time(query, "avg_over_time", "$__rate_interval")


def _headlines() -> list[object]:
    def ratio(title: str, description: str, query: str, colours: panels.Colours) -> object:
        return number(title, description, mine(query), "percentunit", decimals=1, colours=colours)

    return [
        number(
            "State",
            f"The worst of its ranks' states. {panels.GONE}",
            mine(promql.state_or_fate("$__range")),
            words=panels.STATES,
        ),
        ratio(
            "MFU now",
            "Model FLOPs over the peak, in the live window. If absent, see State and Findings.",
            "run:perfd_mfu:ratio",
            panels.MFU_COLOURS,
        ),
        ratio(
            "MFU in range",
            "Over the whole time range, with saves and hangs, and without start-up.",
            promql.counter_mfu("$__range"),
            panels.MFU_COLOURS,
        ),
        ratio(
            "GPU utilization",
            "The mean share of time with any kernel running, a waiting one too.",
            _mean("perfd_gpu_utilization_ratio"),
            panels.PLAIN,
        ),
        number(
            "Tokens/s",
            "Without padding, for the whole run, in the live window.",
            mine("run:perfd_tokens:per_second"),
            "sishort",
            decimals=1,
        ),
        number(
            "Step time",
            "In the live window. It is absent during a stall.",
            mine("max(perfd_run_step_seconds)"),
            "s",
            decimals=2,
        ),
        number(
            "Coverage",
            "The share of the run's devices that are heard. Below 100%, throughput is scaled up "
            "from them. Above it, two jobs share the name.",
            mine("run:perfd_coverage:ratio"),
            "percentunit",
            decimals=0,
            colours=((None, "orange"), (1, "text"), (1.000001, "red")),
        ),
        panels.source(mine(promql.ANY_SIMULATED)),
    ]


def _findings() -> object:
    shared_name = labelled("run:perfd_coverage:ratio > 1", "kind", "duplicate_rank")
    now = f"group by (kind, rank) (run_rank_kind:perfd_finding:info or {shared_name})"
    # As in the rules, some causes count only if every daemon has named them.
    causes = "count by (cause) (last_over_time(perfd_run_bottleneck_ratio%s[$__range]))"
    daemons = "scalar(count(last_over_time(perfd_local_devices[$__range])))"
    of_some = causes % '{cause=~"communication|gc|optimizer|rest"}' + f" < {daemons}"
    earlier = f"""group by (kind, rank) (
        last_over_time(perfd_run_finding[$__range]) unless (
            last_over_time(perfd_run_finding{{kind="bottleneck"}}[$__range])
            unless on () ({causes % ""} unless {of_some})
        )
    )"""
    none = labelled(f"0 * group({_SEEN_IN_RANGE})", "kind", "none")
    return table(
        "Findings",
        "What holds the run up, or why a number is in doubt. A daemon's /api/v1/runs has the "
        "evidence and the fix. One that takes several daemons to see is shown only while it holds.",
        Column("Finding", label="kind", words=panels.FINDINGS),
        Column("Rank", label="rank", width=70),
        Column(
            "When",
            query=mine(
                f"""label_replace(
                    2 * {now} or {earlier} or on () {none}, "rank", "all", "rank", "")"""
            ),
            words={0: ("in the range", "text"), 1: ("earlier", "text"), 2: ("now", "red")},
            width=110,
        ),
        sort_by="When",
        descending=True,
        width=9,
        height=7,
    )


def _history() -> list[object]:
    utilization = _mean("avg_over_time(perfd_gpu_utilization_ratio[$__rate_interval])")
    estimate = _mean("avg_over_time(perfd_gpu_estimated_flops_utilization_ratio[$__rate_interval])")
    return [
        timeline(
            "State over time",
            "Brief trouble is drawn one step of the time axis wide, so that a wide range shows it.",
            Line(mine(promql.STATE_OVER_TIME), "state"),
            panels.STATES,
            height=4,
        ),
        chart(
            "MFU and GPU utilization",
            "Utilization counts waiting kernels, so it stays at 100% in a hang while MFU falls to "
            "0. HFU adds the padding and recomputation that were reported. From Hopper on, the "
            "GPUs' counters give an estimate of HFU: if HFU is far from it, check the FLOPs and "
            "shared_by.",
            "percentunit",
            Line(mine(utilization), "GPU utilization", "blue"),
            Line(
                mine(
                    """sum(
                        increase(perfd_local_model_flops_total[$__rate_interval])
                        + increase(perfd_local_padding_flops_total[$__rate_interval])
                        + increase(perfd_local_recompute_flops_total[$__rate_interval])
                    ) / (sum(increase(perfd_local_capacity_flops_total[$__rate_interval])) > 0)"""
                ),
                "HFU",
                "yellow",
                is_limit=True,
            ),
            Line(mine(promql.MFU_OVER_TIME), "MFU", "green"),
            Line(mine(estimate), "HFU estimated by the GPUs", "purple", is_limit=True),
        ).max_data_points(panels.FEW_POINTS),
        chart(
            "Tokens per second",
            "Without padding, for the whole run.",
            "sishort",
            Line(mine(_smoothed("run:perfd_tokens:per_second")), "tokens/s", "green"),
            width=6,
        ),
        chart(
            "Step time over time",
            "The axis is logarithmic, since a step that holds a save or a hang is far longer.",
            "s",
            Line(mine(_smoothed("max(perfd_run_step_seconds)")), "step time", "green"),
            width=6,
            from_zero=False,
        ).scale_distribution(ScaleDistributionConfig().type(ScaleDistribution.LOG).log(2)),
    ]


def _basis() -> list[object]:
    device_peak = """
        max by (device, precision, peak_source) (
            perfd_run_info{peak_source!="unknown"}
            * ignoring (device, precision, peak_source, attention, flops_source) group_left ()
            (perfd_local_peak_flops_per_second / (perfd_local_devices > 0)))"""
    unrated = """
        group by (device, precision, peak_source) (
            last_over_time(perfd_run_info{peak_source="unknown", device!="unknown"}[$__range]))"""
    rated = f"({device_peak} or max_over_time({device_peak}[$__range:$__interval]))"
    # Each daemon scales what it heard to the whole run. Its share undoes that, so that attempts on
    # other nodes add up, and only nodes that were never heard are made up for.
    share = """(
        max_over_time(perfd_local_devices[$__range])
        / max_over_time(perfd_run_world_devices[$__range]) > 0)"""
    trained = f"""
        sum(last_over_time(perfd_run_trained_tokens[$__range]) * {share})
        / clamp_max(sum({share}), 1)"""
    # A daemon that restarted has lost the earlier attempts, which Prometheus still has.
    counted = f"sum(increase(perfd_local_tokens_total[$__range])) > ({trained})"
    # With a state loaded, the last attempt's daemons know of all that was kept.
    resumed = f"""({share} and {promql.KNOWS_THE_LIFETIME}
        and last_over_time(perfd_run_restarts[$__range]) > 0)"""
    carried = (
        f"sum(last_over_time(perfd_run_trained_tokens[$__range]) * {resumed}) / sum({resumed})"
    )
    estimated = "last_over_time(perfd_run_trained_estimated[$__range])"
    is_exact = f"max({estimated}) == 0 and count({estimated}) == 1"
    return [
        table(
            "Rated against",
            "The dense peak behind the MFU, and where it comes from. A row for each that was used "
            "in the range.",
            Column("Device", label="device", width=230),
            Column("Precision", label="precision"),
            Column("Source", label="peak_source"),
            Column("Peak per GPU", query=mine(rated), unit="flops", decimals=1, width=140),
            rows=mine(f"{rated} or {unrated}"),
            sort_by="Device",
            width=16,
            height=4,
        ),
        number(
            "Tokens trained",
            "As the daemons in the range last heard. Exact only if one heard all of the run.",
            mine(
                f"""{labelled(f"{trained} and {is_exact}", "total", "exact")}
                or on () {labelled(f"{carried} or {counted} or {trained}", "total", "estimated")}"""
            ),
            "sishort",
            decimals=1,
            legend="{{total}}",
            width=4,
            height=4,
        ),
        number(
            "Time left",
            "Until total_steps, at the live pace with the usual pauses. It needs total_steps.",
            mine("max(perfd_run_eta_seconds)"),
            "s",
            decimals=1,
            width=4,
            height=4,
        ),
    ]


def _ranks() -> list[object]:
    located = f"""
        group by (rank, host, instance, gpu) (
            {_RANKS} * on (uuid) group_left (instance, gpu)
            topk by (uuid) (1, perfd_gpu_up{{uuid!=""}}))"""

    per_flop = "perfd_rank_compute_seconds_per_flop"
    slowness = f"max by (rank) ({per_flop}) / scalar(quantile(0.5, {per_flop}))"

    def reading(title: str, name: str, unit: str, decimals: int = 0) -> Column:
        return Column(
            title, query=mine(_by_rank(f"perfd_gpu_{name}")), unit=unit, decimals=decimals
        )

    def own(title: str, series: str, unit: str, decimals: int = 0) -> Column:
        query = mine(f"max by (rank) (perfd_rank_{series} {_CURRENT})")
        return Column(title, query=query, unit=unit, decimals=decimals)

    def outliers(title: str, description: str, name: str, unit: str, pick: str) -> object:
        """A line for each of many ranks would show nothing. `@ end()` picks once for the range."""
        picked = f"""
            {pick}({_SHOWN_RANKS},
                avg by (uuid) (avg_over_time(perfd_gpu_{name}[$__range] @ end()))
                and on (uuid) last_over_time(perfd_rank_info{{uuid!=""}}[$__range] @ end()))"""
        query = f"""max by (rank) (perfd_gpu_{name} * on (uuid) group_left (rank)
            topk by (uuid) (1, perfd_rank_info and on (uuid) {picked} {_LIVE}))"""
        line = Line(mine(query), "rank {{rank}}")
        panel = chart(title, description, unit, line, width=8, from_zero=False)
        return panel.max_data_points(panels.FEW_POINTS)

    return [
        table(
            "Ranks",
            "The ranks that are heard now, with their first GPU. Time per FLOP is that of the "
            "forward and backward passes, divided by the median rank's. The rank that the others "
            "wait for has the least communication.",
            Column("Rank", label="rank", unit="none", width=70),
            Column("Host", label="host", width=150),
            Column("Node", label="instance", opens="node", width=150),
            Column("GPU", label="gpu", width=60),
            Column("Step", query=mine(f"max by (rank) (perfd_rank_step {_CURRENT})"), width=90),
            Column(
                "Last report",
                query=mine(f"max by (rank) (perfd_rank_last_step_age_seconds {_CURRENT})"),
                unit="s",
                decimals=1,
                width=110,
            ),
            Column("Time per FLOP", query=mine(slowness), unit="percentunit", decimals=0),
            own("Data wait", "data_ratio", "percentunit"),
            Column(
                "Communication",
                query=mine("max by (rank) (run_rank:perfd_communication:ratio)"),
                unit="percentunit",
                decimals=0,
            ),
            own("FLOPs per step", "step_flops", "sishort", 1),
            own("Peak memory", 'memory_bytes{kind="peak"}', "bytes", 1),
            reading("Utilization", "utilization_ratio", "percentunit"),
            reading("Power", "power_watts", "watt"),
            reading("Temperature", "temperature_celsius", "celsius"),
            reading("SM clock", "sm_clock_hertz", "hertz", 2),
            rows=mine(f"{located} or on (rank, host) group by (rank, host) ({_RANKS})"),
            key="rank",
            sort_by="Rank",
            height=10,
        ),
        outliers(
            "SM clock of the slowest GPUs",
            f"The {_SHOWN_RANKS} with the lowest mean clock in the range. All ranks wait for them.",
            "sm_clock_hertz",
            "hertz",
            "bottomk",
        ),
        outliers(
            "Temperature of the hottest GPUs",
            f"The {_SHOWN_RANKS} with the highest mean temperature in the range.",
            "temperature_celsius",
            "celsius",
            "topk",
        ),
        chart(
            "Coverage over time",
            "The share of the run's devices that are heard.",
            "percentunit",
            Line(mine("run:perfd_coverage:ratio"), "coverage", "green"),
            width=8,
        ),
    ]


def build() -> Dashboard:
    run = panels.variable("run", "Run", "label_values(perfd_local_devices, run)")
    parts = [
        spending.split(),
        spending.unused(),
        *_headlines(),
        _findings(),
        spending.time_by_activity(),
        *spending.phases(),
        *_history(),
        *energy.of_the_run(),
        *spending.lifetime(),
        *_basis(),
        *_ranks(),
        *spending.memory_and_stages(),
    ]
    return panels.page("run", "Run", __doc__, [run], parts)
