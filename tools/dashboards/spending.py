"""The Run dashboard's panels on where the peak and the time go."""

from tools.dashboards.panels import FEW_POINTS, Line, chart, coloured, number, numbers
from tools.dashboards.promql import KNOWS_THE_LIFETIME, OF_THE_LAST_ATTEMPT
from tools.dashboards.promql import of_one_run as mine

_PAUSES = "eval|checkpoint|other"
_COLOURS = {
    **dict.fromkeys(("model", "step"), "green"),
    "padding": "yellow",
    "recompute": "super-light-green",
    "data": "orange",
    "eval": "purple",
    "checkpoint": "blue",
    "other": "super-light-purple",
    **dict.fromkeys(("stalled", "restart"), "red"),
    "startup": "super-light-blue",
    "unused": "#8e8e9a",
}
_PHASE_COLOURS = {
    "data": "orange",
    "forward": "light-green",
    "backward": "dark-green",
    "optimizer": "yellow",
    "communication": "blue",
    "waiting": "super-light-blue",
    "gc": "red",
    "compile": "purple",
    **dict.fromkeys(("kernels", "rest"), "#8e8e9a"),
}


def _last(series: str) -> str:
    return f"last_over_time(perfd_run_{series}[$__range])"


def _best_informed(series: str, label: str, daemons: str = OF_THE_LAST_ATTEMPT) -> str:
    """Of these daemons, the one that knows of the most pauses."""
    pauses = _last(f'{series}{{{label}=~"{_PAUSES}"}}')
    return f"topk(1, sum by (instance) ({pauses} and on (instance) {daemons}))"


def _as_last_heard(series: str) -> str:
    daemon = _best_informed("lifetime_seconds", "activity", KNOWS_THE_LIFETIME)
    return f"{_last(series)} and on (instance) {daemon}"


def _last_of_one_daemon(series: str) -> str:
    return f"{_last(series)} and on (instance) {_best_informed('peak_share_ratio', 'use')}"


def _live_or_last(rule: str, series: str, label: str) -> str:
    """Return the shares of a live run from its rule, or else the last ones of one daemon."""
    ended = f"max by ({label}) ({_last_of_one_daemon(series)})"
    return mine(
        f"""sort_desc(max by ({label}) ({rule})
        or on () ({ended} unless on () run:perfd_coverage:ratio > 0))"""
    )


def split() -> object:
    return numbers(
        "Where the peak goes",
        "The peak since this attempt's warm-up, by use. Model is its MFU. Unused is the rest, "
        "which the next panel explains. A run that has ended shows one daemon's.",
        _live_or_last("run_use:perfd_peak_share:ratio", "peak_share_ratio", "use"),
        "percentunit",
        label="use",
        colours=_COLOURS,
    )


def unused() -> object:
    return numbers(
        "Why the peak is unused",
        "The unused share of the peak, by cause. Kernels is forward and backward time beyond what "
        "the FLOPs need at the peak. Communication is the transfer, and waiting is the wait for "
        "slower ranks. This is empty if the run does not time its phases.",
        _live_or_last("run_cause:perfd_unused:ratio", "unused_ratio", "cause"),
        "percentunit",
        label="cause",
        colours=_PHASE_COLOURS,
    )


def phases() -> list[object]:
    by_phase = "sum by (phase) (rate(perfd_local_phase_seconds_total[$__rate_interval]))"
    shares = Line(mine(f"{by_phase} / on () group_left () (sum({by_phase}) > 0)"), "{{phase}}")
    over_time = chart(
        "Step time by phase",
        "Each moment of a step belongs to one phase. Communication is only the time for which "
        "compute waited on a collective or a peer.",
        "percentunit",
        shares,
        stacked=True,
        width=18,
        height=7,
    )
    return [
        coloured(over_time, _PHASE_COLOURS).max(1).max_data_points(FEW_POINTS),
        number(
            "MFU of updates",
            "The MFU since warm-up, without pauses and named phases such as generation. This is "
            "empty if the run has no named phase.",
            mine(f"avg({_last_of_one_daemon('update_mfu_ratio')})"),
            "percentunit",
            decimals=1,
            height=7,
        ),
        number(
            "Ranks compared",
            "The ranks whose speed perfd can compare. At 0, the lack of a finding does not mean "
            "that all ranks are well. The daemon's page says why.",
            mine(
                """count(count by (rank) (perfd_rank_compute_seconds_per_flop)) > 1
                or sum(perfd_local_compared_ranks and perfd_run_world_devices > 1)"""
            ),
            decimals=0,
            colours=((None, "orange"), (2, "text")),
            height=7,
        ),
    ]


