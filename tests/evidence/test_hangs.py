"""What the daemon makes of stacks and collectives, in the forms that CPUs and GPUs give."""

from dataclasses import replace

import pytest

from perfd.client._environment.device import Device
from perfd.protocol import Parallelism
from tests.evidence.examples import (
    BACKWARD,
    ITEM,
    LOADER,
    NAN,
    PEER_ERROR,
    group,
    inside,
    place,
    stack,
)

GPU = Device("H100", ("GPU-1",))


def job(sim, size=8, **options):
    sim.train(ranks := sim.job(size, peak_tflops=1000, **options), 9)
    return ranks


def hang_in_the_loader(ranks, culprit=5):
    place(ranks, BACKWARD, group(26, "all_reduce"))
    place([ranks[culprit]], LOADER, group(25))


def message(sim):
    return sim.view().evidence.message


def test_nothing_is_asked_of_a_healthy_run_or_in_a_long_pause_or_phase(sim):
    ranks = job(sim)
    with sim.pause(ranks[:1], "checkpoint"):
        sim.wait(600)
    sim.train(ranks, 3)
    end = ranks[0].recorder.named_phases.begin("generation")
    sim.wait(600)
    end()
    sim.train(ranks, 3)
    assert [rank.requests for rank in ranks] == [[]] * 8
    assert (sim.view().stall, sim.view().evidence) == (None, None)


def test_the_rank_is_named_within_10_s_of_the_limit_and_nobody_before_it(sim):
    ranks = job(sim, 64, per_node=8)
    hang_in_the_loader(ranks, 37)
    for number, rank in enumerate(ranks):  # their snapshots are spread over the interval
        rank.due_at += number / 32
    seen = set()
    for _ in range(4 * 36):
        sim.wait(0.25)
        seen |= sim.findings()
    assert seen == sim.findings() == {("hung_rank", 37)}
    assert sim.view().stall.message == (
        "No step has come for 36 s after step 9. 63 ranks (0-36, 38-63) wait in all-reduce 26 at "
        "train.py:88. Rank 37 (node4, pid 4237) has not entered it, and is in `decode_image`, "
        "data.py:41. That is in the data loader. Check the storage that holds the data, and the "
        "sample that the loader reads."
    )


def test_a_long_stall_costs_one_look_in_10_s(sim):
    hang_in_the_loader(ranks := job(sim))
    sim.wait(630)
    assert 50 <= len(ranks[0].requests) <= 62


def test_on_gpus_the_waiting_ranks_may_be_anywhere_and_only_the_counters_tell(sim):
    ranks = job(sim, device=GPU)
    place(ranks, ITEM, group(30, "all_reduce", number=26))
    hook = stack("/app/model.py:52 backward", thread="native")
    place([ranks[2]], (BACKWARD, hook), group(25))
    sim.wait(40)
    assert sim.findings() == {("hung_rank", 2)}
    assert "wait in all-reduce 26 at train.py:95" in message(sim)
    assert "is in `backward`, model.py:52" in message(sim)
    assert message(sim).endswith("If it waits for the GPU, look for Xid errors on the node.")


def test_with_two_kinds_of_groups_only_the_root_is_named(sim):
    ranks = job(sim, device=GPU)
    place(ranks, ITEM, group(9, "all_reduce", name="nccl:dp"), group(80, name="nccl:tp0"))
    place([ranks[4]], ITEM, group(70, "all_gather", name="nccl:tp2"), group(8, name="nccl:dp"))
    place([ranks[5]], LOADER, group(69, name="nccl:tp2"), group(8, name="nccl:dp1"))
    sim.wait(40)
    assert sim.findings() == {("hung_rank", 5)}
    assert message(sim).startswith(
        "Rank 4 (node0, pid 4204) waits in all-gather 70 at train.py:95, and 6 more wait "
        "elsewhere. Rank 5"
    )


