"""Every query, against a real Prometheus that holds simulated history and no recording rule.

The expected values follow from the script. pretrain has 24 H100s at an MFU of 0.42, with 49,152
tokens a rank in a step of 6 s. finetune has 4 A100s at 0.18, for the first 50 minutes.
"""

import math

import pytest
from pytest import approx

from tests.support.dashboards import BOARDS, Page
from tests.support.prometheus import Prometheus

PRETRAIN, SHARED_NODE = "simulated-pretrain", "simulated-node-4"
DAY = 24 * 60  # minutes
RUNNING, STALLED, FAILED, GONE = 6, 4, 1, 10
ENERGY = ("Energy in range", "Tokens per joule", "Power")
# On this node: corrected errors, remapped rows and Xids.
NOT_SIMULATED = {("Memory errors", "B"), ("Memory errors", "D"), ("Xid errors", "B")}


@pytest.fixture(scope="module", params=["per node", "central"])
def show(request, histories, tmp_path_factory):
    """Opens a dashboard at a minute of the script, over the `span` minutes before it."""
    history = histories[request.param]
    with Prometheus(tmp_path_factory.mktemp("prometheus"), history=history.path) as prometheus:

        def show(board, minute, span=None, **variables):
            variables = {"run": PRETRAIN, "instance": SHARED_NODE, **variables}
            return Page(prometheus, board, history.at(minute), 60 * (span or minute), **variables)

        show.at, show.name, show.is_central = history.at, history.name, request.param == "central"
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
    page = show(board, minute, span, instance="simulated-node-1")
    for panel in page.board["panels"]:
        if board == "run" and show.is_central and panel["title"] in ENERGY:
            continue
        # pretrain has none of these. See the tests of the adapter and of grpo.
        if panel["title"].startswith(("Preparation", "MFU of updates")):
            continue
        for target, series in zip(panel["targets"], page.answers(panel), strict=True):
            if (panel["title"], target["refId"]) in NOT_SIMULATED:
                continue
            assert series, (panel["title"], target["refId"])
            assert all(math.isfinite(value) for _, points in series for _, value in points)


def test_the_variables_list_what_the_range_holds(show):
    jobs = ("finetune", "adapter", "flaky", "fp8", "grpo", "miscounted", "sweep", "trial", "twins")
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
        ("a rank hangs", PRETRAIN),
        ("has a bottleneck", show.name("finetune")),
        ("peak is unknown", show.name("fp8")),
        ("stalled", PRETRAIN),
        ("waits for data", show.name("finetune")),
        ("work is uneven", show.name("finetune")),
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
    # 348 steps stand. The 12 that were lost with a node do not count.
    assert page.number("Tokens trained") == approx(24 * 49152 * 348, rel=0.005)
    assert (page.number("Restarts"), page.number("Steps redone")) == (1, 12)
    lifetime = page.numbers("Time since the first start", "activity")
    assert sum(lifetime.values()) == approx(59 * 60, abs=3)
    # From the save at minute 32 to the start at minute 44; the hang; the saves at 12 and 52.
    expected = {"restart": 12 * 60, "stalled": 300, "checkpoint": 2 * 45}
    assert {name: lifetime[name] for name in expected} == approx(expected, abs=3)
    assert page.number("Goodput") == approx(lifetime["step"] / (59 * 60), abs=0.001)
    assert page.number("Goodput") == approx(1 - sum(expected.values()) / (59 * 60), abs=0.02)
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
    assert [ranks[rank]["Time per FLOP"] for rank in ("3", "19")] == ["150%", "100%"]
    assert sorted(tuple(row.values()) for row in tables["Findings"]) == [
        ("a GPU is throttled", "3", "now"),
        ("a device is slow", "3", "now"),
        ("a rank hangs", "5", "earlier"),
        ("slower than before", "all", "now"),
    ]


