"""The records of a real daemon, on disk and through its API."""

import json
import stat

import pytest
from pytest import approx

from tests.support.processes import request, wait_for
from tests.support.snapshots import crashed, snapshot

PATH = "/api/v1/records"


def states(perfd, folder):
    return {
        r["run"]: r["state"]
        for r in json.loads(perfd("runs", "--json", "--records", folder).out or "{}").get(
            "runs", ()
        )
    }


def test_by_default_nothing_is_written_and_a_past_run_stays_in_memory(serve, perfd):
    daemon = serve("--expire-after", "0.3")
    daemon.post(snapshot("job", 10, status="finished"))
    (past,) = wait_for(lambda: daemon.get(PATH)["past"])
    assert (past["run"], past["state"], past["trained_tokens"]) == ("job", "finished", 11 * 4096)
    assert (past["wall_seconds"], daemon.runs(), perfd.folder.exists()) == (approx(11), {}, False)
    assert daemon.get(f"{PATH}/{past['id']}")["history"]["points"][1]["mfu_ratio"] == 0.4
    assert request(daemon.address, f"{PATH}/other")[0] == 404


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_records_outlive_the_daemon_and_the_next_one_shows_them(serve, perfd, tmp_path, stop):
    daemon = serve("--records", folder := tmp_path / "records")
    daemon.post(snapshot("done", 10, status="finished"))
    daemon.post(snapshot("cancelled", 10, tag="t"))
    daemon.post(snapshot("live", 10))
    ending = json.dumps({"tag": "t", "exit_code": 143, "seconds_since_cancel": 0})
    request(daemon.address, "/api/v1/endings", ending, {"Content-Type": "application/json"})
    expected = {"done": "finished", "cancelled": "cancelled", "live": "running"}
    wait_for(lambda: states(perfd, folder) == expected)
    getattr(daemon.process, stop)()
    daemon.process.wait(30)
    expected["live"] = "did_not_end"
    assert states(perfd, folder) == expected

    daemon = serve(env={"PERFD_RECORDS": folder})
    wait_for(lambda: {r["run"]: r["state"] for r in daemon.get(PATH)["past"]} == expected)
    daemon.post(snapshot("live", 1000))
    wait_for(lambda: {r["run"] for r in daemon.get(PATH)["past"]} == {"done", "cancelled"})


def test_a_folder_that_does_not_work_costs_one_warning(serve):
    daemon = serve("--records", "/proc/perfd")
    for number in range(3):
        assert daemon.post(snapshot(f"job{number}", 10, status="finished"))[0] == 200
    daemon.process.terminate()
    assert (daemon.process.wait(30), daemon.log.count("cannot save records in /proc/perfd")) == (
        0,
        1,
    )


def test_the_evidence_in_a_record_needs_the_token(serve, tmp_path):
    daemon = serve("--token", "hunter2", "--expire-after", "1", "--records", tmp_path / "records")
    token = {"Authorization": "Bearer hunter2"}
    daemon.post(crashed("job", "attend"), **token)
    for is_past in (False, True):
        wait_for(lambda is_past=is_past: not is_past or daemon.get(PATH)["past"])
        (brief,) = wait_for(lambda: [each for part in daemon.get(PATH).values() for each in part])
        path = f"{PATH}/{brief['id']}"
        shown = [daemon.get(each) for each in (path, PATH, "/api/v1/runs?notices=true")]
        assert "attend" not in json.dumps(shown)
        assert "withheld" in shown[0]["absent"]["evidence"]
        assert "attend" in daemon.get(path, token)["evidence"]["message"]
    (file,) = (tmp_path / "records").glob("*.json")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
