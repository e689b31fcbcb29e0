"""Warm-up, windows, and steps of any length."""

import tracemalloc

import pytest
from pytest import approx

from tests.support.simulation import counter_mfu


@pytest.mark.parametrize("warmup_steps", [1, 3])
def test_warmup_is_in_the_token_totals_and_in_no_rate(sim, warmup_steps):
    ranks = sim.job(1, warmup_steps=warmup_steps)
    sim.train(ranks, warmup_steps, seconds=100)
    assert (sim.scrape().state(), sim.scrape()("run_mfu_ratio")) == ("starting", None)
    assert "warm-up" in sim.view().absent["mfu_ratio"]
    sim.train(ranks, 4)
    series = sim.scrape()
    assert series("run_mfu_ratio") == approx(0.4)
    assert series("local_tokens_total") == 1000 * (warmup_steps + 4)
    assert series("local_model_flops_total") == approx(4 * 4e14)
    assert series("local_capacity_flops_total") == approx(4e15)


def test_without_warmup_the_clock_starts_at_init(sim):
    sim.train(sim.job(1, warmup_steps=0), 1, seconds=2)
    assert sim.view().mfu_ratio == approx(0.2)


@pytest.mark.parametrize(
    "reports",
    [
        pytest.param([(1, 8.0, 8)], id="once a step"),
        pytest.param([(1, 1.0, 1)] + [(0, 1.0, 1)] * 7, id="every micro-batch"),
        pytest.param([(1, 8.0, 1)] + [(0, 0.0, 1)] * 7, id="micro-batches in a burst"),
        pytest.param([(1, 7.3, 1)] + [(0, 0.1, 1)] * 7, id="micro-batches queued ahead"),
        pytest.param([(10, 80.0, 80)], id="every ten steps"),
    ],
)
def test_how_often_a_trainer_reports_does_not_change_its_rates(sim, reports):
    """Each report is (rise in step, seconds, micro-batches); a step is 8 of those in 8 s."""
    rank = sim.rank()
    for repeat in range(12):
        for rise, seconds, batches in reports:
            sim.wait(seconds)
            rank.report(rank.step + rise, 1000 * batches, 4e14 * batches)
            rank.send()
            if repeat:
                view = sim.view()
                assert (view.mfu_ratio, view.tokens_per_second) == approx((0.4, 1000))
                assert (view.step_seconds, view.state) == (approx(8), "running")
    assert sim.view().overall.mfu_ratio == approx(0.4)


def test_steps_reported_in_bursts_are_neither_a_spike_nor_a_stall(sim):
    ranks = sim.job(1)
    for burst in range(6):
        sim.train(ranks, 10, seconds=1e-5, tokens=10_000, flops=4e15, flush=False)
        sim.wait(100)
        view = sim.view()
        assert view.mfu_ratio == (approx(0.4, rel=1e-4) if burst else None)
        assert view.state == ("running" if burst else "starting")


def test_a_step_that_never_moves_still_gives_rates(sim):
    rank = sim.rank()
    for _ in range(100):
        sim.wait(0.1)
        rank.report(0, 100, 4e13)
    rank.send()
    assert (sim.view().mfu_ratio, sim.view().step_seconds) == (approx(0.4), None)


def test_a_step_that_goes_back_is_only_data(sim):
    ranks = sim.job(1)
    sim.train(ranks, 10)
    ranks[0].step = 2
    sim.train(ranks, 5)
    view = sim.view()
    assert (view.step, view.mfu_ratio, view.step_seconds) == (7, approx(0.4), approx(1))


def test_two_reports_at_one_clock_reading_give_no_rate(sim):
    sim.train(sim.job(1), 2, seconds=0)
    assert (sim.view().mfu_ratio, sim.view().trained_tokens) == (None, 2000)


@pytest.mark.parametrize("seconds", [0.005, 47, 300])
def test_gauge_and_counters_hold_the_true_mfu_at_any_step_time(sim, seconds):
    rank = sim.rank()
    sim.train([rank], 2, seconds=seconds, flops=4e14 * seconds)
    scrapes, look_at = [], sim.now + 3
    while len(scrapes) < 40:
        due_at = sim.now + seconds
        while look_at < due_at:
            sim.wait(look_at - sim.now)
            scrapes.append(sim.scrape())
            look_at += max(seconds / 5.5, 0.7)
        sim.wait(due_at - sim.now)
        rank.report(rank.step + 1, 1000, 4e14 * seconds)
    assert [(s.state(), s("run_mfu_ratio")) for s in scrapes[:40]] == [
        ("running", approx(0.4))
    ] * 40
    for before, after in zip(scrapes, scrapes[7:], strict=False):
        assert counter_mfu(before, after) == approx(0.4)


def test_live_rates_cover_the_window_and_not_the_lifetime(sim):
    ranks = sim.job(1)
    sim.train(ranks, 101)
    sim.train(ranks, 5, seconds=2)
    assert sim.view().tokens_per_second == approx(25_000 / 30, rel=0.02)  # 20 fast steps, 5 slow
    sim.train(ranks, 10, seconds=2)
    assert sim.view().tokens_per_second == approx(500)
    assert sim.view().overall.tokens_per_second == approx(115_000 / 130)


def test_a_rate_is_work_over_time_and_no_mean_of_rates(sim):
    ranks = sim.job(1)
    sim.train(ranks, 2)
    sim.train(ranks, 1, seconds=9)
    assert sim.view().tokens_per_second == approx(200)


def test_evaluation_lowers_mfu_without_drift(sim):
    ranks = sim.job(1, interval=10)
    sim.train(ranks, 1)
    for _ in range(1000):
        ranks[0].recorder.begin_pause()
        sim.wait(50)
        ranks[0].recorder.end_pause()
        sim.train(ranks, 100, flush=False)
    ranks[0].send()
    assert counter_mfu(None, sim.scrape()) == approx(0.4 * 100 / 150, rel=1e-9)


def test_eta_follows_the_live_step_time(sim):
    sim.train(sim.job(1, total_steps=100), 10, seconds=2)
    assert sim.scrape()("run_eta_seconds") == approx(180)


def test_a_restarted_daemon_has_rates_at_once_and_no_spike(sim):
    ranks = sim.job(2)
    sim.train(ranks, 50, seconds=47, flops=47 * 4e14)
    sim.restart_daemon()
    sim.wait(2.5)
    first = sim.scrape()
    assert (first.state(), first("run_mfu_ratio")) == ("running", approx(0.4))
    assert first("local_tokens_total") == first("local_model_flops_total") == 0
    assert first("run_trained_tokens") == 100_000
    sim.train(ranks, 1, seconds=44.5, flops=47 * 4e14)
    assert sim.scrape()("local_tokens_total") == 2000
    assert counter_mfu(first, sim.scrape()) == approx(0.4)


def test_reports_with_no_daemon_take_bounded_memory_and_lose_nothing(sim):
    rank = sim.rank()
    rank.reachable = False

    def report(steps):
        for _ in range(steps):
            sim.now += 0.005
            rank.report(rank.step + 1, 5, 2e12)

    report(180_000)
    tracemalloc.start()
    report(20_000)
    _, most_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most_bytes < 300_000  # a full queue of events

    sim.restart_daemon()
    rank.reachable = True
    rank.send()
    series = sim.scrape()
    assert series("run_trained_tokens") == 1_000_000
    assert (series("run_mfu_ratio"), series("local_tokens_total")) == (approx(0.4), 0)
