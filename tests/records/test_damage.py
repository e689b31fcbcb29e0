"""Files that cannot be read are named. Those that people have only saved again are read."""

import json
import random

import pytest

from tests.records.launches import record_of
from tests.support.processes import ROOT
from tests.support.recording import write
from tests.support.snapshots import flat

SAMPLE = ROOT / "tests/compatibility/record-1.json"


def changed(**fields):
    return json.dumps(json.loads(SAMPLE.read_bytes()) | fields)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is damaged"),
        (changed()[:500], "is damaged"),
        ("[" * 10**5, "is damaged"),
        ("\x00" * 100, "is damaged"),
        ('{"version": 1, "time": 5}\n{"version": 1, "time": 6}\n', "is not one JSON object"),
        ("[]", "is neither a record nor"),
        ('{"model_type": "llama"}', "is neither a record nor"),
        (changed(version=2), "is from a newer perfd: it has version 2"),
        ('{"version": 7}', "is from a newer perfd"),
        (changed(start_time="noon"), "is damaged: start_time"),
        (changed(start_time=float("nan")), "is damaged: start_time"),
        (changed(summary={"run": "job"}), "is damaged: summary.state"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named_and_hides_no_other(perfd, text, cause):
    (good,), bad = write(perfd.folder, [record_of()]), perfd.folder / "bad.json"
    bad.write_text(text)
    for arguments in (["report", bad], ["compare", good, bad, "--max-drop", "5%"]):
        result = perfd(*arguments)
        assert (result.code, result.err.count("\n")) == (2, 1)
        assert f"{bad} " in result.err
        assert cause in result.err
    result = perfd("runs")
    assert (result.code, len(result.out.splitlines()), str(bad) in result.err) == (0, 2, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_that_was_saved_again_on_windows_reads_the_same(perfd, tmp_path, encoding):
    path, results = tmp_path / "record.json", []
    text = json.dumps(json.loads(changed(added_later=1)), indent=4).replace("\n", "\r\n")
    for data in (SAMPLE.read_bytes(), text.encode(encoding)):
        path.write_bytes(data)
        results.append(perfd("report", path, "--price", 2).out)
    assert results[0] == results[1] != ""


def test_no_changed_value_gives_a_traceback(perfd, tmp_path):
    chance, path = random.Random(0), tmp_path / "changed.json"
    sample = json.loads(SAMPLE.read_bytes())
    sample["history"]["points"] = sample["history"]["points"][:3]
    (other,) = write(tmp_path, [sample | {"id": "other", "reporting_ranks": [[9, 9]]}])
    places = [key.split("/")[1:] for key in flat(sample)]
    codes = set()
    for _ in range(150):
        record = owner = json.loads(json.dumps(sample))
        *parents, last = (
            int(k) if k.isdigit() else k for k in chance.choice(places)[: chance.randint(2, 6)]
        )
        for key in parents:
            owner = owner[key]
        owner[last] = chance.choice([None, 0, -1, 1e9, 1e-300, "", "x", [], {}])
        path.write_text(json.dumps(record))
        codes.add(perfd("report", path, other, "--price", 1).code)
        codes.add(perfd("compare", other, path).code)
    assert codes == {0, 2}
