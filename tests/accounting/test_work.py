"""What counts as work, and whose it is."""

import pytest
from pytest import approx

from tests.support.simulation import counter_mfu


def test_tensor_parallel_ranks_share_their_tokens(sim):
    sim.train(sim.job(8, shared_by=2), 10, tokens=4096)
    series = sim.scrape()
    assert series("run_tokens_per_second") == approx(16_384)
    assert series("local_tokens_total") == series("run_trained_tokens") == 163_840


def test_pipeline_stages_share_the_whole_models_flops(sim):
    sim.train(sim.job(4, shared_by=4), 10, flops=1.6e15)
    series = sim.scrape()
    assert series("run_mfu_ratio") == approx(0.4)
    assert counter_mfu(None, series) == approx(0.4)
    assert series("rank_model_flops_total", rank="3") == approx(9 * 4e14)


def test_padding_and_recomputation_are_not_model_work(sim):
    # A 4 x 1024 batch with lengths 1024, 512, 256 and 256.
    sim.train(
        sim.job(1), 5, tokens=2048, flops=2e14, padding=(2048, 2e14), recompute=1e14, samples=4
    )
    series = sim.scrape()
    assert series("run_tokens_per_second") == approx(2048)
    assert series("run_padding_ratio") == approx(0.5)
    assert (series("run_mfu_ratio"), series("run_hfu_ratio")) == approx((0.2, 0.5))
    assert series("run_samples_per_second") == approx(4)
    assert series("local_padding_tokens_total") == 5 * 2048
    assert series("local_padding_flops_total") == approx(4 * 2e14)
    assert series("local_recompute_flops_total") == approx(4 * 1e14)


def test_running_totals_are_differenced_and_a_fall_is_a_new_baseline(sim):
    rank = sim.rank(cumulative=True)
    for step, count in enumerate([3801, 3802, 3803, 1, 2, 3]):
        sim.wait(1)
        rank.report(step, 1000 * count, 4e14 * count)
    rank.send()
    series = sim.scrape()
    assert series("run_tokens_per_second") == approx(1000)
    assert series("run_mfu_ratio") == counter_mfu(None, series) == approx(0.4)
    assert series("local_tokens_total") == 4000


@pytest.mark.parametrize("first", [1000, 3_800_000])
def test_running_totals_passed_as_differences_get_one_warning(sim, caplog, first):
    rank = sim.rank()
    for step in range(50):
        rank.report(step, first + 1000 * step)
    sim.wait(10)
    (warning,) = caplog.messages
    assert "cumulative=True" in warning


def test_varying_batches_get_no_warning(sim, caplog):
    rank = sim.rank()
    for step, tokens in enumerate([900, 950, 1400, 1410, 2000, 800, *range(900, 1000)]):
        rank.report(step, tokens)
    sim.wait(10)
    assert caplog.messages == []


def test_huge_totals_do_not_overflow(sim):
    sim.train(sim.job(1), 2000, seconds=0.01, flops=10**16)
    assert sim.scrape()("run_trained_flops") == 2e19


@pytest.mark.parametrize("other_rank_called_init", [False, True])
def test_a_lone_reporter_without_a_scope_gets_no_rates(sim, other_rank_called_init):
    ranks = sim.job(2, heard=range(1 + other_rank_called_init))
    sim.train(ranks[:1], 10, flops=8e14)
    series = sim.scrape()
    assert series.findings() == {"ambiguous_scope"}
    assert series("run_mfu_ratio") is series("run_tokens_per_second") is None
    assert series("run_trained_tokens") is sim.view().overall.mfu_ratio is None
    assert series("local_model_flops_total") == series("local_capacity_flops_total") == 0
    assert 'scope="job"' in sim.view().absent["mfu_ratio"]


def test_one_reporter_on_each_node_is_as_ambiguous(sim):
    sim.train(sim.job(16, per_node=8, heard=[0, 8]), 10)
    assert sim.scrape().findings() == {"ambiguous_scope"}


def test_one_rank_per_node_is_not_ambiguous(sim):
    sim.train(sim.job(4, per_node=1, heard=[2]), 10)
    assert sim.scrape()("run_mfu_ratio") == approx(0.4)


def test_work_held_back_in_doubt_is_counted_when_a_second_rank_is_heard(sim):
    ranks = sim.job(2)
    ranks[1].reachable = False
    sim.train(ranks, 11)
    ranks[0].end()
    ranks[1].reachable = True
    ranks[1].end()
    series = sim.scrape()
    assert series.findings() == set()
    assert series("local_model_flops_total") == approx(2 * 10 * 4e14)
    assert counter_mfu(None, series) == approx(0.4)


def test_scope_rank_scales_a_lone_reporter_and_idle_peers_are_no_stall(sim):
    ranks = sim.job(2, scope="rank")
    sim.train(ranks[:1], 2000)
    view = sim.view()
    assert (view.state, view.coverage_ratio) == ("running", 0.5)
    assert (view.mfu_ratio, view.tokens_per_second) == approx((0.4, 2000))
    assert (view.trained_tokens, view.trained_estimated) == (4_000_000, True)


