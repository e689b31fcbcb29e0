"""The dashboards as files: current, clean under dashboard-linter's rules, and well typed."""

import json
import re
import sys
from collections import Counter

import promql_parser
import pytest

from perfd.metrics.catalog import GROUPS
from tests.support.dashboards import BOARDS, FOLDER, WEB, interpolate, node
from tests.support.processes import ROOT, contents, run

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
EXPORTED = {group.prefix + metric.name for group in GROUPS for metric in group.metrics} | {"up"}
STAND_INS = {"__rate_interval": "8869s", "__interval": "7s", "__range": "9h"}
PANEL_TYPES = {
    "stat": "stat/panelcfg/x/StatPanelCfg",
    "table": "table/panelcfg/x/TablePanelCfg",
    "timeseries": "timeseries/panelcfg/x/TimeSeriesPanelCfg",
    "state-timeline": "statetimeline/panelcfg/x/StateTimelinePanelCfg",
}

each_board = pytest.mark.parametrize("board", BOARDS.values(), ids=BOARDS)


def styles(panel):
    """Every (setting, value) of a panel's fields, from its defaults and its overrides."""
    config = panel["fieldConfig"]
    overridden = [p for override in config.get("overrides", []) for p in override["properties"]]
    return [*config["defaults"].items(), *((p["id"], p["value"]) for p in overridden)]


def selectors(expression, parents=()):
    """Every series selector in a syntax tree, with the nodes above it, nearest first."""
    if isinstance(expression, promql_parser.VectorSelector):
        yield expression, parents
    for name in ("expr", "lhs", "rhs", "param", "args", "vector_selector"):
        child = getattr(expression, name, None)
        for each in child if isinstance(child, list) else filter(None, [child]):
            yield from selectors(each, (expression, *parents))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Grafana's SDK needs Python 3.11")
