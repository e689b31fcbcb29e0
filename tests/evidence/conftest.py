"""A simulation whose ranks keep a connection, and answer the daemon's requests for stacks."""

from dataclasses import replace

import pytest

from perfd._evidence import Stacks
from perfd.accounting._incremental import run_to_end
from perfd.accounting._state.process import Link
from perfd.client._transport import encode
from tests.support import simulation


class Rank(simulation.Rank):
    """Set `threads`, `collectives` and `failure` to say where it is."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.threads, self.collectives, self.failure = (), None, None
        self.link, self.request, self.requests = Link(), None, []

    def send(self, status="running"):
        sim, rank = self.sim, self.recorder.identity.rank_info.rank
        snapshot = self.recorder.snapshot(
            status, pid=4200 + rank, gives_stacks=self.options.evidence
        )
        stacks = None
        if self.request:
            is_second = self.requests[-2:] == ["collectives"] * 2
            stacks = Stacks(
                threads=self.threads, collectives=self.collectives if is_second else None
            )
        sim.deliver(encode(replace(snapshot, stacks=stacks, failure=self.failure)))
        if process := sim.ledger.process(snapshot.client_id):
            process.watch(self.link)
        if sim.now - sim.ledger.latest(snapshot.run).refreshed_at >= 0.25:
            run_to_end(sim.ledger.refresh(snapshot.run, sim.now))
        self.request = sim.ledger.ask(snapshot.client_id, sim.now)
        self.requests += filter(None, [self.request])
        self.due_at = sim.now + (0.25 if self.request else self.options.interval)

    def kill(self):
        self.link.closed_at = self.sim.now
        super().kill()

    def fail(self, failure):
        self.failure = failure
        self.end("failed")


@pytest.fixture
def sim(monkeypatch):
    monkeypatch.setattr(simulation, "Rank", Rank)
    return simulation.Simulation()
