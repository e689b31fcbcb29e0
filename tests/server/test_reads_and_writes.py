"""A read changes nothing, and a write leaves the run's view to a background task."""

import json
import threading

import pytest
from pytest import approx

from perfd.accounting import ledger
from perfd.server.daemon import Daemon
from perfd.server.settings import Address, Settings
from tests.support.processes import request, wait_for
from tests.support.simulation import Simulation
from tests.support.snapshots import snapshot


class Clocked:
    """A real daemon in this process, on a clock that the test moves."""

    def __init__(self):
        self.now = 0.0
        settings = Settings(listen=Address("127.0.0.1", 0))
        self.daemon = Daemon(settings, lambda: self.now, lambda: ("none", ()))

    def get(self, path):
        return request(str(self.daemon.address), path)[1]

    def post(self, steps, rank=0, world=1, **fields):
        identity = {"rank": rank, "world": world, "client_id": str(rank), "interval_seconds": 2}
        body = json.dumps(snapshot("job", steps, **identity, **fields))
        headers = {"Content-Type": "application/json"}
        reply = request(str(self.daemon.address), "/api/v1/snapshots", body, headers)[1]
        return json.loads(reply)["figures"]


@pytest.fixture
def node(monkeypatch):
    async def never(recorder, also):
        """The recorder's timer builds views too. It runs on real time, not on the test's clock."""

    monkeypatch.setattr("perfd.server._recorder.Recorder.run", never)
    (clocked := Clocked()).daemon.start()
    yield clocked
    clocked.daemon.stop()


def test_reading_often_or_never_ends_in_the_same_views_and_history():
    ends = []
    for is_read in (False, True):
        sim = Simulation()
        ranks = sim.job(4)
        for round_number in range(40):
            if round_number == 5:
                ranks.pop().end()
            sim.lockstep(ranks, 20, compute=[0.9] + [0.5] * (len(ranks) - 1))
            if is_read:
                sim.ledger.views(sim.now)
                sim.ledger.views(sim.now + 10**6)  # by when every rank has expired
                sim.ledger.sources("job", sim.now)
        ends.append((sim.view(), sim.ledger.history("job", sim.now), sim.ledger.latest("job")))
    assert ends[0] == ends[1]
    assert (ends[0][0].local_ranks, ends[0][0].findings[0].kind) == (3, "slow_device")


def test_reads_add_nothing_to_the_history_and_hide_an_expired_run(node):
    node.post(10)
    for node.now in (10, 20):
        node.get("/metrics")
        assert len(json.loads(node.get("/api/v1/runs?history=true"))["history"]["job"]) == 1
    node.now = 301
    assert json.loads(node.get("/api/v1/runs"))["runs"] == []
    assert 'run="job"' not in node.get("/metrics")


def test_a_runs_view_is_built_once_in_an_interval_and_no_routine_write_waits(node, monkeypatch):
    for rank in range(64):
        node.post(2, rank, 64)
    builds, may_end, build = [], threading.Event(), ledger.build_run_view

    def held_up(*arguments, **options):
        builds.append(node.now)
        while not may_end.is_set():
            yield
        return (yield from build(*arguments, **options))

    monkeypatch.setattr(ledger, "build_run_view", held_up)
    monkeypatch.setattr("perfd.server._scheduler._TURN_SECONDS", 0.001)
    node.now = 2
    assert {node.post(4, rank, 64)["step"] for rank in range(64)} == {3}
    may_end.set()
    wait_for(lambda: node.post(4, 0, 64)["step"] == 5)
    assert node.post(4, 0, 64)["trained_tokens"] == 64 * 5 * 4096
    assert builds == [2]


def test_no_reply_has_figures_from_before_a_long_gap_or_the_end(node):
    for rank in (0, 1):
        node.post(2, rank, 2)
    node.now = 20
    assert node.post(22, 0, 2)["step"] == 23
    node.now = 20.5
    assert node.post(23, 1, 2, status="failed")["state"] == "failed"


def test_the_reply_to_a_runs_only_process_includes_its_snapshot(node):
    assert [node.post(steps)["step"] for steps in (2, 3, 4)] == [3, 4, 5]
    assert node.post(5)["mfu_ratio"] == approx(0.4)


def test_a_run_that_reads_have_shown_as_gone_starts_its_counters_anew(sim):
    sim.train(ranks := sim.job(1), 5)
    ranks[0].end()
    sim.wait(299.75)
    sim.rank(run="another")  # whose write looks for expired ranks, a moment too early
    sim.wait(0.5)
    assert sim.scrape()("local_tokens_total", run="job") is None
    sim.job(1)
    assert sim.scrape()("local_tokens_total", run="job") == 0
