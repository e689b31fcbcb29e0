"""The daemon's real recorder, on a clock that the test moves."""

import json

from perfd._records.encoding import encode
from perfd._records.report import launch_report
from perfd.accounting import Ledger
from perfd.accounting._incremental import run_to_end
from perfd.server._recorder import Recorder
from perfd.server.intake import parse_snapshot
from tests.support.simulation import UNIX_OFFSET


class Recording:
    """One daemon. It stands in for its own scheduler and writer, and keeps what was saved."""

    def __init__(self, clock, limits, unix_offset=UNIX_OFFSET):
        self.clock = clock
        self.saved = {}  # by id
        self.ledger = Ledger(limits, clock(), unix_offset)
        self.recorder = Recorder(self.ledger, self, clock, limits.expire_after, self)

    start = staticmethod(run_to_end)

    def save(self, record):
        self.saved[record["id"]] = record

    def forget(self, record_id, *, delete=False):
        if delete:
            self.saved.pop(record_id, None)

    def take(self, snapshot, device_peak):
        self.ledger.ingest(snapshot, device_peak, self.clock())
        self.recorder.after(snapshot)

    def look(self):
        run_to_end(self.recorder.look_at_all())

    @property
    def files(self):
        return [encode(record) for record in self.saved.values()]

    @property
    def records(self):
        self.recorder.save_all()
        return [json.loads(data) for data in self.files]


class Recordings:
    """Gives a simulation's snapshots to a central daemon, and also to one on each rank's node."""

    def __init__(self, sim, *, by_node=False, period=2.0):
        self.sim, self.period, self.due_at = sim, period, sim.now + period
        self.central, self.nodes, self.by_node = self._new(), {}, by_node
        sim.ledger, sim.deliver = self.central.ledger, self.deliver
        sim.ranks.append(self)  # so that the simulation calls `send` when it is due

    def _new(self):
        return Recording(lambda: self.sim.now, self.sim.limits)

    def deliver(self, wire):
        snapshot = parse_snapshot(wire)
        device_peak = self.sim.resolver.resolve(snapshot, (), self.sim.now)
        self.central.take(snapshot, device_peak)
        if self.by_node:
            if snapshot.host not in self.nodes:
                self.nodes[snapshot.host] = self._new()
            self.nodes[snapshot.host].take(snapshot, device_peak)

    def send(self):
        self.due_at = self.sim.now + self.period
        for daemon in (self.central, *self.nodes.values()):
            daemon.look()

    def report(self, price=None):
        (record,) = self.central.records
        return launch_report([record], price, record["update_time"])

    def node_records(self):
        return [record for daemon in self.nodes.values() for record in daemon.records]


def write(folder, records):
    """Write each record to a file of its own, and return the paths."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{record['id']}.json" for record in records]
    for path, record in zip(paths, records, strict=True):
        path.write_text(json.dumps(record))
    return paths
