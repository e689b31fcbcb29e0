"""The recording rules, against arithmetic."""

from dataclasses import replace

from perfd.accounting._kinds import KINDS
from tests.support.processes import require, run
from tests.support.prometheus import RULES
from tests.support.rule_cases import Fleet
from tools.rules import render

MFU, TOKENS, COVERAGE = (
    "run:perfd_mfu:ratio",
    "run:perfd_tokens:per_second",
    "run:perfd_coverage:ratio",
)


def test_promtool_accepts_the_file():
    require("promtool")
    result = run(["promtool", "check", "rules", "--lint-fatal", RULES])
    assert result.returncode == 0, result.stdout + result.stderr


def mixed_job(fleet):
    """Three ranks at a peak of 1000 TFLOP/s on one node, and one at 250 on another."""
    options = {"interval": 10, "scope": "rank"}
    return [*fleet.start("aaa", world=4), fleet.node("b").rank(3, 4, peak_tflops=250, **options)]


def test_nodes_weigh_by_their_peaks_and_their_devices(tmp_path):
    with Fleet(tmp_path) as fleet:
        ranks = mixed_job(fleet)
        work = {"flops": [4e14, 4e14, 4e14, 2e14], "tokens": [1000, 1000, 1000, 500]}
        fleet.wait(2, ranks, **work)
        fleet.records(MFU, 14e14 / 32.5e14)  # the mean of the two nodes' would be 0.6
        fleet.records(TOKENS, 3500)  # their mean would be 3000, and their sum 6000
        fleet.records(COVERAGE, 1)

        fleet.nodes["a"].is_up = False
        fleet.wait(1, ranks, **work)
        fleet.records(MFU, 0.8)
        fleet.records(TOKENS, 2000)
        fleet.records(COVERAGE, 0.25)


def test_one_central_daemon_gives_the_same(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.nodes["b"] = central = fleet.node("a")
        ranks = mixed_job(fleet)
        fleet.nodes = {"central": central}
        fleet.wait(2, ranks, flops=[4e14, 4e14, 4e14, 2e14], tokens=[1000, 1000, 1000, 500])
        fleet.records(MFU, 14e14 / 32.5e14)
        fleet.records(TOKENS, 3500)
        fleet.records(COVERAGE, 1)


def test_a_node_without_a_rate_yet_does_not_lower_the_others(tmp_path):
    with Fleet(tmp_path) as fleet:
        ranks = fleet.start("aabb")
        fleet.wait(2, ranks[:2])
        fleet.records(MFU, 0.4)
        fleet.records(TOKENS, 4000)


def test_a_hang_reads_0_and_a_dead_run_nothing(tmp_path):
    with Fleet(tmp_path) as fleet:
        ranks = fleet.start("aabb")
        fleet.wait(2, ranks)
        fleet.wait(2)
        fleet.records(MFU, 0)
        fleet.records(TOKENS, 0)
        for rank in ranks:
            rank.kill()
        fleet.wait(1)
        fleet.records(MFU, None)
        fleet.records(TOKENS, None)
        fleet.records(COVERAGE, 0)


def test_a_smaller_attempt_on_other_nodes_is_whole(tmp_path):
    with Fleet(tmp_path) as fleet:
        ranks = fleet.start("aabb")
        fleet.wait(2, ranks)
        for rank in ranks:
            rank.kill()
        fleet.wait(1)
        fleet.wait(1, fleet.start("cc"), flops=3e14)
        fleet.records(MFU, 0.3)
        fleet.records(TOKENS, 2000)
        fleet.records(COVERAGE, 1)
        fleet.records("run:perfd_state:code", 6)


def test_two_jobs_under_one_name_have_no_rates(tmp_path):
    with Fleet(tmp_path) as fleet:
        first = fleet.start("aa")
        fleet.wait(1, first)
        (second,) = fleet.start("b")
        fleet.wait(1, [*first, second])
        fleet.records(MFU, None)
        fleet.records(TOKENS, None)
        fleet.records(COVERAGE, 3)
        second.end()
        fleet.wait(0.5, first)
        fleet.records(MFU, 0.4)
        fleet.records(COVERAGE, 1)


def test_a_wait_for_another_nodes_ranks_is_waiting_and_no_transfer(tmp_path):
    fast, slow = {"forward": 0.2, "backward": 0.3}, {"forward": 0.3, "backward": 0.6}
    with Fleet(tmp_path) as fleet:
        fleet.step_in_phases(3, fleet.start("aaab"), fast, fast, fast, slow, transfer=0.06)
        # Three of the four ranks wait for 0.4 of each step. The FLOPs need 0.4.
        phases = {"forward": 0.225, "backward": 0.375, "communication": 0.36, "rest": 0.04}
        fleet.records_by("phase", "run_phase:perfd_phase:ratio", {"data": 0, **phases})
        causes = {"kernels": 0.2, "communication": 0.06, "waiting": 0.3, "rest": 0.04}
        fleet.records_by("cause", "run_cause:perfd_unused:ratio", causes)


def test_the_committed_rules_are_current():
    assert RULES.read_text() == render(), "run `make dashboards`"


def test_the_rules_take_their_thresholds_from_the_daemons_table(monkeypatch):
    monkeypatch.setitem(KINDS, "slow_device", replace(KINDS["slow_device"], threshold=1.37))
    assert ("median >= 1.37" in render(), "median >= 1.15" in render()) == (True, False)