def test_the_committed_files_are_current(tmp_path):
    result = run([sys.executable, "-m", "tools.dashboards", tmp_path], cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert contents(tmp_path) == contents(FOLDER), "run `make dashboards`"


@each_board
def test_everything_uses_the_one_data_source_variable(board):
    source, *others = board["templating"]["list"]
    assert (source["type"], source["name"], source["label"], source["query"]) == (
        *("datasource", "datasource", "Data source", "prometheus"),
    )
    targets = [target for panel in board["panels"] for target in panel["targets"]]
    assert all(each["datasource"] == DATASOURCE for each in (*others, *board["panels"], *targets))
    assert all(variable["refresh"] == 2 for variable in others)  # on a new time range


@each_board
def test_each_panel_has_a_title_a_description_a_unit_and_a_place_of_its_own(board):
    cells = Counter()
    for panel in board["panels"]:
        assert all((panel["title"], panel["description"], panel["fieldConfig"]["defaults"]["unit"]))
        x, y, w, h = (panel["gridPos"][key] for key in "xywh")
        cells.update((x + i, y + j) for i in range(w) for j in range(h))
    rows = 1 + max(y for _, y in cells)
    assert cells == Counter((x, y) for x in range(24) for y in range(rows))
    for key in ("id", "title"):
        assert len({panel[key] for panel in board["panels"]}) == len(board["panels"])


def test_each_unit_is_one_that_grafana_knows():
    units = "Object.keys(require('@grafana/data').getValueFormatterIndex())"
    script = f"require('./frames'); JSON.stringify({units})"
    panels = [panel for board in BOARDS.values() for panel in board["panels"]]
    used = {value for panel in panels for key, value in styles(panel) if key == "unit"}
    assert used <= set(json.loads(node("-p", script)))


@each_board
def test_queries_use_exported_series_and_counters_only_under_rate_or_increase(board):
    variables = {each["name"]: "x" for each in board["templating"]["list"]}
    for target in (target for panel in board["panels"] for target in panel["targets"]):
        tree = promql_parser.parse(interpolate(target["expr"], {**STAND_INS, **variables}))
        found = list(selectors(tree))
        assert found
        for selector, parents in found:
            assert selector.name in EXPORTED  # and so is no recording rule
            is_ranged = parents and isinstance(parents[0], promql_parser.MatrixSelector)
            function = parents[1].func.name if is_ranged else None
            # ECC errors matter until the reset that clears their count.
            is_counter = selector.name.endswith("_total") and "_ecc_" not in selector.name
            assert (function in ("rate", "increase")) == is_counter
            if function == "rate":  # the rules compare ranks over ten minutes, in any range
                is_the_rules = selector.name == "perfd_rank_phase_seconds_total"
                assert parents[0].range.total_seconds() == (600 if is_the_rules else 8869)


def test_the_run_dashboard_asks_only_about_its_run():
    for target in (target for panel in BOARDS["run"]["panels"] for target in panel["targets"]):
        tree = promql_parser.parse(interpolate(target["expr"], {**STAND_INS, "run": "x"}))
        for selector, _ in selectors(tree):
            narrowed = any(matcher.name == "run" for matcher in selector.matchers.matchers)
            assert narrowed or selector.name.startswith("perfd_gpu_")


def test_links_lead_to_dashboards_and_variables_that_exist():
    variables = {b["uid"]: {v["name"] for v in b["templating"]["list"]} for b in BOARDS.values()}
    routes = set()
    for board in BOARDS.values():
        (menu,) = board["links"]
        assert (menu["type"], menu["tags"], menu["keepTime"]) == ("dashboards", board["tags"], True)
        links = [v for panel in board["panels"] for key, v in styles(panel) if key == "links"]
        for (link,) in links:
            uid, variable = re.match(
                r"/d/([\w-]+)\?var-(\w+)=\$\{\S+:percentencode\}&", link["url"]
            ).groups()
            assert variable in variables[uid]
            routes.add((board["uid"][6:], uid[6:]))
    assert routes == {("fleet", "run"), ("fleet", "node"), ("run", "node"), ("node", "run")}


def type_checks(board):
    """TypeScript that compiles only if each part of the board has its type in @grafana/schema."""

    def typed(value, kind):
        return f"check<{kind}>({json.dumps(value)});"

    yield typed({**board, "panels": []}, "schema.Dashboard")
    for panel in board["panels"]:
        module = panel["type"].replace("-", "")
        custom = "{}" if module == "stat" else f"{module}.FieldConfig"
        yield typed(panel, "schema.Panel")
        yield typed(panel["options"], f"{module}.Options")
        for key, value in styles(panel):
            if key.startswith("custom"):
                setting = value if key == "custom" else {key.removeprefix("custom."): value}
                yield typed(setting, custom)
            elif key != "fieldMinMax":  # a standard option that only @grafana/data declares
                yield typed({key: value}, "schema.FieldConfig")


def compile_checks(lines, folder):
    imports = [
        f"import * as {name.replace('-', '')} from "
        f"'@grafana/schema/dist/esm/raw/composable/{path}_types.gen';"
        for name, path in PANEL_TYPES.items()
    ]
    (folder / "node_modules").symlink_to(WEB / "node_modules")
    prelude = [(WEB / "check.ts").read_text(), *imports]
    (folder / "checks.ts").write_text("\n".join([*prelude, *lines]))
    flags = ["--noEmit", "--strict", "--skipLibCheck", "--module", "preserve"]
    node("node_modules/typescript/bin/tsc", *flags, folder / "checks.ts")


def test_they_type_check_against_grafanas_schema(tmp_path):
    wrong = [
        'check<stat.Options>({"colorMode": "valeu"});',
        'check<schema.Panel>({"type": "stat", "titel": ""});',
        'check<timeseries.FieldConfig>({"stacking": {"mode": "up"}});',
    ]
    lines = [line for board in BOARDS.values() for line in type_checks(board)]
    compile_checks([*lines, *(f"// @ts-expect-error\n{line}" for line in wrong)], tmp_path)
