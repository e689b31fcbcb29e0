"""The causes of `unused`, and the findings that come from phases, against arithmetic."""

import json
import random

import pytest
from pytest import approx

from perfd.accounting import InvalidSnapshotError
from perfd.accounting._summary.merge import merge_daemon_views
from tests.support.simulation import PEAK

PASSES = {"forward": 0.2, "backward": 0.4}
FLOPS = 0.3 * PEAK  # the passes run at half of the peak


def on(culprit, **extra):
    """Return the phases of a step in which one rank, or with None each, has these extra seconds."""

    def phases(rank, _):
        more = extra if culprit in (rank, None) else {}
        return {name: PASSES.get(name, 0) + more.get(name, 0) for name in {**PASSES, **more}}

    return phases


def found(sim):
    return [(finding.kind, finding.rank, finding.cause) for finding in sim.view().findings]


def message(sim):
    return sim.view().findings[0].message


def test_the_whole_peak_is_accounted_for(sim):
    sim.steps(sim.job(2), 41, on(1, backward=0.2, optimizer=0.1), transfer=0.1, flops=FLOPS)
    view = sim.view()
    assert view.peak_share_ratio["unused"] == approx(0.7)
    causes = {"kernels": 0.4, "optimizer": 0.05, "communication": 0.1, "waiting": 0.15, "rest": 0}
    assert view.unused_ratio == view.overall.unused_ratio == approx(causes)
    assert [rank.phase_ratio["communication"] for rank in view.ranks] == approx([0.4, 0.1])
    scrape = sim.scrape()
    assert scrape("run_phase_ratio", phase="communication") == approx(0.25)
    assert scrape("local_phase_seconds_total", phase="backward") == approx(40 * (0.4 + 0.6))
    assert scrape("rank_compute_seconds_total", rank="1") == approx(40 * 0.8)


def test_the_first_timed_step_has_a_transfer_if_phases_begin_after_warm_up(sim):
    """Under `perfd run`, a plain loop's first step has no phases."""
    ranks = sim.job(2)
    for rank in ranks:
        rank.report(1, 1000, FLOPS)
    sim.steps(ranks, 10, on(None), transfer=0.4, flops=FLOPS)
    unused = sim.view().unused_ratio
    assert (unused["communication"], unused["waiting"]) == approx((0.4, 0))


def test_a_step_that_is_added_to_warm_up_has_no_transfer(sim):
    def phases(rank, step):
        return {**on(1, backward=0.2)(rank, step), "forward": 20 if step == 2 else 0.2}

    sim.steps(sim.job(2), 12, phases, transfer=0.2, flops=FLOPS)
    assert sim.view().overall.seconds == approx(10)
    unused = sim.view().unused_ratio
    assert (unused["communication"], unused["waiting"]) == approx((0.2, 0.1))


@pytest.mark.parametrize("scale", [1, 0.02], ids=["long steps", "short steps"])
def test_lengths_that_cancel_out_in_sums_are_waiting_and_no_transfer(sim, scale):
    def work(rank, step):
        return 1.5 if (rank + step) % 2 else 0.5

    def phases(rank, step):
        return {name: seconds * scale * work(rank, step) for name, seconds in PASSES.items()}

    options = {"transfer": 0.1 * scale, "flops": lambda *at: FLOPS * scale * work(*at)}
    sim.steps(sim.job(2), 601, phases, **options)
    unused = sim.view().unused_ratio
    assert (unused["communication"], unused["waiting"]) == approx((0.1, 0.3), abs=1e-3)
    assert found(sim) == [("bottleneck", None, "waiting")]
    assert "from 30% to 43%. The ranks' batches differ in size" in message(sim)


