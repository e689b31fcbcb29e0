"""The Run dashboard's panels on energy."""

from tools.dashboards.panels import Line, chart, number

_NEEDS = "It needs the ranks to report to a daemon on their own node."


def of_the_run() -> list[object]:
    # Tokens over joules, for all daemons together: a mean of their ratios would be too high.
    joules = "increase(perfd_local_energy_joules_total[$__range])"
    per_joule = "last_over_time(perfd_run_tokens_per_joule[$__range])"
    return [
        number(
            "Energy in this range",
            f"Its share of its GPUs' energy. {_NEEDS}",
            f"sum({joules}) / 3600",
            "watth",
            decimals=1,
            width=4,
            height=5,
        ),
        number(
            "Tokens per joule",
            f"Of its GPUs, since its first report. {_NEEDS}",
            f"sum({per_joule} * {joules}) / (sum({joules} and {per_joule}) > 0)",
            "short",
            decimals=1,
            width=5,
            height=5,
        ),
        chart(
            "Power",
            f"Its share of its GPUs' draw. {_NEEDS}",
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
