"""Whatever the network and the ranks do, counters never fall and no work counts twice."""

import json
from collections import Counter

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from pytest import approx

from tests.support.simulation import PEAK, Simulation

WORLD = 3
ranks = st.integers(0, WORLD - 1)
picks = st.integers(0, 1000)


class UnreliableNetwork(RuleBasedStateMachine):
    """Snapshots pile up in flight; any of them may arrive at any time, often, or never."""

    def __init__(self):
        super().__init__()
        self.sim = Simulation(window=5, stall_after=5, start_limit=10, expire_after=20)
        self.deliver, self.in_flight = self.sim.deliver, []
        self.sim.deliver = self.in_flight.append
        self.sim.ranks = self.processes = []
        self.current = self.sim.job(WORLD, scope="rank")
        self.delivered = Counter()  # the highest total of tokens that each client got through
        self.ages = Counter()  # and its highest age
        self.counters = {}
        self.in_forgotten_runs = Counter()
        self.any_was_forgotten = False

    @rule(rank=ranks, steps=st.integers(1, 4), seconds=st.sampled_from([0, 0.1, 1, 3]))
    def train(self, rank, steps, seconds):
        # Every report is 1 token and 1e12 FLOPs, so both counters count reports.
        for _ in range(steps):
            self.sim.now += seconds
            self.current[rank].report(self.current[rank].step + 1, 1, 1e12)
            self.current[rank].send()

    @rule(seconds=st.sampled_from([1, 7, 12, 25]))
    def let_time_pass(self, seconds):
        self.sim.now += seconds

    @rule(rank=ranks, name=st.sampled_from(["data", "eval"]), seconds=st.sampled_from([1, 7]))
    def pause(self, rank, name, seconds):
        self.current[rank].recorder.begin_pause(name)
        self.sim.now += seconds
        self.current[rank].send()
        self.current[rank].recorder.end_pause(name)

    @rule(rank=ranks)
    def send_a_heartbeat(self, rank):
        self.current[rank].send()

    @rule(rank=ranks, seconds=st.sampled_from([7, 12]))
    def hang_and_be_heard(self, rank, seconds):
        self.sim.now += seconds
        self.counters_never_fall_and_count_nothing_twice()  # sees the run expire, if it does
        self.current[rank].send()
        self.deliver_out_of_order([0], duplicate=True)

    @rule(rank=ranks, status=st.sampled_from([None, "failed", "finished"]))
    def restart(self, rank, status):
        if status:
            self.current[rank].send(status)
        self.current[rank] = self.sim.rank(rank, WORLD, scope="rank")

    @precondition(lambda self: self.in_flight)
    @rule(chosen=st.lists(picks, min_size=1, max_size=6), duplicate=st.booleans())
    def deliver_out_of_order(self, chosen, duplicate):
        for pick in chosen[: len(self.in_flight)]:
            index = -1 - pick % len(self.in_flight)
            wire = self.in_flight[index] if duplicate else self.in_flight.pop(index)
            self.deliver(wire)
            snapshot = json.loads(wire)
            self.delivered |= {snapshot["client_id"]: snapshot["total"]["tokens"]}
            self.ages |= {snapshot["client_id"]: snapshot["age_seconds"]}

    @precondition(lambda self: self.in_flight)
    @rule(pick=picks)
    def drop(self, pick):
        self.in_flight.pop(pick % len(self.in_flight))

    @invariant()
    def counters_never_fall_and_count_nothing_twice(self):
        views = self.sim.ledger.views(self.sim.now)
        ledger = self.sim.ledger
        expired = [each for each in ledger._processes.values() if each.has_expired(self.sim.now)]
        self.any_was_forgotten |= bool(ledger._tombstones or expired)
        counters = {k: v for view in views for k, v in vars(view.counters).items() if v is not None}
        counters |= counters.pop("device_seconds", {}) | counters.pop("phase_seconds", {})
        if not views:  # the run's series have ended; the next ones start anew
            self.in_forgotten_runs.update(self.counters)
        assert all(value >= self.counters.get(name, 0) for name, value in counters.items())
        self.counters = counters

        counted = Counter(counters) + self.in_forgotten_runs
        reports = self.delivered.total()
        assert counted["tokens"] <= reports
        if not self.any_was_forgotten:
            assert counted["tokens"] == reports
        if views and not views[0].trained_estimated:
            assert (views[0].trained_tokens or 0) <= reports
        warmups = sum(tokens > 0 for tokens in self.delivered.values())
        assert counted["model_flops"] <= (reports - warmups) * 1e12
        assert counted["capacity_flops"] <= PEAK * self.ages.total() * (1 + 1e-9)
        for view in views:
            assert view.peak_share_ratio is None or sum(view.peak_share_ratio.values()) == approx(1)
            assert 0 <= (view.goodput_ratio or 0) <= 1

    @invariant()
    def the_scrape_has_no_series_twice_and_no_negative_value(self):
        samples = self.sim.scrape().samples
        assert len({(s.name, *s.labels.values()) for s in samples}) == len(samples)
        assert all(0 <= sample.value < float("inf") for sample in samples)

    def teardown(self):
        """With nothing forgotten, one last snapshot from each process makes up for all losses."""
        if self.any_was_forgotten:
            return
        for process in self.processes:
            self.deliver(process.wire("exited"))
        counters = self.sim.view().counters
        assert counters.tokens == sum(process.step for process in self.processes)
        timed_reports = sum(max(process.step - 1, 0) for process in self.processes)
        assert counters.model_flops == approx(timed_reports * 1e12)


TestUnreliableNetwork = UnreliableNetwork.TestCase
# Shrinking a failure would take minutes.
TestUnreliableNetwork.settings = settings(
    max_examples=100, stateful_step_count=40, phases=[Phase.generate]
)
