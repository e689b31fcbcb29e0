"""A script begins to report by itself after the probe has counted its loop."""

from tests.support.snapshots import post, snapshot

LAUNCH = {"tag": "t", "launch_id": "a", "world": 2}


def test_the_probes_counts_go_on_every_rank_and_stay_away(daemon):
    counted = [snapshot("job", 5, rank=rank, automatic=True, **LAUNCH) for rank in (0, 1)]
    for each in counted:
        post(daemon.address, each)
    assert daemon.runs()["job"]["trained_tokens"] == 2 * 6 * 4096
    post(daemon.address, snapshot("job", 2, takes_over="job", **LAUNCH | {"scope": "job"}))
    post(daemon.address, {**counted[1], "sequence": 99})
    assert daemon.runs()["job"]["trained_tokens"] == 3 * 4096


def test_another_launchs_run_stays(daemon):
    post(daemon.address, snapshot("theirs", 5, automatic=True, tag="other"))
    post(daemon.address, snapshot("mine", 2, takes_over="theirs", tag="t"))
    assert daemon.runs()["theirs"]["trained_tokens"] == 6 * 4096