@pytest.mark.parametrize(("device", "has_xids"), [(GPU, True), (Device("cpu"), False)])
def test_nobody_is_named_if_all_have_entered_but_the_stall_is_told(sim, device, has_xids):
    ranks = job(sim, device=device)
    place(ranks, ITEM, group(30, "all_reduce", number=26))
    place(ranks[:1], BACKWARD, group(27, "all_reduce", number=26))  # its host is less far ahead
    sim.wait(40)
    assert sim.findings() == set()
    assert "Every rank waits for the others" in sim.view().stall.message
    assert ("Xid" in message(sim)) == has_xids


def test_all_ranks_in_the_loader_get_the_loaders_advice(sim):
    place(job(sim, device=GPU), LOADER, group(25))
    sim.wait(40)
    assert sim.findings() == set()
    assert message(sim).startswith(
        "8 ranks (0-7) are in `decode_image`, data.py:41. That is in the"
    )
    assert "Xid" not in message(sim)


@pytest.mark.parametrize(
    ("odd", "told"),
    [
        (group(26, "all_reduce_barrier", elements=1), "waits in barrier 26 at train.py:90"),
        (group(26, "all_reduce", elements=1), "waits in all-reduce 26 of 1 value at train.py:90"),
    ],
)
@pytest.mark.parametrize(("size", "named"), [(8, 1), (2, None)])
def test_a_mismatch_is_found_by_the_operation_or_its_size(sim, odd, told, size, named):
    ranks = job(sim, size, device=GPU)
    place(ranks, BACKWARD, group(26, "all_reduce"))
    place([ranks[1]], inside("barrier"), odd)
    sim.wait(40)
    assert sim.findings() == {("hung_rank", named)}
    assert told in message(sim)
    assert "at train.py:88" in message(sim)


def test_an_all_to_all_of_different_sizes_is_no_mismatch(sim):
    for number, rank in enumerate(job(sim)):
        place([rank], ITEM, group(26, "all_to_all", elements=number))
    sim.wait(40)
    assert sim.findings() == set()


def test_ranks_that_wait_for_each_other_in_two_groups_are_a_mismatch(sim):
    one, other = job(sim, 2)
    place([one], inside("all_reduce"), group(5, "all_reduce"), group(7, name="nccl:1"))
    place([other], inside("barrier", 70), group(8, "barrier", name="nccl:1"), group(4))
    sim.wait(40)
    assert sim.findings() == {("hung_rank", None)}
    assert "in barrier 8 of group nccl:1 at train.py:70" in message(sim)


def test_the_partner_of_a_rank_that_skips_their_groups_collective_is_not_accused(sim):
    ranks, pair = job(sim, 4), "nccl:2"
    place(ranks[:2], BACKWARD, group(41, "all_reduce"))
    place([ranks[2]], inside("all_reduce"), group(9, "all_reduce", name=pair), group(40))
    place([ranks[3]], BACKWARD, group(41, "all_reduce"), group(8, name=pair))
    sim.wait(40)
    assert sim.findings() == {("hung_rank", None)}
    assert "nccl:2 at train.py:90. Rank 3 (node0, pid 4203) has not entered it." in message(sim)


def test_a_rank_that_never_trains_and_is_in_no_awaited_group_is_not_accused(sim):
    ranks = sim.job(3, peak_tflops=1000, scope="rank")
    sim.train(ranks[:2], 9)
    place([ranks[0]], BACKWARD, group(41, "all_reduce", name="gloo:1"))
    place([ranks[1]], inside("recv", 70), group(40, name="gloo:1"))
    place([ranks[2]], stack("/app/eval.py:3 wait_for_a_checkpoint"))
    sim.wait(40)
    assert ("hung_rank", 2) not in sim.findings()
    assert "waits in recv() at train.py:70" in message(sim)


@pytest.mark.parametrize(
    ("usual", "odd", "named"),
    [
        (BACKWARD, LOADER, 1),
        (inside("all_reduce"), inside("barrier"), 1),
        (inside("recv"), inside("send"), None),
        (stack("jax/api.py:9 block_until_ready"), LOADER, 1),
    ],
)
def test_without_the_flight_recorder_the_stacks_still_tell(sim, usual, odd, named):
    place(ranks := job(sim, 4), usual)
    place([ranks[1]], odd)
    sim.wait(40)
    assert sim.findings() == ({("hung_rank", named)} if named else set())
    assert len(sim.view().evidence.stacks) == 2


