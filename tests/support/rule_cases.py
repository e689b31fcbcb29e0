"""Cases for `promtool test rules`, whose input is what real daemons export on an injected clock."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import repeat
from urllib.parse import quote_plus

import yaml

from perfd.client._environment.device import Device
from perfd.devices.readings import Gpu, NodeStatus
from tests.support.processes import H100, require, run
from tests.support.prometheus import RULES
from tests.support.simulation import Simulation

ALERT_GROUP, _ = yaml.safe_load(RULES.read_text())["groups"]  # the other one is for dashboards
ALERTS = {rule["alert"]: rule for rule in ALERT_GROUP["rules"] if "alert" in rule}
SCRAPE_SECONDS = 30
_TICK_SECONDS = 10


def selector(name, labels):
    return name + "{" + ",".join(f"{k}={json.dumps(v)}" for k, v in sorted(labels.items())) + "}"


def uuid_of(letter, index):
    return f"GPU-00000000-0000-4000-8000-{ord(letter):08x}{index:04x}"


class RuleCase:
    """Collects series and expectations, by the number of the scrape."""

    def __init__(self):
        self.series = defaultdict(dict)
        self.evaluation_seconds = SCRAPE_SECONDS
        self._expressions, self._alerts = [], []

    def expect_query(self, scrape, expression, samples):
        expected = [{"labels": selector("", labels), "value": value} for labels, value in samples]
        when = f"{scrape * SCRAPE_SECONDS}s"
        self._expressions.append({"expr": expression, "eval_time": when, "exp_samples": expected})

    def expect_firing(self, scrape, names):
        """These alerts fire, each as often as it is named, and no other does."""
        firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
        self.expect_query(
            scrape, firing, [({"alertname": n}, k) for n, k in Counter(names).items()]
        )

    def expect_summary(self, scrape, name, labels, summary, description=None):
        rule = ALERTS[name]
        texts = {**rule["annotations"], "summary": summary}
        texts["description"] = description or texts["description"]
        texts["dashboard_url"] = re.sub(
            r"{{ \$labels\.(\w+) \| urlquery }}",
            lambda link: quote_plus(labels[link[1]]),
            texts["dashboard_url"],
        )
        alert = {"exp_labels": {**rule["labels"], **labels}, "exp_annotations": texts}
        when = f"{scrape * SCRAPE_SECONDS}s"
        self._alerts.append({"alertname": name, "eval_time": when, "exp_alerts": [alert]})

    def verify(self, folder):
        require("promtool")

        def values(points):
            return " ".join(
                repr(points[n]) if n in points else "stale" if n - 1 in points else "_"
                for n in range(max(points) + 2)
            )

        assert self._expressions or self._alerts
        case = {
            "interval": f"{SCRAPE_SECONDS}s",
            "input_series": [{"series": s, "values": values(p)} for s, p in self.series.items()],
            "promql_expr_test": self._expressions,
            "alert_rule_test": self._alerts,
        }
        (rules := folder / "rules.yaml").write_text(json.dumps({"groups": [ALERT_GROUP]}))
        document = {
            "rule_files": [str(rules)],
            "evaluation_interval": f"{self.evaluation_seconds}s",
        }
        path = folder / "case.yaml"
        path.write_text(json.dumps({**document, "tests": [case]}))
        result = run(["promtool", "test", "rules", path])
        assert result.returncode == 0, result.stdout + result.stderr


class Node(Simulation):
    def __init__(self, now):
        super().__init__()
        self.now = now
        self.restart_daemon()
        self.is_up = True
        self.status = NodeStatus()
        self.snapshots, self.refusals, self.expected_gpus = {}, {}, None
        self.target_labels = {}

    def set_gpu(self, index, **fields):
        gpus = list(self.status.gpus)
        gpus[index] = replace(gpus[index], **fields)
        self.status = replace(self.status, gpus=tuple(gpus))


class Fleet:
    """Daemons that Prometheus scrapes. On leaving its `with` block, promtool checks it."""

    def __init__(self, folder):
        self.nodes = {}
        self.job = "perfd"
        self._folder = folder
        self._case = RuleCase()
        self.series = self._case.series
        self._seconds = 0

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error is None:
            self._case.verify(self._folder)

    def evaluate_every(self, seconds):
        self._case.evaluation_seconds = seconds

    def node(self, name):
        if name not in self.nodes:
            self.nodes[name] = Node(1000.0 + self._seconds)
        return self.nodes[name]

    def start(self, layout, world=None, **options):
        """One rank for each letter of `layout`, on the node of that name."""
        options = {"interval": _TICK_SECONDS, "scope": "rank", **options}
        world = world or len(layout)
        return [self.node(name).rank(n, world, **options) for n, name in enumerate(layout)]

    def start_on_gpus(self, layout, reporting_to=None, **options):
        """Each rank is on the next GPU of its node, which is named `node-` and the letter."""
        options = {"interval": _TICK_SECONDS, "scope": "rank", "peak_tflops": 1000, **options}
        ranks = []
        for number, letter in enumerate(layout):
            name, index = f"node-{letter}", layout[:number].count(letter)
            uuids = [uuid_of(letter, each) for each in range(layout.count(letter))]
            if not (node := self.node(name)).status.gpus:
                gpus = tuple(Gpu(index=n, uuid=uuid, up=True) for n, uuid in enumerate(uuids))
                node.status = NodeStatus(nvml_up=True, gpus=gpus)
            own = {"host": name, "device": Device(H100, (uuids[index],)), **options}
            ranks.append(self.node(reporting_to or name).rank(number, len(layout), **own))
        return ranks

    def wait(
        self, minutes, stepping=(), *, tokens=1000, flops=4e14, step_seconds=_TICK_SECONDS, **marked
    ):
        """`tokens` and `flops` are a second's, of every rank or of each. 4e14 is an MFU of 0.4.

        `data` and `compute` are shares of the time, likewise.
        """
        tokens, flops = (x if isinstance(x, list) else [x] * len(stepping) for x in (tokens, flops))
        for elapsed in range(_TICK_SECONDS, round(minutes * 60) + 1, _TICK_SECONDS):
            self._seconds += _TICK_SECONDS
            for name, shares in marked.items():
                self._mark(stepping, name, shares)
            for node in self.nodes.values():
                node.wait(_TICK_SECONDS)
            if elapsed % step_seconds == 0:
                for rank, *rates in zip(stepping, tokens, flops, strict=True):
                    rank.report(rank.step + 1, *(rate * step_seconds for rate in rates))
            if self._seconds % SCRAPE_SECONDS == 0:
                self._scrape()

    def step_in_phases(self, minutes, ranks, *own, transfer=0.02, **work):
        """One step in each tick. `own` has each rank's shares by phase, or one table for all.

        A rank then waits for the slowest one and for the transfer. The rest of the tick is `rest`.
        """
        tables = own * len(ranks) if len(own) == 1 else own
        length = max(sum(table.values()) for table in tables) + transfer
        for _ in range(round(minutes * 60 / _TICK_SECONDS)):
            for rank, table in zip(ranks, tables, strict=True):
                clock, now = rank.recorder.phases, rank.sim.now
                for name, share in {**table, "communication": length - sum(table.values())}.items():
                    phase = clock.enter(name)
                    rank.sim.now += share * _TICK_SECONDS
                    clock.leave(phase)
                rank.sim.now = now
            self.wait(_TICK_SECONDS / 60, ranks, **work)

    @staticmethod
    def _mark(ranks, name, shares):
        """The tick begins with this block. Each rank's clock is put back after it."""
        for rank, share in zip(
            ranks, shares if isinstance(shares, list) else repeat(shares), strict=False
        ):
            recorder, now = rank.recorder, rank.sim.now
            recorder.begin_compute() if name == "compute" else recorder.begin_pause(name)
            rank.sim.now += share * _TICK_SECONDS
            recorder.end_compute() if name == "compute" else recorder.end_pause(name)
            rank.sim.now = now

    def _scrape(self):
        for name, node in self.nodes.items():
            target = {"job": self.job, "instance": name, **node.target_labels}
            own = node.status, node.snapshots, node.refusals, node.expected_gpus
            samples = node.scrape(*own).samples if node.is_up else []
            points = [(selector(s.name, {**s.labels, **target}), s.value) for s in samples]
            for series, value in [(selector("up", target), int(node.is_up)), *points]:
                self._case.series[series][self._now] = value

    @property
    def _now(self):
        return self._seconds // SCRAPE_SECONDS

    def firing(self, *names):
        self._case.expect_firing(self._now, names)

    def has_fired(self, name, *, ever):
        past = f'count_over_time(ALERTS{{alertname="{name}",alertstate="firing"}}[1d])'
        self._case.expect_query(self._now, f"group({past})", [({}, 1)] if ever else [])

    def findings(self, *pairs):
        """These kinds name these ranks, and no other rank is named."""
        named = [({"run": "job", "kind": kind, "rank": str(rank)}, 1) for kind, rank in pairs]
        self._case.expect_query(self._now, 'run_rank_kind:perfd_finding:info{rank!=""} + 0', named)

    def says(self, name, summary, description=None, **labels):
        self._case.expect_summary(self._now, name, labels, summary, description)

    def expect(self, expression, *samples):
        """`samples` are pairs of labels and a value."""
        self._case.expect_query(self._now, expression, samples)

    def records_by(self, label, name, values):
        """To three decimals, for the run `job`."""
        samples = [({"run": "job", label: key}, round(v * 1e3)) for key, v in values.items()]
        self._case.expect_query(self._now, f"round({name} * 1e3)", samples)

    def records(self, name, value):
        """To six decimals, for the run `job`. None is absent."""
        samples = [] if value is None else [({"run": "job"}, round(value * 1e6))]
        self._case.expect_query(self._now, f"round({name} * 1e6)", samples)
