"""Each alert where it must fire and where it must not. `firing` names all that fire."""

import itertools
import random
import re
from dataclasses import replace

import pytest

from perfd.client._environment.device import Device
from perfd.devices.readings import Gpu, NodeStatus, Xid
from perfd.protocol import Parallelism
from tests.support.processes import H100, ROOT, FakeDriver
from tests.support.rule_cases import ALERTS, Fleet, uuid_of

CASES = []


def case(*, fires=None, quiet=None):
    def register(scenario):
        CASES.append((scenario, fires, quiet))
        return scenario

    return register


def running(fleet, layout="aabb", minutes=2, **options):
    ranks = fleet.start(layout, **options)
    fleet.wait(minutes, ranks)
    fleet.firing()
    return ranks


def kill(ranks):
    for rank in ranks:
        rank.kill()


def end(ranks, status="finished"):
    for rank in ranks:
        rank.end(status)


def ranked(rank, instance):
    return {"run": "job", "rank": str(rank), "host": "node0", "instance": instance}


def gpus(*gpus):
    return NodeStatus(nvml_up=True, gpus=gpus)


def gpu(index, up=True, **throttled):
    return Gpu(index=index, uuid=f"GPU-{index}", up=up, throttled=throttled)


@case(fires="PerfdRunStalled")
def a_hang(fleet):
    ranks = running(fleet)
    fleet.wait(4)
    fleet.firing("PerfdRunStopped", "PerfdRunStalled")
    fleet.says("PerfdRunStalled", "Run job has stopped stepping", run="job")
    fleet.wait(1, ranks)
    fleet.firing()


@case(fires="PerfdRunStalled")
def a_save_that_never_ends(fleet):
    running(fleet)[0].recorder.begin_pause()
    fleet.wait(14)
    fleet.firing()
    fleet.wait(4)
    fleet.firing("PerfdRunStopped", "PerfdRunStalled")


@case(quiet="PerfdRunStalled")
def a_long_save_on_rank_0_between_long_steps(fleet):
    ranks = fleet.start("aabb")
    fleet.wait(15, ranks, step_seconds=300)
    ranks[0].recorder.begin_pause()
    fleet.wait(14)
    ranks[0].recorder.end_pause()
    fleet.wait(15, ranks, step_seconds=300)
    fleet.firing()


@case(quiet="PerfdRunStalled")
def hung_processes_that_a_later_attempt_left_behind(fleet):
    running(fleet)
    fleet.wait(1)
    fleet.wait(5, fleet.start("ccdd"))
    fleet.firing("PerfdDuplicateRun")


@case(fires="PerfdRunDown")
def one_rank_dying_before_the_others_outlasts_the_series(fleet):
    ranks = running(fleet)
    ranks.pop().kill()
    fleet.wait(1)
    kill(ranks)
    fleet.wait(2)
    fleet.firing("PerfdRunStopped", "PerfdRunDown")
    fleet.says("PerfdRunDown", "Run job has gone silent", run="job")
    fleet.wait(57)
    fleet.records("perfd_local_devices", None)
    fleet.firing("PerfdRunStopped", "PerfdRunDown")
    fleet.wait(7)
    fleet.firing()


@case(fires="PerfdRunDown")
def one_nodes_ranks_die_before_the_others(fleet):
    ranks = running(fleet)
    kill(ranks[:2])
    fleet.wait(1)
    kill(ranks[2:])
    fleet.wait(10)
    fleet.firing("PerfdRunStopped", "PerfdRunDown")


@case(fires="PerfdRunDown")
def a_lost_node_takes_its_peers_with_it(fleet):
    kill(running(fleet))
    fleet.nodes["b"].is_up = False
    fleet.wait(10)
    fleet.firing("PerfdRunStopped", "PerfdRunDown", "PerfdDaemonDown")


@case(fires="PerfdRunDown")
def a_hang_ends_in_a_kill_of_every_rank(fleet):
    ranks = running(fleet)
    fleet.wait(4)
    kill(ranks)
    fleet.wait(4)
    fleet.firing("PerfdRunStopped", "PerfdRunDown")


@case(fires="PerfdRunDown")
def a_command_exits_with_1(fleet):
    end(running(fleet, "aa", tag="t"), "exited")
    fleet.nodes["a"].end_command("t", 1)
    fleet.wait(10)
    fleet.says("PerfdRunDown", "Run job has failed", run="job")


@case(fires="PerfdRunDown")
def a_failure_outlasts_the_cancel_of_the_other_node(fleet):
    ranks = running(fleet, tag="t")
    end(ranks[:2], "failed")
    fleet.wait(1)
    kill(ranks[2:])
    fleet.nodes["b"].end_command("t", 143, 0)
    fleet.wait(10)
    fleet.firing("PerfdRunStopped", "PerfdRunDown")


def never_alerts(fleet, minutes):
    for _ in range(2 * minutes):
        fleet.wait(0.5)
        fleet.firing()


@case(quiet="PerfdRunSilent")
def a_cancel_under_perfd_run(fleet):
    kill(running(fleet, tag="t"))
    for node in fleet.nodes.values():
        node.end_command("t", 143, 0)
    fleet.wait(0.5)
    fleet.records("run:perfd_state:code", 9)
    never_alerts(fleet, 15)


