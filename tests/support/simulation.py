"""The real recorder, wire format, ledger and exposition, on a clock that the test moves."""

import contextlib
import json
from functools import partial

from perfd.accounting import Ledger, Limits
from perfd.client._environment.device import Device
from perfd.client._environment.identity import Identity
from perfd.client._environment.launchers import RankInfo
from perfd.client._options import Options
from perfd.client._recording.checkpoint import parse_state
from perfd.client._recording.recorder import Recorder
from perfd.client._transport import encode
from perfd.devices.rating import PeakResolver
from perfd.devices.readings import NodeStatus
from perfd.metrics.catalog import Scrape
from perfd.metrics.exposition import render
from perfd.protocol import Ending
from perfd.server.intake import parse_ending, parse_snapshot
from perfd.simulation._steps import play_step
from perfd.simulation.timeline import Timeline
from tests.support.series import Series

PEAK = 1e15  # of every device that a test does not name
UNIX_OFFSET = 1_700_000_000


class Rank:
    """A trainer's process, which sends a snapshot every interval until it is killed or ends."""

    def __init__(self, sim, identity, options, device):
        self.sim = sim
        self.options = options
        self.resident_bytes = None
        self.recorder = Recorder(
            options,
            identity,
            lambda: device,
            lambda: sim.now,
            unix_clock=lambda: sim.now + sim.unix_offset,
            resident_bytes=lambda: self.resident_bytes,
        )
        self.recorder.follow_limits(
            sim.limits.stall_after, sim.limits.start_limit, sim.limits.pause_limit
        )
        self.step = 0
        self.due_at = sim.now
        self.reachable = True

    def report(self, step, tokens, flops=None, *, padding=(0, 0), recompute=0, samples=0):
        self.step = step
        self.recorder.report((step, tokens, flops, *padding, recompute, samples))

    def state_dict(self):
        return json.loads(json.dumps(self.recorder.save(self.recorder.identity).as_dict()))

    def load(self, state):
        self.recorder.load(parse_state(state))
        self.step = state["step"] or 0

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
        self.unix_offset = UNIX_OFFSET  # of the trainers' clocks
        self.ranks = []
        self.limits = Limits(**limits)
        self.resolver = PeakResolver({}, "boot")
        self.gpus = ()
        self.restart_daemon()

    def restart_daemon(self, **options):
        self.ledger = Ledger(self.limits, self.now, UNIX_OFFSET, **options)

    def rank(self, rank=0, world=1, *, per_node=None, device=None, launch="", **options):
        if device is None and "device_name" not in options:
            options.setdefault("peak_tflops", PEAK / 1e12)
        node, local_rank = divmod(rank, per_node or world)
        rank_info = RankInfo("torchrun", rank, world, local_rank, per_node or world)
        boot_id = f"boot{node}" if node else "boot"
        run, host = options.pop("run", "job"), options.pop("host", f"node{node}")
        identity = Identity(run, rank_info, host, boot_id, launch)
        self.ranks.append(Rank(self, identity, Options(**options), device or Device("sim")))
        self.ranks[-1].send()
        return self.ranks[-1]

    def job(self, world, *, heard=None, **options):
        return [self.rank(rank, world, **options) for rank in heard or range(world)]

    def deliver(self, wire):
        snapshot = parse_snapshot(wire)
        return self.ledger.ingest(
            snapshot, self.resolver.resolve(snapshot, self.gpus, self.now), self.now
        )

    def end_command(self, tag, exit_code, seconds_since_cancel=None):
        """What `perfd run` sends when its command has ended."""
        ending = Ending(tag=tag, exit_code=exit_code, seconds_since_cancel=seconds_since_cancel)
        return self.ledger.end(parse_ending(encode(ending)), self.now)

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

    @contextlib.contextmanager
    def pause(self, ranks, name):
        for rank in ranks:
            rank.recorder.begin_pause(name)
        yield
        for rank in ranks:
            rank.recorder.end_pause(name)

    def lockstep(self, ranks, steps, *, compute=0.5, data=0, flops=2e14, rest=0.1, tokens=1000):
        """Each rank waits for `data` and computes, and all then spend `rest` seconds together.

        All but `rest` are one value, or one for each rank. A `compute` of None is 0.5 s, unmarked.
        """
        columns = [x if isinstance(x, list) else [x] * len(ranks) for x in (data, compute, flops)]
        events = []
        for rank, wait, work, _ in zip(ranks, *columns, strict=True):
            recorder = rank.recorder
            events.append((wait, partial(recorder.end_pause, "data")))
            events.append((wait, work and recorder.begin_compute))
            events.append((wait + (work or 0.5), work and recorder.end_compute))
        events.sort(key=lambda event: event[0])
        for _ in range(steps):
            began_at = self.now
            for rank in ranks:
                rank.recorder.begin_pause("data")
            for seconds, action in events:
                self.wait(max(began_at + seconds - self.now, 0))
                if action:
                    action()
            self.wait(rest)
            for rank, amount in zip(ranks, columns[2], strict=True):
                rank.report(rank.step + 1, tokens, amount)

    def steps(self, ranks, steps, phases, *, transfer=0.0, flops=2e14, tokens=1000, **more):
        """Each rank runs `phases(rank, step)`, a table of seconds, and then waits for the others.

        `flops` is one value, or a function like `phases`.
        """
        for _ in range(steps):
            timeline, began_at, step = Timeline(), self.now, ranks[0].step + 1
            tables = [phases(number, step) for number in range(len(ranks))]
            length = max(sum(table.values()) for table in tables) + transfer
            for rank, table in zip(ranks, tables, strict=True):
                waited = length - sum(table.values()) if len(ranks) > 1 else 0
                play_step(timeline, rank.recorder, [*table.items(), ("communication", waited)])
            timeline.after(length + 1, bool)
            while timeline.next_at < length + 1:
                self.wait(max(began_at + timeline.next_at - self.now, 0))
                timeline.run_until(timeline.next_at)
            for number, rank in enumerate(ranks):
                rank.report(step, tokens, flops(number, step) if callable(flops) else flops, **more)
        for rank in ranks:
            rank.send()

    def flush(self):
        for rank in self.ranks:
            rank.send()

    def findings(self):
        return {(finding.kind, finding.rank) for finding in self.view().findings}

    def view(self, tag=None):
        (view,) = self.ledger.views(self.now, tag)
        return view

    def scrape(self, node=None, snapshots=None, refusals=None, expected_gpus=None):
        views = self.ledger.views(self.now)
        counts = snapshots or {}, refusals or {}, self.ledger.detector_errors
        scrape = Scrape(views, node or NodeStatus(), *counts, expected_gpus)
        return Series(render(scrape).decode())


def counter_mfu(before, after):
    """The documented query, between two scrapes."""
    flops, capacity = (
        after(name) - (before(name) if before else 0)
        for name in ("local_model_flops_total", "local_capacity_flops_total")
    )
    return flops / capacity