def test_a_rank_that_is_a_step_behind_because_it_waits_is_not_named(sim):
    ranks = job(sim, 4, device=Device("cpu"))
    sim.train(ranks[1:], 1)
    place(ranks, inside("recv"))
    sim.wait(40)
    assert sim.findings() == set()


def test_a_rank_whose_stack_changes_is_at_work(sim):
    hang_in_the_loader(ranks := job(sim))
    for line in range(60):
        place([ranks[5]], stack(f"/app/evaluate.py:{line} evaluate"), group(25))
        sim.wait(1)
    assert "wrap it in pause() or phase()" in message(sim)


def test_a_frozen_rank_is_named_beside_its_peers_stacks(sim):
    hang_in_the_loader(ranks := job(sim))
    sim.ranks.remove(ranks[5])  # it sends nothing, and its connection stays open
    sim.wait(45)
    (finding,) = sim.view().findings
    assert (finding.rank, "holds Python's GIL" in finding.message) == (5, True)
    assert message(sim) == (
        f"{finding.message} 7 ranks (0-4, 6-7) wait in all-reduce 26 at train.py:88."
    )
    sim.ranks.clear()
    sim.wait(400)
    assert sim.ledger.expired_evidence(sim.now)["job"].ranks == (5,)


def test_a_stall_without_evidence_says_why(sim):
    ranks = job(sim, evidence=False)
    sim.wait(40)
    assert (ranks[0].requests, sim.view().evidence) == ([], None)
    assert "PERFD_EVIDENCE is not 0" in sim.view().stall.message


def test_the_whole_evidence_stays_when_the_ranks_go_on_one_by_one(sim):
    hang_in_the_loader(ranks := job(sim))
    sim.wait(50)
    evidence = sim.view().evidence
    for rank in ranks[5:] + ranks[:5]:
        rank.report(10, 1000, 4e14)
        rank.send()
        assert sim.findings() <= {("hung_rank", 5)}
    sim.train(ranks, 400)
    assert (sim.view().stall, sim.view().evidence) == (None, replace(evidence, earlier=True))


def test_a_long_last_save_that_ends_well_leaves_no_finding(sim):
    hang_in_the_loader(ranks := job(sim))
    sim.wait(50)
    for rank in ranks:
        rank.end("finished")
    assert (sim.findings(), sim.view().evidence.earlier) == (set(), True)


@pytest.mark.parametrize("end", [lambda rank: rank.kill(), lambda rank: rank.fail(PEER_ERROR)])
def test_a_timeout_that_ends_a_hang_does_not_shift_the_blame(sim, end):
    hang_in_the_loader(ranks := job(sim, tag="t"))
    sim.wait(600)
    end(ranks[0])
    sim.wait(0.1)
    for rank in ranks[1:]:
        rank.kill()
    sim.end_command("t", 1)
    assert (sim.findings(), sim.view().evidence.kind) == ({("hung_rank", 5)}, "hang")


def test_a_rank_that_raises_after_its_hang_has_one_finding(sim):
    hang_in_the_loader(ranks := job(sim))
    sim.wait(50)
    ranks[5].fail(NAN)
    (finding,) = sim.view().findings
    assert (finding.kind, finding.rank, finding.explains) == ("failed_rank", 5, ("hung_rank",))


def test_the_evidence_outlasts_a_restart_and_the_run(sim):
    hang_in_the_loader(ranks := job(sim))
    sim.wait(50)
    evidence = replace(sim.view().evidence, earlier=True)
    for rank in ranks:
        rank.kill()
    sim.wait(5)
    sim.train(ranks := sim.job(8, launch="again"), 400)
    assert (sim.view().state, sim.view().evidence) == ("running", evidence)
    for rank in ranks:
        rank.end()
    sim.wait(301)
    assert sim.ledger.views(sim.now) == []
    assert sim.ledger.expired_evidence(sim.now) == {"job": evidence}
    sim.rank(run="another")  # which removes the run
    assert sim.ledger.expired_evidence(sim.now) == {"job": evidence}


