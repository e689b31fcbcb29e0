"""A real Prometheus, VictoriaMetrics or Alertmanager on loopback."""

import http.client
import json
import subprocess
from collections import defaultdict
from urllib.parse import urlencode

import yaml

from tests.support import remote_write
from tests.support.processes import ROOT, free_port, request, require, wait_for

RULES = ROOT / "grafana/rules/perfd.yaml"
RULE_SECONDS = 30


class Server:
    """A program that serves HTTP for the length of a `with` block."""

    ready_path = "/-/ready"

    def __init__(self, program, address_flag, *flags):
        require(program)
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        self.process = subprocess.Popen([program, *flags, f"{address_flag}={self.address}"])

    def __enter__(self):
        try:
            wait_for(self._is_ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _is_ready(self):
        try:
            return request(self.address, self.ready_path)[0] == 200
        except ConnectionError:
            return False


class _Database(Server):
    def _post(self, path, body, content_type):
        connection = http.client.HTTPConnection(self.address, timeout=180)
        try:
            connection.request("POST", path, body, {"Content-Type": content_type})
            reply = connection.getresponse()
            text = reply.read().decode()
        finally:
            connection.close()
        assert reply.status < 300, f"{text}\n{body[:2000]}"
        return text

    def api(self, path, **parameters):
        if path.startswith("query"):  # as Grafana does, because a query may be long
            form = "application/x-www-form-urlencoded"
            return json.loads(self._post(f"/api/v1/{path}", urlencode(parameters), form))["data"]
        status, text, _ = request(self.address, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, f"{text}\n{parameters}"
        return json.loads(text)["data"]

    def query(self, expression):
        """The values of an instant query."""
        return [float(each["value"][1]) for each in self.api("query", query=expression)["result"]]

    def write(self, series, step, end):
        for first in range(0, len(series), 500):
            body = remote_write.encode(series[first : first + 500], step, end)
            self._post("/api/v1/write", body, "application/x-protobuf")

    def load(self, series, step, *, is_over=False):
        """Stores past scrapes, and then what the recording rules make of them, rule by rule.

        With `is_over`, every series then ends. Returns the recorded series.
        """
        start, end = (pick(pick(points) for _, points in series) for pick in (min, max))
        end += 600 * is_over
        self.write(series, step, end)
        recorded = []
        for group in yaml.safe_load(RULES.read_text())["groups"]:
            for rule in (each for each in group["rules"] if "record" in each):
                results = [
                    ({**labels, "__name__": rule["record"]}, points)
                    for labels, points in self._evaluate(rule["expr"], start, end)
                ]
                self.write(results, RULE_SECONDS, end)
                recorded += results
        return recorded

    def _evaluate(self, rule, start, end):
        result = self.api("query_range", query=rule, start=start, end=end, step=RULE_SECONDS)
        return [(s["metric"], {at: float(v) for at, v in s["values"]}) for s in result["result"]]


class Prometheus(_Database):
    """Scrapes `targets` every second, and keeps its data in `folder`."""

    def __init__(self, folder, *targets, rules=None, settings=None, flags=()):
        folder.mkdir(exist_ok=True)
        data, config = folder / "tsdb", folder / "prometheus.yml"
        flags = [*flags, f"--config.file={config}", f"--storage.tsdb.path={data}"]
        # Its head takes samples that are half of this older than the newest one.
        flags += ["--web.enable-remote-write-receiver", "--storage.tsdb.min-block-duration=1d"]
        job = {"job_name": "perfd", "static_configs": [{"targets": targets}]}
        usual = {
            "global": {"scrape_interval": "1s"},
            "rule_files": [str(rules)] if rules else [],
            "scrape_configs": [job],
        }
        config.write_text(json.dumps(usual | (settings or {})))
        super().__init__("prometheus", "--web.listen-address", "--log.level=error", *flags)

    def own_metrics(self):
        return request(self.address, "/metrics")[1]


class VictoriaMetrics(_Database):
    ready_path = "/health"

    def __init__(self, folder):
        flags = [f"-storageDataPath={folder / 'victoria'}", "-loggerLevel=ERROR"]
        # Otherwise it moves a range to round times, and hides the last 30 s.
        flags += ["-search.disableCache", "-search.latencyOffset=1s"]
        super().__init__("victoria-metrics", "-httpListenAddr", *flags)

    def write(self, series, step, end):
        super().write(series, step, end)
        if series:
            request(self.address, "/internal/force_flush")

    def _evaluate(self, rule, start, end):
        """One time after the other, as vmalert does. Over a range, its `or on` mixes up labels."""
        if " or on " not in " ".join(rule.split()):
            return super()._evaluate(rule, start, end)
        points = defaultdict(dict)
        for at in range(start, end + 1, RULE_SECONDS):
            for each in self.api("query", query=rule, time=at)["result"]:
                points[frozenset(each["metric"].items())][at] = float(each["value"][1])
        return [(dict(labels), each) for labels, each in points.items()]


class VmAlert(Server):
    """Evaluates rules on VictoriaMetrics, and writes their results back."""

    ready_path = "/health"

    def __init__(self, rules, store):
        flags = [f"-rule={rules}", f"-datasource.url={store.url}", f"-remoteWrite.url={store.url}"]
        flags += [f"-notifier.url={store.url}", "-remoteWrite.flushInterval=1s"]
        super().__init__("vmalert", "-httpListenAddr", "-loggerLevel=ERROR", *flags)


class Alertmanager(Server):
    def __init__(self, folder, config):
        path = folder / "alertmanager.yml"
        path.write_text(json.dumps(config))
        flags = [f"--config.file={path}", f"--storage.path={folder / 'alertmanager'}"]
        flags += ["--cluster.listen-address=", "--log.level=error"]  # no gossip port
        super().__init__("prometheus-alertmanager", "--web.listen-address", *flags)