def test_scope_job_speaks_for_every_device(sim):
    sim.train([sim.rank(7, 8, scope="job", devices=2)], 10, flops=16 * 4e14)
    series = sim.scrape()
    assert series("run_mfu_ratio") == counter_mfu(None, series) == approx(0.4)
    assert series("run_tokens_per_second") == approx(1000)
    assert (series("run_coverage_ratio"), series("local_devices")) == (1, 16)
    assert (series("run_trained_tokens"), series("run_trained_estimated")) == (10_000, 0)


def test_without_flops_there_is_throughput_and_a_reason(sim):
    ranks = sim.job(1)
    sim.train(ranks, 10, flops=None)
    series = sim.scrape()
    assert series("run_tokens_per_second") == approx(1000)
    assert not series.names("run_") & {
        "run_mfu_ratio",
        "run_trained_flops",
        "run_samples_per_second",
    }
    assert "flops" in sim.view().absent["mfu_ratio"]
    sim.wait(100)
    assert (sim.scrape().state(), sim.scrape()("run_mfu_ratio")) == ("stalled", None)
    assert sim.scrape()("local_capacity_flops_total") == 0


@pytest.mark.parametrize(("tokens", "flops"), [(1000, None), (1000, float("nan")), (-1, 4e14)])
def test_an_unknown_count_does_not_read_as_no_work(sim, tokens, flops):
    ranks = sim.job(1)
    sim.train(ranks, 5)
    sim.train(ranks, 5, tokens=tokens, flops=flops)
    sim.train(ranks, 5)
    series = sim.scrape()
    assert (series("run_mfu_ratio"), counter_mfu(None, series)) == approx((0.4, 0.4))
    assert series("run_tokens_per_second") == approx(1000)
    assert series("run_trained_flops") == (approx(15 * 4e14) if tokens < 0 else None)


def test_tokens_that_were_all_dropped_are_not_zero(sim):
    sim.train(sim.job(1), 5, tokens="many")
    assert sim.scrape()("run_trained_tokens") is sim.scrape()("run_tokens_per_second") is None


def test_zero_flops_for_some_tokens_are_unknown(sim):
    sim.train(sim.job(1), 5, flops=0)
    assert (sim.scrape()("run_mfu_ratio"), sim.scrape()("local_capacity_flops_total")) == (None, 0)


def report_unevenly(sim, ranks, *work):
    for step in range(10):
        sim.wait(1)
        for rank, counts in zip(ranks, work, strict=True):
            rank.report(step, *counts)
    for rank in ranks:
        rank.send()


def test_a_rank_that_leaves_its_work_to_a_peer_still_has_a_peak(sim):
    report_unevenly(sim, sim.job(2), (2000, 8e14), (0, 0))
    series, view = sim.scrape(), sim.view()
    assert (view.mfu_ratio, view.overall.mfu_ratio, counter_mfu(None, series)) == approx([0.4] * 3)
    assert (view.tokens_per_second, view.model_flops_per_second) == approx((2000, 8e14))


@pytest.mark.parametrize("counts", [(0, None), (1000, None), (1000, 0)])
def test_one_rank_without_flops_leaves_the_run_without_mfu(sim, counts):
    report_unevenly(sim, sim.job(2), (1000, 8e14), counts)
    view = sim.view()
    assert view.mfu_ratio is view.overall.mfu_ratio is view.model_flops_per_second is None
    assert "One rank or more" in view.absent["mfu_ratio"]


@pytest.mark.parametrize("options", [{"shared_by": 2}, {"scope": "job"}])
def test_init_on_rank_zero_alone_is_flagged(sim, options):
    sim.train([sim.rank(1, 2), sim.rank(0, 2, **options)], 10, flops=8e14)
    series = sim.scrape()
    assert series.findings() == {"ambiguous_scope"}
    assert series("run_mfu_ratio") is series("run_trained_tokens") is None
    assert series("local_capacity_flops_total") == 0
    assert "same arguments on every rank" in sim.view().absent["mfu_ratio"]


def test_ranks_may_differ_in_shared_by_if_they_say_that_it_is_meant(sim):
    ranks = [sim.rank(rank, 3, scope="rank", shared_by=n) for rank, n in enumerate([2, 2, 1])]
    report_unevenly(sim, ranks, (1000, 8e14), (1000, 8e14), (1000, 4e14))
    assert (sim.view().mfu_ratio, sim.view().trained_tokens) == (approx(0.4), 20_000)


def test_a_restart_may_change_shared_by(sim):
    for shared_by in (1, 2):
        sim.train(ranks := sim.job(2, shared_by=shared_by), 10, flops=shared_by * 4e14)
        assert (sim.view().mfu_ratio, sim.view().findings) == (approx(0.4), ())
        for rank in ranks:
            rank.kill()


def test_evaluation_is_not_training(sim):
    (rank,) = sim.job(1)
    for _ in range(5):
        sim.train([rank], 10)
        rank.recorder.begin_pause()
        sim.wait(10)
        rank.recorder.end_pause()
    view = sim.view()
    assert (view.trained_tokens, view.overall.mfu_ratio) == (50_000, approx(0.4 * 49 / 89))
