"""The dashboards on histories that the simulator's script does not have."""

import contextlib
import time

import pytest
from pytest import approx

from perfd.devices.readings import Gpu, NodeStatus
from perfd.protocol import Parallelism
from tests.support.dashboards import PEAK, PROBLEMS, RUNS, SETS, Page, chosen
from tests.support.prometheus import Prometheus
from tests.support.remote_write import labels_of
from tests.support.rule_cases import SCRAPE_SECONDS, Fleet


@pytest.fixture
def fleet(tmp_path):
    return Fleet(tmp_path)


@pytest.fixture
def show(fleet, tmp_path):
    """Opens a dashboard over all that has happened to `fleet`, which must be over by then.

    It returns one page with the rules, and one without.
    """
    began_at = int(time.time()) // 60 * 60 - 4 * 3600
    with contextlib.ExitStack() as stack:
        servers = []

        def show(board, **variables):
            if not servers:
                series = [
                    (labels_of(name), {began_at + n * SCRAPE_SECONDS: v for n, v in each.items()})
                    for name, each in fleet.series.items()
                ]
                servers.append(stack.enter_context(Prometheus(tmp_path)))
                servers[0].load(series, SCRAPE_SECONDS)
            seconds = max(map(max, fleet.series.values())) * SCRAPE_SECONDS
            variables = {"run": "job", "instance": "a", **variables}
            pages = [
                Page(servers[0], board, began_at + seconds, seconds, of, **variables) for of in SETS
            ]
            for page in pages:
                page.step_by(4 * SCRAPE_SECONDS)
            return pages

        yield show


def train(fleet, layout, minutes, status=None, **options):
    ranks = fleet.start(layout, **options)
    fleet.wait(minutes, ranks)
    for rank in ranks if status else ():
        rank.end(status)
    return ranks


def total(page):
    return page.number("Token count is") == 0, page.number("Tokens trained")


def test_one_attempt_on_one_daemon_is_exact_and_its_ranks_need_no_gpus(fleet, show):
    train(fleet, "aa", 5, "finished")
    fleet.wait(1)
    for page in show("run"):
        assert total(page) == (True, 2 * 1000 * 5 * 60)
        ranks = page.table("Ranks, worst first")
        assert [(row["Rank"], row["Host"]) for row in ranks] == [("0", "node0"), ("1", "node0")]
        assert page.number("Owner") is None
        problems = {row["Problem"] for row in page.table(PROBLEMS)}
        assert problems == {"no stall, failure or broken GPU", "no slow rank or bottleneck found"}
        shares = page.numbers(PEAK, "cause")
        assert shares == approx({"model": 0.4, "untimed": 0.6}, abs=0.01)


def test_attempts_on_different_nodes_add_up_as_an_estimate(fleet, show):
    train(fleet, "aa", 10, "failed")
    fleet.wait(2)
    train(fleet, "bc", 15, "finished")
    fleet.wait(10)
    for page in show("run"):
        assert total(page) == (False, approx(2 * 1000 * 25 * 60, rel=0.05))
    for page in show("fleet"):
        assert (page.table(RUNS)[0]["State"], page.number("Runs stopped")) == ("finished", 0)


def test_a_state_that_moves_to_other_nodes_is_not_counted_twice(fleet, show):
    states = [rank.state_dict() for rank in train(fleet, "aa", 10, "failed")]
    fleet.wait(2)
    for rank, state in zip(ranks := fleet.start("bc"), states, strict=True):
        rank.load(state)
    fleet.wait(5, ranks)
    for page in show("run"):
        assert total(page) == (False, approx(2 * 1000 * 15 * 60, rel=0.02))
        assert page.number("Goodput") == approx((15 * 60 - 20) / (17 * 60), abs=0.01)


def test_the_goodput_of_an_earlier_attempt_is_not_shown_for_one_without_a_state(fleet, show):
    train(fleet, "aa", 3, "failed")
    train(fleet, "aa", 3, "finished")
    fleet.wait(10)
    for page in show("run"):
        assert (page.number("Goodput"), page.number("Restarts")) == (None, 1)
        assert page.numbers("Time since the first start", "activity") == {}


def test_a_failure_stays_in_view_after_its_series(fleet, show):
    first, second = train(fleet, "ab", 5)
    first.end("failed")
    second.end("exited")
    fleet.wait(20)
    for page in show("fleet"):
        assert page.number("Runs stopped") == 1
        attention = page.table("Runs that need attention")
        assert attention == [{"Problem": "the run has failed", "Run": "job"}]


def test_gpu_hours_need_no_peak_and_follow_the_size(fleet, show):
    train(fleet, "aa", 15, "exited", device_name="Future X1")
    train(fleet, "bbbb", 15, "exited", run="resized")
    train(fleet, "bb", 15, "exited", run="resized")
    fleet.wait(3)
    for page in show("fleet"):
        rows = {row["Run"]: (row["GPU-hours"], row["MFU"]) for row in page.table(RUNS)}
        assert rows == {"job": ("0.5", "\N{EN DASH}"), "resized": ("1.5", "40.0%")}
    for page in show("run"):
        assert page.numbers(PEAK, "cause") == approx({"no_flops": 1}, abs=0.01)


