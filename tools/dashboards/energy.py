"""The Run dashboard's panels on energy."""

from tools.dashboards.panels import Line, chart, number

_NEEDS = "This needs each rank to report to the daemon on its own node."


def of_the_run() -> list[object]:
    # Tokens over joules, for all daemons together: a mean of their ratios would be too high.
    joules = "increase(perfd_local_energy_joules_total[$__range])"
    per_joule = "last_over_time(perfd_run_tokens_per_joule[$__range])"
    return [
        number(
            "Energy in this range",
            f"The run's share of the energy that its GPUs used. {_NEEDS}",
            f"sum({joules}) / 3600",
            "watth",
            decimals=1,
            width=4,
            height=5,
        ),
        number(
            "Tokens per joule",
            f"The run's tokens per joule of GPU energy, since its first report. {_NEEDS}",
            f"sum({per_joule} * {joules}) / (sum({joules} and {per_joule}) > 0)",
            "short",
            decimals=1,
            width=5,
            height=5,
        ),
        chart(
            "Power",
            f"The run's share of the power that its GPUs draw. {_NEEDS}",
            "watt",
            Line(
                "sum(rate(perfd_local_energy_joules_total[$__rate_interval]))",
                "power",
                "orange",
            ),
            width=15,
            height=5,
        ),
    ]
