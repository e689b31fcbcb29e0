"""A bug in one detector costs its own finding, and nothing else."""

import pytest
from pytest import approx

from perfd.accounting._kinds import KINDS
from perfd.accounting._windows.changepoint import SlowdownDetector
from perfd.accounting.findings import DETECTORS


def fail(*_):
    raise ZeroDivisionError


def errors(series):
    return {s.labels["kind"]: s.value for s in series.find("detector_errors_total") if s.value}


def test_every_kind_has_a_detector():
    assert list(DETECTORS) == list(KINDS.values())


@pytest.mark.parametrize("kind", KINDS)
def test_the_run_and_its_other_findings_stay_in_the_scrape(sim, monkeypatch, caplog, kind):
    sim.lockstep(sim.job(4), 60, compute=[0.5, 0.5, 0.5, 0.9], data=[0, 0.4, 0, 0])
    sim.flush()
    assert sim.scrape().findings() == {"slow_device", "slow_input"}
    monkeypatch.setitem(DETECTORS, KINDS[kind], fail)
    for count in (1, 2):
        series = sim.scrape()
        assert series.findings() == {"slow_device", "slow_input"} - {kind}
        assert (series("run_mfu_ratio"), errors(series)) == (approx(0.2), {kind: count})
    assert caplog.messages == [f"the finding {kind} is missing because of a bug in perfd"]


@pytest.mark.parametrize(
    ("kind", "launch"),
    [
        ("duplicate_rank", lambda sim: [sim.rank(), sim.rank()]),
        ("ambiguous_scope", lambda sim: [sim.rank(0, 2), sim.rank(1, 2, shared_by=2)]),
        ("unknown_peak", lambda sim: [sim.rank(0, 2), sim.rank(1, 2, device_name="Future X1")]),
    ],
)
def test_a_failed_detector_lets_no_wrong_mfu_through(sim, monkeypatch, kind, launch):
    monkeypatch.setitem(DETECTORS, KINDS[kind], fail)
    sim.train(launch(sim), 10)
    view = sim.view()
    assert (view.findings, view.mfu_ratio, view.overall.mfu_ratio) == ((), None, None)
    assert view.absent_codes["mfu_ratio"] == kind


def test_an_error_while_a_detector_takes_a_snapshot_loses_no_work(sim, monkeypatch):
    monkeypatch.setattr(SlowdownDetector, "_add", fail)
    sim.train(sim.job(1), 30)
    series = sim.scrape()
    assert (series("local_tokens_total"), errors(series)) == (30_000, {"slowdown": 1})