def test_a_loop_that_reports_every_tenth_step_still_shows_its_waiting(sim):
    ranks = sim.job(2)
    for rank in ranks:
        rank.report = lambda step, *work, rank=rank, report=rank.report: (
            setattr(rank, "step", step) if step % 10 else report(step, *work)
        )

    def phases(rank, step):
        return {"backward": 0.8 if (rank + step) % 2 else 0.2, "optimizer": 0.1}

    sim.steps(ranks, 100, phases, transfer=0.1, flops=FLOPS)
    # The ranks wait after the optimizer here, so the last whole update holds the step before.
    unused = sim.view().unused_ratio
    assert (unused["communication"], unused["waiting"]) == approx((0.1, 0.3))


@pytest.mark.parametrize(
    ("phases", "options", "cause", "words"),
    [
        (on(None, optimizer=0.4), {}, "optimizer", "40% of the recent step time. Without it, MFU "),
        (on(None, gc=0.4), {}, "gc", "from 30% to 50%. Call gc.freeze()"),
        (on(None, rest=0.4), {}, "rest", "phase()"),
        (on(None), {"transfer": 0.4}, "communication", "accumulation"),
        (on(None, bubble=0.4), {}, "bubble", "micro-batches"),
        (on(None, generation=0.4), {}, "generation", "vLLM"),
        (on(None, search=0.4), {}, "search", 'The phase "search" takes 40%'),
        (on(None), {"flops": 0.06 * PEAK}, "kernels", "from 10% to 40%. Use a larger batch"),
        (on(None), {"flops": FLOPS / 2, "padding": (1000, FLOPS / 2)}, "padding", "25% to 50%"),
    ],
)
def test_a_bottleneck_names_its_cause_its_gain_and_its_fix(sim, phases, options, cause, words):
    ranks = sim.job(4)
    sim.steps(ranks, 60, phases, **{"flops": FLOPS, **options})
    assert found(sim) == [("bottleneck", None, cause)]
    assert words in message(sim)
    assert sim.view().overall.losses[0].cause == cause
    assert sim.scrape()("run_bottleneck_ratio", cause=cause) >= 0.4 - 1e-6
    assert "bubble" not in sim.view().phase_ratio
    sim.steps(ranks, 600, on(None), flops=FLOPS)
    assert found(sim) == []


def test_a_bottleneck_says_that_its_mfu_leaves_out_long_pauses(sim):
    ranks = sim.job(4)
    sim.steps(ranks, 30, on(None, gc=0.4), flops=FLOPS)
    with sim.pause(ranks, "checkpoint"):
        sim.wait(20)
    sim.steps(ranks, 30, on(None, gc=0.4), flops=FLOPS)
    assert sim.view().overall.mfu_ratio == approx(0.3 * 59 / 79)
    assert "MFU outside pauses and stalls would rise from 30% to 50%" in message(sim)


def test_causes_below_a_fifth_and_usual_kernels_are_no_bottleneck(sim):
    sim.steps(sim.job(4), 60, on(None, optimizer=0.19, gc=0.1), transfer=0.11, flops=FLOPS / 2)
    assert found(sim) == []
    losses = [(loss.cause, loss.time_ratio, loss.mfu_ratio) for loss in sim.view().overall.losses]
    assert losses[:2] == [
        ("optimizer", approx(0.19), approx(0.15 / 0.81)),
        ("communication", approx(0.11), approx(0.15 / 0.89)),
    ]


def test_collections_at_different_steps_cost_the_waiting_too(sim):
    sim.steps(
        sim.job(8),
        200,
        lambda r, step: {**PASSES, "gc": 0.4 * (step % 8 == r)},
        transfer=1e-9,
        flops=FLOPS,
    )
    assert sim.view().phase_ratio["gc"] == approx(0.05)
    assert found(sim) == [("bottleneck", None, "gc")]
    assert sim.view().findings[0].step_time_ratio == approx(0.4, abs=0.01)