def test_many_different_stacks_give_16_groups_with_the_largest(sim):
    place(ranks := job(sim, 40), ITEM, group(26, "all_reduce"))
    for number, rank in enumerate(ranks[:30]):
        place([rank], stack(f"/app/model.py:{number} forward"), group(26, "all_reduce"))
    sim.wait(40)
    evidence = sim.view().evidence
    assert [len(each.ranks) for each in evidence.stacks] == [1] * 15 + [10]
    assert evidence.omitted_ranks == 15


def provisional(sim, rank, world):
    made = sim.rank(rank, world, run="first name")
    made.kill()
    sim.restart_daemon()
    made.recorder.is_provisional = True
    sim.ranks.append(made)
    made.send()
    return made


def test_a_program_that_works_and_never_trains_is_no_stall_and_leaves_no_trace(sim):
    rank, told = provisional(sim, 0, 1), []
    for line in range(8000):
        place([rank], stack(f"/app/generate.py:{line} generate"))
        sim.wait(0.25)
        told += [stall] if (stall := sim.view().stall) and not stall.collecting else []
    assert (sim.view().state, sim.view().provisional, told) == ("starting", True, [])
    rank.end("exited")
    assert sim.ledger.views(sim.now) == []


def test_a_wait_in_init_process_group_is_a_stall_before_nccl_gives_up(sim):
    waiting, late = provisional(sim, 0, 2), provisional(sim, 1, 2)
    place([waiting], inside("init_process_group"))
    place([late], stack("/app/train.py:7 read_settings"))
    sim.wait(200)
    waiting.recorder.joining_since = sim.now
    sim.wait(115)
    assert (sim.view().state, waiting.requests) == ("starting", [])
    sim.wait(15)
    assert sim.findings() == {("hung_rank", 1)}
    assert "is in `read_settings`" in sim.view().stall.message


def in_stages(ranks, stages):
    for number, rank in enumerate(ranks):
        stage = number * stages // len(ranks)
        rank.recorder.parallelism = Parallelism(pipeline=stages, stage=stage)
    return ranks


def test_stacks_are_grouped_within_a_pipeline_stage(sim):
    ranks = in_stages(job(sim), 2)
    place(ranks, inside("recv"))
    place([ranks[1]], LOADER)
    sim.wait(40)
    assert sim.findings() == {("hung_rank", 1)}
    assert [each.title.partition(" in ")[0] for each in sim.view().evidence.stacks] == [
        "Rank 1 (pipeline stage 0, node0, pid 4201) is",
        "3 ranks (0, 2-3) of pipeline stage 0 wait",
        "4 ranks (4-7) of pipeline stage 1 wait",
    ]


@pytest.mark.parametrize(
    ("usual", "last"),
    [(ITEM, stack("/app/train.py:99 log_the_loss")), (inside("barrier"), inside("all_reduce"))],
    ids=["another line", "another collective"],
)
def test_a_stage_that_is_elsewhere_than_the_other_stages_is_not_accused(sim, usual, last):
    ranks = in_stages(job(sim), 4)
    place(ranks, usual)
    place(ranks[6:], last)
    sim.wait(40)
    assert (sim.view().state, sim.findings()) == ("stalled", set())


@pytest.mark.parametrize(
    "waiting",
    [
        "p2p_communication.py:403 recv_backward",
        "schedules.py:1843 forward_backward_pipelining_with_interleaving",
    ],
)
def test_a_rank_that_waits_for_another_stage_of_megatrons_is_not_accused(sim, waiting):
    """The replicas are ranks 0 and 2, and ranks 1 and 3. The first one has ended its passes."""
    ranks = in_stages(job(sim, 4), 2)
    for number, name in ((0, "gloo:1"), (2, "gloo:2")):
        place([ranks[number]], inside("all_reduce"), group(9, "all_reduce", name=name))
    pipeline = f"/opt/megatron/core/pipeline_parallel/{waiting}"
    place([ranks[1]], stack(pipeline), group(8, name="gloo:1"))
    place([ranks[3]], LOADER, group(8, name="gloo:2"))
    sim.wait(40)
    assert sim.findings() == {("hung_rank", 3)}
