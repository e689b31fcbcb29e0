"""Lays runs over each other by their training step, so that they need not run at the same time."""

from grafana_foundation_sdk.builders import common, trend
from grafana_foundation_sdk.models import common as c
from grafana_foundation_sdk.models import dashboard as d
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from tools.dashboards import panels
from tools.dashboards.owners import LARGEST
from tools.dashboards.tables import sort_step, to_numbers_step

WHICH = "The panel shows the ten largest of the runs that you choose in 'Runs to compare'."
_STEP = "step\\run"  # Grafana's name for the first column of the matrix


def _trend(title: str, description: str, unit: str, value: str) -> trend.Panel:
    # count_values turns the step into a label. A step that was done twice gets the mean.
    steps = """count_values by (run) ("step", max by (run) (perfd_run_step{run=~"$runs"} > 0))"""
    points = f"avg_over_time(({steps} * on (run) group_left () {value})[$__range:$__interval])"
    query = f"{points} and on (run) {LARGEST}"
    matrix = {"columnField": "run", "rowField": "step", "valueField": "Value", "emptyValue": "null"}
    legend = common.VizLegendOptions().show_legend(True).display_mode(c.LegendDisplayMode.LIST)
    return (
        panels.described(trend.Panel(), title, f"{description} {WHICH}", 12, 9)
        .with_target(panels.target(query).instant().format(PromQueryFormat.TABLE))
        .transformations(
            [
                d.DataTransformerConfig("groupingToMatrix", options=matrix),
                to_numbers_step([_STEP]),
                sort_step(_STEP, descending=False),
            ]
        )
        .x_field(_STEP)
        .unit(unit)
        .override_by_name(_STEP, [d.DynamicConfigValue("unit", "none")])
        .color_scheme(panels.colour_scheme(d.FieldColorModeId.PALETTE_CLASSIC))
        .legend(legend.placement(c.LegendPlacement.BOTTOM))
        .draw_style(c.GraphDrawStyle.LINE)
        .line_width(2)
        .span_nulls(True)
        .min(0)
        .interval("1m")
        .max_data_points(panels.FEW_POINTS)
    )


def by_step() -> list[object]:
    return [
        _trend(
            "MFU by training step",
            "The MFU at each training step. Values above 100% are left out.",
            "percentunit",
            "(run:perfd_mfu:ratio <= 1)",
        ),
        _trend(
            "Tokens/s per GPU by training step",
            "The throughput of one GPU at each training step. Padding is not counted.",
            "sishort",
            "(run:perfd_tokens:per_second / run:perfd_world:devices)",
        ),
    ]