def _by_daemon(activities: str) -> str:
    some = f'perfd_local_device_seconds_total{{activity=~"{activities}"}}'
    return f"""(
        rate({some}[$__rate_interval]) / ignoring (activity) group_left ()
        (rate(perfd_local_all_device_seconds_total[$__rate_interval]) > 0))"""


def time_by_activity() -> object:
    # As in the rule for the split: one node's pause holds up all, and is no stall on the others.
    joins = {"data": "avg", "eval": "max", "checkpoint": "max", "other": "max", "stalled": "min"}
    joins["startup"] = "avg"
    alike = {join: "|".join(n for n in joins if joins[n] == join) for join in joins.values()}
    rest = " or ".join(f"{join} by (activity) ({_by_daemon(some)})" for join, some in alike.items())
    queries = {
        "step": f"clamp_min(1 - sum({rest}), 0)",
        **{name: f"{join}({_by_daemon(name)})" for name, join in joins.items()},
    }
    return (
        chart(
            "Time by activity",
            "What the run's devices were doing. Waits for data are timed on the host.",
            "percentunit",
            *(Line(mine(query), name, _COLOURS[name]) for name, query in queries.items()),
            stacked=True,
            width=15,
            height=7,
        )
        .max(1)
        .max_data_points(FEW_POINTS)
    )


def lifetime() -> list[object]:
    def figure(title: str, description: str, query: str, unit: str, decimals: int = 1) -> object:
        return number(title, description, mine(query), unit, decimals=decimals, width=4)

    def since_warmup(series: str) -> str:
        return f"max({_last_of_one_daemon(series)}) or avg({_last(series)})"

    return [
        figure(
            "Goodput",
            "Step time whose work was kept, over the time since the run first started. After a "
            "restart it needs state_dict() in the checkpoint.",
            f"max({_as_last_heard('goodput_ratio')})",
            "percentunit",
        ),
        figure("Restarts", "At least this many.", f"max({_last('restarts')})", "none", 0),
        figure(
            "Steps redone",
            "The most that any one daemon has seen the run go back by.",
            f"max({_last('redone_steps')})",
            "none",
            0,
        ),
        figure(
            "Mean tokens/s",
            "Since warm-up, with pauses and stalls.",
            since_warmup("overall_tokens_per_second"),
            "sishort",
        ),
        figure(
            "Without checkpoints",
            "Mean tokens/s, had checkpoints taken no time.",
            since_warmup("overall_tokens_per_second_without_checkpoints"),
            "sishort",
        ),
        figure("Tokens per day", "At the mean rate.", since_warmup("tokens_per_day"), "sishort"),
        numbers(
            "Time since the first start",
            "Across restarts. Restart is the time from a checkpoint to the process that loaded "
            "it: lost steps and downtime.",
            mine(f"sort_desc(max by (activity) ({_as_last_heard('lifetime_seconds')}))"),
            "s",
            label="activity",
            colours=_COLOURS,
        ),
    ]


def memory_and_stages() -> list[object]:
    def stages(title: str, description: str, query: str, unit: str) -> object:
        return chart(title, description, unit, Line(mine(query), "{{stage}}"), width=6)

    return [
        chart(
            "Memory of the fullest rank",
            "The process's resident size, and what its accelerator's allocator has allocated, has "
            "reserved, and had allocated at its peak.",
            "bytes",
            Line(mine("max by (kind) (perfd_rank_memory_bytes)"), "{{kind}}"),
        ).max_data_points(FEW_POINTS),
        stages(
            "Preparation: items per second",
            "Of each stage that is passed to progress(), on its slowest rank.",
            "min by (stage) (perfd_stage_items_per_second)",
            "sishort",
        ),
        stages(
            "Preparation: progress",
            "Of each stage that has a total, on the rank that is furthest behind.",
            "min by (stage) (perfd_stage_progress_ratio)",
            "percentunit",
        ),
    ]
