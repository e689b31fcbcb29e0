import perfd
from perfd.integrations._tracking import Request, StepWork, Tracker


def test_the_scripts_own_reports_are_ignored_while_a_callback_counts(finished, monkeypatch):
    monkeypatch.setenv("PERFD_STRICT", "0")
    tracker = Tracker(Request(None, None, {}), {})
    for step in range(200):
        tracker.report(step, StepWork({"tokens": 3, "flops": 1e6}, "formula"))
        perfd.client.report(step, 1000, 1e6)
    tracker.end(is_finished=True)
    assert finished()["trained_tokens"] == 200 * 3