def test_the_split_of_the_peak_leads_and_has_a_save_that_rank_0_alone_marked(show):
    page = show("run", 59)
    assert page.board["panels"][0]["title"] == "Where the peak goes"
    saving = 45 / (15 * 60 - 11)  # since the warm-up that followed minute 44
    expected = {"model": 0.42, "recompute": 0.42 * 0.2, "data": 0.01, "unused": 0.486}
    expected = {use: share * (1 - saving) for use, share in expected.items()}
    expected |= {"checkpoint": saving, "padding": 0, "eval": 0, "other": 0, "stalled": 0}
    assert page.numbers("Where the peak goes", "use") == approx(expected, abs=0.005)

    def at(minute, query):
        return page.lines("Time by activity", query, by=None)[None][show.at(minute)]

    step, checkpoint, stalled = 0, 3, 5
    assert (at(50, step), at(5, stalled)) == approx((0.99, 1), abs=0.01)
    assert at(53, checkpoint) == approx(45 / 60, abs=0.1)
    assert at(53, stalled) == 0


def test_a_healthy_runs_phases_and_the_causes_of_its_unused_peak(show):
    page = show("run", 51, span=5)
    phases = {"data": 0.01, "forward": 0.28, "backward": 0.56, "optimizer": 0.05}
    phases |= {"communication": 0.09, "rest": 0.01}
    drawn = page.lines("Step time by phase", by="phase")
    assert {name: line[show.at(50)] for name, line in drawn.items()} == approx(phases, abs=0.005)
    # The passes take 0.84, of which the FLOPs need 0.42 and a fifth more for recomputation.
    causes = {
        "kernels": 0.336,
        "optimizer": 0.05,
        "communication": 0.09,
        "waiting": 0,
        "rest": 0.01,
    }
    assert page.numbers("Why the peak is unused", "cause") == approx(causes, abs=0.005)
    assert (page.number("Ranks compared"), page.number("MFU of updates")) == (24, None)


def test_a_wait_for_another_nodes_hot_gpu_is_waiting_and_no_transfer(show):
    page = show("run", 27, span=5)
    ranks = by("Rank", page.tables()["Ranks"])
    # Its passes take 1.26 of a step of 1.5, and those of the others 0.84.
    waits = [float(ranks[rank]["Communication"].removesuffix("%")) for rank in ("3", "19")]
    assert waits == approx([100 * 0.17 / 1.5, 100 * 0.59 / 1.5], abs=1)
    causes = page.numbers("Why the peak is unused", "cause")
    unused = page.numbers("Where the peak goes", "use")["unused"]
    assert sum(causes.values()) == approx(unused, abs=0.001)
    # 13 of the 27 minutes were hot, and 23 of the 24 ranks waited for 0.42 of 1.5 in them.
    assert causes["waiting"] == approx(13 / 27 * 23 / 24 * 0.42 / 1.5, abs=0.015)


@pytest.mark.parametrize(
    ("minute", "span", "when"), [(13, 4, "now"), (3 * DAY, 7 * DAY, "earlier")]
)
def test_grpo_shows_its_generation_and_the_mfu_of_its_updates(show, minute, span, when):
    page = show("run", minute, span, run=show.name("grpo"))
    assert page.numbers("Why the peak is unused", "cause")["generation"] == approx(0.6, abs=0.005)
    assert page.number("MFU of updates") == approx(0.12 / (1 - 0.6), abs=0.005)
    assert page.tables()["Findings"] == [
        {"Finding": "has a bottleneck", "Rank": "all", "When": when}
    ]


def test_the_finetunes_ranks_show_who_waits_and_who_has_more_work(show):
    ranks = by("Rank", show("run", 27, run=show.name("finetune")).tables()["Ranks"])
    assert [ranks[rank]["Data wait"] for rank in "0123"] == ["3%", "3%", "40%", "3%"]
    # 0.18 of 312e12 for 2 s, with two thirds more for padding, times 0.8 or 1.6
    assert [ranks[rank]["FLOPs per step"] for rank in "01"] == ["149.8 T", "299.5 T"]


def test_the_adapters_tokenizing_slows_while_its_memory_grows(show):
    page = show("run", 45, run=show.name("adapter"))
    rates = page.lines("Preparation: items per second", by="stage")["tokenize"]
    # It falls from 400 to 20 in 8 minutes, and a rate covers the 30 s before.
    assert rates[show.at(36)] == approx(400 * 0.05 ** (3.75 / 8), rel=0.05)
    assert page.lines("Preparation: progress", by="stage")["tokenize"][show.at(41)] == 1
    resident = page.lines("Memory of the fullest rank", by="kind")["resident"]
    assert resident[show.at(36)] == approx((6 + 240 / 16) * 2**30, rel=0.01)


