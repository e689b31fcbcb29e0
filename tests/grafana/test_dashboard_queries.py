"""Every query, against a real Prometheus that holds simulated history and no recording rule.

The expected values follow from the script. pretrain has 24 H100s at an MFU of 0.42, with 49,152
tokens a rank in a step of 6 s. finetune has 4 A100s at 0.18, for the first 50 minutes.
"""

import math
import time

import pytest
from pytest import approx

from tests.support.dashboards import BOARDS, Page
from tests.support.prometheus import Prometheus

PRETRAIN, SHARED_NODE = "simulated-pretrain", "simulated-node-4"
DAY = 24 * 60  # minutes
RUNNING, STALLED, FAILED, GONE = 6, 4, 1, 9


@pytest.fixture(scope="module", params=["per node", "central"])
def show(request, histories, tmp_path_factory):
    """Opens a dashboard at a minute of the script, over the `span` minutes before it."""
    history = histories[request.param]
    with Prometheus(tmp_path_factory.mktemp("prometheus"), history=history.path) as prometheus:

        def show(board, minute, span=None, **variables):
            variables = {"run": PRETRAIN, "instance": SHARED_NODE, **variables}
            return Page(prometheus, board, history.at(minute), 60 * (span or minute), **variables)

        show.at = history.at
        show.name = lambda job: (
            f"simulated-{job}-{time.strftime('%m%d-%H%M', time.gmtime(history.at(0)))}"
        )
        yield show


def by(column, rows):
    keyed = {row[column]: row for row in rows}
    assert len(keyed) == len(rows)
    return keyed


def cells(row, *columns):
    return tuple(row[column] for column in columns)


@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize(("minute", "span"), [(10, 10), (27, 27), (49, 7 * DAY)])
def test_every_query_returns_data(show, board, minute, span):
    page = show(board, minute, span)
    for panel in page.board["panels"]:
        for target, series in zip(panel["targets"], page.answers(panel), strict=True):
            assert series, (panel["title"], target["refId"])
            assert all(math.isfinite(value) for _, points in series for _, value in points)


def test_the_variables_list_what_the_range_holds(show):
    jobs = ("finetune", "flaky", "fp8", "miscounted", "sweep", "twins")
    assert set(show("run", 3 * DAY, 7 * DAY).options("run")) == {PRETRAIN, *map(show.name, jobs)}
    page = show("node", 59)
    assert {f"simulated-node-{n}" for n in range(1, 5)} <= set(page.options("instance"))
    assert page.options("gpu") == list("01234567")


def test_a_healthy_run(show):
    page = show("run", 11, span=10)
    expected = {
        "State": RUNNING,
        "MFU now": 0.42,
        "GPU utilization": 0.98,
        "Tokens/s": 24 * 49152 / 6,
        "Step time": 6,
        "Coverage": 1,
        "Data": 1,
    }
    assert {title: page.number(title) for title in expected} == approx(expected, rel=0.01)
    assert page.number("MFU in range") == approx(0.42 / 2, rel=0.04)  # half of it was a hang
    assert page.number("Tokens trained") == approx(24 * 49152 * (11 - 5) * 60 / 6, rel=0.06)


def test_a_hang_reads_busy_and_does_nothing(show):
    page = show("run", 6)
    titles = ("State", "MFU now", "GPU utilization", "Tokens/s", "Step time")
    assert [page.number(title) for title in titles] == [STALLED, 0, 1, 0, None]
    fleet = show("fleet", 6)
    assert fleet.number("Runs stopped") == 1
    assert sorted(
        cells(r, "Problem", "Run") for r in fleet.tables()["Runs that need attention"]
    ) == [
        ("peak is unknown", show.name("fp8")),
        ("stalled", PRETRAIN),
    ]


def test_a_runs_history(show):
    page = show("run", 59)
    (mfu,) = page.lines("MFU and GPU utilization", query=2).values()
    assert [mfu[show.at(minute)] for minute in (5, 10, 20, 38, 50)] == approx(
        [0, 0.42, 0.28, 0, 0.42], rel=0.01
    )
    assert show.at(43) not in mfu  # failed: unknown, not 0
    (state,) = page.lines("State over time").values()
    assert [state[show.at(minute)] for minute in (5, 10, 43, 50)] == [
        STALLED,
        RUNNING,
        FAILED,
        RUNNING,
    ]
    # 347 steps stand, and about 12 were lost with a node, whose daemon has forgotten its part.
    assert page.number("Tokens trained") == approx(24 * 49152 * (347 + 12), rel=0.02)
    (coverage,) = page.lines("Coverage over time").values()
    assert coverage[show.at(38)] == approx(2 / 3)
    clocks = page.lines("SM clock of the slowest GPUs", by="rank")
    assert (len(clocks), clocks["3"][show.at(20)]) == (8, 1.32e9)


