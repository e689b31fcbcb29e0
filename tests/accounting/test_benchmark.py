"""A few of the simulated runs behind docs/testing.md, so that its benchmark keeps working."""

import itertools

import pytest

from benchmarks.findings.__main__ import judge
from benchmarks.findings.runs import FAULTS, Run


def small_seeds():
    runs = ((seed, Run(seed)) for seed in itertools.count())
    return (seed for seed, run in runs if run.world == 4 and 1 < run.step_seconds < 4)


@pytest.mark.parametrize(
    ("fault", "seed"), list(zip([None, None, *FAULTS], small_seeds(), strict=False))
)
def test_a_simulated_run_gets_the_right_finding_and_no_other(fault, seed):
    outcome = judge(seed, fault)
    assert (outcome.missed, outcome.wrong) == (set(), set())


def test_a_rank_with_an_older_snapshot_does_not_hang_as_a_long_unmarked_evaluation_ends():
    assert judge(82).wrong == set()