@pytest.mark.parametrize(
    ("extra", "finding"),
    [
        ({"gc": 0.6}, ("slow_host", 2, "gc")),
        ({"optimizer": 0.6}, ("slow_host", 2, "optimizer")),
        ({"rest": 0.6}, ("slow_host", 2, "rest")),
        ({"backward": 0.6}, ("slow_device", 2, "backward")),
        ({"forward": 0.2, "backward": 0.4}, ("slow_device", 2, None)),
        ({"data": 0.6}, ("slow_input", 2, None)),
        ({"compile": 0.6}, ("bottleneck", 2, "compile")),
    ],
)
def test_one_fault_gives_one_finding_from_its_start_to_its_end(sim, extra, finding):
    ranks, seen = sim.job(4), set()
    sim.steps(ranks, 300, on(None), transfer=0.05, flops=FLOPS)
    for _ in range(20):
        sim.steps(ranks, 10, on(2, **extra), transfer=0.05, flops=FLOPS)
        seen |= set(found(sim))
    assert found(sim) == [finding]
    assert "The run has slowed suddenly" in message(sim)
    assert sim.scrape()("run_finding", kind="slowdown", rank="") == 1
    for _ in range(40):
        sim.steps(ranks, 10, on(None), transfer=0.05, flops=FLOPS)
        seen |= set(found(sim))
    assert {each[:2] for each in seen} - {("slowdown", None)} == {finding[:2]}
    assert found(sim) == []


def test_a_slow_host_does_not_become_a_bottleneck_when_its_peer_has_ended(sim):
    ranks = sim.job(2)
    sim.steps(ranks, 100, on(1, rest=0.3), transfer=0.05, flops=FLOPS)
    ranks[0].end("exited")
    assert found(sim) == []
    ranks[1].end("exited")
    assert found(sim) == [("slow_host", 1, "rest")]


@pytest.mark.parametrize("name", ["samples", "rest"])
def test_the_loss_to_one_ranks_phase_includes_its_peers_wait(sim, name):
    sim.steps(sim.job(2), 100, on(0, **{name: 0.3}), transfer=0.1, flops=FLOPS)
    view = sim.view()
    assert (view.unused_ratio[name], view.unused_ratio["waiting"]) == approx((0.15, 0.15))
    first, second = view.overall.losses
    assert (first.cause, first.time_ratio, first.mfu_ratio) == approx((name, 0.3, 0.3 / 0.7))
    assert second.cause == "communication"
    assert view.update_mfu_ratio == (approx(0.3 / 0.7) if name == "samples" else None)


@pytest.mark.parametrize(("step_seconds", "layers"), [(1, 96), (10, 2000)])
def test_a_slow_device_is_named_from_a_few_sampled_steps(sim, step_seconds, layers):
    """The waits inside the passes are so many that perfd times them in few steps."""
    ranks, sampled = sim.job(2), 0

    def train(steps, slowness):
        nonlocal sampled
        for _ in range(steps):
            seconds = step_seconds * (0.8 * slowness + 0.2)
            for rank, own in zip(ranks, (0.8, 0.8 * slowness), strict=True):
                clock, began_at = rank.recorder.phases, sim.now
                backward = clock.enter("backward")
                sampled += clock.times_a_wait
                for _ in range(layers * clock.times_a_wait):
                    wait = clock.enter("communication")
                    sim.now += (seconds - own * step_seconds) / layers
                    clock.leave(wait)
                sim.now = began_at + seconds
                clock.leave(backward)
                sim.now = began_at
            sim.wait(seconds)
            for rank in ranks:
                rank.report(rank.step + 1, 1000, FLOPS * step_seconds)

    train(150, 1)
    assert (sim.view().compared_ranks, [f for f in found(sim) if f[1] is not None]) == (2, [])
    sampled = 0
    train(120, 1.5)
    assert sampled < 2 * 120 / 3
    assert found(sim) == [("slow_device", 1, "backward")]


def test_an_old_bottleneck_does_not_explain_a_new_slowdown(sim):
    ranks = sim.job(2)
    sim.steps(ranks, 300, on(None, generation=0.6), flops=FLOPS)
    sim.steps(ranks, 200, on(None, generation=0.6, forward=0.1, backward=0.2), flops=FLOPS)
    assert [each[0] for each in found(sim)] == ["bottleneck", "slowdown"]


