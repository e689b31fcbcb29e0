"""Plays a fleet's scrapes to a real Prometheus and Alertmanager, with every duration shortened."""

import contextlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

from tests.support.processes import ROOT, wait_for
from tests.support.prometheus import Alertmanager, Prometheus
from tests.support.remote_write import labels_of
from tests.support.rule_cases import ALERT_GROUP, SCRAPE_SECONDS

SPEED = 20
_UNITS = {"s": 1, "m": 60, "h": 3600}


def _shortened(value):
    """Returns rules or settings whose clock runs SPEED times as fast."""

    def duration(match):
        return f"{1000 * int(match[1]) * _UNITS[match[2]] // SPEED}ms"

    text = re.sub(r"\b(\d+)([smh])\b", duration, json.dumps(value))
    text = re.sub(r"(max_over_time\()?\b(timestamp|time)\(", rf"{SPEED} * \g<0>", text)
    return json.loads(re.sub(r"\brate\(", f"1 / {SPEED} * rate(", text))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.replay.scrape(self.path[1:])
        self._reply(503 if body is None else 200, body or "")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.replay.notifications.append(json.loads(body))
        self._reply(200, "")

    def _reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Replay:
    """Stands in for the daemons, and is the webhook that gets the notifications."""

    def __init__(self, fleet):
        self.notifications, self._began_at = [], None
        self._series = {}  # by daemon
        for selector, points in fleet.series.items():
            instance = labels_of(selector)["instance"]
            self._series.setdefault(instance, {})[selector] = points
        self._last = max(max(points) for points in fleet.series.values())

    def _scrape_number(self):
        seconds = time.time() - self._began_at if self._began_at else 0
        return 1 + int(seconds * SPEED / SCRAPE_SECONDS)

    def scrape(self, instance):
        number, lines = min(self._scrape_number(), self._last), []
        for selector, points in self._series[instance].items():
            if selector.startswith("up{") and not points.get(number, 1):
                return None
            if self._began_at and number in points and not selector.startswith("up{"):
                is_a_time = "xid_last_seen" in selector
                lines.append(f"{selector} {points[number] + is_a_time * SPEED * self._began_at}\n")
        return "".join(lines)

    def _start(self, stack, folder):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        server.replay, address = self, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)

        config = _shortened(yaml.safe_load((ROOT / "grafana/alertmanager/perfd.yaml").read_text()))
        webhook = {"url": f"http://{address}/", "send_resolved": False}
        config["receivers"][0]["webhook_configs"] = [webhook]
        alertmanager = stack.enter_context(Alertmanager(folder, config))

        (rules := folder / "rules.yaml").write_text(
            json.dumps(_shortened({"groups": [ALERT_GROUP]}))
        )
        targets = [
            {"targets": [address], "labels": {"instance": name, "__metrics_path__": f"/{name}"}}
            for name in self._series
        ]
        settings = {
            "global": _shortened({"scrape_interval": f"{SCRAPE_SECONDS}s"}),
            "scrape_configs": [
                {"job_name": "perfd", "honor_labels": True, "static_configs": targets}
            ],
            "alerting": {
                "alertmanagers": [{"static_configs": [{"targets": [alertmanager.address]}]}]
            },
        }
        flags = _shortened(["--rules.alert.resend-delay=1m", "--query.lookback-delta=5m"])
        return stack.enter_context(Prometheus(folder, rules=rules, settings=settings, flags=flags))

    def play(self, folder):
        """Returns the notifications. Prometheus must have found no error in any rule."""
        with contextlib.ExitStack() as stack:
            prometheus = self._start(stack, folder)
            wait_for(lambda: prometheus.query("count(up)") == [len(self._series)], 90, every=0.5)
            wait_for(lambda: prometheus.api("alertmanagers")["activeAlertmanagers"], every=0.5)
            self._began_at = time.time()
            wait_for(lambda: self._scrape_number() > self._last, 600, every=0.5)
            failures = re.findall(
                r"^prometheus_rule_evaluation_failures_total.* (\S+)$",
                prometheus.own_metrics(),
                re.M,
            )
            assert failures == ["0"]
        return self.notifications
