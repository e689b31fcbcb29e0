"""Findings that compare ranks, or a run with its past."""

import random
from functools import partial

import pytest

from perfd.client._environment.device import Device
from perfd.devices.readings import Gpu
from tests.support.processes import H100

SLOW = [0.16, 0.36, 0.16, 0.16]


def message(sim, kind):
    (finding,) = [finding for finding in sim.view().findings if finding.kind == kind]
    return finding.message


def on_gpus(sim, world, **reasons):
    """Rank 1's GPU has these throttle reasons."""
    sim.gpus = [
        Gpu(index=n + 2, uuid=f"GPU-{n}", name=H100, up=True, throttled=reasons if n == 1 else {})
        for n in range(world)
    ]
    return [sim.rank(n, world, device=Device(H100, (f"GPU-{n}",))) for n in range(world)]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        pytest.param({"compute": SLOW}, {("slow_device", 1)}, id="slow"),
        pytest.param({"compute": None}, set(), id="no compute()"),
        pytest.param(
            {"compute": SLOW, "flops": [4e13, 9e13, 4e13, 4e13]}, {("imbalance", 1)}, id="more work"
        ),
        pytest.param(
            {"compute": SLOW, "flops": [4e13, 8e13, 4e13, 4e13]},
            {("imbalance", 1)},
            id="long sequences",
        ),
        pytest.param(
            {"compute": SLOW, "flops": [4e13, 5e13, 4e13, 4e13]},
            {("imbalance", 1), ("slow_device", 1)},
            id="both",
        ),
        pytest.param({"flops": [4e13, 1e13, 4e13, 4e13]}, set(), id="less work in the same time"),
        pytest.param(
            {"compute": [0.3, 0.3, 0.2, 0.2]}, {("slow_device", 0), ("slow_device", 1)}, id="half"
        ),
        pytest.param({"compute": [0.002, 0.004, 0.002, 0.002], "rest": 0.5}, set(), id="no cost"),
        pytest.param({"data": [0.01, 0.01, 0.3, 0.01]}, {("slow_input", 2)}, id="one loader"),
        pytest.param({"data": 0.3}, {("slow_input", None)}, id="every loader"),
        pytest.param({"compute": SLOW, "flops": None}, set(), id="no FLOPs to compare by"),
    ],
)
def test_causes_are_told_apart_and_clear(sim, step, expected):
    ranks = sim.job(4)
    sim.lockstep(ranks, 60, **{"flops": 4e13, "rest": 0, **step})
    assert sim.findings() == expected
    assert {(s.labels["kind"], s.labels["rank"]) for s in sim.scrape().find("run_finding")} == {
        (kind, "" if rank is None else str(rank)) for kind, rank in expected
    }
    sim.lockstep(ranks, 130, compute=0.3, rest=0, flops=step.get("flops", 1) and 4e13)
    assert sim.findings() - {("slowdown", None)} == set()


def test_a_collective_inside_compute_does_not_blame_the_rank_that_waits(sim):
    sim.lockstep(sim.job(2), 60, data=[0, 0.3], compute=[0.5, 0.2])
    assert sim.findings() == {("slow_input", 1)}


def test_a_faster_device_may_be_given_more(sim):
    ranks = [sim.rank(rank, 2, peak_tflops=peak) for rank, peak in enumerate((312, 989))]
    sim.lockstep(ranks, 60, flops=[4e13, 12e13])
    assert sim.findings() == set()


def test_without_flops_imbalance_goes_by_tokens(sim):
    ranks = sim.job(2)
    for step in range(30):
        sim.wait(1)
        for rank, tokens in zip(ranks, (1000, 3000), strict=True):
            rank.report(step, tokens)
    assert "Rank 1 on node0 is given 3.0 x the tokens" in message(sim, "imbalance")


def test_a_finished_run_keeps_its_findings(sim):
    ranks = sim.job(4)
    sim.lockstep(ranks, 60, compute=SLOW, flops=4e13)
    for rank in ranks:
        rank.end()
    assert sim.findings() == {("slow_device", 1)}


def test_a_hot_gpu_is_named_with_its_evidence(sim):
    ranks = on_gpus(sim, 4, hw_slowdown=True, hw_thermal=True)
    sim.lockstep(ranks, 60, compute=[0.15, 0.33, 0.15, 0.15], flops=4e13)
    assert sim.findings() == {("slow_device", 1)}
    assert sim.view().findings[0].explains == ("throttled",)
    assert sim.scrape()("run_finding", kind="throttled", rank="1") == 1  # for older alerts
    assert message(sim, "slow_device").startswith(
        "Rank 1 on node0, GPU 3, computes 2.2 x slower than its peers and is thermally throttled. "
    )
    sim.gpus = ()
    sim.lockstep(ranks, 60, compute=0.33, flops=4e13)
    assert sim.findings() == set()


def test_a_power_cap_is_no_fault(sim):
    sim.train(on_gpus(sim, 2, sw_power_cap=True, idle=True, sw_thermal=False), 30)
    assert sim.findings() == set()


def test_lengths_that_vary_by_chance_name_nobody(sim):
    ranks, noise = sim.job(8), random.Random(0)
    for _ in range(150):
        work = [noise.lognormvariate(0, 0.4) for _ in ranks]
        sim.lockstep(ranks, 1, compute=[3 * w for w in work], flops=[1e15 * w for w in work])
        assert sim.findings() == set()


@pytest.mark.parametrize("flops", [4e14, None])
def test_a_sudden_slowdown_holds_for_as_long_as_it_lasts(sim, flops):
    ranks = sim.job(2)
    sim.train(ranks, 150, flops=flops)
    sim.train(ranks, 60, seconds=1.5, flops=flops)
    assert "slowed suddenly" in message(sim, "slowdown")
    sim.train(ranks, 1000, seconds=1.5, flops=flops)
    assert f"67% of its earlier {'FLOPs' if flops else 'tokens'}" in message(sim, "slowdown")
    sim.train(ranks, 50, flops=flops)
    assert sim.findings() == set()


def test_a_slowdown_over_hours_is_seen_and_after_a_day_is_the_usual_pace(sim):
    ranks = sim.job(1, interval=10)
    for minute in range(300):
        sim.train(ranks, 6, seconds=10 * (1 + minute / 600))
    assert "slowed gradually" in message(sim, "slowdown")
    sim.train(ranks, 5900, seconds=15)
    assert sim.findings() == set()


def test_more_pauses_or_larger_batches_are_no_slowdown(sim):
    ranks = sim.job(2)
    sim.train(ranks, 200)
    for _ in range(20):
        with sim.pause(ranks, "eval"):
            sim.wait(10)
        sim.train(ranks, 5, seconds=2, tokens=2000, flops=8e14)
        assert sim.findings() == set()


@pytest.mark.parametrize("waits_in", ["compute", "data", "backward"])
def test_a_rank_that_waits_out_rank_0s_frequent_evaluations_is_not_blamed(sim, waits_in):
    ranks = sim.job(2)
    peer = ranks[1].recorder
    sim.lockstep(ranks, 300)
    for _ in range(100):
        begin, end = {
            "compute": (peer.begin_compute, peer.end_compute),
            "data": (partial(peer.begin_pause, "data"), partial(peer.end_pause, "data")),
            "backward": (int, int),
        }[waits_in]
        begin()
        with sim.pause(ranks[:1], "eval"):
            sim.wait(1.5)
        end()
        sim.lockstep(ranks, 3)
        assert sim.findings() == set()
