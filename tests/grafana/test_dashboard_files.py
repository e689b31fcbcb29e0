"""The dashboards as files: current, clean under dashboard-linter's rules, and well typed.

dashboard-linter itself does not run. These tests repeat its rules on data sources, titles,
descriptions, units, $__rate_interval and counters.
"""

import json
import re
import sys
from collections import Counter

import promql_parser
import pytest

from perfd.metrics.catalog import GROUPS
from tests.support.dashboards import (
    BOARDS,
    DEFAULTS,
    FOLDERS,
    SETS,
    WEB,
    interpolate,
    node,
    panels_of,
    targets_of,
)
from tests.support.processes import ROOT, contents, run
from tests.support.prometheus import RULES
from tests.support.rule_cases import ALERTS

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
EXPORTED = {group.prefix + metric.name for group in GROUPS for metric in group.metrics} | {"up"}
STAND_INS = {"__rate_interval": "8869s", "__interval": "7s", "__range": "9h", **DEFAULTS}
STAND_INS |= {"run": "x", "instance": "x"}
RECORDED = set(re.findall(r"- record: (\S+)", RULES.read_text()))
PANEL_TYPES = {
    "stat": "stat/panelcfg/x/StatPanelCfg",
    "table": "table/panelcfg/x/TablePanelCfg",
    "timeseries": "timeseries/panelcfg/x/TimeSeriesPanelCfg",
    "state-timeline": "statetimeline/panelcfg/x/StateTimelinePanelCfg",
    "trend": "trend/panelcfg/x/TrendPanelCfg",
    "text": "text/panelcfg/x/TextPanelCfg",
}

each_board = pytest.mark.parametrize("board", BOARDS.values(), ids=BOARDS)
each_set = pytest.mark.parametrize("of", SETS)


def trees(board):
    return [promql_parser.parse(interpolate(t["expr"], STAND_INS)) for t in targets_of(board)]


def styles(panel):
    """Every (setting, value) of a panel's fields, from its defaults and its overrides."""
    config = panel.get("fieldConfig", {"defaults": {}})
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
    for folder in FOLDERS.values():
        assert contents(tmp_path / folder.name) == contents(folder), "run `make dashboards`"


def test_the_two_sets_differ_only_in_their_queries():
    def without_queries(fields):
        return {key: value for key, value in fields.items() if key not in ("expr", "query")}

    plain, rules = (json.loads(json.dumps(s), object_hook=without_queries) for s in SETS.values())
    assert plain == rules


def test_queries_are_short_with_the_rules_and_fit_victoriametrics_without_them():
    def longest(of):
        values = {**STAND_INS, "run": "x" * 32}
        queries = [t["expr"] for board in SETS[of].values() for t in targets_of(board)]
        return max(len(text) for query in queries for text in (query, interpolate(query, values)))

    assert longest("rules") <= 600
    assert longest("plain") < 16384  # its -search.maxQueryLen


def test_runs_first_screen_is_short_and_has_one_mfu():
    top = [panel for panel in BOARDS["run"]["panels"] if panel["type"] != "row"]
    rows = [panel for panel in BOARDS["run"]["panels"] if panel["type"] == "row"]
    assert max(panel["gridPos"]["y"] + panel["gridPos"]["h"] for panel in top) <= 25
    assert sum("MFU" in panel["title"] and panel["type"] == "stat" for panel in top) == 1
    assert {row["collapsed"] for row in rows} == {True}


def test_each_alert_links_to_its_own_runbook_panel_and_to_a_dashboard():
    titles = {panel["id"]: panel["title"] for panel in BOARDS["runbook"]["panels"]}
    for name, alert in ALERTS.items():
        links = alert["annotations"]
        panel_id = re.fullmatch(r".*/d/perfd-runbook\?viewPanel=(\d+)", links["runbook_url"])[1]
        assert titles[int(panel_id)].startswith(f"{name}:")
        board, variable = re.search(r"/d/perfd-(\w+)\?var-(\w+)=", links["dashboard_url"]).groups()
        assert variable in [each["name"] for each in BOARDS[board]["templating"]["list"]]


