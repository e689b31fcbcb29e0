"""The simulation's past, scraped into a file for Prometheus to backfill.

A backfill cannot mark the end of a series. So Prometheus shows each series for another
--query.lookback-delta, which is five minutes by default. A backfill also has no recorded series
and no alerts.
"""

import math
from collections.abc import Iterator

from perfd.accounting import InvalidSnapshotError, Ledger
from perfd.client._transport import encode
from perfd.devices.poller import Poller
from perfd.devices.rating import PeakResolver
from perfd.metrics.catalog import Scrape
from perfd.metrics.exposition import render
from perfd.protocol import Ending
from perfd.server.app import LIMITS, SNAPSHOT_RESULTS
from perfd.server.intake import parse_snapshot
from perfd.server.settings import Settings
from perfd.simulation.cluster import Cluster, Message
from perfd.simulation.hardware import Node

SCRAPE_SECONDS = 15
JOB = "perfd"


class _Daemon:
    """The daemon's parts without its sockets and threads, on the simulation's clock."""

    def __init__(self, node: Node, cluster: Cluster, settings: Settings, began_at: float) -> None:
        self._node = node
        self._clock = cluster.timeline.clock
        self._ledger = Ledger(settings.limits, self._clock(), unix_offset=began_at)
        self._resolver = PeakResolver({}, boot_id="")
        self._poller = Poller(node.read_gpus, settings.poll_interval, self._clock, node.read_xids)
        self._results = dict.fromkeys(SNAPSHOT_RESULTS, 0)

    def take(self, sent: Message) -> None:
        if isinstance(sent, Ending):
            self._ledger.end(sent, self._clock())
            return
        self._poll()
        snapshot = parse_snapshot(encode(sent))
        device_peak = self._resolver.resolve(snapshot, self._poller.inventory)
        try:
            self._results[self._ledger.ingest(snapshot, device_peak, self._clock())] += 1
        except InvalidSnapshotError:
            self._results["invalid"] += 1

    def _poll(self) -> None:
        if not self._node.nvml_is_stuck:
            self._poller.poll()

    def scrape(self) -> Iterator[str]:
        self._poll()
        scrape = Scrape(
            self._ledger.views(self._clock()),
            self._poller.status(),
            self._results,
            dict.fromkeys(LIMITS, 0),
            self._ledger.detector_errors,
            len(self._poller.inventory),
        )
        return (line for line in render(scrape).decode().splitlines() if line[0] != "#")


def scrapes(cluster: Cluster, settings: Settings, began_at: int, seconds: float) -> Iterator[str]:
    """Run the cluster for `seconds`, and yield OpenMetrics text for each round of scrapes."""
    daemons: dict[Node, _Daemon] = {}

    def daemon_of(node: Node) -> _Daemon:
        if node not in daemons:
            daemons[node] = _Daemon(node, cluster, settings, began_at)
        return daemons[node]

    cluster.deliver = lambda node, message: daemon_of(node).take(message)
    for moment in range(0, math.ceil(seconds), SCRAPE_SECONDS):
        cluster.timeline.run_until(moment)
        lines = []
        for node in cluster.nodes:
            samples = [f"up {node.is_up:d}"]
            if node.is_up:
                samples += daemon_of(node).scrape()
            else:
                daemons.pop(node, None)
            lines += [f"{_with_target(sample, node)} {began_at + moment}\n" for sample in samples]
        yield "".join(lines)


def _with_target(sample: str, node: Node) -> str:
    """Add the labels that Prometheus would have."""
    target = f'instance="{node.name}",job="{JOB}"'
    if "{" in sample:
        return sample.replace("{", f"{{{target},", 1)
    return sample.replace(" ", f"{{{target}}} ", 1)