def test_a_rank_that_waits_outside_a_collective_is_no_slow_host(sim):
    def phases(rank, _):
        return {"forward": 0.2, "backward": 0.9 if rank else 0.4, "rest": 0 if rank else 0.5}

    sim.steps(sim.job(2), 60, phases, transfer=0.01, flops=FLOPS)
    assert found(sim) == []  # either rank may be the one that waits


@pytest.mark.parametrize("seconds", [5, 100])
def test_a_wait_for_a_peers_save_is_no_communication(sim, seconds):
    ranks = sim.job(2)
    for _ in range(5):
        sim.steps(ranks, 20, on(None, optimizer=0.3), transfer=0.1, flops=FLOPS)
        waiting = ranks[1].recorder.phases.enter("communication")
        with sim.pause(ranks[:1], "checkpoint"):
            sim.wait(seconds)
        ranks[1].recorder.phases.leave(waiting)
    sim.steps(ranks, 20, on(None, optimizer=0.3), transfer=0.1, flops=FLOPS)
    assert sim.view().phase_ratio["communication"] == approx(0.1)
    assert sim.view().unused_ratio["waiting"] == approx(0, abs=1e-6)
    assert found(sim) == [("bottleneck", None, "optimizer")]


def test_a_rollout_on_one_rank_is_no_stall_on_the_others(sim):
    ranks, states, deliver = sim.job(2), set(), sim.deliver
    sim.steps(ranks, 60, on(None), transfer=0.4, flops=FLOPS)
    sim.deliver = lambda wire: (deliver(wire), states.add(sim.view().state))
    sim.steps(ranks, 1, on(0, generation=100), transfer=0.4, flops=FLOPS)
    view = sim.view()
    assert (states, view.peak_share_ratio["stalled"]) == ({"running"}, approx(0, abs=1e-6))
    assert (view.unused_ratio["generation"], view.unused_ratio["waiting"]) == approx(
        (50 / 160,) * 2
    )


@pytest.mark.parametrize(
    ("heard", "phases", "options", "compared", "code"),
    [
        (range(4), on(None), {"transfer": 0.1}, 4, None),
        (range(2), on(None), {"transfer": 0.1}, 2, "some_ranks"),
        ([3], on(None), {}, 0, "one_rank"),
        (range(4), on(None), {}, 0, "unseen_waits"),
        (range(4), lambda *_: {"generation": 1}, {}, 0, "untimed"),
        (range(4), on(None), {"transfer": 0.1, "flops": None}, 0, "no_flops"),
    ],
)
def test_perfd_says_when_it_cannot_compare_ranks(sim, heard, phases, options, compared, code):
    ranks = sim.job(4, heard=heard, scope="rank")
    sim.steps(ranks, 3, phases, **options)
    assert sim.view().absent_codes["compared_ranks"] in ("too_early", "one_rank")
    sim.steps(ranks, 40, phases, **options)
    view = sim.view()
    assert (view.compared_ranks, view.absent_codes.get("compared_ranks")) == (compared, code)


def test_without_a_peak_there_are_still_phases_losses_and_a_bottleneck(sim):
    sim.steps(sim.job(1, device_name="Future X1"), 40, on(None, optimizer=0.4))
    view = sim.view()
    assert (view.unused_ratio, view.absent_codes["unused_ratio"]) == (None, "unknown_peak")
    assert (view.overall.losses[0].time_ratio, view.overall.losses[0].mfu_ratio) == (
        approx(0.4),
        None,
    )
    assert "MFU" not in view.findings[1].message


def test_a_restarted_daemon_has_the_same_shares_and_counts_nothing_twice(sim):
    ranks = sim.job(2)
    sim.steps(ranks, 41, on(1, backward=0.3), transfer=0.1, flops=FLOPS)
    before = sim.view().unused_ratio
    sim.restart_daemon()
    sim.flush()
    sim.steps(ranks, 10, on(1, backward=0.3), transfer=0.1, flops=FLOPS)
    assert sim.view().unused_ratio == approx(before)
    assert sim.scrape()("rank_phase_seconds_total", rank="0", phase="forward") == approx(2)


