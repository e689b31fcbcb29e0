"""The few kinds of panel that the dashboards are made of, so that they look alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, statetimeline
from grafana_foundation_sdk.builders import timeseries as chart_builder
from grafana_foundation_sdk.models import common as c
from grafana_foundation_sdk.models import dashboard as d
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from perfd.accounting._kinds import KINDS
from tools.dashboards.promql import GONE_CODE, VANISHED_CODE, inline
from tools.rules import STATE_CODES

DATASOURCE = c.DataSourceRef(type_val="prometheus", uid="${datasource}")
UNKNOWN = "\N{EN DASH}"
ALL = d.VariableOption(selected=True, text=["All"], value=["$__all"])

Words = Mapping[Any, tuple[str, str]]  # a value's text and colour
Colours = Sequence[tuple[float | None, str]]  # from each threshold upwards

PLAIN: Colours = ((None, "text"),)
RED_IF_ANY: Colours = ((None, "green"), (1, "red"))
MFU_COLOURS: Colours = ((None, "text"), (1.000001, "red"))
_STATE_COLOURS = {
    "failed": "red",
    "silent": "purple",
    "paused": "blue",
    "stalled": "orange",
    "starting": "super-light-blue",
    "running": "green",
}
_GREY = "#8e8e9a"
STATES: Words = {
    **{code: (state, _STATE_COLOURS.get(state, _GREY)) for state, code in STATE_CODES.items()},
    GONE_CODE: ("gone", _GREY),
    VANISHED_CODE: ("vanished", "purple"),
}
GONE = (
    "After its daemons have removed a run, it is shown as gone if it ended well or was cancelled. "
    "Otherwise it is shown as failed or vanished."
)
# On a time axis: a query's cost is their number times that of its series. Over three hours these
# give a step of one minute, and of two for a panel that reads every GPU or many series of a node.
_POINTS, FEW_POINTS = 200, 100
FINDINGS: Words = {
    "none": ("none", "green"),
    **{kind.name: (kind.title, "red" if kind.is_severe else "orange") for kind in KINDS.values()},
}

_Builder = TypeVar("_Builder", bound=Any)


@dataclass(frozen=True)
class Line:
    query: str
    legend: str
    colour: str | None = None
    is_limit: bool = False  # dashed, and not stacked


def target(query: str, number: int = 0, legend: str = "") -> prometheus.Dataquery:
    return (
        prometheus.Dataquery()
        .datasource(DATASOURCE)
        .ref_id(ascii_uppercase[number])
        .expr(inline(query))
        .legend_format(legend)
        .format(PromQueryFormat.TIME_SERIES)
    )


def mappings(words: Words) -> list[d.ValueMapping]:
    results = {
        str(value): d.ValueMappingResult(text=text, color=colour, index=index)
        for index, (value, (text, colour)) in enumerate(words.items())
    }
    return [d.ValueMap(results)] if results else []


def thresholds(colours: Colours) -> dashboard.ThresholdsConfig:
    steps = [d.Threshold(value, colour) for value, colour in colours]
    return dashboard.ThresholdsConfig().mode(d.ThresholdsMode.ABSOLUTE).steps(steps)


def link(to: str, value: str) -> dashboard.DashboardLink:
    """To the Run or the Node dashboard, for the run or the node in Grafana's variable `value`."""
    variable = {"run": "run", "node": "instance"}[to]
    return dashboard.DashboardLink(f"Open this {to}").url(
        f"/d/perfd-{to}?var-{variable}=${{{value}:percentencode}}"
        "&${datasource:queryparam}&${__url_time_range}"
    )


def described(panel: _Builder, title: str, description: str, width: int, height: int) -> _Builder:
    panel.title(title).description(description).datasource(DATASOURCE).span(width).height(height)
    return panel


def _colour(mode: d.FieldColorModeId) -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(mode)


def number(
    title: str,
    description: str,
    query: str,
    unit: str = "none",
    *,
    decimals: int | None = None,
    colours: Colours = PLAIN,
    words: Words | None = None,
    legend: str = "",
    width: int = 3,
    height: int = 3,
) -> stat.Panel:
    """An instant query: the last value of a range would go on showing a run that is gone."""
    panel = (
        described(stat.Panel(), title, description, width, height)
        .with_target(target(query, legend=legend).instant())
        .unit(unit)
        .no_value(UNKNOWN)
        .mappings(mappings(words or {}))
        .thresholds(thresholds(colours))
        .color_scheme(_colour(d.FieldColorModeId.THRESHOLDS))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]).values(False))
        .graph_mode(c.BigValueGraphMode.NONE)
        .text_mode(c.BigValueTextMode.VALUE_AND_NAME if legend else c.BigValueTextMode.VALUE)
        .text(common.VizTextDisplayOptions().value_size(28).title_size(14))
    )
    return panel if decimals is None else panel.decimals(decimals)


