"""A table whose columns are labels and instant queries, joined on the labels that they share."""

from dataclasses import KW_ONLY, dataclass
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common
from grafana_foundation_sdk.builders import table as table_builder
from grafana_foundation_sdk.models import common as c
from grafana_foundation_sdk.models import dashboard as d
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from tools.dashboards import panels


@dataclass(frozen=True)
class Column:
    title: str
    _: KW_ONLY
    label: str | None = None  # it shows this label,
    query: str | None = None  # or else this query's value
    unit: str | None = None  # a label with a unit is sorted as a number
    decimals: int | None = None
    words: panels.Words | None = None
    colours: panels.Colours | None = None
    is_bar: bool = False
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
            "fieldMinMax": self.is_bar or None,
            "links": self.opens and [panels.link(self.opens, "__value.raw").build()],
            "custom.cellOptions": cell,
            "custom.align": "left" if self.words else None,
            "custom.width": self.width,
        }
        return [d.DynamicConfigValue(k, v) for k, v in style.items() if v is not None]


def table(
    title: str,
    description: str,
    *columns: Column,
    rows: str | None = None,
    key: str | None = None,
    sort_by: str,
    descending: bool = False,
    width: int = 24,
    height: int,
) -> table_builder.Panel:
    """`rows` is a query for labels alone. A table of thousands of rows needs a `key`, a label that
    is unique: without one, a single query with no answer makes the join quadratic.
    """
    queries = [query for query in (rows, *(column.query for column in columns)) if query]
    values = (f"Value #{letter}" for letter in ascii_uppercase[rows is not None :])
    names = {column.label or next(values): column for column in columns}
    # Grafana calls the value just "Value" when there is only one query.
    if rows is None and len(queries) == 1:
        names["Value"] = names.pop("Value #A")

    panel = (
        panels.described(table_builder.Panel(), title, description, width, height)
        .unit("none")
        .no_value(panels.UNKNOWN)
        .thresholds(panels.thresholds(panels.PLAIN))
        .cell_height(c.TableCellHeight.SM)
        .min_width(60)
        .sort_by([common.TableSortByFieldState().display_name(sort_by).desc(descending)])
    )
    for index, query in enumerate(queries):
        panel.with_target(panels.target(query, index).instant().format(PromQueryFormat.TABLE))
    numbers = [each.label for each in columns if each.label and each.unit]
    join: dict[str, object] = {
        "filterFieldsByName": {"exclude": {"names": ["Time"]}},
        "joinByField": {"byField": key, "mode": "outer"},
    }
    steps: dict[str, object] = {
        **(join if key else {"merge": {}}),
        "convertFieldType": {
            "conversions": [{"targetField": name, "destinationType": "number"} for name in numbers]
        },
        "organize": {
            "excludeByName": {n: True for n in ("Time", "Value", "Value #A") if n not in names},
            "indexByName": {name: columns.index(column) for name, column in names.items()},
            "renameByName": {name: column.title for name, column in names.items()},
        },
    }
    if not numbers:
        del steps["convertFieldType"]
    panel.transformations([d.DataTransformerConfig(k, options=v) for k, v in steps.items()])
    for column in columns:
        if style := column.style():
            panel.override_by_name(column.title, style)
    return panel
