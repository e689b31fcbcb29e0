"""A table whose columns are labels and instant queries, joined on the labels that they share."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from string import ascii_uppercase

from grafana_foundation_sdk.builders import table as table_builder
from grafana_foundation_sdk.models import common as c
from grafana_foundation_sdk.models import dashboard as d
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from tools.dashboards import panels
from tools.dashboards.words import Words


@dataclass(frozen=True)
class Column:
    title: str
    _: KW_ONLY
    label: str | None = None  # it shows this label,
    query: str | None = None  # or else this query's value
    unit: str | None = None  # a label with a unit is sorted as a number
    decimals: int | None = None
    words: Words | None = None
    colours: panels.Colours | None = None
    is_bar: bool = False
    is_hidden: bool = False  # it is only there to sort by
    opens: str | None = None  # "run" or "node"
    width: int | None = None

    def style(self) -> list[d.DynamicConfigValue]:
        cell: object = {"type": "color-text"} if self.words or self.colours else None
        if self.is_bar:
            cell = {"type": "gauge", "mode": "basic", "valueDisplayMode": "text"}
        style = {
            "unit": self.unit,
            "decimals": self.decimals,
            "mappings": self.words and panels.mappings(self.words),
            "thresholds": self.colours and panels.thresholds(self.colours).build(),
            "min": 0 if self.is_bar else None,
            "max": 1 if self.is_bar and self.unit == "percentunit" else None,
            "fieldMinMax": self.is_bar or None,
            "links": self.opens and [panels.link(self.opens, "__value.raw").build()],
            "custom.cellOptions": cell,
            "custom.align": "left" if self.words else None,
            "custom.width": self.width,
        }
        return [d.DynamicConfigValue(k, v) for k, v in style.items() if v is not None]


def sort_step(field: str, *, descending: bool) -> d.DataTransformerConfig:
    order = {"field": field, "desc": descending}
    return d.DataTransformerConfig("sortBy", options={"sort": [order]})


def to_numbers_step(fields: Sequence[str]) -> d.DataTransformerConfig:
    conversions = [{"targetField": name, "destinationType": "number"} for name in fields]
    return d.DataTransformerConfig("convertFieldType", options={"conversions": conversions})


def table(
    title: str,
    description: str,
    *columns: Column,
    rows: Sequence[str] = (),
    key: str | None = None,
    sort_by: Sequence[str],
    width: int = 24,
    height: int,
) -> table_builder.Panel:
    """`rows` are queries for labels alone. In `sort_by`, a minus before a title puts the top first.

    A table of thousands of rows needs a `key`, a label that is unique. Without one, a single query
    with no answer makes the join quadratic.
    """
    queries = [*rows, *(column.query for column in columns if column.query)]
    # Grafana calls the value just "Value" when there is only one query.
    values = [f"Value #{letter}" for letter in ascii_uppercase[: len(queries)]]
    values = values if len(values) > 1 else ["Value"]
    unused = iter(values[len(rows) :])
    fields = {column.title: column.label or next(unused) for column in columns}

    panel = (
        panels.described(table_builder.Panel(), title, description, width, height)
        .unit("none")
        .no_value(panels.UNKNOWN)
        .thresholds(panels.thresholds(panels.PLAIN))
        .cell_height(c.TableCellHeight.SM)
        .min_width(60)
    )
    for index, query in enumerate(queries):
        panel.with_target(panels.target(query, index).instant().format(PromQueryFormat.TABLE))

    steps = [d.DataTransformerConfig("merge", options={})]
    if key:
        steps = [
            d.DataTransformerConfig("filterFieldsByName", options={"exclude": {"names": ["Time"]}}),
            d.DataTransformerConfig("joinByField", options={"byField": key, "mode": "outer"}),
        ]
    if numbers := [each.label for each in columns if each.label and each.unit]:
        steps.append(to_numbers_step(numbers))
    # Each step sorts by one field, and keeps the order of equal rows.
    steps += [sort_step(fields[t.lstrip("-")], descending=t[0] == "-") for t in reversed(sort_by)]
    shown = {fields[column.title]: column.title for column in columns if not column.is_hidden}
    layout = {
        "excludeByName": {
            name: True for name in ("Time", "__name__", *values) if name not in shown
        },
        "indexByName": {name: index for index, name in enumerate(shown)},
        "renameByName": shown,
    }
    panel.transformations([*steps, d.DataTransformerConfig("organize", options=layout)])
    for column in columns:
        if style := column.style():
            panel.override_by_name(column.title, style)
    return panel
