"""The rules, over a daemon on each node, name the same ranks as one daemon that has them all."""

import random

import pytest

from tests.support.rule_cases import Fleet

PASSES = {"forward": 0.2, "backward": 0.4}


def slower(count, by=1.2):
    """The last ranks take longer for the same FLOPs."""
    return lambda size: {"compute": [0.5] * (size - count) + [0.5 * by] * count}


def each(name, *values, **more):
    return lambda size: {name: list(values), **more}


def at_random(seed):
    def speeds(size):
        noise = random.Random(seed)
        return {"compute": [noise.choice((0.4, 0.42, 0.5, 0.6, 0.75)) for _ in range(size)]}

    return speeds


def named(kind, *ranks):
    return {(kind, rank) for rank in ranks}


# The layout, what the ranks do, and the findings that follow from the median of their peers.
SCENARIOS = {
    "5 of 8 are slower": ("aaaabbbb", slower(5), set()),
    "4 of 8 are slower": ("aaaabbbb", slower(4), named("slow_device", 4, 5, 6, 7)),
    "3 of 8 are slower": ("aaaabbbb", slower(3), named("slow_device", 5, 6, 7)),
    "1 of 2 is slower": ("ab", slower(1), named("slow_device", 1)),
    "2 of 3 are slower": ("abb", slower(2), named("slow_device", 1, 2)),
    "3 of 5 are slower": ("aabbb", slower(3), named("slow_device", 2, 3, 4)),
    "one is only 10% slower": ("aabb", slower(1, by=1.1), set()),
    "most wait for data": ("aaaabbbb", each("data", *[0.02] * 3, *[0.3] * 5), set()),
    "half wait for data": (
        "aabb",
        each("data", 0.02, 0.3, 0.3, 0.02),
        named("slow_input", 1, 2),
    ),
    "most have more work": ("aaabb", each("flops", 3e14, *[5e14] * 4), set()),
    "one node has more work": (
        "aabb",
        each("flops", 3e14, 3e14, 5e14, 5e14),
        named("imbalance", 2, 3),
    ),
    "peers wait inside compute": (
        "aabb",
        each("data", 0.4, 0.01, 0.01, 0.01, compute=[0.3, 0.7, 0.7, 0.7]),
        named("slow_input", 0),
    ),
    "one node collects garbage": (
        "aabb",
        each("phases", PASSES, PASSES, *[{**PASSES, "gc": 0.3}] * 2),
        named("slow_host", 2, 3),
    ),
    "most collect garbage": (
        "aabb",
        each("phases", PASSES, *[{**PASSES, "gc": 0.3}] * 3),
        set(),
    ),
    **{f"seed {seed}": ("aaabbbc", at_random(seed), None) for seed in range(4)},
}


def play(fleet, layout, what):
    ranks, work = fleet.start(layout), what(len(layout))
    if "phases" in work:
        fleet.step_in_phases(11, ranks, *work["phases"])
    else:
        fleet.wait(4, ranks, **work)


@pytest.mark.parametrize(("layout", "what", "expected"), SCENARIOS.values(), ids=SCENARIOS)
def test_the_daemon_and_the_rules_name_the_same_ranks(layout, what, expected, tmp_path):
    central = Fleet(tmp_path)
    play(central, "a" * len(layout), what)
    by_the_daemon = {pair for pair in central.nodes["a"].findings() if pair[1] is not None}
    assert by_the_daemon == expected or expected is None
    with Fleet(tmp_path) as fleet:
        play(fleet, layout, what)
        fleet.findings(*by_the_daemon)
