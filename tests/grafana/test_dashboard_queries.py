"""Every query of both sets of dashboards, on simulated history in a real Prometheus.

The expected values follow from the script. pretrain has 24 H100s at an MFU of 0.42, with 49,152
tokens a rank in a step of 6 s. finetune has 4 A100s at 0.18, for the first 50 minutes.
"""

import contextlib
import math

import pytest
from pytest import approx

from tests.support.dashboards import PEAK, PROBLEMS, RUNS, SCRAPE_SECONDS, SETS, Page, chosen
from tests.support.prometheus import Prometheus, VictoriaMetrics

PRETRAIN, SHARED_NODE = "simulated-pretrain", "simulated-node-4"
DAY = 24 * 60  # minutes
RUNNING, STALLED, FAILED, FINISHED = 6, 4, 1, 8
DASH = "\N{EN DASH}"
BOARDS = ("fleet", "run", "node")
RANKS, HARDWARE = "Ranks, worst first", "Hardware that needs attention"
ENERGY = ("Energy in this range", "Tokens per joule", "Power")
# On this node: corrected errors, remapped rows and Xids.
NOT_SIMULATED = {("Memory errors", "B"), ("Memory errors", "D"), ("Xid errors", "B")}


@pytest.fixture(scope="module")
def database(histories, tmp_path_factory):
    """Returns a server that holds a history, and what the rules have recorded from it."""
    servers = {}
    with contextlib.ExitStack() as stack:

        def database(layout, kind=Prometheus):
            if (layout, kind) not in servers:
                server = stack.enter_context(kind(tmp_path_factory.mktemp("database")))
                server.load(histories[layout].series(), SCRAPE_SECONDS, is_over=True)
                servers[layout, kind] = server
            return servers[layout, kind]

        yield database


def opener(history, server, of):
    def show(board, minute, span=None, **variables):
        variables = {"run": PRETRAIN, "instance": SHARED_NODE, "price": "2", **variables}
        return Page(server, board, history.at(minute), 60 * (span or minute), of, **variables)

    show.at, show.name, show.has_rules = history.at, history.name, of == "rules"
    return show


@pytest.fixture(
    scope="module",
    params=[(layout, of) for layout in ("per node", "central") for of in SETS],
    ids="-".join,
)
def show(request, histories, database):
    """Opens a dashboard at a minute of the script, over the `span` minutes before it."""
    layout, of = request.param
    show = opener(histories[layout], database(layout), of)
    show.is_central = layout == "central"
    return show


def by(column, rows):
    keyed = {row[column]: row for row in rows}
    assert len(keyed) == len(rows)
    return keyed


def cells(row, *columns):
    return tuple(row[column] for column in columns)


@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize(("minute", "span"), [(27, 27), (49, 7 * DAY)])
def test_every_query_returns_data(show, board, minute, span):
    page = show(board, minute, span, instance="simulated-node-1")
    for panel in page.panels:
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


def rows_of(series):
    return {
        frozenset((k, v) for k, v in labels.items() if k != "__name__"): dict(points)
        for labels, points in series
    }


@pytest.mark.parametrize("of", SETS)
@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize("minute", [27, 39, 59])
def test_every_panel_has_the_same_rows_on_victoriametrics(of, board, minute, histories, database):
    """The two estimate a counter's rise differently at the ends of a range, so lines may too."""
    pages = [
        opener(histories["per node"], database("per node", kind), of)(board, minute)
        for kind in (Prometheus, VictoriaMetrics)
    ]
    for panel in pages[0].panels:
        for answers in zip(*(page.answers(panel) for page in pages), strict=True):
            one, other = map(rows_of, answers)
            assert other.keys() == one.keys(), panel["title"]
            for labels, points in one.items():
                alike = [
                    other[labels].get(at) == approx(v, rel=0.05, abs=0.02)
                    for at, v in points.items()
                ]
                assert sum(alike) > 0.7 * len(alike), (
                    panel["title"],
                    labels,
                    points,
                    other[labels],
                )


