"""Generates the Prometheus rules, with the daemon's states and thresholds.

The YAML files here are Jinja templates. Their values are written as `@{code.stalled}` and their
blocks as `<% ... %>`, because Prometheus's own templates use double braces.
"""

import re
import textwrap
import zlib
from pathlib import Path

import jinja2

from perfd._labels import FOUND_KEYS, prometheus_name
from perfd.accounting._kinds import KINDS
from perfd.accounting.findings._slow_host import LEAST_FACTOR
from perfd.cli.dashboards import GRAFANA_URL
from tools.rules import for_dashboards
from tools.rules.promql import INTERVAL_SECONDS, STATE_CODES, labelled

# In the order of their evaluation. A rule sees the fresh results of those before it.
_TEMPLATES = ("runs", "ranks", "places", "nodes", "node_alerts", "run_alerts")
_HEADER = """\
# Prometheus rules for perfd. docs/alerts.md explains them.
# Generated from tools/rules/ by `make dashboards`.
# A rule reads the results of the rules before it. vmalert, Thanos and Mimir give it those one
# evaluation later, so their alerts come later.
groups:
"""
_FRACTIONS = {0.1: "a tenth", 0.5: "half"}
_OWNER_LABELS = [prometheus_name(key) for key in ("team", "project", *FOUND_KEYS)]
_TARGET_LABELS = "instance, job, node, host, pod, container, endpoint, service, namespace"


def runbook_panel(alert: str) -> int:
    """Return the id of an alert's panel in the Runbook dashboard. No release changes it."""
    return zlib.crc32(alert.encode()) % 100_000


def _in_words(share: float) -> str:
    return _FRACTIONS.get(share, f"{share:.0%}")


def _peers(series: str, among: str = "run, pipeline_stage") -> str:
    """Return the level that the daemon compares a high rank with: the others' lower median.

    That is the highest value below the middle. quantile() alone would give a point between two.
    """
    middle = f"(1 + 1e-12) * quantile by ({among}) (0.499999, {series})"
    return f"max by ({among}) ({series}\n      <= on ({among}) group_left () {middle})"


def _firing(names: str) -> str:
    return f'ALERTS{{alertname=~"{names}", alertstate="firing"}}'


def _earlier(names: str) -> str:
    """Return the labels that these alerts had in the previous evaluation."""
    return f'group without (alertname, alertstate, severity) (ALERTS{{alertname=~"{names}"}})'


def _with_links(alerts: str, page: str, label: str) -> str:
    def add(alert: re.Match[str]) -> str:
        value = f"{{{{ $labels.{label} | urlquery }}}}"
        runbook = f"perfd-runbook?viewPanel={runbook_panel(alert[1])}"
        return (
            f'{alert[0]}    dashboard_url: "{GRAFANA_URL}/d/perfd-{page}?var-{label}={value}"\n'
            f'    runbook_url: "{GRAFANA_URL}/d/{runbook}"\n'
        )

    return re.sub(r"^- alert: (\w+)\n(?:  .*\n)+", add, alerts, flags=re.MULTILINE)


def _group(name: str, rules: str) -> str:
    head = f"  - name: {name}\n    interval: {INTERVAL_SECONDS}s\n    rules:\n"
    return head + textwrap.indent(rules, " " * 6)


def render() -> str:
    templates = jinja2.Environment(
        *("<%", "%>", "@{", "}", "<#", "#>"),
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    values = {
        "code": STATE_CODES,
        "states_running_last": sorted(STATE_CODES, key=lambda state: state == "running"),
        "slow_host_factor": LEAST_FACTOR,
        "owner_labels": ", ".join(_OWNER_LABELS),
        "target_labels": _TARGET_LABELS,
        "peers": _peers,
        "firing": _firing,
        "earlier": _earlier,
        "labelled": labelled,
    }
    for name, kind in KINDS.items():
        words = {"share": _in_words(kind.threshold), "rest": _in_words(1 - kind.threshold)}
        values[name] = {"threshold": kind.threshold, "min_cost": kind.min_cost, **words}
    parts = {name: templates.get_template(f"{name}.yaml").render(values) for name in _TEMPLATES}
    parts["node_alerts"] = _with_links(parts["node_alerts"], "node", "instance")
    parts["run_alerts"] = _with_links(parts["run_alerts"], "run", "run")
    groups = _group("perfd", "\n".join(parts.values()))
    return _HEADER + groups + "\n" + _group("perfd-dashboards", for_dashboards.as_yaml())
