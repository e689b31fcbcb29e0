"""The real recorder, wire format, ledger and exposition, on a clock that the test moves."""

from perfd.accounting import Ledger, Limits
from perfd.client._device import Device
from perfd.client._http import encode
from perfd.client._identity import Identity
from perfd.client._launchers import Place
from perfd.client._options import Options
from perfd.client._recorder import Recorder
from perfd.devices.rating import Rater
from perfd.devices.readings import NodeStatus
from perfd.metrics.catalog import Scrape
from perfd.metrics.exposition import render
from perfd.server.intake import parse_snapshot
from tests.support.series import Series

PEAK = 1e15  # of every device that a test does not name
UNIX_OFFSET = 1_700_000_000


class Rank:
    """A trainer's process, which sends a snapshot every interval until it is killed or ends."""

    def __init__(self, sim, identity, options, device):
        self.sim = sim
        self.options = options
        self.recorder = Recorder(options, identity, lambda: device, lambda: sim.now)
        self.step = 0
        self.due_at = sim.now
        self.reachable = True

    def report(self, step, tokens, flops=None, *, padding=(0, 0), recompute=0, samples=0):
        self.step = step
        self.recorder.report((step, tokens, flops, *padding, recompute, samples))

    def wire(self, status="running"):
        return encode(self.recorder.snapshot(status))

    def send(self, status="running"):
        self.due_at = self.sim.now + self.options.interval
        if self.reachable:
            self.sim.deliver(self.wire(status))

    def kill(self):
        self.sim.ranks.remove(self)

    def end(self, status="finished"):
        self.send(status)
        self.kill()


class Simulation:
    def __init__(self, **limits):
        self.now = 1000.0
        self.ranks = []
        self.limits = Limits(**limits)
        self.rater = Rater({}, "boot")
        self.gpus = ()
        self.restart_daemon()

    def restart_daemon(self, **options):
        self.ledger = Ledger(self.limits, self.now, UNIX_OFFSET, **options)

    def rank(self, rank=0, world=1, *, per_node=None, device=None, launch="", **options):
        if device is None and "device_name" not in options:
            options.setdefault("peak_tflops", PEAK / 1e12)
        node, local_rank = divmod(rank, per_node or world)
        place = Place("torchrun", rank, world, local_rank, per_node or world)
        boot_id = f"boot{node}" if node else "boot"
        identity = Identity(options.pop("run", "job"), place, f"node{node}", boot_id, launch)
        self.ranks.append(Rank(self, identity, Options(**options), device or Device("sim")))
        self.ranks[-1].send()
        return self.ranks[-1]

    def job(self, world, *, heard=None, **options):
        return [self.rank(rank, world, **options) for rank in heard or range(world)]

    def deliver(self, wire):
        snapshot = parse_snapshot(wire)
        return self.ledger.ingest(snapshot, self.rater.rate(snapshot, self.gpus), self.now)

    def wait(self, seconds):
        until = self.now + seconds
        while (due_at := min((r.due_at for r in self.ranks), default=until)) < until:
            self.now = due_at
            for rank in self.ranks:
                if rank.due_at <= self.now:
                    rank.send()
        self.now = until

    def train(self, ranks, steps, *, seconds=1.0, tokens=1000, flops=4e14, flush=True, **more):
        """With the defaults, each rank does 1000 tokens a second at an MFU of 0.4."""
        for _ in range(steps):
            self.wait(seconds)
            for rank in ranks:
                rank.report(rank.step + 1, tokens, flops, **more)
        for rank in ranks if flush else ():
            rank.send()

    def view(self, tag=None):
        (view,) = self.ledger.views(self.now, tag)
        return view

    def scrape(self, node=None):
        scrape = Scrape(self.ledger.views(self.now), node or NodeStatus(), {})
        return Series(render(scrape).decode())


def counter_mfu(before, after):
    """The documented query, between two scrapes."""
    flops, capacity = (
        after(name) - (before(name) if before else 0)
        for name in ("local_model_flops_total", "local_capacity_flops_total")
    )
    return flops / capacity
