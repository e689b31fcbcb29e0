"""Counts for shapes that were not measured, and the time that measuring may take."""

import random

import pytest
from pytest import approx

from perfd.integrations._torch.estimates import Flops, Series
from perfd.integrations._torch.meter import SECONDS_PER_OPERATOR, Meter, Shape
from perfd.integrations._torch.operators import Tally


def transformer(rows, length):
    return rows * length * (5_000_000 + 4096 * length)


def measured(flops_of, shapes):
    series = Series()
    for sizes in (shapes[0], *shapes):
        series.add(sizes, 1, Flops(flops_of(*sizes), 0))
    return series


def test_a_polynomial_gives_the_shapes_between_the_measured_ones():
    series = measured(transformer, [(4, n) for n in (100, 300, 500, 700, 900, 2000)])
    assert series.estimate((4, 1234), 1).model == approx(transformer(4, 1234))


@pytest.mark.parametrize("sizes", [(4, 99), (4, 2001), (5, 300)])
def test_nothing_is_extrapolated(sizes):
    series = measured(transformer, [(4, n) for n in (100, 300, 500, 700, 900, 2000)])
    assert series.estimate(sizes, 1) is None
    assert series.wants(sizes, is_whole=True)


def test_the_fit_does_not_answer_for_another_graph_as_after_weights_are_thawed():
    series = measured(transformer, [(4, n) for n in (100, 300, 500, 700, 900, 2000)])
    assert series.estimate((4, 1234), 9) is None
    assert series.wants((4, 1000), is_whole=True)
    series.add((4, 1000), 9, Flops(3 * transformer(4, 1000), 0))
    assert series.estimate((4, 300), 9) is None


def test_a_count_that_is_no_polynomial_is_known_only_where_it_was_measured():
    def in_blocks(length):
        return 128 * -(-length // 128)

    series = measured(in_blocks, [(n,) for n in (10, 100, 130, 250, 260, 400, 500, 520)])
    assert (series.estimate((130,), 1).model, series.estimate((300,), 1)) == (256, None)


def train(flops_of, sizes_of, *, steps, step_seconds, measuring_seconds, ranks=1):
    """Return each step's true and given FLOPs, and the share of the time that measuring took."""
    now, counts, spent = 0.0, [], 0.0
    meter = Meter(lambda: now)
    meter.ranks = ranks
    for meter.step in range(steps):
        shape, tally = Shape((), sizes_of()), None
        meter.begin(shape)
        if meter.is_measuring:
            operators = round(measuring_seconds / SECONDS_PER_OPERATOR)
            tally = Tally(flops_of(*shape.sizes), operators=operators)
            now, spent = now + measuring_seconds, spent + measuring_seconds
        now += step_seconds
        flops = meter.end([shape], None, 1, tally)
        counts.append((flops_of(*shape.sizes), flops and flops.model))
    return counts, spent / now


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("flops_of", [transformer, lambda *sizes: 10**6 + hash(sizes) % 10**7])
def test_measuring_takes_at_most_a_percent_and_no_count_is_wrong(flops_of, seed):
    draw = random.Random(seed).randint
    counts, share = train(
        flops_of,
        lambda: (8, draw(16, 4096)),
        steps=2000,
        step_seconds=0.5,
        measuring_seconds=0.3,
    )
    known = [(true, given) for true, given in counts if given is not None]
    assert share <= 0.01
    assert [given for _, given in known] == approx([true for true, _ in known], rel=0.005)
    assert len(known) >= (1980 if flops_of is transformer else 12)


def test_a_count_that_changes_unseen_is_corrected_within_two_minutes():
    sizes = iter(range(10**6))
    step = 0

    def sizes_of():
        nonlocal step
        step = next(sizes)
        return (8,)

    counts, _ = train(
        lambda _: 1000 if step < 200 else 2000,
        sizes_of,
        steps=400,
        step_seconds=1,
        measuring_seconds=0.01,
    )
    assert [given for _, given in counts[320:]] == approx([2000] * 80, rel=0.02)
