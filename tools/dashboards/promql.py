"""Writes a panel's query for one run, or for a Prometheus that has no rules.

Panels are written against the rules. For the other set of dashboards, each recorded series is
replaced by the expression behind it.

A query may use only what Prometheus 2 and 3 have in common.
"""

import re

import yaml

from tools.rules import render
from tools.rules.for_dashboards import RECORDS, on_one_line
from tools.rules.promql import INTERVAL_SECONDS, STATE_CODES, OverSpan

_RULES: dict[str, str] = {
    rule["record"]: rule["expr"]
    for group in yaml.safe_load(render())["groups"]
    for rule in group["rules"]
    if "record" in rule
}
# Written out, this rule would make a query too long for VictoriaMetrics. The daemons' own finding
# is still shown.
_RULES["run_stage:perfd_slow_pipeline_stage:ratio"] = "vector(0) > 0"
_NEEDLESS_SPACE = re.compile(r'("(?:\\.|[^"\\])*")|(?<=[(),*/+<>=]) | (?=[()*/+<>=])')
_MATCHERS = r"(?:\{(?P<matchers>(?:\$\{[^}]*\}|[^}])*)\})?"  # they may hold Grafana's ${name}
_RECORDED = re.compile(
    rf"(?:(?P<function>\w+_over_time)\()?(?P<name>\b\w+:perfd_\w+:\w+){_MATCHERS}"
    r"(?(function)(?P<span>\[[^]]*\](?: @ end\(\))?)\))"
)
_RUN_SERIES = re.compile(
    rf"(?P<name>\b\w*run\w*:perfd_\w+:\w+|(?<!:)\bperfd_(?:run|local|rank|stage)_\w+){_MATCHERS}"
)
LABELS = "run:perfd_labels:timestamp_seconds"
_LIVE = "instance_run:perfd_live:timestamp_seconds"

# By default, Grafana does not escape the quotes that a run's name may hold. This format does.
THE_RUN = "run=${run:doublequote}"
HOURS = f"/ {3600 // INTERVAL_SECONDS}"  # turns a sum_over_time of devices into device-hours
# Of a state's code: no end, failed, silent or stalled.
STOPPED = f"<= {STATE_CODES['stalled']} != {STATE_CODES['paused']}"
ANY_SIMULATED = "max(max_over_time(perfd_run_simulated[$__range]))"
# Trouble fills the whole step of the time axis that it fell in. A save or a start does not.
STATE_OVER_TIME = """min by (run) (
    min_over_time(run:perfd_trouble:code[$__interval]) or run:perfd_state:code)"""
_MFU = "run:perfd_mfu:ratio"
MFU_OVER_TIME = f"avg_over_time({_MFU}[$__rate_interval])"


def total(record: str, window: str = "$__range") -> str:
    return f"sum_over_time({record}[{window}])"


def mfu(window: str = "$__range", flops: str = "run:perfd_model:flops") -> str:
    return f"{total(flops, window)} / ({total('run:perfd_capacity:flops', window)} > 0)"


def state_or_ending(window: str) -> str:
    """Return the state's code, or else how a run that was seen in the window has ended."""
    return f"min by (run) (run:perfd_state:code or last_over_time(run:perfd_ending:code[{window}]))"


def labels(matchers: str = "", window: str = "$__range") -> str:
    """Return the latest labels of each run in the window."""
    return f"topk by (run) (1, last_over_time({LABELS}{matchers and f'{{{matchers}}}'}[{window}]))"


def narrowed(expression: str, matchers: str) -> str:
    """Add these matchers to each series that belongs to a run."""

    def narrow(series: re.Match[str]) -> str:
        return f"{series['name']}{{{', '.join(filter(None, (matchers, series['matchers'])))}}}"

    return _RUN_SERIES.sub(narrow, expression) if matchers else expression


def _labels_without_rules(matchers: str, span: str) -> str:
    """An old daemon has no labels. Its runs match a filter only if that allows any value."""
    labelled, unlabelled = (
        f"last_over_time({name}{{{matchers}}}{span})".replace("{}", "")
        for name in ("perfd_run_labels", "perfd_local_devices")
    )
    start = f"max by (run, instance) (last_over_time(perfd_run_start_time_seconds{span}))"
    # Of the labels that one daemon has had for the run, the present ones come first.
    is_present = f"perfd_run_labels{{{matchers}}}".replace("{}", "")
    newest = f"(2 * {is_present} or {labelled}) * on (run, instance) group_left () {start}"
    return f"{newest} or on (run) group by (run) ({unlabelled})"


def _pushed_down(name: str, function: str) -> OverSpan:
    """Apply a range function to the series behind a rule, in place of its result."""
    return lambda span: _RUN_SERIES.sub(
        lambda series: f"{function}({series[0]}{span})", without_rules(_RULES[name])
    )


def _stand_in(use: re.Match[str]) -> str:
    name, matchers, span = use["name"], use["matchers"] or "", use["span"]
    if name == LABELS:
        return f"({_labels_without_rules(matchers, span)})"
    if name == _MFU and span:  # the counters are cheaper. The gauge fills a window without a step
        return f"({without_rules(f'{mfu(span[1:-1])} or {_MFU}')})"
    if name == _LIVE:  # a range function would replace the samples' own times
        return f"{use['function']}(({_RULES[name].strip()}){span.replace(']', ':1m]')})"
    record = RECORDS.get(name)
    if span:
        expression = ((record and record.in_range) or _pushed_down(name, use["function"]))(span)
    else:
        expression = (record and record.now) or _RULES[name]
    return f"({narrowed(without_rules(expression), matchers)})"


def without_rules(expression: str) -> str:
    return on_one_line(_RECORDED.sub(_stand_in, on_one_line(expression)))


def shortened(expression: str) -> str:
    """Drop the spaces beside punctuation, outside of strings. VictoriaMetrics limits the size."""
    return _NEEDLESS_SPACE.sub(lambda found: found[1] or "", expression)