@each_board
def test_everything_uses_the_one_data_source_variable(board):
    source, *others = board["templating"]["list"]
    assert (source["type"], source["name"], source["label"], source["query"]) == (
        *("datasource", "datasource", "Data source", "prometheus"),
    )
    assert source["current"]["value"] == "default"
    queried = [each for each in others if each["type"] == "query"]
    panels = [panel for panel in panels_of(board) if panel["type"] != "text"]
    assert all(each["datasource"] == DATASOURCE for each in (*queried, *panels, *targets_of(board)))
    assert all(variable["refresh"] == 2 for variable in queried)  # on a new time range


@each_board
def test_each_panel_has_a_title_a_description_a_unit_and_a_place_of_its_own(board):
    for panel in (each for each in panels_of(board) if each["type"] != "text"):
        assert all((panel["title"], panel["description"], panel["fieldConfig"]["defaults"]["unit"]))
    top = [panel for panel in board["panels"] if panel["type"] not in ("row", "text")]
    for section in (top, *(panel["panels"] for panel in board["panels"] if "panels" in panel)):
        cells = Counter()
        for panel in section:
            x, y, w, h = (panel["gridPos"][key] for key in "xywh")
            cells.update((x + i, y + j) for i in range(w) for j in range(h))
        rows = {y for _, y in cells}
        assert cells == Counter((x, y) for x in range(24) for y in rows)
    every = [*panels_of(board), *(panel for panel in board["panels"] if "panels" in panel)]
    assert len({panel["id"] for panel in every}) == len(every)
    assert len({panel["title"] for panel in panels_of(board)}) == len(panels_of(board))


def test_each_unit_is_one_that_grafana_knows():
    units = "Object.keys(require('@grafana/data').getValueFormatterIndex())"
    script = f"require('./frames'); JSON.stringify({units})"
    panels = [panel for board in BOARDS.values() for panel in panels_of(board)]
    used = {value for panel in panels for key, value in styles(panel) if key == "unit"}
    assert used <= set(json.loads(node("-p", script)))


@each_set
def test_queries_use_series_that_exist_and_counters_only_under_rate_or_increase(of):
    for tree in (tree for board in SETS[of].values() for tree in trees(board)):
        found = list(selectors(tree))
        assert found
        for selector, parents in found:
            assert selector.name in (EXPORTED | RECORDED if of == "rules" else EXPORTED)
            is_ranged = parents and isinstance(parents[0], promql_parser.MatrixSelector)
            function = parents[1].func.name if is_ranged else None
            # ECC errors matter until the reset that clears their count.
            is_counter = selector.name.endswith("_total") and "_ecc_" not in selector.name
            assert (function in ("rate", "increase")) == is_counter
            if function == "rate":  # the rules compare ranks over ten minutes, in any range
                is_the_rules = selector.name == "perfd_rank_phase_seconds_total"
                assert parents[0].range.total_seconds() == (600 if is_the_rules else 8869)


@each_set
def test_the_run_dashboard_asks_only_about_its_run(of):
    for selector, _ in (each for tree in trees(SETS[of]["run"]) for each in selectors(tree)):
        narrowed = any(matcher.name == "run" for matcher in selector.matchers.matchers)
        assert narrowed or re.fullmatch(r"up|perfd_(gpu|nvml|build)_.*", selector.name)


def test_links_lead_to_dashboards_and_variables_that_exist():
    variables = {b["uid"]: {v["name"] for v in b["templating"]["list"]} for b in BOARDS.values()}
    routes = set()
    for board in BOARDS.values():
        (menu,) = board["links"]
        assert (menu["type"], menu["tags"], menu["keepTime"]) == ("dashboards", board["tags"], True)
        links = [v for panel in panels_of(board) for key, v in styles(panel) if key == "links"]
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
    for row in (panel for panel in board["panels"] if "panels" in panel):
        yield typed({**row, "panels": []}, "schema.RowPanel")
    for panel in panels_of(board):
        module = panel["type"].replace("-", "")
        custom = "{}" if module in ("stat", "text") else f"{module}.FieldConfig"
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
