"""Asks Prometheus what Grafana would for a dashboard, filling in the variables as Grafana does."""

import json
import re

from tests.support.processes import ROOT, contents, require, run

FOLDERS = {"plain": ROOT / "grafana/dashboards", "rules": ROOT / "grafana/dashboards-with-rules"}
SETS = {
    name: {
        path.stem.removeprefix("perfd-"): json.loads(path.read_text())
        for path in sorted(folder.glob("*.json"))
    }
    for name, folder in FOLDERS.items()
}
BOARDS = SETS["plain"]
WEB = ROOT / "tests/grafana/web"
RUNS, PROBLEMS = "Runs, by recoverable GPU-hours", "Who is at fault, and what to do"
PEAK = "Where the peak went in this time range"
SCRAPE_SECONDS = 15
DEFAULTS = dict.fromkeys(("gpu", "team", "user", "value", "runs"), ".*")
DEFAULTS |= {"label": "project", "price": "0"}
_STEPS = (15, 30, 60, 120, 300, 600, 900, 1800)
_POINTS = 340  # at least as fine as any panel


def bundle(dashboards="dashboards"):
    """What `perfd dashboards` must write: grafana/, with only this set of dashboards."""
    every = contents(ROOT / "grafana")
    files = {path: text for path, text in every.items() if not path.parts[0].startswith("dash")}
    chosen = contents(ROOT / "grafana" / dashboards)
    return files | {"dashboards" / path: text for path, text in chosen.items()}


def interpolate(text, values):
    """Grafana's format `doublequote` escapes quotes and nothing else."""

    def value(match):
        return '"{}"'.format(values[match[1]].replace('"', '\\"')) if match[1] else values[match[2]]

    return re.sub(r"\$\{(\w+):doublequote\}|\$([a-z_]\w*)", value, text)


def chosen(*values):
    """What Grafana's Prometheus data source makes of a variable with several values."""
    escaped = (
        re.sub(r"[$^*{}\[\]'+?.()|]", r"\\\\\g<0>", v.replace("\\", 4 * "\\")) for v in values
    )
    return f"({'|'.join(escaped)})"


def panels_of(board):
    """Those inside collapsed rows too."""
    return [each for panel in board["panels"] for each in panel.get("panels", [panel])]


def targets_of(board):
    return [target for panel in panels_of(board) for target in panel.get("targets", ())]


def node(*arguments, input=None):
    """Run Node beside Grafana's libraries, and return what it prints."""
    require("node")
    require("npm")
    assert (WEB / "node_modules").is_dir(), "Grafana's libraries are missing: `make test` gets them"
    result = run(["node", *arguments], cwd=WEB, input=input)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Page:
    """One dashboard, for the `seconds` up to the Unix time `to`."""

    def __init__(self, prometheus, name, to, seconds, of="plain", **variables):
        self.board = SETS[of][name]
        self.panels = panels_of(self.board)
        self._prometheus, self._to, self._from = prometheus, to, to - seconds
        self._values = {"__range": f"{seconds}s", **DEFAULTS, **variables}
        self.step_by(next(step for step in _STEPS if seconds / step <= _POINTS))

    def step_by(self, seconds):
        self._step = seconds
        self._values["__interval"] = f"{seconds}s"
        self._values["__rate_interval"] = f"{max(seconds + SCRAPE_SECONDS, 4 * SCRAPE_SECONDS)}s"

    def options(self, variable):
        """The values of a variable, by the text that its list shows."""
        (found,) = [each for each in self.board["templating"]["list"] if each["name"] == variable]
        query = interpolate(found["query"], self._values)
        if match := re.fullmatch(r"label_values\((.+), (\w+)\)", query):
            span = {"start": self._from, "end": self._to, "match[]": match[1]}
            texts = self._prometheus.api(f"label/{match[2]}/values", **span)
        else:
            query = re.fullmatch(r"query_result\((.+)\)", query)[1]
            texts = [
                "{" + ",".join(f'{k}="{v}"' for k, v in each["metric"].items()) + "} 1 0"
                for each in self._prometheus.api("query", query=query, time=self._to)["result"]
            ]
        pattern = re.compile(found.get("regex", "/^.*$/")[1:-1].replace("(?<", "(?P<"))
        matches = (m for m in map(pattern.search, texts) if m)
        return {m.groupdict().get("text", m[0]): m.groupdict().get("value", m[0]) for m in matches}

    def choose(self, variable, text):
        """As a click in the list does, or a link."""
        self._values[variable] = self.options(variable)[text]
        return self

    def panel(self, title):
        (panel,) = [panel for panel in self.panels if panel["title"] == title]
        return panel

    def answers(self, panel):
        """For each of the panel's queries, its series: their labels and [time, value] points."""

        def answer(target):
            ask, query = self._prometheus.api, interpolate(target["expr"], self._values)
            if target.get("instant"):
                data = ask("query", query=query, time=self._to)
            else:
                data = ask(
                    "query_range", query=query, start=self._from, end=self._to, step=self._step
                )
            return [
                (each["metric"], [(t, float(v)) for t, v in each.get("values") or [each["value"]]])
                for each in data["result"]
            ]

        return [answer(target) for target in panel.get("targets", ())]

    def number(self, title):
        """What a stat panel shows; None for no value."""
        (series,) = self.answers(self.panel(title))
        assert len(series) <= 1, series
        return series[0][1][0][1] if series else None

    def numbers(self, title, by, query=0):
        """The values of an instant query, by a label."""
        series = self.answers({"targets": [self.panel(title)["targets"][query]]})[0]
        return {labels[by]: points[0][1] for labels, points in series}

    def lines(self, title, query=0, by="run"):
        """One query of a chart, as {label: {time: value}}."""
        series = self.answers(self.panel(title))[query]
        return {labels.get(by): dict(points) for labels, points in series}

    def table(self, title):
        return self.tables(title)[0]

    def tables(self, *titles):
        """The rows of these tables, after Grafana's own transformations, mappings and units."""
        dump = self.dump([self.panel(title) for title in titles])
        return list(json.loads(node("tables.js", input=json.dumps(dump))).values())

    def dump(self, panels):
        """The input of the scripts in tests/grafana/web."""
        return {
            "title": self.board["title"],
            "range": [self._from, self._to, self._step],
            "panels": [
                {
                    **panel,
                    "title": interpolate(panel["title"], self._values),
                    "answers": self.answers(panel),
                }
                for panel in panels
            ],
        }
