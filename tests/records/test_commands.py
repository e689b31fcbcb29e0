"""`perfd runs` and `perfd report`."""

import json
import os
import time

import pytest
from pytest import approx

from tests.records.launches import record_of
from tests.support.recording import Recordings, write
from tests.support.simulation import UNIX_OFFSET
from tests.support.snapshots import ODD_NAMES

DAY = 86_400


@pytest.fixture(scope="module")
def records():
    today = time.time() - UNIX_OFFSET - 1000 - 3600
    return [
        record_of("llama", at=today - 9 * DAY),
        record_of("vit", at=today - 2 * DAY, status="failed") | {"host": "gpu-7"},
        record_of("llama", at=today - DAY / 2, transfer=0.35),
        record_of("llama-long", at=today, status=None),
    ]


@pytest.fixture
def stored(perfd, records):
    write(perfd.folder, records)
    return perfd


def test_runs_are_listed_with_the_latest_first(stored, records):
    head, *rows = (line.split() for line in stored("runs").out.splitlines())
    assert [row[0] for row in rows] == [record["id"] for record in reversed(records)]
    assert rows[0][3:] == [
        "100",
        "s",
        "did",
        "not",
        "end",
        "40.0%",
        "2,000",
        "2",
        "0.0556",
        "llama-long",
    ]
    assert head[0] == "ID"


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ("LLAMA", [3, 2, 0]),
        ("*ma", [2, 0]),
        ("--state failed --state did-not-end", [3, 1]),
        ("--since 3d", [3, 2, 1]),
        ("--since 2001-01-01 --limit 1", [3]),
        ("llama --since 13h --state finished", [2]),
        ("--host gpu-7", [1]),
        ("bert", []),
    ],
)
def test_filters(stored, records, flags, chosen):
    listed = json.loads(stored("runs", "--json", *flags.split()).out)["runs"]
    assert [run["id"] for run in listed] == [records[number]["id"] for number in chosen]


def test_a_report_is_found_by_nothing_by_name_by_id_and_by_file(stored, records):
    def found(*names):
        return [run["id"] for run in json.loads(stored("report", "--json", *names).out)["runs"]]

    ids = [record["id"] for record in records]
    assert (found(), found(ids[0][:6]), found(stored.folder / f"{ids[1]}.json")) == (
        [ids[3]],
        [ids[0]],
        [ids[1]],
    )
    assert found("llama") == [ids[2]]
    assert "llama has 2 launches" in stored.err
    assert found("vit", ids[1], ids[0]) == [ids[1], ids[0]]


def test_the_text_has_the_cost_of_the_run_and_of_each_cause(stored, records):
    lines = [
        " ".join(line.split())
        for line in stored("report", records[0]["id"], "--price", 36).out.splitlines()
    ]
    assert lines[0] == "llama finished at step 100"
    assert "cost 2.00, at 36 per device-hour; 10.00 per million tokens" in lines
    assert "communication 10.0% 0.00550 0.198" in lines  # 2 devices x 99 steps x 0.1 s
    assert {"What happened", "MFU over time", "Where the peak went"} <= set(lines)


def test_the_json_adds_up_several_launches_and_has_a_cost_only_with_a_price(stored, records):
    ids = records[0]["id"], records[2]["id"]
    assert "cost" not in json.loads(stored("report", "--json", *ids).out)
    report = json.loads(stored("report", "--json", "--price", 3600, *ids).out)
    assert (report["device_hours"], report["cost"]) == approx((450 / 3600, 450))


def test_the_nodes_of_a_launch_are_one_row_and_one_report(perfd, sim):
    daemons, ranks = Recordings(sim, by_node=True), sim.job(4, per_node=2)
    sim.train(ranks, 10)
    for rank in ranks:
        rank.end()
    paths = write(perfd.folder, daemons.node_records())
    assert len(perfd("runs").out.splitlines()) == 2
    for names in (["job"], paths):
        (run,) = json.loads(perfd("report", "--json", *names).out)["runs"]
        assert (run["trained_tokens"], run["trained_estimated"]) == (40_000, False)


def test_a_record_that_is_being_written_is_running_until_its_writer_is_gone(perfd):
    record = record_of(status=None) | {"update_time": time.time()}
    for pid, state in ((os.getpid(), "running"), (2**31 - 1, "did_not_end")):
        write(perfd.folder, [record | {"pid": pid}])
        assert json.loads(perfd("runs", "--json").out)["runs"][0]["state"] == state


def test_names_stay_text_in_the_terminal(perfd):
    paths = write(perfd.folder, [record_of(name, device_name=name) for name in ODD_NAMES])
    for arguments in (["runs"], ["report", *paths]):
        out = perfd(*arguments).out
        assert all(shown in out for shown in ODD_NAMES.values())
        assert not {"\x1b", "\u202e"} & set(out)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("report", "there is no record in"),
        ("report llama", "llama is not a file, and no run in"),
        ("report .", ". is a folder: use --records ."),
        ("runs --records missing", "cannot read missing: No such file"),
        ("runs --since yesterday", "must be an age such as 30m"),
        ("runs --state dead", "invalid choice"),
        ("report --price 2,50", "must be a number"),
        ("report --price -1", "must be a number"),
    ],
)
def test_a_mistake_is_named(perfd, arguments, cause):
    result = perfd(*arguments.split())
    assert (result.code, cause in result.err, result.out) == (2, True, "")


def test_html_never_overwrites_a_record(stored, records):
    path = stored.folder / f"{records[0]['id']}.json"
    assert stored("report", "--html", path).code == 2
    assert json.loads(path.read_text()) == records[0]


def test_an_empty_folder_says_how_to_fill_it(perfd):
    assert (perfd("runs").code, "`perfd run` saves one" in perfd.err) == (0, True)
