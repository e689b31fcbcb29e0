"""A GPU's energy, from the poller's readings to the runs that are on it."""

import pytest
from pytest import approx

from perfd.client._environment.device import Device
from perfd.devices.derived import Deriver
from perfd.devices.readings import Gpu, Slice
from tests.support.processes import H100, FakeDriver

uuid = FakeDriver.uuid


class Node:
    """Two GPUs of 300 W, read every second."""

    def __init__(self, sim, **fields):
        self.sim, self.fields, self.deriver = sim, fields, Deriver()
        self.counter, self.has_counter, self.is_up = 5e6, True, True
        self.read()

    def read(self):
        readings = {"power_watts": 300} if self.is_up else {}
        if self.has_counter and self.is_up:
            readings["energy_joules_total"] = self.counter
        gpus = [
            Gpu(index=n, uuid=uuid(n), up=True, readings=readings, **self.fields) for n in (0, 1)
        ]
        self.sim.gpus = self.deriver.extend(gpus[: 1 if self.fields else 2], self.sim.now)

    def run(self, name, *uuids, **options):
        return self.sim.rank(run=name, device=Device(H100, uuids), **options)

    def train(self, ranks, seconds):
        for _ in range(seconds):
            self.sim.train(ranks, 1, flush=False)
            self.counter += 300
            self.read()
            for rank in ranks:
                rank.send()

    def joules(self):
        found = self.sim.scrape().find("local_energy_joules_total")
        return {sample.labels["run"]: sample.value for sample in found}


def test_three_runs_on_one_gpu_add_up_to_its_energy(sim):
    node = Node(sim)
    ranks = [node.run(name, uuid(0)) for name in "abc"]
    node.train(ranks, 101)
    assert node.joules() == approx({"a": 10_000, "b": 10_000, "c": 10_000})
    assert sim.scrape()("run_tokens_per_joule", run="a") == approx(1000 / 100)
    ranks.pop().end()
    ranks.pop().kill()  # it pays for its last five seconds
    node.train(ranks, 100)
    assert node.joules() == approx({"a": 39_250, "b": 10_750, "c": 10_000})
    assert [s.labels for s in sim.scrape().find("local_gpu_info")] == [
        {"run": "a", "uuid": uuid(0)}
    ]


def test_a_run_pays_for_its_own_time_alone_and_not_for_each_of_its_ranks(sim):
    node = Node(sim)
    node.train([], 50)
    pair = [node.run("pair", uuid(0), rank=rank, world=2) for rank in (0, 1)]
    node.train([*pair, node.run("both", uuid(0), uuid(1), devices=2)], 11)
    assert node.joules() == approx({"pair": 1500, "both": 1500 + 3000})
    assert len(sim.scrape().find("local_gpu_info", run="both")) == 2


def test_slices_share_by_their_sms(sim):
    slices = tuple(Slice(uuid=f"MIG-{sms}", readings={"sms": sms}) for sms in (60, 15))
    node = Node(sim, is_partitioned=True, slices=slices)
    large = [node.run("large", "MIG-60", rank=rank, world=2) for rank in (0, 1)]
    node.train([*large, node.run("small", "MIG-15")], 11)
    assert node.joules() == approx({"large": 2400, "small": 600})
    assert sim.scrape()("local_gpu_info", run="small", uuid=uuid(0)) == 1


@pytest.mark.parametrize("change", [{"counter": 0}, {"counter": 9e9}, {"has_counter": False}])
def test_a_counter_that_resets_leaps_or_goes_changes_nothing(sim, change):
    node = Node(sim)
    ranks = [node.run("job", uuid(0))]
    node.train(ranks, 11)
    vars(node).update(change)
    node.train(ranks, 10)
    assert node.joules() == approx({"job": 6000})


def test_tokens_per_joule_leaves_out_the_time_without_readings(sim):
    node = Node(sim)
    ranks = [node.run("job", uuid(0))]
    for node.is_up in (True, False, True):
        node.train(ranks, 20)
    assert sim.view().overall.tokens_per_joule == approx(1000 / 300)
    assert node.joules() == approx({"job": 59 * 300})


def test_energy_goes_on_between_two_polls(sim):
    node = Node(sim)
    sim.train([node.run("job", uuid(0))], 5)
    assert sim.view().overall.tokens_per_joule == approx(1000 / 300)


def test_the_whole_jobs_tokens_are_set_against_one_gpus_share_of_them(sim):
    node = Node(sim)
    node.train([node.run("job", uuid(0), world=8, scope="job")], 10)
    assert sim.view().overall.tokens_per_joule == approx(1000 / 8 / 300)


def test_a_run_on_the_cpu_or_on_another_node_has_no_energy(sim):
    node = Node(sim)
    node.train([sim.rank(run="cpu", device=Device("cpu")), node.run("far", uuid(9))], 10)
    assert node.joules() == {}
    cpu, far = sim.ledger.views(sim.now)
    assert (cpu.overall.energy_joules, far.overall.tokens_per_joule) == (None, None)
    assert "does not read the GPUs" in far.overall.absent["tokens_per_joule"]
    assert (cpu.local_gpus, far.local_gpus) == ((), (uuid(9),))


def test_a_gpu_that_holds_memory_and_does_nothing_says_for_how_long():
    deriver = Deriver()

    def held(now, utilization, gigabytes):
        readings = {"memory_used_bytes": gigabytes * 1e9, "memory_total_bytes": 80e9}
        gpu = Gpu(index=0, readings={**readings, "utilization_ratio": utilization})
        return deriver.extend([gpu], now)[0].readings["held_idle_seconds"]

    polls = [(0, 0, 0.5), (10, 0, 0.5), (20, 0, 60), (50, 0.01, 60), (60, 0.9, 60), (70, 0, 60)]
    assert [held(*poll) for poll in polls] == [0, 0, 0, 30, 0, 0]
