"""Which rank failed first, for the orders in which real ranks end."""

from dataclasses import replace

import pytest

from perfd._evidence import Failure
from tests.evidence.examples import NAN, PEER_ERROR


@pytest.fixture
def ranks(sim):
    sim.train(ranks := sim.job(4, tag="t"), 9)
    return ranks


def message(sim):
    (finding,) = sim.view().findings
    assert finding.message == sim.view().evidence.message
    return finding.message


def kill(sim, ranks):
    for rank in ranks:
        sim.wait(0.04)
        rank.kill()


def test_the_exception_counts_also_if_a_peers_error_arrives_before_it(sim, ranks):
    ranks[0].fail(PEER_ERROR)  # rank 2 has closed its process group in a `finally`
    assert sim.findings() == {("failed_rank", None)}
    sim.wait(0.5)
    ranks[2].fail(NAN)
    kill(sim, [ranks[1], ranks[3]])
    assert message(sim) == (
        "Rank 2 (node0, pid 4202) failed first, after step 9, in `attend`, model.py:7, with "
        "ValueError: a NaN. Rank 0 then failed in a collective as a result. 2 ranks (1, 3) then "
        "ended without a last snapshot."
    )
    assert [each.ranks for each in sim.view().evidence.failures] == [(2,), (0,)]


def test_one_bug_on_all_ranks_is_one_finding(sim, ranks):
    for rank in reversed(ranks):
        sim.wait(0.01)
        rank.fail(NAN)
    assert sim.findings() == {("failed_rank", 3)}
    assert message(sim).endswith("3 ranks (0-2) raised the same exception.")


@pytest.mark.parametrize(("allocated", "is_fragmented"), [(78, False), (50, True)])
def test_an_out_of_memory_error_has_the_allocators_figures(sim, ranks, allocated, is_fragmented):
    sizes = {"allocated": allocated * 2**30, "reserved": 79 * 2**30, "peak": 78.5 * 2**30}
    ranks[1].recorder.watch.allocator_bytes = sizes
    ranks[1].fail(replace(NAN, exception="OutOfMemoryError", out_of_memory=True))
    told = f"had {allocated}.0 GiB allocated, 79.0 GiB reserved, 78.5 GiB allocated at the peak."
    assert (told in message(sim), sim.view().evidence.memory_bytes) == (True, sizes)
    assert ("expandable_segments" in message(sim)) == is_fragmented


@pytest.mark.parametrize("proof", ["a peer's error", "the command", "peers that live on"])
def test_a_kill_is_named_once_something_shows_that_it_was_no_cancel(sim, ranks, proof):
    ranks.pop(2).kill()
    if proof == "a peer's error":
        ranks[0].fail(PEER_ERROR)
    elif proof == "the command":
        kill(sim, ranks)
        sim.end_command("t", 1)
    else:
        sim.wait(40)
    assert sim.findings() == {("failed_rank", 2)}
    assert message(sim).startswith("Rank 2 (node0, pid 4202) died first, with no exception.")


def test_without_such_a_sign_the_order_is_told_and_nobody_is_accused(sim, ranks):
    kill(sim, ranks[::-1])
    sim.wait(40)
    assert sim.findings() == set()
    assert "Rank 3 (node0, pid 4203) ended first, 40 ms before" in sim.view().evidence.message


def test_a_rank_that_dies_after_ten_minutes_without_a_step_may_only_have_waited(sim):
    ranks = sim.job(2, tag="t")
    sim.wait(605)
    kill(sim, ranks)
    sim.end_command("t", 1)
    assert (sim.findings(), sim.view().evidence.ranks) == ({("failed_rank", None)}, ())
    assert "NCCL's timeout ends a rank that waits" in message(sim)


def test_a_node_whose_launcher_stops_all_its_ranks_accuses_none_of_them(sim):
    sim.train(ranks := sim.job(4, heard=[2, 3], per_node=2, tag="t"), 9)
    kill(sim, ranks)
    sim.end_command("t", 1)
    assert sim.findings() == {("failed_rank", None)}
    assert message(sim).startswith("Rank 2 (node1, pid 4202) died first of this daemon's ranks")


def test_a_cancel_has_no_evidence(sim, ranks):
    kill(sim, ranks[:3])
    ranks[3].fail(PEER_ERROR)
    sim.end_command("t", 143, 0.2)
    assert (sim.view().state, sim.findings(), sim.view().evidence) == ("cancelled", set(), None)


def test_a_rank_that_the_launcher_killed_after_a_peers_error_is_not_the_cause(sim):
    sim.train(ranks := sim.job(16, heard=[8, 9], per_node=2, tag="t"), 9)
    ranks[0].fail(PEER_ERROR)
    sim.wait(0.1)
    ranks[1].kill()
    sim.end_command("t", 1)
    assert sim.findings() == {("failed_rank", None)}
    assert "ranks that do not report to this daemon (14 of 16: 0-7, 10-15)" in message(sim)


def test_a_rank_that_runs_out_of_batches_takes_its_peers_along(sim, ranks):
    ranks[3].end("exited")
    sim.wait(0.3)
    ranks[0].fail(PEER_ERROR)
    assert sim.findings() == {("failed_rank", 3)}
    assert "same number of batches" in message(sim)


def test_a_rank_is_named_without_the_text_of_its_exception(sim, ranks):
    ranks[0].fail(Failure(from_a_peer=True))
    ranks[1].fail(Failure())
    assert message(sim).startswith("Rank 1 (node0, pid 4201) failed first, after step 9. Rank 0")


def test_an_exception_that_the_script_survives_is_withdrawn(sim, ranks):
    ranks[1].failure = NAN
    ranks[1].send("failed")
    ranks[1].failure = None
    ranks[1].end("finished")
    assert sim.findings() == set()


def test_a_connection_for_each_snapshot_is_no_sign_of_death(sim, ranks):
    for rank in ranks:
        rank.link = type(rank.link)(closed_at=sim.now)
        rank.send()
    sim.end_command("t", 1)
    assert (sim.findings(), sim.view().evidence) == (set(), None)