def test_several_daemons_together_tell_waiting_from_the_transfer(sim):
    ranks, ledgers = sim.job(4, per_node=2), []
    for _ in range(2):
        sim.restart_daemon()
        ledgers.append(sim.ledger)
    deliver = sim.deliver

    def to_its_node(wire):
        sim.ledger = ledgers[json.loads(wire)["rank"] // 2]
        deliver(wire)

    sim.deliver = to_its_node
    sim.steps(ranks, 61, on(3, gc=0.3), transfer=0.1, flops=FLOPS)
    parts = [ledger.views(sim.now)[0] for ledger in ledgers]
    assert "reports to another daemon" in parts[0].findings[0].message
    sources = [source for ledger in ledgers for source in ledger.sources("job", sim.now)]
    view = merge_daemon_views(parts, sources, sim.limits, sim.now)
    assert (view.unused_ratio["communication"], view.unused_ratio["waiting"]) == approx(
        (0.1, 0.225)
    )
    assert [(each.kind, each.rank) for each in view.findings] == [("slow_host", 3)]

    sim.steps(ranks, 20, on(3, gc=0.3), transfer=0.6, flops=FLOPS)
    parts = [ledger.views(sim.now)[0] for ledger in ledgers]
    sources = [source for ledger in ledgers for source in ledger.sources("job", sim.now)]
    unused = merge_daemon_views(parts, sources, sim.limits, sim.now).unused_ratio
    assert (unused["communication"], unused["waiting"]) == approx((18 / 90, 0.225 * 80 / 90))


def test_a_run_has_sixteen_names_also_if_each_rank_has_others(sim):
    sim.steps(sim.job(20), 5, lambda rank, _: {f"shard {rank}": 1})
    assert (len(sim.view().phase_ratio), sim.view().phase_ratio["rest"]) == (18, approx(0.2))


@pytest.mark.parametrize(
    "change",
    [{"seconds": {"waiting": 1}}, {"seconds": {"gc": -1}}, {"steps": [[1, 0, 1, 1, 1, 1, 1]]}],
)
def test_wrong_phases_are_refused_by_their_field(sim, change):
    (rank,) = sim.job(1)
    sim.steps([rank], 3, on(None))
    snapshot = json.loads(rank.wire())
    snapshot["phases"] |= change
    with pytest.raises(InvalidSnapshotError, match=f"phases.{next(iter(change))}"):
        sim.deliver(json.dumps(snapshot).encode())


@pytest.mark.parametrize("seed", range(20))
def test_odd_phases_never_give_a_negative_share_or_a_wrong_sum(sim, seed):
    draw, ranks, deliver = random.Random(seed), sim.job(2), sim.deliver

    def number():
        return draw.choice([0, 0, 1e-300, 1e-9, 1, 1e9])

    def garbled(wire):
        snapshot = json.loads(wire)
        names = draw.sample(["forward", "communication", "rest", "data", "compile", "x"], 3)
        snapshot["phases"] = {
            "seconds": {name: number() for name in names},
            "during_data_seconds": {name: number() for name in names},
            "outside_update_seconds": number(),
            "passes": {"seconds": number(), "flops": number(), "flops_seconds": number()},
            "waited_steps": number(),
            "steps": [[n, 1, *(number() for _ in range(5))] for n in range(draw.randrange(4))],
        }
        deliver(json.dumps(snapshot).encode())
        view = sim.view()
        assert min((view.phase_ratio or {"": 0}).values()) >= 0
        if view.unused_ratio:
            assert sum(view.unused_ratio.values()) == approx(view.peak_share_ratio["unused"])

    sim.deliver = garbled
    sim.steps(ranks, 40, on(None), transfer=0.4, flops=FLOPS)
    assert not any(sim.ledger.detector_errors.values())