def test_the_variables_list_what_the_range_holds(show):
    jobs = ("finetune", "adapter", "flaky", "fp8", "grpo", "miscounted", "sweep", "trial", "twins")
    jobs += ("pipeline",)
    assert set(show("run", 3 * DAY, 7 * DAY).options("run")) == {PRETRAIN, *map(show.name, jobs)}
    page = show("node", 59)
    assert {f"simulated-node-{n}" for n in range(1, 5)} <= set(page.options("instance"))
    assert list(page.options("gpu")) == list("01234567")
    teams = ["simulated-base", "simulated-research", "simulated-tuning"]
    assert list(show("fleet", 59).options("team")) == teams


def test_a_healthy_run(show):
    page = show("run", 11, span=10)
    expected = {
        "State": RUNNING,
        "Tokens/s now": 24 * 49152 / 6,
        "Step time now": 6,
        "GPUs reporting": 1,
        "Real or simulated": 1,
    }
    assert {title: page.number(title) for title in expected} == approx(expected, rel=0.01)
    assert page.number("MFU in this range") == approx(0.42 / 2, rel=0.05)  # half was a hang
    assert page.number("Tokens trained") == approx(24 * 49152 * (11 - 5) * 60 / 6, rel=0.06)
    assert list(page.numbers("Owner", "owner")) == ["simulated-base, simulated-bot"]


def test_a_hang_reads_busy_and_names_its_gpu(show):
    page = show("run", 6)
    titles = ("State", "Tokens/s now", "Step time now")
    assert [page.number(title) for title in titles] == [STALLED, 0, None]
    mfu, utilization = (page.lines("MFU over time", query)[PRETRAIN] for query in (0, 1))
    assert (mfu[show.at(6)], utilization[show.at(6)]) == (0, 1)
    assert [tuple(row.values())[:5] for row in page.table(PROBLEMS)] == [
        ("a rank hangs", "now", "simulated-node-1", "5", "5"),
        ("the run makes no steps", "now", DASH, DASH, DASH),
    ]
    fleet = show("fleet", 6)
    assert fleet.number("Runs stopped") == 1
    assert sorted(cells(r, "Problem", "Run") for r in fleet.table("Runs that need attention")) == [
        ("a rank hangs", PRETRAIN),
        ("has a bottleneck", show.name("finetune")),
        ("peak is unknown", show.name("fp8")),
        ("the run makes no steps", PRETRAIN),
        ("waits for data", show.name("finetune")),
        ("work is uneven", show.name("finetune")),
    ]


def test_a_lost_node_is_one_row_and_comes_first(show):
    now = [row for row in show("run", 39).table(PROBLEMS) if row["When"] == "now"]
    rows = [cells(row, "Problem", "Node") for row in now]
    if show.is_central:  # which still has the node's eight silent ranks
        assert rows[:8] == [("a rank hangs", "simulated-node-3")] * 8
    else:
        node = ("a node does not answer", "simulated-node-3")
        assert rows == [node, ("the run makes no steps", DASH)]


def test_a_runs_history(show):
    page = show("run", 59)
    (mfu,) = page.lines("MFU over time").values()
    expected = {5: 0, 10: 0.42, 20: 0.28, 38: 0, 50: 0.42}
    assert {minute: mfu[show.at(minute)] for minute in expected} == approx(expected, rel=0.01)
    assert show.at(43) not in mfu  # failed: unknown, not 0
    (state,) = page.lines("State over time").values()
    expected = {5: STALLED, 10: RUNNING, 43: FAILED, 50: RUNNING}
    assert {minute: state[show.at(minute)] for minute in expected} == expected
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
    (coverage,) = page.lines("GPUs reporting over time").values()
    assert coverage[show.at(38)] == approx(2 / 3)
    assert page.lines("Clock of the slowest GPU")[PRETRAIN][show.at(20)] == 1.32e9


