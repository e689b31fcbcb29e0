"""The few kinds of panel that the dashboards are made of, so that they look alike."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, statetimeline
from grafana_foundation_sdk.builders import timeseries as chart_builder
from grafana_foundation_sdk.models import common as c
from grafana_foundation_sdk.models import dashboard as d
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from tools.dashboards.words import ANY_OTHER, Words

DATASOURCE = c.DataSourceRef(type_val="prometheus", uid="${datasource}")
UNKNOWN = "\N{EN DASH}"
ALL = d.VariableOption(selected=True, text=["All"], value=["$__all"])

Colours = Sequence[tuple[float | None, str]]  # from each threshold upwards

PLAIN: Colours = ((None, "text"),)
RED_IF_ANY: Colours = ((None, "green"), (1, "red"))
MFU_COLOURS: Colours = ((None, "text"), (1.000001, "red"))
# On a time axis: a query's cost is their number times that of its series. Over three hours these
# give a step of one minute, and of two for a panel that reads every GPU or many series of a node.
_POINTS, FEW_POINTS = 200, 100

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
        .expr(query)
        .legend_format(legend)
        .format(PromQueryFormat.TIME_SERIES)
    )


def mappings(words: Words) -> list[d.ValueMapping]:
    results = {
        str(value): d.ValueMappingResult(text=text, color=colour, index=index)
        for index, (value, (text, colour)) in enumerate(words.items())
    }
    other = results.pop(ANY_OTHER, None)
    others = [d.RegexMap(d.DashboardRegexMapOptions("/.+/", other))] if other else []
    return [d.ValueMap(results), *others] if results else []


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


def colour_scheme(mode: d.FieldColorModeId) -> dashboard.FieldColor:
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
        .color_scheme(colour_scheme(d.FieldColorModeId.THRESHOLDS))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]).values(False))
        .graph_mode(c.BigValueGraphMode.NONE)
        .text_mode(c.BigValueTextMode.VALUE_AND_NAME if legend else c.BigValueTextMode.VALUE)
        .text(common.VizTextDisplayOptions().value_size(26).title_size(14))
    )
    return panel if decimals is None else panel.decimals(decimals)


def name_only(panel: stat.Panel) -> stat.Panel:
    """Show the legend of a number, in place of its value."""
    return panel.text_mode(c.BigValueTextMode.NAME).text(
        common.VizTextDisplayOptions().value_size(18)
    )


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
        "Real or simulated",
        "Whether anything here was invented by `perfd simulate`.",
        query,
        words={0: ("real", "text"), 1: ("simulated", "purple")},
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
        .color_scheme(colour_scheme(d.FieldColorModeId.PALETTE_CLASSIC))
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
        .color_scheme(colour_scheme(d.FieldColorModeId.FIXED).fixed_color("text"))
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


def choices(name: str, label: str, query: str) -> dashboard.QueryVariable:
    """Return a variable with several values, for `=~"$name"`. Grafana does not escape a quote."""
    picker = variable(name, label, query).regex('/^[^"]*$/').multi(True)
    picker.description("A value with a double quote is not listed, but All includes it.")
    return picker.include_all(True).all_value(".*").current(ALL)


def page(
    name: str,
    title: str,
    description: str,
    variables: Sequence[Any],
    panels: Sequence[Any],
    rows: Mapping[str, Sequence[Any]] | None = None,
) -> dashboard.Dashboard:
    """`panels` fill the grid from left to right. Below them come `rows`, which are collapsed."""
    others = dashboard.DashboardLink("perfd").type(d.DashboardLinkType.DASHBOARDS).tags(["perfd"])
    # Without a current value, Grafana would take the first data source and not the default one.
    default = d.VariableOption(text="default", value="default")
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    board = (
        dashboard.Dashboard(f"perfd: {title}")
        .uid(f"perfd-{name}")
        .description(description)
        .tags(["perfd"])
        .time("now-3h", "now")
        .refresh("1m")
        .tooltip(d.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(source.current(default))
    )
    for each in variables:
        board.with_variable(each)
    ids = itertools.count(1)
    for panel in panels:
        board.with_panel(panel if panel.build().id_val else panel.id(next(ids)))
    for row_title, inside in (rows or {}).items():
        row = dashboard.Row(row_title).id(next(ids)).collapsed(True)
        for panel in inside:
            row.with_panel(panel.id(next(ids)))
        board.with_row(row)
    return board