def test_a_small_wasteful_run_comes_before_a_large_healthy_one(fleet, show):
    large = fleet.start("a" * 16, run="large", labels={"team": 'o\'neil "x"', "project": "p"})
    small = fleet.start("bb", run="small", labels={"team": "c++ (`new`)\\"})
    fleet.wait(30, large + small, data=[0] * 16 + [0.5] * 2)
    for page in show("fleet", price="3"):
        columns = ("Run", "Recoverable GPU-hours", "Main cause", "GPU-hours", "Cost")
        rows = [[row[column] for column in columns] for row in page.table(RUNS)]
        assert [row[:3] for row in rows] == [
            ["small", "0.5", "waiting for data"],
            ["large", "0.0", "\N{EN DASH}"],
        ]
        assert [float(cell) for cell in rows[1][3:]] == approx([8, 24], rel=0.05)
    for filters, name in (({"team": chosen("c++ (`new`)\\")}, "small"), ({"value": "p"}, "large")):
        for page in show("fleet", **filters):
            assert [row["Run"] for row in page.table(RUNS)] == [name]
            assert page.number("Recoverable cost") is None  # without a price
            assert list(page.options("team")) == ["c++ (`new`)\\"]  # Grafana escapes no quote


def test_short_saves_on_one_node_are_no_wait_on_the_other(fleet, show):
    """They are shorter than the stall limit, so the other node takes each for a long step."""
    ranks = fleet.start("ab")
    for _ in range(12):
        fleet.wait(4 / 3, ranks)
        ranks[0].recorder.begin_pause("checkpoint")
        fleet.wait(1 / 6)
        ranks[0].recorder.end_pause("checkpoint")
    for page in show("run"):
        expected = {"checkpoint": 1 / 9, "model": 0.4 * 8 / 9, "untimed": 0.6 * 8 / 9}
        assert page.numbers(PEAK, "cause") == approx(expected, abs=0.02)


def test_a_slow_node_is_waiting_and_is_named_although_no_daemon_sees_it(fleet, show):
    fast, slow = {"forward": 0.2, "backward": 0.3}, {"forward": 0.3, "backward": 0.6}
    fleet.step_in_phases(12, fleet.start_on_gpus("aab"), fast, fast, slow, transfer=0.06)
    for page in show("run"):
        shares = {"model": 0.4, "kernels": 1.9 / 3 - 0.4, "waiting": 0.8 / 3}
        shares |= {"communication": 0.06, "rest": 0.04}
        assert page.numbers(PEAK, "cause") == approx(shares, abs=0.01)
        first = list(page.table(PROBLEMS)[0].values())
        assert first[:5] == ["a device is slow", "now", "node-b", "0", "2"]
        assert page.table("Ranks, worst first")[0]["Rank"] == "2"


def test_two_jobs_on_different_nodes_are_a_problem(fleet, show):
    fleet.wait(3, fleet.start("aa") + fleet.start("bb"))
    for page in show("run"):
        assert page.number("Tokens/s now") is None
        assert list(page.table(PROBLEMS)[0].values())[:2] == ["two jobs share the name", "now"]


def test_a_gpu_that_several_daemons_see_counts_once(fleet, show):
    readings = {"power_watts": 300, "utilization_ratio": 0}
    gpus = (Gpu(index=0, uuid="GPU-0", up=True, readings=readings), Gpu(index=1, uuid="GPU-1"))
    for sidecar in "abc":
        fleet.node(sidecar).status = NodeStatus(nvml_up=True, gpus=gpus)
    fleet.wait(3)
    for page in show("fleet"):
        titles = ("GPU power", "GPUs idle", "Hardware faults")
        assert [page.number(title) for title in titles] == [300, 1, 1]


def test_a_pipelines_waits_are_the_bubble_and_its_larger_stage_is_no_slow_device(fleet, show):
    ranks = fleet.start("aabb", shared_by=2)
    for number, rank in enumerate(ranks):
        rank.recorder.parallelism = Parallelism(pipeline=2, stage=number // 2)
    smaller, larger = ({"forward": work, "bubble": 0.98 - work} for work in (0.6, 0.9))
    fleet.step_in_phases(12, ranks, smaller, smaller, larger, larger)
    with_rules, without = sorted(show("run"), key=lambda page: page.board is SETS["plain"]["run"])
    for page in (with_rules, without):
        shares = page.numbers(PEAK, "cause")
        assert (shares["bubble"], shares["communication"]) == approx((0.23, 0.02), abs=0.01)
        assert shares.get("waiting", 0) == approx(0, abs=0.01)
        assert [row["Time per FLOP"] for row in page.table("Ranks, worst first")] == ["100%"] * 4
        assert "a device is slow" not in {row["Problem"] for row in page.table(PROBLEMS)}
    assert "a pipeline stage is slow" in {row["Problem"] for row in with_rules.table(PROBLEMS)}