def test_an_unknown_peak_gives_a_reason_and_no_mfu(show):
    page = show("run", 9, run=show.name("fp8"))
    assert (page.number("MFU now"), page.number("MFU in range")) == (None, None)
    assert page.number("Tokens/s") == approx(2 * 16384, rel=0.01)
    tables = page.tables()
    assert tables["Findings"] == [{"Finding": "peak is unknown", "Rank": "all", "When": "now"}]
    (rating,) = tables["Rated against"]
    assert list(rating.values()) == ["NVIDIA A100-SXM4-80GB", "fp8", "unknown", "\N{EN DASH}"]


def test_the_fleet_now(show):
    page = show("fleet", 20)
    # The hot GPU has slowed pretrain to 0.28. A run that claims 2.4 is left out.
    mfu = (0.28 * 24 * 989.4 + 0.18 * 4 * 312) / (24 * 989.4 + 4 * 312)
    expected = {"MFU now": mfu, "Runs stopped": 0, "GPUs in runs": 30, "GPUs idle": 1, "Data": 1}
    assert {title: page.number(title) for title in expected} == approx(expected, rel=0.01)
    assert page.number("Hardware faults") == 3
    assert sorted(
        tuple(row.values()) for row in page.tables()["Hardware that needs attention"]
    ) == [
        ("GPU is lost", SHARED_NODE, "7"),
        ("hardware Xid", SHARED_NODE, "7"),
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
    assert cells(runs[show.name("sweep")], "State", "MFU in range") == ("vanished", "24.0%")
    assert runs[show.name("miscounted")]["Wasted GPU-hours"] == "\N{EN DASH}"
    assert fleet.number("MFU now") is None

    page = show("run", 3 * DAY, 7 * DAY, run=show.name("finetune"))
    assert [page.number(title) for title in ("State", "MFU now", "Tokens/s")] == [GONE, None, None]
    assert page.number("MFU in range") == approx(0.18, rel=0.01)
    assert page.number("Tokens trained") == approx(4 * 2400 * 50 * 60 / 2, rel=0.01)
    assert page.numbers("Where the peak goes", "use")["padding"] == approx(0.12, rel=0.01)
    assert page.number("Tokens per day") == approx(4 * 2400 / 2 * 86400, rel=0.01)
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


def test_a_runs_energy_and_its_gpus_own_estimate(show):
    page = show("run", 59, span=4)
    (estimate,) = page.lines("MFU and GPU utilization", query=3, by=None).values()
    assert estimate[show.at(58)] == approx(0.42 * 1.2, rel=0.01)
    watts = 24 * 700 * (0.35 + 1.3 * 0.42)
    if show.is_central:
        assert page.number("Energy in range") is None
        return
    assert page.number("Energy in range") == approx(watts * 4 / 60, rel=0.02)
    tokens_per_joule = show("run", 49, 5, run=show.name("finetune")).number("Tokens per joule")
    assert tokens_per_joule == approx(1200 / (400 * (0.35 + 1.3 * 0.18)), rel=0.01)


def test_a_node_shows_its_errors_and_a_gpu_that_is_held_idle(show):
    tables = show("node", 39.75, 39).tables()
    faulty = by("GPU", tables["Memory errors"])["7"]
    assert cells(faulty, "Uncorrected", "Remap pending", "Remap failed") == ("1", "yes", "no")
    assert sorted(cells(row, "GPU", "Xid", "Kind") for row in tables["Xid errors"]) == [
        ("7", "48", "hardware"),
        ("7", "79", "hardware"),
    ]
    assert by("GPU", tables["GPUs"])["6"]["Held idle"] == "8 mins"  # while adapter tokenizes
    assert by("Node", show("fleet", 39).tables()["Idle GPUs"])[SHARED_NODE]["Held"] == "1"
