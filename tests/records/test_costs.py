"""Device-hours and their cost, by cause. The expected values are arithmetic."""

import pytest
from pytest import approx

from tests.support.recording import Recordings

PRICE = 3600  # so that a device-second costs 1


def by_cause(report):
    return {each["cause"]: each["cost"] for each in report["causes"]}


def train(sim, **options):
    """Two ranks start for 10 s, make 100 steps of 1 s, save for 20 s, and stop for 5 s."""
    ranks, phases = (
        sim.job(2, **options),
        {"data": 0.1, "forward": 0.2, "backward": 0.4, "optimizer": 0.1},
    )
    sim.train(ranks, 1, seconds=10)
    for number in range(2):
        sim.steps(ranks, 50, lambda *_: phases, transfer=0.2, flops=3e14)
        if not number:
            with sim.pause(ranks, "checkpoint"):
                sim.wait(20)
    sim.wait(5)
    for rank in ranks:
        rank.end()


def test_the_causes_divide_the_whole_cost(sim):
    daemons = Recordings(sim)
    train(sim)
    report = daemons.report(PRICE)
    assert (report["cost"], report["device_hours"]) == approx((2 * 135, 2 * 135 / 3600))
    assert report["cost_per_million_tokens"] == approx(270 / 0.202)
    seconds = {"model": 30, "kernels": 30, "data": 10, "optimizer": 10, "communication": 20}
    expected = {name: 2 * s for name, s in (seconds | {"checkpoint": 20, "startup": 15}).items()}
    assert {n: c for n, c in by_cause(report).items() if c > 0.5} == approx(expected, abs=0.7)
    assert sum(by_cause(report).values()) == approx(270)
    assert {loss["cause"]: loss["cost"] for loss in report["losses"]}["checkpoint"] == approx(40)


def test_without_a_peak_the_time_is_divided(sim):
    daemons = Recordings(sim)
    train(sim, device_name="Acme 9000")
    report = daemons.report(PRICE)
    seconds = {"forward": 20, "backward": 40, "data": 10, "optimizer": 10, "communication": 20}
    expected = {name: 2 * s for name, s in (seconds | {"checkpoint": 20, "startup": 15}).items()}
    assert {n: c for n, c in by_cause(report).items() if c > 0.5} == approx(expected, abs=0.7)
    assert {each["peak_ratio"] for each in report["causes"]} == {None}


def test_the_tokens_of_a_loaded_state_do_not_make_this_launch_cheaper(sim):
    (earlier,) = sim.job(1)
    sim.train([earlier], 900)
    state = earlier.state_dict()
    earlier.kill()
    daemons, (rank,) = Recordings(sim), sim.job(1)
    rank.load(state)
    sim.train([rank], 100)
    rank.end()
    report = daemons.report(PRICE)
    assert (report["trained_tokens"], report["cost"]) == (1_000_000, approx(100))
    assert report["cost_per_million_tokens"] == approx(100 / 0.1)
    assert any("earlier launches" in note for note in report["notes"])


@pytest.mark.parametrize("name", ["model", "startup"])
def test_a_phase_cannot_take_the_place_of_another_cause(sim, name):
    daemons, ranks = Recordings(sim), sim.job(1)
    sim.steps(ranks, 101, lambda *_: {"forward": 0.5, name: 0.5}, flops=2e14)
    costs = by_cause(daemons.report(PRICE))
    assert (costs["model"], costs[f"{name} (phase)"]) == approx((20, 50), abs=0.6)


def test_without_a_price_there_is_no_cost(sim):
    daemons = Recordings(sim)
    train(sim)
    report = daemons.report()
    assert (report["cost"], set(by_cause(report).values())) == (None, {None})
    assert b"cost" not in b"".join(daemons.central.files)
