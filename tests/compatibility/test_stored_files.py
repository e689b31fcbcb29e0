"""Files that released versions have written. Never edit them."""

import json
from pathlib import Path

from pytest import approx

from perfd.cli import main
from tests.support.snapshots import flat

RECORD = Path(__file__).with_name("record-1.json")
SUMMARY = Path(__file__).with_name("summary-81f5a2f.json")
SWEEP = Path(__file__).with_name("summary-of-a-sweep-81f5a2f.json")


def as_json(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_record_of_version_1_opens_whole(capsys):
    stored, (run,) = json.loads(RECORD.read_bytes()), as_json(capsys, "report", RECORD)["runs"]
    assert flat(stored["summary"]).items() <= flat(run).items()
    assert all(run[key] == stored[key] for key in ("history", "command", "start_time"))
    assert run["ranks"] == [rank | {"pipeline_stage": None} for rank in stored["ranks"]]
    assert run["events"][1:-1] == stored["events"]
    assert run["evidence"]["failures"][0]["threads"][0]["frames"]


def test_a_summary_of_81f5a2f_is_reported_and_priced(capsys):
    stored, report = (
        json.loads(SUMMARY.read_bytes()),
        as_json(capsys, "report", SUMMARY, "--price", 3600),
    )
    (old,), (run,) = stored["runs"], report["runs"]
    assert flat(old).items() <= flat(run).items()
    assert report["cost"] == approx(old["world_devices"] * stored["wall_seconds"])
    assert run["cost_per_million_tokens"] == approx(1e6 * report["cost"] / old["trained_tokens"])
    assert sum(cause["cost"] for cause in run["causes"]) == approx(report["cost"])
    assert main(["report", str(SUMMARY)]) == 0


def test_a_summary_of_81f5a2f_is_a_baseline(capsys):
    result = as_json(capsys, "compare", SUMMARY, RECORD)
    old, new = (
        json.loads(SUMMARY.read_bytes())["runs"][0],
        json.loads(RECORD.read_bytes())["summary"],
    )
    assert result["figures"]["mfu_ratio"]["change_ratio"] == approx(
        new["mfu_ratio"] / old["mfu_ratio"] - 1
    )
    change = sum(cause["mfu_change"] for cause in result["causes"])
    assert change == approx(new["mfu_ratio"] - old["mfu_ratio"], abs=0.002)
    assert any("baseline does not name its attention" in note for note in result["notes"])


def test_the_summaries_of_a_jobs_nodes_are_not_added_up(capsys, tmp_path):
    (other := tmp_path / "node1.json").write_bytes(SUMMARY.read_bytes())
    report = as_json(capsys, "report", SUMMARY, other, "--price", 1)
    assert (report["device_hours"], report["cost"], len(report["notes"])) == (None, None, 1)


def test_each_run_of_an_old_sweep_has_only_its_own_time(capsys):
    runs = json.loads(SWEEP.read_bytes())["runs"]
    hours = [run["world_devices"] * sum(run["lifetime_seconds"].values()) / 3600 for run in runs]
    assert [run["device_hours"] for run in as_json(capsys, "report", SWEEP)["runs"]] == approx(
        hours
    )
    assert main(["compare", str(SWEEP), str(SUMMARY)]) == 2
    assert "has 2 runs" in capsys.readouterr().err
