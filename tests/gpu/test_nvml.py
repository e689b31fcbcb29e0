"""The real driver, against nvidia-smi."""

import time

import pytest
import torch
from pytest import approx

from tests.support.processes import require, run, run_python
from tests.support.series import Series

MIB = 1 << 20
# nvidia-smi's field: the series, its unit, and how far two readings of an idle GPU may lie apart.
READINGS = {
    "memory.total": ("gpu_memory_total_bytes", MIB, 1),
    "memory.used": ("gpu_memory_used_bytes", MIB, 64),
    "power.draw": ("gpu_power_watts", 1, 60),
    "enforced.power.limit": ("gpu_power_limit_watts", 1, 0.01),
    "temperature.gpu": ("gpu_temperature_celsius", 1, 5),
    "utilization.gpu": ("gpu_utilization_ratio", 0.01, 20),
    "clocks.sm": ("gpu_sm_clock_hertz", 1e6, 100),
}


def nvidia_smi(*fields):
    require("nvidia-smi")
    result = run(["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"])
    assert result.returncode == 0, result.stdout
    return [dict(zip(fields, line.split(", "), strict=True)) for line in result.stdout.splitlines()]


def test_readings_agree_with_nvidia_smi(serve):
    daemon = serve("--poll-interval", 0.5)
    fields = ("index", "uuid", "name", "driver_version", *READINGS)
    earlier = nvidia_smi(*fields)
    polled = daemon.scrape_when(lambda s: s("nvml_up") and s("nvml_poll_age_seconds") < 0.1)
    later = nvidia_smi(*fields)
    assert len(polled.find("gpu_up")) == len(later) > 0
    for before, after in zip(earlier, later, strict=True):
        gpu = {"gpu": after["index"], "uuid": after["uuid"]}
        assert polled("gpu_info", name=after["name"], driver=after["driver_version"], **gpu) == 1
        for field, (name, unit, tolerance) in READINGS.items():
            if after[field].startswith("["):  # [N/A], [Not Supported]
                assert polled(name, **gpu) is None, field
            else:
                low, high = sorted((float(before[field]), float(after[field])))
                assert low - tolerance <= polled(name, **gpu) / unit <= high + tolerance, field


def test_energy_rises_by_the_power_drawn(serve):
    daemon = serve("--poll-interval", 0.1)
    first = daemon.scrape_when(lambda series: series("nvml_up"))
    joules, watts = (
        first(name, gpu="0") for name in ("gpu_energy_joules_total", "gpu_power_watts")
    )
    if joules is None or watts is None:
        pytest.skip("this GPU does not count energy")
    started = time.monotonic()
    time.sleep(5)
    used = daemon.scrape()("gpu_energy_joules_total", gpu="0") - joules
    assert used / (time.monotonic() - started) == approx(watts, rel=0.5)


def test_a_rank_is_joined_to_the_gpu_that_holds_its_memory(serve):
    """The trainer uses the last GPU, and never makes it the current one."""
    daemon = serve("--poll-interval", 0.1)
    before = daemon.scrape_when(lambda series: series("nvml_up"))
    code = f"""
        import http.client, time, torch, perfd
        held = torch.ones(1 << 30, dtype=torch.uint8, device="cuda:{torch.cuda.device_count() - 1}")
        perfd.client.report(1, 5)
        perfd.client.finish()
        time.sleep(2)
        connection = http.client.HTTPConnection("{daemon.address}")
        connection.request("GET", "/metrics")
        print(connection.getresponse().read().decode())
    """
    during = Series(run_python(code, daemon.env).stdout)
    (rank,) = during.find("rank_info")
    gpu = {"uuid": rank.labels["uuid"]}
    assert (
        during("gpu_memory_used_bytes", **gpu) - before("gpu_memory_used_bytes", **gpu) >= 1 << 30
    )
    assert during("run_info", device=during.find("gpu_info", **gpu)[0].labels["name"]) == 1
