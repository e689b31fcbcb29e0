"""The Run dashboard's figures for the whole life of the run, and the peak behind its MFU."""

from tools.dashboards.panels import number, numbers
from tools.dashboards.spending import ACTIVITY_COLOURS
from tools.dashboards.tables import Column, table


def _last(series: str) -> str:
    return f"last_over_time({series}[$__range])"


def _figure(title: str, description: str, query: str, unit: str, decimals: int = 1) -> object:
    return number(title, description, query, unit, decimals=decimals, width=4, height=4)


def _progress() -> list[object]:
    trained, estimated = _last("run:perfd_trained:tokens"), _last("perfd_run_trained_estimated")
    # Without a loaded state, the daemons may not know the earlier attempts. Prometheus does.
    counted = f"""sum by (run) (increase(perfd_local_tokens_total[$__range])) > 1.05 * {trained}
        and {_last("run:perfd_trained_resumed:bool")} == 0"""
    mean = _last("run:perfd_mean_tokens:per_second")
    return [
        _figure(
            "Tokens trained",
            "The number of tokens that the whole run has trained on.",
            f"{counted} or {trained}",
            "sishort",
        ),
        number(
            "Token count is",
            "Whether 'Tokens trained' is exact. It is exact only if one daemon has received the "
            "reports of the whole run.",
            f"clamp_max(max({estimated}) + count({estimated}) - 1, 1)",
            words={0: ("exact", "text"), 1: ("an estimate", "text")},
            width=4,
            height=4,
        ),
        _figure(
            "Time left",
            "The time until the run reaches total_steps, at its current speed and with its usual "
            "pauses. The trainer must set total_steps.",
            "max(perfd_run_eta_seconds)",
            "s",
        ),
        _figure(
            "Mean tokens/s",
            "The mean tokens/s since warm-up. The time includes pauses and stalls.",
            mean,
            "sishort",
        ),
        _figure(
            "Without checkpoints",
            "The mean tokens/s, if checkpoints had taken no time.",
            _last("run:perfd_mean_tokens_without_checkpoints:per_second"),
            "sishort",
        ),
        _figure(
            "Tokens per day",
            "The tokens that the run trains on in one day, at its mean tokens/s.",
            f"86400 * {mean}",
            "sishort",
        ),
    ]


def _lifetime() -> list[object]:
    goodput = f"{_last('run:perfd_last_goodput:ratio')} >= 0"
    seconds = f"{_last('run_activity:perfd_lifetime:seconds')} and on (run) {goodput}"
    return [
        _figure(
            "Goodput",
            "The share of time spent on steps whose work was kept, since the run first started. "
            "To count across a restart, the trainer must save state_dict() in its checkpoints.",
            goodput,
            "percentunit",
        ),
        _figure(
            "Restarts",
            "The number of restarts that perfd knows of. There may have been more.",
            f"max({_last('perfd_run_restarts')})",
            "none",
            0,
        ),
        _figure(
            "Steps redone",
            "The steps that the run repeated after it went back to a checkpoint. If the daemons "
            "disagree, this is the highest count.",
            f"max({_last('perfd_run_redone_steps')})",
            "none",
            0,
        ),
        _peaks(),
        numbers(
            "Time since the first start",
            "The run's time by activity, across all restarts. Restart is the time from saving a "
            "checkpoint to starting the process that loaded it. So it includes the lost steps and "
            "the downtime.",
            f"sort_desc({seconds})",
            "s",
            label="activity",
            colours=ACTIVITY_COLOURS,
        ),
    ]


def _peaks() -> object:
    by = "by (device, precision, peak_source)"
    known = f"max {by} (max_over_time(run_device:perfd_peak:flops[$__range]))"
    unknown = _last('perfd_run_info{peak_source="unknown", device!="unknown"}')
    return table(
        "Peak behind the MFU",
        "The dense peak FLOP/s that perfd uses for MFU, and where that peak comes from. There is "
        "a row for each peak that was used in this time range.",
        Column("Device", label="device", width=260),
        Column("Precision", label="precision"),
        Column("Source", label="peak_source"),
        Column("Peak per GPU", query=known, unit="flops", decimals=1, width=140),
        rows=[f"{known} or group {by} ({unknown})"],
        sort_by=("Device",),
        width=12,
        height=4,
    )


def build() -> list[object]:
    return [*_progress(), *_lifetime()]
