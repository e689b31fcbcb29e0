"""What MFU is divided by."""

import pytest
from pytest import approx

from perfd.client._environment.device import Device
from perfd.devices.readings import Gpu
from tests.support.processes import H100
from tests.support.simulation import counter_mfu


def test_two_nodes_of_eight_are_rated_against_sixteen_peaks(sim):
    sim.train(sim.job(16, per_node=8), 10)
    series = sim.scrape()
    assert series("run_mfu_ratio") == approx(0.4)
    assert counter_mfu(None, series) == approx(0.4)
    assert series("run_tokens_per_second") == approx(16_000)
    assert series("run_peak_flops_per_second") == 16e15
    assert series("run_coverage_ratio") == 1
    assert series("run_trained_estimated") == 0
    assert series.findings() == set()


def test_a_daemon_that_hears_one_node_states_the_whole_run(sim):
    sim.train(sim.job(16, per_node=8, heard=range(8, 16)), 10)
    series = sim.scrape()
    assert series("run_mfu_ratio") == approx(0.4)
    assert series("run_tokens_per_second") == approx(16_000)
    assert series("run_model_flops_per_second") == approx(16 * 4e14)
    assert series("run_coverage_ratio") == 0.5
    assert (series("run_trained_tokens"), series("run_trained_estimated")) == (160_000, 1)
    assert (series("local_devices"), series("local_peak_flops_per_second")) == (8, 8e15)
    assert series("local_tokens_total") == 80_000
    assert sim.view().overall.tokens_per_second == approx(16_000)


def test_gpus_that_are_merely_visible_do_not_count(sim):
    sim.gpus = [Gpu(index=i, uuid=f"GPU-{i}", name=H100, up=True) for i in range(8)]
    sim.train([sim.rank(device=Device())], 10, flops=0.4 * 989.4e12)
    series = sim.scrape()
    assert series("run_mfu_ratio") == approx(0.4)
    assert series("run_world_devices") == 1
    assert series("run_info", device=H100, peak_source="node") == 1


def test_an_unknown_device_has_throughput_and_no_mfu(sim):
    sim.train([sim.rank(device_name="Future X1")], 10, flops=4.7e14)
    series = sim.scrape()
    assert series("run_tokens_per_second") == approx(1000)
    assert series("run_model_flops_per_second") == approx(4.7e14)
    assert series("run_mfu_ratio") is series("run_peak_flops_per_second") is None
    assert series("local_model_flops_total") == series("local_capacity_flops_total") == 0
    assert series("run_finding", kind="unknown_peak", rank="") == 1
    assert series("run_info", device="Future X1", peak_source="unknown") == 1
    assert "PERFD_PEAK_TFLOPS" in sim.view().absent["mfu_ratio"]


@pytest.mark.parametrize(
    ("name", "precision", "flops", "mfu"),
    [
        ("NVIDIA H200", None, 494.7e12, 0.50),
        ("NVIDIA H100 PCIe", None, 378e12, 0.50),
        (H100, "bf16", 593.6e12, 0.60),
        (H100, "fp8", 593.6e12, 0.30),
        ("Tesla V100-SXM2-32GB", None, 50e12, 0.40),
    ],
)
def test_the_peak_follows_the_device_and_the_precision(sim, name, precision, flops, mfu):
    sim.train([sim.rank(device_name=name, precision=precision)], 5, flops=flops)
    assert sim.scrape()("run_mfu_ratio") == approx(mfu, abs=5e-4)


def test_mfu_above_one_is_flagged_and_not_clamped(sim):
    ranks = sim.job(1)
    sim.train(ranks, 5, flops=3.2e15)
    assert sim.scrape()("run_mfu_ratio") == approx(3.2)
    assert sim.scrape().findings() == {"implausible_mfu"}
    sim.train(ranks, 40)
    assert sim.scrape().findings() == set()


def test_a_process_that_drives_four_devices_has_four_peaks(sim):
    sim.train(sim.job(2, devices=4), 5, flops=1.6e15)
    view = sim.view()
    assert (view.world_devices, view.mfu_ratio) == (8, approx(0.4))
    assert view.tokens_per_second_per_device == approx(250)


def test_mixed_devices_are_rated_against_the_sum_of_their_peaks(sim):
    names = [H100, "NVIDIA A100-SXM4-80GB"]
    sim.train([sim.rank(i, 2, device_name=name) for i, name in enumerate(names)], 5, flops=2e14)
    series = sim.scrape()
    assert series("run_mfu_ratio") == approx(400 / (989.4 + 312))
    assert [sample.labels["device"] for sample in series.find("run_info")] == ["mixed"]


def test_one_unknown_device_leaves_the_run_without_mfu(sim):
    sim.train([sim.rank(0, 2), sim.rank(1, 2, device_name="Future X1")], 5)
    view = sim.view()
    assert view.mfu_ratio is view.overall.mfu_ratio is None
    assert "Future X1" in view.absent["mfu_ratio"]


def test_a_peak_that_becomes_known_brings_no_work_without_its_capacity(sim):
    ranks = [sim.rank(device=Device())]
    sim.train(ranks, 20, flops=494.7e12)
    sim.gpus = [Gpu(index=0, uuid="GPU-0", name=H100, up=True)]
    sim.train(ranks, 10, flops=494.7e12)
    series = sim.scrape()
    assert series("local_model_flops_total") == approx(10 * 494.7e12)
    assert counter_mfu(None, series) == approx(0.5)