def test_a_runs_tables_single_out_the_hot_gpu(show):
    peaks, ranks, problems = show("run", 27).tables("Peak behind the MFU", RANKS, PROBLEMS)
    assert [list(row.values()) for row in peaks] == [
        ["NVIDIA H100 80GB HBM3", "bf16", "table", "989.4 TFLOPS"]
    ]
    columns = ("Rank", "Node", "GPU", "SM clock", "Time per FLOP")
    assert cells(ranks[0], *columns, "Temp.") == (
        *("3", "simulated-node-1", "3", "1.32 GHz", "150%", "91 °C"),
    )
    assert set(by("Rank", ranks)) == set(map(str, range(24)))
    assert cells(by("Rank", ranks)["19"], *columns[1:]) == (
        *("simulated-node-3", "3", "1.98 GHz", "100%"),
    )
    problems = [tuple(row.values())[:5] for row in problems]
    assert [*sorted(problems[:2]), *problems[2:]] == [
        ("a GPU is throttled", "now", "simulated-node-1", "3", "3"),
        ("a device is slow", "now", "simulated-node-1", "3", "3"),
        ("slower than before", "now", DASH, DASH, DASH),
        ("a rank hangs", "earlier", "simulated-node-1", "5", "5"),
        ("the run makes no steps", "earlier", DASH, DASH, DASH),
    ]


def test_the_peak_of_a_range_has_the_stalls_of_both_attempts_and_each_save(show):
    page = show("run", 59)
    shares = page.numbers(PEAK, "cause")
    # In GPU-minutes: 24 GPUs for 34 and 15 minutes, and 16 of them for the 7 between.
    whole = 24 * (34 + 15) + 16 * 7
    expected = {"stalled": (24 * 5 + 16 * 7) / whole, "checkpoint": 3 * 0.75 * 24 / whole}
    # While one GPU was hot, for 16 minutes, the 23 others waited for 0.42 of each step of 1.5.
    expected["waiting"] = 16 * 23 * 0.42 / 1.5 / whole
    assert {cause: shares[cause] for cause in expected} == approx(expected, abs=0.012)
    assert shares["model"] == approx(page.number("MFU in this range"))
    assert sum(shares.values()) == approx(1, abs=0.02)
    first = page.table(PEAK)[0]
    assert cells(first, "Cause", "What to do") == ("training (MFU)", "This is the useful work.")

    def at(minute, activity):
        return page.lines("Time by activity", by="cause")[activity][show.at(minute)]

    assert (at(50, "step"), at(6, "stalled")) == approx((0.99, 1), abs=0.01)
    assert at(53, "checkpoint") > 0.1
    assert at(53, "stalled") == approx(0, abs=0.01)


def test_a_healthy_ranges_phases_and_causes(show):
    page = show("run", 51, span=4)
    phases = {"data": 0.01, "forward": 0.28, "backward": 0.56, "optimizer": 0.05}
    phases |= {"communication": 0.09, "rest": 0.01}
    drawn = page.lines("Step time by phase", by="phase")
    assert {name: line[show.at(50)] for name, line in drawn.items()} == approx(phases, abs=0.005)
    # The passes take 0.84, of which the FLOPs need 0.42 and a fifth more for recomputation.
    causes = {"model": 0.42, "recompute": 0.084, "kernels": 0.336}
    causes |= {"optimizer": 0.05, "communication": 0.09}
    shown = {cause: share for cause, share in page.numbers(PEAK, "cause").items() if share > 0.02}
    assert shown == approx(causes, abs=0.005)
    assert (page.number("Ranks compared"), page.number("MFU of updates alone")) == (24, None)


def test_a_wait_for_another_nodes_hot_gpu_is_waiting_and_no_transfer(show):
    page = show("run", 27, span=5)
    ranks = by("Rank", page.table(RANKS))
    # Its passes take 1.26 of a step of 1.5, and those of the others 0.84.
    waits = [float(ranks[rank]["Waits for others"].removesuffix("%")) for rank in ("3", "19")]
    assert waits == approx([100 * 0.17 / 1.5, 100 * 0.59 / 1.5], abs=1)
    causes = page.numbers(PEAK, "cause")
    expected = (0.17 / 1.5, 23 / 24 * 0.42 / 1.5)
    assert cells(causes, "communication", "waiting") == approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("minute", "span", "when"), [(13, 4, "now"), (3 * DAY, 7 * DAY, "earlier")]
)
def test_grpo_shows_its_generation_and_the_mfu_of_its_updates(show, minute, span, when):
    page = show("run", minute, span, run=show.name("grpo"))
    assert page.number("MFU of updates alone") == approx(0.12 / (1 - 0.6), abs=0.005)
    problems, peak = page.tables(PROBLEMS, PEAK)
    assert cells(problems[0], "Problem", "When") == ("has a bottleneck", when)
    assert float(by("Cause", peak)["generation"]["Share of the peak"][:-1]) == approx(60, abs=1)


