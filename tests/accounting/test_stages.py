"""progress(): preparation has a rate, is no stall, and can be seen to decay."""

import pytest
from pytest import approx

from perfd.protocol import MAX_STAGES


def work(sim, rank, rates, total=None, done=0, stage="tokenize"):
    for rate in rates:
        sim.wait(1)
        rank.recorder.progress(stage, done := done + rate, total)
    rank.send()
    return done


def figures(sim):
    series = sim.scrape()
    return series("stage_items_per_second"), series("stage_progress_ratio")


def test_a_gradual_decay_is_flagged_before_the_first_step_and_is_no_stall(sim):
    first, _ = ranks = sim.job(2)
    done = 0
    for minute in range(61):
        first.resident_bytes = (2 + minute) * 2**30
        done = work(sim, first, [400 * (5 / 400) ** (minute / 60)] * 60, 10**7, done)
        assert sim.view().state == "starting"
    view = sim.view()
    (finding,) = view.findings
    assert (finding.kind, finding.rank, view.tokens_per_second) == ("stage_slowdown", 0, None)
    assert 'slowed gradually in the preparation stage "tokenize", from 3' in finding.message
    assert "to 5 items/s, while its memory grew from 2.0 GiB to 62.0 GiB" in finding.message
    assert figures(sim) == (approx(5), approx(done / 10**7))

    first.recorder.progress("tokenize", 10**7)
    sim.train(ranks, 3)
    assert (sim.view().state, sim.findings(), figures(sim)) == ("running", set(), (None, 1))


def test_preparation_that_stops_reads_0_and_then_stalled(sim):
    rank = sim.rank()
    work(sim, rank, [100] * 10, total=4000)
    assert figures(sim) == (approx(100), 0.25)
    sim.wait(1700)
    assert (sim.view().state, figures(sim)) == ("starting", (0, 0.25))
    sim.wait(200)
    assert sim.view().state == "stalled"


@pytest.mark.parametrize(("total", "then_trains"), [(None, False), (4000, True)])
def test_a_stage_that_may_be_over_has_no_rate(sim, total, then_trains):
    rank = sim.rank()
    work(sim, rank, [100] * 10, total)
    sim.train([rank] if then_trains else [], 40)
    assert figures(sim) == (None, total and 0.25)


def test_a_stage_that_starts_over_or_is_heard_late_has_its_live_rate(sim):
    rank = sim.rank()
    work(sim, rank, [1000] * 100)
    done = work(sim, rank, [10] * 100)
    assert (figures(sim), sim.findings()) == ((approx(10), None), set())
    done = work(sim, rank, [30] * 4, done=done)
    sim.restart_daemon()
    work(sim, rank, [30] * 4, done=done)
    assert figures(sim) == (approx(30), None)


def test_only_the_latest_stages_are_kept_and_their_names_stay_text(sim):
    rank = sim.rank()
    names = [f'"shard"\n{n}\udc80' for n in range(100)]
    for name in names:
        work(sim, rank, [1], 2, stage=name)
    shown = [sample.labels["stage"] for sample in sim.scrape().find("stage_progress_ratio")]
    assert shown == [name.replace("\udc80", "\\udc80") for name in names[-MAX_STAGES:]]