@case(quiet="PerfdRunDown")
def ctrl_c_under_perfd_run_with_a_slow_exit(fleet):
    end(running(fleet, "aa", tag="t"), "failed")  # on KeyboardInterrupt
    fleet.wait(0.5)
    fleet.nodes["a"].end_command("t", 130, 30)
    never_alerts(fleet, 15)


@case(quiet="PerfdRunDown")
def a_daemon_that_is_cancelled_with_its_job_after_one_more_scrape(fleet):
    fleet.evaluate_every(60)  # so that no evaluation sees that scrape
    kill(running(fleet, "aa", tag="t"))
    fleet.nodes["a"].end_command("t", 143, 0)
    fleet.wait(0.5)
    del fleet.nodes["a"]
    fleet.wait(15.5)
    fleet.records("last_over_time(run:perfd_state:code[1h])", 6)


@case(fires="PerfdRunSilent")
def a_cancel_without_perfd_run_is_a_warning_for_some_minutes(fleet):
    ranks = running(fleet)
    kill(ranks[:2])
    fleet.wait(1 / 6)  # so that one scrape shows only one node as silent
    kill(ranks[2:])
    fleet.wait(3 - 1 / 6)
    fleet.firing("PerfdRunSilent")
    fleet.says("PerfdRunSilent", "All ranks of run job have stopped together", run="job")
    fleet.wait(2)
    never_alerts(fleet, 15)
    fleet.has_fired("PerfdRunDown", ever=False)


@case(quiet="PerfdRunDown")
def a_preempted_run_starts_again_node_by_node(fleet):
    kill(running(fleet))
    fleet.wait(2)
    fleet.start("cc", world=4)
    fleet.wait(2)


@case(fires="PerfdRunDown")
def a_kill_seen_by_a_daemon_that_does_not_say_when(fleet):
    kill(running(fleet))
    fleet.wait(3)
    for series in [name for name in fleet.series if name.startswith("perfd_local_overdue")]:
        del fleet.series[series]
    fleet.firing("PerfdRunStopped", "PerfdRunDown")


@case(fires="PerfdRunDown")
def a_failure_outlasts_peers_that_exit_later(fleet):
    ranks = running(fleet)
    ranks[3].end("failed")
    fleet.wait(1)
    end(ranks[:3], "exited")
    fleet.wait(20)
    fleet.firing("PerfdRunStopped", "PerfdRunDown")
    fleet.says("PerfdRunDown", "Run job has failed", run="job")


@case(fires="PerfdRunDown")
def the_only_node_dies_with_its_daemon(fleet):
    kill(running(fleet, "aa"))
    fleet.nodes["a"].is_up = False
    fleet.wait(20)
    fleet.firing("PerfdRunStopped", "PerfdRunDown", "PerfdDaemonDown")
    fleet.says("PerfdRunDown", "Run job has gone silent", run="job")


@case(fires="PerfdRunDown")
def a_restart_clears_it_for_good_once_it_is_whole(fleet):
    end(running(fleet), "failed")
    fleet.wait(1.5)
    again = fleet.start("cc", world=4)
    fleet.wait(0.5)
    fleet.firing("PerfdRunStopped", "PerfdRunDown")
    again += [fleet.node("d").rank(n, 4, interval=10, scope="rank") for n in (2, 3)]
    fleet.wait(0.5, again)
    fleet.firing()
    end(again)  # while the abandoned nodes still say that the run has failed
    for _ in range(10):
        fleet.wait(1)
        fleet.firing()


@case(fires="PerfdRunDown")
def a_failure_soon_after_an_earlier_attempt_ended_well(fleet):
    end(running(fleet, "aa"), "exited")
    again = fleet.start("b", world=2)
    fleet.wait(0.5)
    again.append(fleet.node("c").rank(1, 2, interval=10, scope="rank"))
    fleet.wait(0.5, again)
    again[0].end("failed")
    fleet.wait(2)
    fleet.firing("PerfdRunStopped", "PerfdRunDown")


@case(fires="PerfdRunDown")
def a_restart_that_never_gets_to_a_step(fleet):
    end(running(fleet), "failed")
    fleet.wait(0.5)
    fleet.start("aabb")
    fleet.wait(10)
    fleet.firing("PerfdRunStopped", "PerfdRunDown")


@case(quiet="PerfdRunDown")
def runs_that_end_well(fleet):
    end(running(fleet, run="one"))
    end(running(fleet, run="other"), "exited")
    fleet.wait(20)


@case(quiet="PerfdRunDown")
def a_daemon_that_restarts(fleet):
    ranks = running(fleet, "aa")
    fleet.nodes["a"].is_up = False
    fleet.wait(4, ranks)
    fleet.nodes["a"].restart_daemon()
    fleet.nodes["a"].is_up = True
    fleet.wait(5, ranks)
    fleet.firing()


@case(fires="PerfdRunRestarting")
def failures_that_fall_between_scrapes(fleet):
    for _ in range(4):
        ranks = fleet.start("aabb")
        fleet.wait(2)
        end(ranks, "failed")
    fleet.start("aabb")
    fleet.wait(0.5)
    fleet.firing("PerfdRunRestarting")