def test_the_finetunes_ranks_show_who_waits_and_who_has_more_work(show):
    rows = show("run", 27, run=show.name("finetune")).table(RANKS)
    assert {row["Rank"] for row in rows[:2]} == {"1", "2"}
    ranks = by("Rank", rows)
    assert [ranks[rank]["Data wait"] for rank in "0123"] == ["3%", "3%", "40%", "3%"]
    # 0.18 of 312e12 for 2 s, with two thirds more for padding, times 0.8 or 1.6
    assert [ranks[rank]["FLOPs/step"] for rank in "01"] == ["149.8 T", "299.5 T"]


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
    assert page.number("MFU in this range") is None
    assert not {"model", "kernels"} & page.numbers(PEAK, "cause").keys()
    assert page.number("Tokens/s now") == approx(2 * 16384, rel=0.01)
    problems, (peak,) = page.tables(PROBLEMS, "Peak behind the MFU")
    assert cells(problems[0], "Problem", "When") == ("peak is unknown", "now")
    assert list(peak.values()) == ["NVIDIA A100-SXM4-80GB", "fp8", "unknown", DASH]


def test_the_fleet_now(show):
    page = show("fleet", 20)
    # The hot GPU has slowed pretrain to 0.28. A run that claims 2.4 is left out.
    mfu = (0.28 * 24 * 989.4 + 0.18 * 4 * 312) / (24 * 989.4 + 4 * 312)
    expected = {"MFU now": mfu, "Runs stopped": 0, "GPUs in runs": 30, "GPUs idle": 1}
    assert {title: page.number(title) for title in expected} == approx(expected, rel=0.01)
    assert page.number("Hardware faults") == 2
    assert sorted(tuple(row.values()) for row in page.table(HARDWARE)) == [
        ("GPU had a hardware Xid", SHARED_NODE, "7"),
        ("GPU is lost", SHARED_NODE, "7"),
        ("GPU is slowed by heat", "simulated-node-1", "3"),
    ]
    tuning = show("fleet", 20, team=chosen("simulated-tuning"))
    assert (tuning.number("MFU now"), tuning.number("GPUs in runs")) == approx((0.18, 4), rel=0.01)


def test_the_fleet_names_a_lost_node_and_a_stuck_driver(show):
    for minute, problem in ((38, "daemon does not answer"), (57, "NVML is stuck")):
        (row,) = show("fleet", minute).table(HARDWARE)
        assert row["Problem"] == problem


def test_a_week_that_holds_runs_long_gone(show):
    fleet = show("fleet", 3 * DAY, 7 * DAY)
    rows, teams = fleet.tables(RUNS, "Usage by team")
    runs = by("Run", rows)
    assert cells(rows[0], "Run", "Main cause", "Team") == (PRETRAIN, "stalls", "simulated-base")
    finetune = runs[show.name("finetune")]
    # 4 GPUs for 50 minutes are 3.33 hours, at a price of 2.
    columns = ("State", "GPU-hours", "Cost", "MFU", "GPUs")
    assert cells(finetune, *columns) == ("finished", "3.3", "6.7", "18.0%", "4")
    # Of a step, data takes 0.49 / 4, and padding 0.4 of the passes' 0.54. The ranks wait for 0.28,
    # and the last of them for 0.046.
    recoverable = 3.33 * (0.49 / 4 + 0.4 * 0.54 + 0.2775 - 0.046)
    assert float(finetune["Recoverable GPU-hours"]) == approx(recoverable, abs=0.1)
    assert cells(runs[show.name("sweep")], "State", "MFU") == ("lost contact", "24.0%")
    assert runs[show.name("trial")]["State"] == "cancelled"
    tuning = by("Team", teams)["simulated-tuning"]  # with 5 minutes of grpo
    figures = [float(cell) for cell in cells(tuning, "Runs", "GPU-hours", "Cost")]
    assert figures == approx([2, 3.42, 6.83], abs=0.1)
    assert fleet.number("MFU now") is None

    page = show("run", 3 * DAY, 7 * DAY, run=show.name("finetune"))
    assert [page.number(title) for title in ("State", "Tokens/s now")] == [FINISHED, None]
    assert page.number("MFU in this range") == approx(0.18, rel=0.01)
    assert page.number("Tokens trained") == approx(4 * 2400 * 50 * 60 / 2, rel=0.01)
    assert page.numbers(PEAK, "cause")["padding"] == approx(0.12, rel=0.01)
    assert page.number("Tokens per day") == approx(4 * 2400 / 2 * 86400, rel=0.01)
    assert page.table("Peak behind the MFU")[0]["Peak per GPU"] == "312.0 TFLOPS"
    (mfu,) = page.lines("MFU over time").values()
    (hfu,) = page.lines("HFU, counted and estimated").values()
    assert list(mfu.values()) == approx([0.18] * len(mfu), rel=0.02)
    assert max(hfu.values()) == approx(0.18 * 4000 / 2400, rel=0.02)


