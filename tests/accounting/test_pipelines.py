"""Pipelines: ranks are compared within a stage, and a slow stage has a finding of its own."""

import json

import pytest
from pytest import approx

from perfd.accounting import InvalidSnapshotError
from perfd.protocol import Parallelism
from tests.support.simulation import PEAK


def pipeline(sim, stages=2, replicas=2, microbatches=4, heard=None, **more):
    """The ranks of a stage have neighbouring numbers."""
    ranks = sim.job(stages * replicas, heard=heard, shared_by=stages)
    for rank in ranks:
        stage = rank.recorder.identity.rank_info.rank // replicas
        place = Parallelism(pipeline=stages, stage=stage, microbatches=microbatches, **more)
        rank.recorder.parallelism = place
    return ranks


def train(sim, ranks, *work, transfer=0.01):
    """`work` has each rank's seconds in the passes, or its table of phases, and its bubble."""

    def phases(number, _):
        own, bubble = work[number]
        own = own if isinstance(own, dict) else {"forward": own / 3, "backward": 2 * own / 3}
        return {**own, "bubble": bubble}

    sim.steps(ranks, 60, phases, transfer=transfer, flops=0.6 * PEAK)


def found(sim):
    return [(finding.kind, finding.rank, finding.cause) for finding in sim.view().findings]


def test_equal_stages_with_a_small_bubble_have_no_finding(sim):
    train(sim, pipeline(sim, microbatches=9), *[(0.89, 0.1)] * 4)
    view = sim.view()
    assert (found(sim), view.compared_ranks) == ([], 4)
    assert (view.unused_ratio["bubble"], view.ideal_bubble_ratio) == approx((0.1, 0.1))
    assert view.parallelism == {"tensor": 1, "pipeline": 2, "context": 1, "expert": 1}
    scrape = sim.scrape()
    assert scrape("local_bubble_seconds_total") == approx(4 * 59 * 0.1)
    assert scrape("rank_step", rank="2", pipeline_stage="1") == 60


def test_a_larger_stage_is_no_slow_device_and_holds_the_pipeline_up(sim):
    train(sim, pipeline(sim), *[(0.28, 0.71)] * 2, *[(0.84, 0.15)] * 2)
    (finding,) = sim.view().findings
    assert (finding.kind, finding.explains) == ("slow_pipeline_stage", ("bottleneck",))
    assert finding.message == (
        "Pipeline stage 1 (ranks 2-3 on node0) holds the pipeline up: it works 3.0 x as long as "
        "the other stages. The measured bubble is 43% of the step time. The ideal bubble is 20%, "
        "for 2 equal stages and 4 micro-batches. Give this pipeline stage fewer layers. If the "
        "stages have equal work, check the clocks of this stage's GPUs."
    )
    assert finding.step_time_ratio == approx(0.28)
    assert [rank.seconds_per_flop_to_median_ratio for rank in sim.view().ranks] == approx([1] * 4)


def test_a_stage_that_is_slow_for_its_loader_says_so(sim):
    first = {"data": 0.3, "forward": 0.2, "backward": 0.4}
    train(sim, pipeline(sim, replicas=1), (first, 0.1), (0.6, 0.4))
    assert found(sim) == [("slow_pipeline_stage", None, "data")]
    assert "each pipeline stage has only one rank" in sim.view().absent["compared_ranks"]


def test_a_slow_rank_is_found_among_the_ranks_of_its_stage(sim):
    """Rank 1 is as quick as the ranks of the other stage, which has a little more work."""
    ranks = pipeline(sim, stages=2, replicas=2, microbatches=16)
    train(sim, ranks, (0.7, 0.1), (0.88, 0.1), (0.78, 0.2), (0.78, 0.2))
    assert found(sim) == [("slow_device", 1, None)]
    assert "may just have more work" not in sim.view().findings[0].message


def test_each_stage_has_a_transfer_of_its_own(sim):
    """The first stage has the embeddings' gradients to average too."""
    train(
        sim, pipeline(sim, microbatches=16), *[(0.8, 0.05)] * 2, *[(0.8, 0.15)] * 2, transfer=0.05
    )
    unused = sim.view().unused_ratio
    assert (unused["communication"], unused["waiting"]) == approx((0.1, 0), abs=1e-6)


@pytest.mark.parametrize(
    ("options", "bubble", "words"),
    [
        ({"microbatches": 2}, 0.34, "33%, for 2 equal stages and 2 micro-batches. Use more micro"),
        (
            {"microbatches": 1, "chunks": 3},
            0.3,
            "25%, for 2 equal stages of 3 chunks and 1 micro-b",
        ),
        ({"microbatches": 19}, 0.3, "5%, for 2 equal stages and 19 micro-batches. Check the links"),
        ({"microbatches": 19, "heard": (0, 1)}, 0.3, "Another pipeline stage may be slower."),
        ({"microbatches": None}, 0.3, "to 43%. Use more micro-batches"),
    ],
)
def test_a_large_bubble_is_compared_with_the_ideal_one(sim, options, bubble, words):
    train(sim, pipeline(sim, **options), *[(0.99 - bubble, bubble)] * 4)
    assert found(sim) == [("bottleneck", None, "bubble")]
    assert words in sim.view().findings[0].message


def test_a_daemon_that_lacks_a_stage_accuses_none(sim):
    ranks = pipeline(sim, stages=3, replicas=1, microbatches=64, heard=(0, 1))
    train(sim, ranks, (0.75, 0.24), (0.9, 0.09))
    assert found(sim) == []


def test_ranks_may_learn_their_stage_after_their_first_reports(sim):
    ranks = pipeline(sim, microbatches=9)
    places = [rank.recorder.parallelism for rank in ranks]
    for rank in ranks:
        rank.recorder.parallelism = None
    sim.train(ranks, 1)
    for rank, place in zip(ranks, places, strict=True):
        rank.recorder.parallelism = place
    train(sim, ranks, *[(0.89, 0.1)] * 4)
    assert sim.view().unused_ratio["waiting"] == approx(0, abs=1e-3)


def test_a_stage_outside_the_pipeline_is_refused(sim):
    snapshot = json.loads(sim.rank().wire()) | {"parallelism": {"pipeline": 2, "stage": 2}}
    with pytest.raises(InvalidSnapshotError, match=r"parallelism\.stage: must be below"):
        sim.deliver(json.dumps(snapshot).encode())