@case(quiet="PerfdRunRestarting")
def one_restart_and_ranks_that_come_and_go_one_by_one(fleet):
    end(running(fleet, "aaaa"), "exited")
    fleet.wait(16)
    ranks = []
    for rank in range(4):
        ranks.append(fleet.node("a").rank(rank, 4, interval=10, scope="rank"))
        fleet.wait(0.5)
    fleet.wait(2, ranks)
    while ranks:
        ranks.pop(0).end()
        fleet.wait(0.5, ranks)
    fleet.wait(6)


@case(fires="PerfdRanksMissing")
def a_node_that_is_never_heard(fleet):
    fleet.wait(6, fleet.start("aaa", world=4))
    fleet.firing("PerfdRanksMissing")
    fleet.says("PerfdRanksMissing", "Only 75% of run job reports to perfd", run="job")


@case(quiet="PerfdRanksMissing")
def rank_0_saves_long_after_the_others_have_ended(fleet):
    ranks = running(fleet)
    ranks[0].recorder.begin_pause()
    end(ranks[1:], "exited")
    fleet.wait(14)
    fleet.firing()


@case(quiet="PerfdRanksMissing")
def ranks_that_finish_some_minutes_apart(fleet):
    ranks = running(fleet)
    end(ranks[2:])
    fleet.wait(8, ranks[:2])


@case(quiet="PerfdRanksMissing")
def one_rank_speaks_for_the_job(fleet):
    running(fleet, "a", 7, world=16, scope="job")


@case(fires="PerfdDuplicateRun")
def two_jobs_on_one_node(fleet):
    first, second = running(fleet, "aa"), fleet.start("aa")
    fleet.wait(3, first + second)
    fleet.firing("PerfdDuplicateRun")
    end(first + second)
    fleet.wait(3)
    fleet.firing()


@case(fires="PerfdDuplicateRun")
def two_jobs_of_different_sizes_on_different_nodes(fleet):
    fleet.wait(3, running(fleet, "aabb") + fleet.start("c"))
    fleet.firing("PerfdDuplicateRun")


@case(quiet="PerfdDuplicateRun")
def an_instant_restart_on_other_nodes(fleet):
    kill(running(fleet))
    running(fleet, "ccdd", 7)


@case(fires="PerfdMfuDrop")
def a_run_that_slows_down_and_keeps_saving(fleet):
    ranks = running(fleet, minutes=30)
    for _ in range(3):
        fleet.wait(4, ranks, flops=2.8e14)
        ranks[0].recorder.begin_pause()
        fleet.wait(1)
        ranks[0].recorder.end_pause()
    fleet.firing("PerfdMfuDrop")
    fleet.says("PerfdMfuDrop", "Run job is at 70% of its usual MFU", run="job")
    fleet.wait(2, ranks)
    fleet.firing()


@case(quiet="PerfdMfuDrop")
def a_long_save_a_hang_and_a_small_dip(fleet):
    ranks = running(fleet, minutes=30)
    ranks[0].recorder.begin_pause()
    fleet.wait(14)
    ranks[0].recorder.end_pause()
    fleet.wait(15, ranks, flops=3.4e14)
    fleet.wait(15)
    fleet.firing("PerfdRunStopped", "PerfdRunStalled", "PerfdSlowdown")


@case(quiet="PerfdMfuDrop")
def a_restart_with_the_flops_corrected(fleet):
    ranks = fleet.start("aa")
    fleet.wait(30, ranks, flops=3.2e15)
    end(ranks, "exited")
    running(fleet, "aa", 20)


@case(fires="PerfdUnknownPeak")
def an_unknown_device(fleet):
    ranks = fleet.start("ab", device_name="Future X1")
    fleet.wait(6, ranks)
    fleet.firing("PerfdUnknownPeak")
    end(ranks)
    fleet.wait(1)
    fleet.firing()


@case(quiet="PerfdUnknownPeak")
def an_unknown_device_with_its_peak_given(fleet):
    running(fleet, "ab", 7, device_name="Future X1", peak_tflops=1000)


@case(fires="PerfdImplausibleMfu")
def more_flops_than_the_peak(fleet):
    fleet.wait(6, fleet.start("ab"), flops=3.2e15)
    fleet.firing("PerfdImplausibleMfu")


@case(quiet="PerfdImplausibleMfu")
def just_under_the_peak(fleet):
    fleet.wait(7, fleet.start("ab"), flops=0.99e15)


@case(fires="PerfdDaemonDown")
def a_daemon_dies_under_a_healthy_run(fleet):
    ranks = running(fleet)
    fleet.nodes["b"].is_up = False
    fleet.wait(3, ranks)
    fleet.firing("PerfdDaemonDown")
    fleet.says("PerfdDaemonDown", "perfd on b does not answer", job="perfd", instance="b")
    fleet.wait(3, ranks)
    fleet.firing("PerfdDaemonDown", "PerfdRanksMissing")


@case(fires="PerfdDaemonDown")
def a_daemon_under_a_job_of_another_name(fleet):
    fleet.job = "pods"
    node = fleet.node("a")
    fleet.wait(1)
    node.is_up = False
    fleet.wait(3)
    fleet.firing("PerfdDaemonDown")