def test_a_runs_tables_single_out_the_hot_gpu(show):
    tables = show("run", 27).tables()
    assert tables["Rated against"] == [
        {
            "Device": "NVIDIA H100 80GB HBM3",
            "Precision": "bf16",
            "Source": "table",
            "Peak per GPU": "989.4 TFLOPS",
        }
    ]
    ranks = by("Rank", tables["Ranks"])
    assert set(ranks) == set(map(str, range(24)))
    columns = ("Node", "GPU", "SM clock")
    assert cells(ranks["3"], *columns, "Temperature") == (
        *("simulated-node-1", "3", "1.32 GHz", "91 °C"),
    )
    assert cells(ranks["19"], *columns) == ("simulated-node-3", "3", "1.98 GHz")


def test_an_unknown_peak_gives_a_reason_and_no_mfu(show):
    page = show("run", 9, run=show.name("fp8"))
    assert (page.number("MFU now"), page.number("MFU in range")) == (None, None)
    assert page.number("Tokens/s") == approx(2 * 16384, rel=0.01)
    tables = page.tables()
    assert tables["Findings"] == [{"Finding": "peak is unknown", "When": "now"}]
    (rating,) = tables["Rated against"]
    assert list(rating.values()) == ["NVIDIA A100-SXM4-80GB", "fp8", "unknown", "\N{EN DASH}"]


def test_the_fleet_now(show):
    page = show("fleet", 20)
    # The hot GPU has slowed pretrain to 0.28. A run that claims 2.4 is left out.
    mfu = (0.28 * 24 * 989.4 + 0.18 * 4 * 312) / (24 * 989.4 + 4 * 312)
    expected = {"MFU now": mfu, "Runs stopped": 0, "GPUs in runs": 30, "GPUs idle": 1, "Data": 1}
    assert {title: page.number(title) for title in expected} == approx(expected, rel=0.01)
    assert page.number("Hardware faults") == 2
    assert sorted(
        tuple(row.values()) for row in page.tables()["Hardware that needs attention"]
    ) == [
        ("GPU is lost", SHARED_NODE, "7"),
        ("slowed by heat", "simulated-node-1", "3"),
    ]


def test_the_fleet_names_a_lost_node_and_a_stuck_driver(show):
    for minute, problem in ((38, "daemon is down"), (57, "NVML is stuck")):
        (row,) = show("fleet", minute).tables()["Hardware that needs attention"]
        assert row["Problem"] == problem


def test_a_week_that_holds_runs_long_gone(show):
    fleet = show("fleet", 3 * DAY, 7 * DAY)
    runs = by("Run", fleet.tables()["Runs, by wasted GPU-hours"])
    columns = ("State", "Wasted GPU-hours", "GPU-hours", "MFU in range", "GPUs")
    # 4 GPUs for 50 minutes are 3.33 hours, and 82% of that is 2.73.
    assert cells(runs[show.name("finetune")], *columns) == ("gone", "2.7", "3.3", "18.0%", "4")
    assert cells(runs[show.name("sweep")], "State", "MFU in range") == ("vanished", "30.0%")
    assert runs[show.name("miscounted")]["Wasted GPU-hours"] == "\N{EN DASH}"
    assert fleet.number("MFU now") is None

    page = show("run", 3 * DAY, 7 * DAY, run=show.name("finetune"))
    assert [page.number(title) for title in ("State", "MFU now", "Tokens/s")] == [GONE, None, None]
    assert page.number("MFU in range") == approx(0.18, rel=0.01)
    assert page.number("Tokens trained") == approx(4 * 2400 * 50 * 60 / 2, rel=0.01)
    assert page.tables()["Rated against"][0]["Peak per GPU"] == "312.0 TFLOPS"
    (mfu,) = page.lines("MFU and GPU utilization", query=2).values()
    (hfu,) = page.lines("MFU and GPU utilization", query=1, by=None).values()
    assert list(mfu.values()) == approx([0.18] * len(mfu), rel=0.02)
    assert max(hfu.values()) == approx(0.18 * 4000 / 2400, rel=0.02)


def test_a_wide_range_still_shows_a_short_hang(show):
    def drawn(minute, span):
        return show("run", minute, span).lines("State over time")[PRETRAIN][show.at(minute)]

    assert drawn(29, 7 * DAY) == STALLED  # a step of half an hour, with a hang and a save
    assert drawn(15, DAY) == RUNNING  # a step of five minutes, with only the save


def test_a_node_says_who_has_each_gpu(show):
    page = show("node", 20)
    gpus = by("GPU", page.tables()["GPUs"])
    columns = ("Run", "Rank", "Condition", "Utilization")
    assert cells(gpus["2"], *columns) == (show.name("finetune"), "2", "fine", "71%")
    assert cells(gpus["5"], *columns) == (show.name("miscounted"), "1", "fine", "90%")
    assert cells(gpus["6"], *columns) == ("\N{EN DASH}", "\N{EN DASH}", "fine", "0%")
    assert cells(gpus["7"], "Condition", "Power") == ("lost", "\N{EN DASH}")
    assert [page.number(title) for title in ("Daemon", "GPUs that answer", "Data")] == [1, 7, 1]
    assert show("node", 20, gpu="(0|7)").number("GPUs that answer") == 1
    assert show("node", 38, instance="simulated-node-3").number("Daemon") == 0
