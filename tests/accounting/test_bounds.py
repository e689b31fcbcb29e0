"""What a daemon keeps is bounded, and one run cannot spoil another's."""

import pickle

import pytest
from pytest import approx

from perfd.accounting import LimitError
from perfd.accounting._summary import run as figures
from perfd.accounting._windows.window import Window, WorkInterval


def test_a_run_that_restarts_on_a_full_daemon_takes_its_dead_ranks_places(sim):
    sim.restart_daemon(max_ranks=2)
    first = sim.job(2)
    sim.train(first, 10)
    states = [rank.state_dict() for rank in first]
    for rank in first:
        rank.end("failed")
    second = sim.job(2)
    for rank, state in zip(second, states, strict=True):
        rank.load(state)
    sim.train(second, 10)
    with pytest.raises(LimitError):
        sim.rank(run="another")
    view = sim.view()
    assert (view.state, view.trained_tokens, view.restarts) == ("running", 40_000, 1)


@pytest.mark.parametrize("loads", [lambda n: False, lambda n: True, lambda n: n < 10])
def test_a_loop_of_crashes_takes_no_more_memory_and_keeps_its_totals(sim, loads):
    state, sizes = None, {}
    for attempt in range(700):
        (rank,) = ranks = sim.job(1)
        if state and loads(attempt):
            rank.load(state)
        sim.train(ranks, 3)
        state = rank.state_dict()
        rank.end("failed")
        sim.wait(20)
        if attempt in (350, 699):
            sizes[attempt] = len(pickle.dumps(sim.ledger._runs["job"]))
    view = sim.view()
    assert (view.trained_tokens, view.restarts) == (700 * 3000, 699)
    assert (view.trained_estimated, view.overall.mfu_ratio) == (not loads(699), approx(0.4))
    assert sizes[699] < 1.05 * sizes[350]


def test_a_window_that_is_extended_very_often_stays_small_and_spans_its_time():
    window = Window(30)
    for n in range(100_000):
        window.extend(WorkInterval(), WorkInterval(seconds=n / 1000, tokens=n))
    assert 30 <= window.span.seconds < 31
    assert window.span.tokens == approx(1000 * window.span.seconds)
    assert len(pickle.dumps(window)) < 20_000


def test_a_run_whose_view_fails_is_left_out_alone(sim, monkeypatch, caplog):
    sim.train([sim.rank(run="good"), sim.rank(run="odd")], 3)
    roster_of = figures.roster_of
    monkeypatch.setattr(
        figures, "roster_of", lambda run, now: roster_of(run, now) if run.name == "good" else 1 / 0
    )
    assert [sim.view().run for _ in range(2)] == ["good", "good"]
    assert caplog.messages == ["the run 'odd' is left out because of a bug in perfd"]