@case(quiet="PerfdDaemonDown")
def another_exporter_that_is_down(fleet):
    fleet.job = "pods"
    fleet.node("a")
    fleet.node("other").is_up = False
    fleet.wait(5)


@case(fires="PerfdNvmlStuck")
def a_first_poll_that_never_ends(fleet):
    fleet.node("a").status = NodeStatus(poll_age_seconds=100)
    fleet.wait(3)
    fleet.firing("PerfdNvmlStuck")


@case(fires="PerfdNvmlStuck")
def a_driver_that_stops_answering(fleet):
    fleet.node("a").status = gpus(gpu(0))
    fleet.wait(1)
    fleet.node("a").status = NodeStatus()
    fleet.wait(3)
    fleet.firing("PerfdNvmlStuck")


@case(quiet="PerfdNvmlStuck")
def a_machine_without_a_driver_and_one_that_polls_rarely(fleet):
    fleet.node("a")
    fleet.node("b").status = NodeStatus(nvml_up=True, poll_age_seconds=100)
    fleet.wait(5)


@case(fires="PerfdGpuLost")
def a_gpu_falls_off_the_bus_and_then_out_of_the_count(fleet):
    for present in ([gpu(0), gpu(1, up=False)], [gpu(0)]):
        fleet.node("a").status = gpus(*present)
        fleet.wait(2)
        fleet.firing("PerfdGpuLost", "PerfdGpuFaulty")
    labels = {"job": "perfd", "instance": "a", "gpu": "1", "uuid": "GPU-1"}
    fleet.says("PerfdGpuLost", "GPU 1 on a is lost", **labels)


@case(quiet="PerfdGpuLost")
def gpus_that_vanish_with_their_daemon(fleet):
    fleet.node("a").status = gpus(gpu(0), gpu(1))
    fleet.wait(2)
    fleet.node("a").is_up = False
    fleet.wait(5)


@case(quiet="PerfdGpuLost")
def a_gpu_that_is_replaced(fleet):
    for second in (gpu(1), Gpu(index=1, uuid="GPU-new", up=True)):
        fleet.node("a").status = gpus(gpu(0), second)
        fleet.wait(3)


@case(fires="PerfdGpuThermalThrottling")
def a_gpu_that_is_throttled_half_of_the_time(fleet):
    for scrape in range(16):
        fleet.node("a").status = gpus(gpu(0, sw_thermal=scrape % 2, hw_thermal=False))
        fleet.wait(0.5)
    fleet.firing("PerfdGpuThermalThrottling")


@case(quiet="PerfdGpuThermalThrottling")
def a_power_cap_and_a_moment_of_heat(fleet):
    for scrape in range(20):
        fleet.node("a").status = gpus(gpu(0, sw_thermal=scrape == 0, sw_power_cap=True))
        fleet.wait(0.5)


def xids(*codes):
    """At minute 1 of Prometheus's clock."""
    found = tuple(Xid(gpu=0, uuid="GPU-0", code=code, count=1, last_seen=60) for code in codes)
    return replace(gpus(gpu(0)), xids=found)


@case(fires="PerfdGpuXid")
def the_first_hardware_xid_alerts_and_clears_by_itself(fleet):
    node = fleet.node("a")
    fleet.wait(1)
    node.status = xids(74)
    fleet.wait(0.5)
    labels = {"job": "perfd", "instance": "a", "gpu": "0", "uuid": "GPU-0", "kind": "hardware"}
    fleet.says("PerfdGpuXid", "GPU 0 on a had Xid 74", xid="74", **labels)
    fleet.wait(15)
    fleet.firing()


@case(quiet="PerfdGpuXid")
def an_applications_xids(fleet):
    fleet.node("a").status = xids(13, 31, 43, 63)
    fleet.wait(2)


def memory_case(alert, fault):
    def reads(fleet, readings):
        healthy = {"ecc_errors_total/corrected": 50, "remapped_rows/uncorrectable": 2}
        fleet.node("a").status = gpus(replace(gpu(0), readings={**healthy, **readings}))
        fleet.wait(1)

    def until_a_reset(fleet):
        reads(fleet, {fault: 1})
        fleet.firing(alert, *["PerfdGpuFaulty"] * (alert != "PerfdGpuRemapPending"))
        reads(fleet, {fault: 0})
        fleet.firing()

    def never(fleet):
        reads(fleet, {fault: 0})

    for scenario, kind in ((until_a_reset, "fires"), (never, "quiet")):
        scenario.__name__ = f"{fault}_{scenario.__name__}"
        case(**{kind: alert})(scenario)


memory_case("PerfdGpuEccErrors", "ecc_errors_total/uncorrected")
memory_case("PerfdGpuRemapPending", "remap_pending")
memory_case("PerfdGpuRemapPending", "page_retirement_pending")
memory_case("PerfdGpuRemapFailed", "remap_failed")


@case(quiet="PerfdRunStalled")
def rank_0_tokenizes_for_an_hour_while_another_node_waits(fleet):
    ranks = fleet.start("ab")
    for minute in range(50):
        ranks[0].recorder.progress("tokenize", 6000 * minute)
        fleet.wait(1)
    fleet.wait(3, ranks)


