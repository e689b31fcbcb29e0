"""Restarts, and two jobs under one name."""

from dataclasses import replace

import pytest
from pytest import approx

from perfd.client._environment.launchers import RankInfo
from tests.support.simulation import UNIX_OFFSET, counter_mfu


def kill(ranks):
    for rank in ranks:
        rank.kill()


def listed(series):
    return [int(sample.labels["rank"]) for sample in series.find("rank_info")]


@pytest.mark.parametrize("downtime", [0.5, 60])
def test_a_resumed_run_has_its_true_rate_at_once(sim, downtime):
    old = sim.job(2)
    sim.train(old, 3875)
    kill(old)
    sim.wait(downtime)
    new, resumed_at = sim.job(2), sim.now
    for rank in new:
        rank.step = 3800
    sim.train(new, 1)
    assert sim.scrape()("run_step") == 3801
    sim.train(new, 1)
    series = sim.scrape()
    assert (series.state(), series.findings()) == ("running", set())
    assert series("run_tokens_per_second") == approx(2000)
    assert series("run_start_time_seconds") == approx(resumed_at + UNIX_OFFSET, abs=1e-3)
    assert series("local_tokens_total") == series("run_trained_tokens") == 2 * 3877 * 1000
    assert series("run_trained_estimated") == 1
    assert counter_mfu(None, series) == approx(0.4)


def test_a_new_attempt_clears_a_failure_before_its_first_report(sim):
    old = sim.job(2)
    sim.train(old, 5)
    old[0].end("failed")
    old[1].kill()
    sim.wait(10)
    sim.rank(0, 2)
    assert (sim.scrape().state(), listed(sim.scrape())) == ("starting", [0])


def test_a_smaller_world_retires_the_ranks_that_are_gone(sim):
    old = sim.job(8)
    sim.train(old, 10)
    kill(old)
    new = sim.job(4)
    for steps in (2, 60, 400):
        sim.train(new, steps)
        series = sim.scrape()
        assert (series.state(), listed(series)) == ("running", [0, 1, 2, 3])
        assert (series("run_world_devices"), series("run_coverage_ratio")) == (4, 1)
    assert series("run_trained_tokens") == 80_000 + 4 * 462_000


@pytest.mark.parametrize(("downtime", "launch"), [(5, "second"), (60, "")])
def test_a_node_that_comes_back_with_other_ranks_retires_its_old_ones(sim, downtime, launch):
    old = sim.job(4, heard=[0, 1])
    sim.train(old, 10)
    kill(old)
    sim.wait(downtime)
    sim.train(sim.job(4, heard=[2, 3], launch=launch), 40)
    assert (sim.scrape().state(), listed(sim.scrape())) == ("running", [2, 3])


def test_one_restarted_rank_leaves_the_others_alone(sim):
    ranks = sim.job(4)
    sim.train(ranks, 10)
    ranks[2].end("failed")
    ranks[2] = sim.rank(2, 4)
    assert listed(sim.scrape()) == [0, 1, 2, 3]
    sim.train(ranks, 10)
    series = sim.scrape()
    assert (series.state(), series.findings()) == ("running", set())
    assert series("run_trained_tokens") == 80_000
    assert series("rank_model_flops_total", rank="2") == approx(18 * 4e14)


@pytest.mark.parametrize(("second_world", "head_start"), [(2, 0), (2, 20), (4, 20)])
def test_two_live_jobs_under_one_name_are_flagged_until_one_ends(sim, second_world, head_start):
    first = sim.job(2)
    sim.train(first, head_start)
    second = sim.job(second_world)
    sim.train(first + second, 5)
    series = sim.scrape()
    assert series("run_finding", kind="duplicate_rank", rank="1") == 1
    assert series("run_mfu_ratio") is series("run_trained_tokens") is None
    assert len(listed(series)) == len(set(listed(series)))
    assert "PERFD_RUN" in sim.view().absent["mfu_ratio"]

    kill(second)
    sim.train(first, 35)
    series = sim.scrape()
    assert (series.state(), series.findings(), listed(series)) == ("running", set(), [0, 1])
    assert series("run_tokens_per_second") == approx(2000)


def test_two_jobs_under_one_name_are_not_merged_in_silence_once_they_have_ended(sim):
    first, second = sim.job(2), sim.job(2)
    sim.train(first + second, 10)
    for rank in first:
        rank.end()
    sim.train(second, 10)
    assert (sim.view().findings, sim.view().trained_estimated) == ((), True)
    for rank in second:
        rank.end()
    assert sim.scrape().findings() == {"duplicate_rank"}
    assert sim.view().trained_tokens is sim.view().overall.mfu_ratio is None


def test_a_dead_processs_late_snapshot_does_not_displace_its_successor(sim):
    old = sim.rank()
    sim.train([old], 10)
    late = old.wire()
    old.kill()
    sim.restart_daemon()
    sim.wait(1)
    sim.train(sim.job(1), 3, flops=3e14)
    sim.deliver(late)
    assert (sim.view().mfu_ratio, sim.view().findings) == (approx(0.3), ())


@pytest.mark.parametrize("early_name", ["job", "guess"])
def test_ranks_that_learn_their_place_at_the_first_report_are_no_duplicates(sim, early_name):
    ranks = [sim.rank(run=early_name) for _ in range(4)]  # each takes itself for rank 0 of 1
    sim.wait(20)
    assert sim.scrape().findings() == set()
    for index, rank in enumerate(ranks):
        rank_info = RankInfo("none", index, 4, index, 4)
        rank.recorder.identity = replace(rank.recorder.identity, run="job", rank_info=rank_info)
    sim.train(ranks, 5)
    view = sim.view()
    assert (view.run, view.state, view.findings) == ("job", "running", ())
    assert (view.trained_tokens, view.trained_estimated) == (20_000, False)


def test_a_parent_that_only_called_init_does_not_hide_its_workers(sim):
    sim.rank()
    sim.wait(5)
    workers = sim.job(2)
    sim.train(workers, 10)
    assert (sim.view().world_devices, sim.view().mfu_ratio) == (2, approx(0.4))
    for worker in workers:
        worker.end()
    sim.wait(10)
    assert (sim.view().state, sim.view().trained_tokens) == ("finished", 20_000)


def test_a_tag_selects_the_attempts_since_it_was_first_seen(sim):
    for tag, flops in [("a", 2e14), ("b", 4e14), ("b", 6e14)]:
        ranks = sim.job(1, tag=tag)
        sim.train(ranks, 11, flops=flops)
        ranks[0].end()
    assert (sim.view("b").trained_tokens, sim.view("b").overall.mfu_ratio) == (22_000, approx(0.5))
    assert (sim.view().trained_tokens, sim.view().overall.mfu_ratio) == (33_000, approx(0.4))
    assert sim.ledger.views(sim.now, "c") == []


@pytest.mark.parametrize("max_tombstones", [100, 0])
def test_a_forgotten_client_that_comes_back_is_a_baseline(sim, max_tombstones):
    sim.restart_daemon(max_tombstones=max_tombstones)
    ranks = sim.job(1)
    sim.train(ranks, 10)
    ranks[0].reachable = False
    sim.train(ranks, 400)
    ranks[0].reachable = True
    ranks[0].send()
    sim.train(ranks, 5)
    series = sim.scrape()
    assert (series("local_tokens_total"), series("run_trained_tokens")) == (5000, 415_000)
