"""Who is named in a hang: somebody, only if the evidence says so."""

import pytest

from perfd.client._environment.device import Device

UUID = "GPU-fa4e0000-0000-4000-8000-000000000005"


@pytest.fixture
def ranks(sim):
    ranks = [
        sim.rank(n, 8, per_node=4, device=Device("x", (UUID,)), peak_tflops=1000) for n in range(8)
    ]
    sim.train(ranks, 9)
    return ranks


def message(sim):
    (finding,) = sim.view().findings
    return finding.message


def test_the_rank_that_is_a_step_behind(sim, ranks):
    sim.train(ranks[:5] + ranks[6:], 1)
    sim.wait(20)
    assert sim.findings() == set()
    sim.wait(20)
    assert sim.findings() == {("hung_rank", 5)}
    assert message(sim).startswith(
        f"Rank 5 on node1, {UUID}, last reported step 9, while its peers reached step 10."
    )
    sim.train(ranks, 1)
    assert sim.findings() == set()


def test_it_is_still_named_once_its_peers_have_timed_out(sim, ranks):
    sim.train(ranks[1:], 1)
    sim.wait(100)
    for rank in ranks[1:]:
        rank.end("failed")
    assert sim.findings() == {("hung_rank", 0)}


@pytest.mark.parametrize("ahead", [0, 1, 8])
def test_nobody_if_all_or_most_look_alike(sim, ranks, ahead):
    sim.train(ranks[:ahead], 1)
    sim.wait(60)
    assert (sim.view().state, sim.findings()) == ("stalled", set())


def test_nobody_whose_snapshot_is_merely_older_as_a_stall_ends(sim, ranks):
    sim.wait(60)
    sim.train(ranks, 1, flush=False)
    for rank in ranks:
        rank.send()
        assert sim.findings() == set()


def test_a_rank_that_stops_while_its_peers_go_on(sim, ranks):
    sim.train(ranks[1:], 40)
    assert sim.findings() == {("hung_rank", 0)}


def test_the_rank_that_fell_silent_and_then_no_other(sim, ranks):
    sim.train(ranks[:2] + ranks[3:], 1)  # rank 2 is behind only because rank 6 has gone
    ranks[6].kill()
    sim.wait(40)
    assert sim.findings() == {("hung_rank", 6)}
    assert "stopped reporting 40 s ago, " in message(sim)
    assert "Its last snapshot had step 10." in message(sim)
    sim.wait(400)
    assert sim.findings() == {("hung_rank", 6)}


def test_nobody_if_the_whole_job_is_killed(sim, ranks):
    for rank in ranks:
        rank.kill()
        sim.wait(0.5)
    for _ in range(20):
        sim.wait(2)
        assert sim.findings() == set()


def test_a_rank_that_ran_out_of_batches(sim, ranks):
    ranks[3].end("exited")
    sim.train(sim.ranks, 1)
    sim.wait(40)
    assert "last reported step 9 and has exited" in message(sim)


@pytest.mark.parametrize(
    ("begin", "seconds", "place"),
    [
        (lambda recorder: recorder.begin_pause("data"), 40, "its loader"),
        (lambda recorder: recorder.begin_compute(), 40, "compute()"),
        (lambda recorder: recorder.begin_pause("checkpoint"), 910, "a pause"),
    ],
)
def test_the_rank_that_is_somewhere_else(sim, ranks, begin, seconds, place):
    begin(ranks[2].recorder)
    sim.wait(seconds - 15)
    assert sim.findings() == set()
    sim.wait(15)
    assert sim.findings() == {("hung_rank", 2)}
    assert f"is inside {place}, unlike its peers" in message(sim)