@case(fires="PerfdRankHung")
def a_whole_node_is_a_step_behind(fleet):
    ranks = running(fleet, "aabbcc")
    fleet.wait(1 / 6, ranks[:4])
    fleet.wait(4 - 1 / 6)
    fleet.findings(("hung_rank", 4), ("hung_rank", 5))
    fleet.firing("PerfdRunStopped", "PerfdRunStalled", "PerfdRankHung", "PerfdRankHung")


@case(fires="PerfdRankHung")
def a_node_falls_silent_and_is_forgotten(fleet):
    running(fleet, "aab")[2].kill()
    fleet.wait(10)
    fleet.says("PerfdRankHung", "Rank 2 holds up run job (node0)", **ranked(2, "b"))


@case(fires="PerfdRankHung")
def a_daemon_that_went_down_earlier_does_not_hide_the_rank_behind(fleet):
    ranks = running(fleet, "aabbcc")
    fleet.nodes["a"].is_up = False
    fleet.wait(5, ranks)
    fleet.wait(1 / 6, ranks[:5])
    fleet.wait(4 - 1 / 6)
    fleet.findings(("hung_rank", 5))


@case(quiet="PerfdRankHung")
def all_ranks_hang_alike_or_one_is_ahead(fleet):
    ranks = running(fleet)
    fleet.wait(4)
    fleet.wait(1 / 6, ranks[:1])
    fleet.wait(4 - 1 / 6)


@case(fires="PerfdSlowDevice")
def a_node_that_is_slow_throughout(fleet):
    ranks = fleet.start("aabb")
    fleet.wait(8, ranks, compute=[0.5, 0.5, 0.7, 0.7])
    fleet.records("perfd_run_finding", None)
    fleet.findings(("slow_device", 2), ("slow_device", 3))
    fleet.wait(2, ranks, compute=0.5)
    fleet.firing()


@case(quiet="PerfdSlowDevice")
def a_node_that_is_given_more_or_less_is_not_slow(fleet):
    ranks = fleet.start("aabbcc")
    flops = [2e14, 2e14, 4e14, 4e14, 1e14, 1e14]
    fleet.wait(8, ranks, compute=[0.4, 0.4, 0.8, 0.8, 0.3, 0.3], flops=flops)


@case(quiet="PerfdSlowDevice")
def a_node_with_long_sequences_costs_more_for_each_flop(fleet):
    fleet.wait(8, fleet.start("aaab"), compute=[0.2] * 3 + [0.75], flops=[1e14] * 3 + [3e14])
    fleet.findings(("imbalance", 3))


@case(quiet="PerfdSlowDevice")
def a_node_waits_inside_compute_for_another_nodes_loader(fleet):
    fleet.wait(8, fleet.start("aabb"), data=[0.4, 0.4, 0.01, 0.01], compute=[0.3, 0.3, 0.7, 0.7])
    fleet.findings(("slow_input", 0), ("slow_input", 1))


PASSES = {"forward": 0.2, "backward": 0.4}


@case(fires="PerfdSlowHost")
def a_node_whose_ranks_all_collect_garbage(fleet):
    collecting = {**PASSES, "gc": 0.3}
    fleet.step_in_phases(16, fleet.start("aabb"), PASSES, PASSES, collecting, collecting)
    fleet.records('perfd_run_finding{kind="slow_host"}', None)
    fleet.findings(("slow_host", 2), ("slow_host", 3))
    fleet.firing("PerfdSlowHost", "PerfdSlowHost")


@case(quiet="PerfdSlowHost")
def every_optimizer_is_slow(fleet):
    fleet.step_in_phases(16, fleet.start("aabb"), {**PASSES, "optimizer": 0.35})
    fleet.firing("PerfdBottleneck")