def test_runs_of_different_times_are_laid_over_each_other_by_step(show):
    trial, sweep = show.name("trial"), show.name("sweep")  # from minutes 4 and 36
    rows = show("fleet", 59, runs=chosen(trial, sweep)).table("MFU by training step")
    steps = [float(row.pop("step\\run")) for row in rows]
    assert steps == sorted(steps)
    for name, mfu in ((trial, 30), (sweep, 24)):
        line = {
            step: float(row[name][:-1]) for step, row in zip(steps, rows, strict=True) if row[name]
        }
        assert min(line) < 60
        assert list(line.values()) == approx([mfu] * len(line), abs=0.5)
    assert {len(row) for row in rows} == {2}


def test_a_wide_range_still_shows_a_short_hang(show):
    def drawn(minute, span):
        return show("run", minute, span).lines("State over time")[PRETRAIN][show.at(minute)]

    assert drawn(29, 7 * DAY) == STALLED  # a step of half an hour, with a hang and a save
    assert drawn(15, DAY) == RUNNING  # a step of five minutes, with only the save


def test_a_node_says_who_has_each_gpu(show):
    page = show("node", 20)
    gpus = by("GPU", page.table("GPUs"))
    columns = ("Run", "Rank", "Condition", "Utilization")
    assert cells(gpus["2"], *columns) == (show.name("finetune"), "2", "fine", "71%")
    assert cells(gpus["5"], *columns) == (show.name("miscounted"), "1", "fine", "90%")
    assert cells(gpus["6"], *columns) == (DASH, DASH, "fine", "0%")
    assert cells(gpus["7"], "Condition", "Power") == ("lost", DASH)
    titles = ("Daemon", "GPUs that answer", "Real or simulated")
    assert [page.number(title) for title in titles] == [1, 7, 1]
    assert show("node", 20, gpu="(0|7)").number("GPUs that answer") == 1
    assert show("node", 38, instance="simulated-node-3").number("Daemon") == 0


def test_a_runs_energy_and_its_gpus_own_estimate(show):
    page = show("run", 59, span=4)
    (estimate,) = page.lines("HFU, counted and estimated", query=1).values()
    assert estimate[show.at(58)] == approx(0.42 * 1.2, rel=0.01)
    watts = 24 * 700 * (0.35 + 1.3 * 0.42)
    if show.is_central:
        assert page.number("Energy in this range") is None
        return
    assert page.number("Energy in this range") == approx(watts * 4 / 60, rel=0.02)
    tokens_per_joule = show("run", 49, 5, run=show.name("finetune")).number("Tokens per joule")
    assert tokens_per_joule == approx(1200 / (400 * (0.35 + 1.3 * 0.18)), rel=0.01)


def test_a_node_shows_its_errors_and_an_idle_gpu_with_memory_in_use(show):
    errors, xids, gpus = show("node", 39.75, 39).tables("Memory errors", "Xid errors", "GPUs")
    faulty = by("GPU", errors)["7"]
    assert cells(faulty, "Uncorrected", "Remap pending", "Remap failed") == ("1", "yes", "no")
    assert sorted(cells(row, "GPU", "Xid", "Kind") for row in xids) == [
        ("7", "48", "hardware"),
        ("7", "79", "hardware"),
    ]
    assert by("GPU", gpus)["6"]["Idle with memory"] == "8 mins"  # while adapter tokenizes
    idle = by("Node", show("fleet", 39).table("Idle GPUs"))
    assert idle[SHARED_NODE]["Idle with memory in use"] == "1"