def numbers(
    title: str, description: str, query: str, unit: str, *, label: str, colours: Mapping[str, str]
) -> stat.Panel:
    """The parts of a whole across the page, one for each value of `label`."""
    panel = number(title, description, query, unit, decimals=1, legend=f"{{{{{label}}}}}", width=24)
    panel.orientation(c.VizOrientation.VERTICAL).color_mode(c.BigValueColorMode.VALUE).height(4)
    return coloured(panel, colours)


def coloured(panel: _Builder, colours: Mapping[str, str]) -> _Builder:
    """Give the series of these names their colours."""
    for name, colour in colours.items():
        style = d.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})
        panel.override_by_name(name, [style])
    return panel


def source(query: str) -> stat.Panel:
    return number(
        "Data",
        "Whether anything here was invented by `perfd simulate`.",
        query,
        words={0: ("measured", "text"), 1: ("simulated", "purple")},
    )


def _legend(*, shown: bool) -> common.VizLegendOptions:
    options = common.VizLegendOptions().show_legend(shown).display_mode(c.LegendDisplayMode.LIST)
    return options.placement(c.LegendPlacement.BOTTOM)


def chart(
    title: str,
    description: str,
    unit: str,
    *lines: Line,
    width: int = 12,
    height: int = 8,
    stacked: bool = False,
    from_zero: bool = True,
) -> chart_builder.Panel:
    tooltip = common.VizTooltipOptions().mode(c.TooltipDisplayMode.MULTI)
    panel = (
        described(chart_builder.Panel(), title, description, width, height)
        .unit(unit)
        .color_scheme(_colour(d.FieldColorModeId.PALETTE_CLASSIC))
        .legend(_legend(shown=len(lines) > 1 or "{{" in lines[0].legend))
        .tooltip(tooltip.sort(c.SortOrder.DESCENDING))
        .draw_style(c.GraphDrawStyle.LINE)
        .line_width(1 if stacked else 2)
        .fill_opacity(45 if stacked else 0)
        .show_points(c.VisibilityMode.AUTO)
        .span_nulls(False)
        .max_data_points(_POINTS)
    )
    if from_zero:
        panel.min(0)
    if stacked:
        panel.stacking(common.StackingConfig().mode(c.StackingMode.NORMAL).group("A"))
    for index, line in enumerate(lines):
        panel.with_target(target(line.query, index, line.legend).range())
        style: dict[str, object] = {}
        if line.colour:
            style["color"] = {"mode": "fixed", "fixedColor": line.colour}
        if line.is_limit:
            style["custom.lineStyle"] = {"fill": "dash", "dash": [8, 8]}
            style["custom.stacking"] = {"mode": "none", "group": "A"}
            style["custom.fillOpacity"] = 0
        if style:
            values = [d.DynamicConfigValue(key, value) for key, value in style.items()]
            panel.override_by_query(ascii_uppercase[index], values)
    return panel


def timeline(
    title: str, description: str, line: Line, words: Words, *, width: int = 24, height: int
) -> statetimeline.Panel:
    return (
        described(statetimeline.Panel(), title, description, width, height)
        .with_target(target(line.query, legend=line.legend).range())
        .unit("none")
        .mappings(mappings(words))
        # Under the thresholds scheme, this panel would show thresholds in place of the words.
        .color_scheme(_colour(d.FieldColorModeId.FIXED).fixed_color("text"))
        .legend(_legend(shown=True))
        .tooltip(common.VizTooltipOptions().mode(c.TooltipDisplayMode.SINGLE))
        .merge_values(True)
        .show_value(c.VisibilityMode.NEVER)
        .line_width(0)
        .fill_opacity(85)
        .max_data_points(FEW_POINTS)
    )


def variable(name: str, label: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(DATASOURCE)
        .query(query)
        .refresh(d.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(d.VariableSort.NATURAL_ASC)
    )


def page(
    name: str,
    title: str,
    description: str,
    variables: Sequence[dashboard.QueryVariable],
    panels: Sequence[Any],
) -> dashboard.Dashboard:
    """`panels` fill the grid from left to right."""
    others = dashboard.DashboardLink("perfd").type(d.DashboardLinkType.DASHBOARDS).tags(["perfd"])
    board = (
        dashboard.Dashboard(f"perfd: {title}")
        .uid(f"perfd-{name}")
        .description(description)
        .tags(["perfd"])
        .time("now-3h", "now")
        .refresh("1m")
        .tooltip(d.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
    )
    for each in variables:
        board.with_variable(each)
    for panel_id, panel in enumerate(panels, 1):
        board.with_panel(panel.id(panel_id))
    return board
