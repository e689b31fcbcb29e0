"""How the daemon's time and memory grow with ranks, runs and age. Its clock is simulated.

It uses no sockets, and leaves out the records that a daemon keeps in memory. Ten times the ranks
take 8.6 times the time and 8.3 times the memory. Ten times the runs take 10.4 and 8.9 times.
"""

import gc
import random
import time
import tracemalloc

import psutil

from benchmarks.ranks import INTERVAL, Job
from benchmarks.targets import main, note, target
from perfd.accounting import Ledger, Limits
from perfd.accounting._incremental import run_to_end
from perfd.devices.poller import Poller
from perfd.devices.rating import PeakResolver
from perfd.metrics.catalog import Scrape
from perfd.metrics.exposition import render
from perfd.server.intake import parse_snapshot
from perfd.simulation.hardware import H100, WAITING, Node

FULL_AFTER = 35  # intervals, by which each rank's history has its full size


class Daemon:
    """Its parts, without the sockets."""

    def __init__(self, read_gpus=lambda: ("none", ())):
        self.now = 0.0
        self._ledger, self._resolver = Ledger(Limits(), 0), PeakResolver({}, "")
        self._poller = Poller(read_gpus, INTERVAL, lambda: self.now)

    def take(self, snapshots):
        self._poller.poll()
        for _, at, body in snapshots:
            self.now, snapshot = at, parse_snapshot(body)
            device_peak = self._resolver.resolve(snapshot, self._poller.inventory, at)
            self._ledger.ingest(snapshot, device_peak, at)
            if at - self._ledger.latest(snapshot.run).refreshed_at >= INTERVAL:
                run_to_end(self._ledger.refresh(snapshot.run, at))

    def scrape(self):
        return render(Scrape(self._ledger.views(self.now), self._poller.status(), {}))


class _Case:
    def __init__(self, world, runs):
        self._job, self._daemon, self._number = Job(world, runs), Daemon(), FULL_AFTER
        tracemalloc.start()
        for number in range(FULL_AFTER):
            self._daemon.take(self._job.interval(number))
        self._daemon.scrape()
        self.bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

    def seconds(self):
        """Of 16 s of snapshots and a scrape."""
        intervals = [list(self._job.interval(self._number + n)) for n in range(8)]
        self._number += len(intervals)
        began_at = time.process_time()
        for snapshots in intervals:
            self._daemon.take(snapshots)
        self._daemon.scrape()
        return time.process_time() - began_at


def _tenfold(*sizes):
    gc.set_threshold(50_000, 10, 10)  # as in `perfd serve`
    small, large = (_Case(*size) for size in sizes)
    # As long a time for each, so that both meet as much of a shared machine's noise.
    rounds = [(sum(small.seconds() for _ in range(10)) / 10, large.seconds()) for _ in range(3)]
    few, many = map(sum, zip(*rounds, strict=True))
    target("Time", many / few, below=12)
    target("Peak memory", large.bytes / small.bytes, below=12)


def ranks():
    """A run of 2,000 ranks over one of 200"""
    _tenfold((200, 1), (2000, 1))


def runs():
    """500 runs of two ranks over 50"""
    _tenfold((2, 50), (2, 500))


def week():
    """A sidecar's resident size over a simulated week of 8 ranks and 8 GPUs. About half an hour"""
    job, node, noise = Job(8), Node("node", 0, H100), random.Random(0)
    for card, identity in zip(node.cards, job.identities, strict=True):
        card.uuid, card.load = identity["uuid"], WAITING
    daemon, per_day, sizes = Daemon(node.read_gpus), round(86_400 / INTERVAL), []
    for number in range(7 * per_day):
        node.measure(INTERVAL, noise)
        daemon.take(job.interval(number))
        if number % 8 == 0:
            daemon.scrape()
        if (number + 1) % per_day == 0:
            sizes.append(psutil.Process().memory_info().rss / 2**20)
            note(f"After day {len(sizes)}, MiB", sizes[-1])
    target("Growth after the first day, MiB", sizes[-1] - sizes[0], below=1)


if __name__ == "__main__":
    main(ranks, runs, week)