def play_a_pipeline(fleet, layout, *work):
    """Two stages of two ranks. `work` has each rank's share of the step in its passes."""
    ranks = fleet.start(layout, shared_by=2)
    for number, rank in enumerate(ranks):
        rank.recorder.parallelism = Parallelism(pipeline=2, stage=number // 2, microbatches=9)
    slowest = [max(work[:2])] * 2 + [max(work[2:])] * 2
    tables = [
        {"forward": own / 2, "backward": own / 2, "bubble": 0.96 - stage}
        for own, stage in zip(work, slowest, strict=True)
    ]
    fleet.step_in_phases(16, ranks, *tables)


@case(fires="PerfdSlowPipelineStage")
def a_larger_stage_on_another_node_is_no_slow_device(fleet):
    play_a_pipeline(fleet, "aabb", 0.78, 0.78, 0.95, 0.95)
    fleet.findings()
    fleet.firing("PerfdSlowPipelineStage")
    summary = "Stage 1 holds up the pipeline of run job"
    fleet.says("PerfdSlowPipelineStage", summary, run="job", pipeline_stage="1")


@case(quiet="PerfdSlowPipelineStage")
def one_slow_rank_is_found_within_its_stage(fleet):
    play_a_pipeline(fleet, "abcd", 0.77, 0.92, 0.85, 0.85)
    fleet.findings(("slow_device", 1))
    fleet.firing("PerfdSlowDevice")


@case(fires="PerfdBottleneck")
def a_slow_network(fleet):
    ranks = fleet.start("aabb")
    fleet.step_in_phases(15, ranks, PASSES, transfer=0.375)
    summary = "Run job spends 37.5% of its step time on communication"
    fleet.says("PerfdBottleneck", summary, run="job", cause="communication")
    fleet.step_in_phases(6, ranks, {"forward": 0.3, "backward": 0.6})
    fleet.firing()


@case(quiet="PerfdBottleneck")
def one_node_waits_for_the_other_nodes_slow_gpus(fleet):
    slow = {"forward": 0.3, "backward": 0.6}
    fleet.step_in_phases(15, fleet.start("aabb"), PASSES, PASSES, slow, slow)
    fleet.records('count by (run) (perfd_run_bottleneck_ratio{cause="communication"})', 1)
    fleet.firing("PerfdSlowDevice", "PerfdSlowDevice")


@case(fires="PerfdSlowInput")
def a_node_with_a_slow_disk(fleet):
    fleet.wait(12, fleet.start("aab"), data=[0.02, 0.02, 0.3])
    fleet.findings(("slow_input", 2))
    fleet.says("PerfdSlowInput", "Rank 2 of run job waits for data (node0)", **ranked(2, "b"))


@case(fires="PerfdSlowInput")
def every_loader_is_slow(fleet):
    fleet.wait(12, fleet.start("aabb"), data=0.3)
    fleet.says("PerfdSlowInput", "Run job waits for data", run="job")


@case(quiet="PerfdSlowInput")
def loaders_that_keep_up(fleet):
    fleet.wait(12, fleet.start("aabb"), data=[0.01, 0.01, 0.08, 0.05])


@case(fires="PerfdImbalance")
def a_node_with_a_shard_of_long_documents(fleet):
    fleet.wait(12, fleet.start("aabb"), flops=[3e14, 3e14, 5e14, 5e14])
    fleet.findings(("imbalance", 2), ("imbalance", 3))


@case(quiet="PerfdImbalance")
def batches_that_vary_by_chance(fleet):
    ranks, noise = fleet.start("aabbccdd"), random.Random(0)
    for step in range(90):
        fleet.wait(1 / 6, ranks, flops=[2e14 * noise.lognormvariate(0, 0.4) for _ in ranks])
        if step % 3 == 2:
            fleet.findings()


def on_a_gpu(fleet, minutes, **throttled):
    """One daemon hears the rank, and another reads its GPU."""
    uuid = FakeDriver.uuid(0)
    fleet.node("b").status = gpus(replace(gpu(0, **throttled), uuid=uuid))
    fleet.wait(minutes, fleet.start("a", device=Device(H100, (uuid,))))


@case(fires="PerfdRankThrottled")
def a_power_brake_under_a_central_daemon(fleet):
    on_a_gpu(fleet, 7, hw_power_brake=True)
    fleet.findings(("throttled", 0))


@case(quiet="PerfdRankThrottled")
def heat_alerts_once(fleet):
    on_a_gpu(fleet, 7, sw_thermal=True, sw_power_cap=True)
    fleet.firing("PerfdGpuThermalThrottling")


@case(fires="PerfdSlowdown")
def a_run_without_flops_slows(fleet):
    ranks = fleet.start("aabb")
    fleet.wait(5, ranks, flops=0)
    fleet.wait(15, ranks, tokens=700, flops=0)
    fleet.firing("PerfdSlowdown")


@case(quiet="PerfdSlowdown")
def a_drop_in_mfu_alerts_once(fleet):
    fleet.wait(20, running(fleet, minutes=20), flops=2e14)
    fleet.firing("PerfdMfuDrop")


def tokenize(fleet, rates):
    (rank,) = fleet.start("a")
    for done in itertools.accumulate(rates):
        rank.recorder.progress("tokenize", 10 * done)
        fleet.wait(1 / 6)


@case(fires="PerfdStageSlowdown")
def tokenizing_decays(fleet):
    tokenize(fleet, [400 * 0.95**n for n in range(60)])


@case(quiet="PerfdStageSlowdown")
def tokenizing_varies(fleet):
    tokenize(fleet, [400, 400, 100, 300] * 15)


@case(fires="PerfdNoGpus")
def a_container_without_access_to_its_nodes_gpus(fleet):
    fleet.node("a").expected_gpus = 8
    fleet.wait(4)
    fleet.says("PerfdNoGpus", "a has GPUs, but perfd sees none", job="perfd", instance="a")
    fleet.node("a").status = gpus(gpu(0))
    fleet.wait(0.5)
    fleet.firing()


@case(quiet="PerfdNoGpus")
def a_cpu_node_and_one_that_leaves_its_gpus_to_another_exporter(fleet):
    fleet.node("a").expected_gpus = 0
    fleet.node("b").status = NodeStatus(nvml_up=True)
    fleet.wait(5)


@case(fires="PerfdRefusals")
def a_full_daemon_and_a_trainer_without_the_token(fleet):
    for count in range(14):
        fleet.node("a").refusals = {"memory": 15 * count, "runs": 0}
        fleet.node("a").snapshots = {"refused": 15 * count, "accepted": count}
        fleet.node("b").snapshots = {"denied": 15 * count}
        fleet.wait(0.5)
    fleet.expect(
        'group by (instance, reason) (ALERTS{alertstate="firing"})',
        ({"instance": "a", "reason": "memory"}, 1),
        ({"instance": "b", "reason": "denied"}, 1),
    )


@case(quiet="PerfdRefusals")
def a_few_refusals(fleet):
    for count in range(20):
        fleet.node("a").refusals = {"connections": min(count, 3)}
        fleet.wait(0.5)


def always_one_of(fleet, minutes, names):
    for _ in range(2 * minutes):
        fleet.wait(0.5)
        fleet.expect(f'group(ALERTS{{alertname=~"{names}", alertstate="firing"}})', ({}, 1))


def stall_then(how):
    def scenario(fleet):
        ranks = running(fleet)
        fleet.wait(4)
        how(fleet, ranks)
        always_one_of(fleet, 8, "PerfdRunStalled|PerfdRunDown")
        fleet.firing("PerfdRunStopped", "PerfdRunDown")

    scenario.__name__ = f"no_gap_opens_after_a_stall_when_{how.__name__}"
    case(fires="PerfdRunStopped")(scenario)


@stall_then
def the_ranks_fail(fleet, ranks):
    end(ranks, "failed")


@stall_then
def the_ranks_are_killed(fleet, ranks):
    kill(ranks)


@stall_then
def the_daemons_end_with_the_job(fleet, ranks):
    fleet.nodes.clear()


OWNER = {"team": "vision", "user": "u1", "cost-center": "7"}
USUAL = {"run": "job", "label_team": "vision", "label_user": "u1"}
RANK_3 = {"rank": "3", "host": "node-b", "instance": "node-b", "gpu": "1", "uuid": uuid_of("b", 1)}
FIND_THE_RANK = (
    "Run `perfd stacks` to see which rank stopped first. Read its log, and then restart the job."
)


def hang(fleet, ranks, *culprits):
    fleet.wait(2, ranks)
    fleet.wait(1 / 6, [rank for number, rank in enumerate(ranks) if number not in culprits])
    fleet.wait(4 - 1 / 6)


@case(fires="PerfdRunStopped")
def a_hang_names_its_owner_node_and_gpu_under_a_central_daemon_too(fleet):
    hang(fleet, fleet.start_on_gpus("aabb", reporting_to="central", labels=OWNER), 3)
    every = {**USUAL, "label_cost_center": "7"}
    fleet.says("PerfdRunStalled", "Run job has stopped stepping", **every)
    fleet.says("PerfdRankHung", "Rank 3 holds up run job (GPU 1 on node-b)", **USUAL, **RANK_3)
    summary = "Run job hangs: look at rank 3 (GPU 1 on node-b)"
    fleet.says("PerfdRunStopped", summary, FIND_THE_RANK, fault="rank", **every, **RANK_3)


@case(fires="PerfdRunStopped")
def a_runs_name_stays_text_in_links_and_queries(fleet):
    name = 'a`b"c\\ {{ d }}&e'
    hang(fleet, fleet.start_on_gpus("aabbcc", run=name), 3, 4)
    fleet.says("PerfdRunStalled", f"Run {name} has stopped stepping", run=name)
    suspects = "Rank 3 on node-b is a suspect. Rank 4 on node-c is a suspect. "
    fleet.says("PerfdRunStopped", f"Run {name} hangs", suspects + FIND_THE_RANK, run=name)


@case(fires="PerfdRunStopped")
def labels_of_single_nodes_stay_off_a_runs_alerts(fleet):
    for rack, name in enumerate("ab"):
        fleet.node(name).target_labels = {"rack": str(rack), "pod": name}
    running(fleet, labels=OWNER)
    fleet.wait(4)
    fleet.says("PerfdRunStalled", "Run job has stopped stepping", **USUAL)


@case(fires="PerfdRunStopped")
def a_requeue_does_not_make_a_new_alert(fleet):
    end(running(fleet, labels={"slurm_job": "1"}), "failed")
    fleet.wait(2)
    again = fleet.start("ccdd", labels={"slurm_job": "2"})
    always_one_of(fleet, 3, "PerfdRunDown")
    jobs = "group by (label_slurm_job) (%s)"
    fleet.expect(jobs % "last_over_time(ALERTS[1h])", ({"label_slurm_job": "1"}, 1))
    fleet.wait(2, again)
    fleet.wait(4)
    fleet.expect(jobs % "ALERTS", ({"label_slurm_job": "2"}, 1))


@case(fires="PerfdRunStopped")
def a_node_that_the_run_has_left_is_not_blamed_for_its_next_failure(fleet):
    kill(running(fleet))
    fleet.nodes["b"].is_up = False
    fleet.wait(4)
    fleet.expect('group by (fault, instance) (ALERTS{run="job", fault!=""})', (LOST_B, 1))
    fleet.wait(2, again := fleet.start("ccdd"))
    fleet.firing("PerfdDaemonDown")
    end(again, "failed")
    fleet.wait(2)
    fleet.expect('group(ALERTS{run="job", fault="node"})')


LOST_B = {"fault": "node", "instance": "b"}


@case(quiet="PerfdRunStopped")
def a_daemon_is_down_while_its_run_goes_on(fleet):
    ranks = running(fleet)
    fleet.nodes["b"].is_up = False
    fleet.wait(40, ranks)
    missing = 'ALERTS{alertname="PerfdRanksMissing"}'
    fleet.expect(f"group by (instance) (last_over_time({missing}[1h]))", ({"instance": "b"}, 1))


@case(fires="PerfdGpuFaulty")
def a_broken_gpu_keeps_the_name_of_the_run_that_it_stopped(fleet):
    fleet.wait(2, ranks := fleet.start_on_gpus("aabb", labels=OWNER))
    fleet.nodes["node-b"].set_gpu(1, readings={"ecc_errors_total/uncorrected": 1})
    end(ranks, "failed")
    fleet.wait(12, fleet.start_on_gpus("bb", run="next"))
    fleet.says(
        "PerfdGpuFaulty",
        "GPU 1 on node-b has a hardware fault (run job)",
        "The GPU has uncorrectable memory errors, so its results may be wrong. Drain the node. "
        "If the run on this GPU has stopped, restart the job on other GPUs.",
        **{"job": "perfd", "instance": "node-b", "gpu": "1", "uuid": RANK_3["uuid"], **USUAL},
    )
    fleet.expect(
        'group by (fault, instance, gpu) (ALERTS{alertname="PerfdRunStopped"})',
        ({"fault": "gpu", "instance": "node-b", "gpu": "1"}, 1),
    )


@case(fires="PerfdRunStopped")
def an_old_fault_of_a_gpu_does_not_explain_a_new_hang(fleet):
    ranks = fleet.start_on_gpus("aabb")
    fleet.nodes["node-a"].set_gpu(0, readings={"ecc_errors_total/uncorrected": 1})
    fleet.wait(10, ranks)
    hang(fleet, ranks, 3)
    fleet.expect('group by (fault) (ALERTS{alertname="PerfdRunStopped"})', ({"fault": "rank"}, 1))


def stopped_with(fleet, **labels):
    fleet.expect('group by (fault, instance) (ALERTS{alertname="PerfdRunStopped"})', (labels, 1))


@case(fires="PerfdRunStopped")
def a_restart_on_other_gpus_that_fails_is_a_new_fault(fleet):
    fleet.wait(2, ranks := fleet.start_on_gpus("aabb"))
    xid = Xid(gpu=1, uuid=RANK_3["uuid"], code=74, count=1, last_seen=120)
    fleet.nodes["node-b"].status = replace(fleet.nodes["node-b"].status, xids=(xid,))
    end(ranks, "failed")
    fleet.wait(17)
    fleet.firing("PerfdGpuFaulty", "PerfdRunStopped", "PerfdRunDown")  # although the Xid is over
    again = fleet.start_on_gpus("ccdd")
    fleet.wait(2)
    stopped_with(fleet, fault="gpu", instance="node-b")
    end(again, "failed")
    fleet.wait(2)
    stopped_with(fleet)


@case(fires="PerfdRunStopped")
def the_node_that_went_first_is_blamed_also_after_the_job_has_left_prometheus(fleet):
    ranks = running(fleet)
    del fleet.nodes["b"]
    fleet.wait(0.5)
    kill(ranks[:2])
    fleet.wait(0.5)
    del fleet.nodes["a"]
    fleet.wait(8)
    stopped_with(fleet, **LOST_B)


@case(fires="PerfdRunStopped")
def no_node_is_blamed_if_all_left_together(fleet):
    running(fleet)
    del fleet.nodes["b"]
    fleet.wait(0.5)  # because they are not scraped at the same moment
    fleet.nodes.clear()
    fleet.wait(8)
    stopped_with(fleet)


@case(quiet="PerfdRunStopped")
def a_job_is_cancelled_after_its_node_has_died(fleet):
    ranks = running(fleet, tag="t")
    kill(ranks[2:])
    fleet.nodes["b"].is_up = False
    fleet.wait(1)
    kill(ranks[:2])
    fleet.nodes["a"].end_command("t", 143, 0)
    fleet.wait(12)
    fleet.firing("PerfdDaemonDown")


@case(quiet="PerfdGpuFaulty")
def a_gpu_that_only_needs_a_reset(fleet):
    fleet.node("a").status = gpus(replace(gpu(0), readings={"remap_pending": 1}))
    fleet.wait(2)


@pytest.mark.parametrize(("scenario", "fires", "quiet"), CASES, ids=[c[0].__name__ for c in CASES])
def test_alert(scenario, fires, quiet, tmp_path):
    with Fleet(tmp_path) as fleet:
        scenario(fleet)
        fleet.has_fired(fires or quiet, ever=fires is not None)


def test_each_alert_has_both_kinds_of_case_and_an_entry_in_the_docs():
    assert {fires for _, fires, _ in CASES} - {None} == set(ALERTS)
    assert {quiet for _, _, quiet in CASES} - {None} == set(ALERTS)
    sections = re.findall(r"^### (Perfd\w+): (\w+)", (ROOT / "docs/on-call.md").read_text(), re.M)
    assert sorted(sections) == sorted((n, rule["labels"]["severity"]) for n, rule in ALERTS.items())
