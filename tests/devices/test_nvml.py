"""A real daemon and the real pynvml, over the stand-in driver. Its C file has the readings."""

import os
import time

import pytest

from tests.support.processes import H100, run_python
from tests.support.trainers import TEN_STEPS, rate_of

MIB = 1 << 20
READINGS = {
    "gpu_utilization_ratio",
    "gpu_memory_used_bytes",
    "gpu_memory_total_bytes",
    "gpu_power_watts",
    "gpu_power_limit_watts",
    "gpu_energy_joules_total",
    "gpu_temperature_celsius",
    "gpu_sm_clock_hertz",
    "gpu_throttled",
}
ALWAYS = {"gpu_info", "gpu_up"}


@pytest.fixture
def node(serve, driver):
    def start(**switches):
        return serve("--poll-interval", 0.1, env=driver.set(**switches))

    return start


def when_up(daemon):
    return daemon.scrape_when(lambda series: series("nvml_up"))


def test_readings_are_in_base_units(node, driver):
    series = when_up(node(count=2, throttle=0x44))
    gpu = {"gpu": "1", "uuid": driver.uuid(1)}
    assert series.names("gpu_", **gpu) == READINGS | ALWAYS
    assert series("gpu_info", name=H100, driver="580.00.00", **gpu) == 1
    assert series("gpu_utilization_ratio", **gpu) == 0.86
    assert series("gpu_memory_used_bytes", **gpu) == 41216 * MIB
    assert series("gpu_memory_total_bytes", **gpu) == 81559 * MIB
    assert series("gpu_power_watts", **gpu) == 351
    assert series("gpu_power_limit_watts", **gpu) == 700
    assert series("gpu_temperature_celsius", **gpu) == 61
    assert series("gpu_sm_clock_hertz", **gpu) == 1410e6
    held = {s.labels["reason"] for s in series.find("gpu_throttled", **gpu) if s.value}
    assert held == {"sw_power_cap", "hw_thermal"}


def test_energy_is_in_joules(node):
    """The stand-in's counter is its power times the monotonic clock."""

    before = time.monotonic()
    energy = when_up(node(power_mw=2000))("gpu_energy_joules_total")
    assert 2 * before <= energy <= 2 * time.monotonic()


def test_an_older_driver_answers_the_older_calls(node):
    series = when_up(node(unsupported="memory_v2,temperature_v,event_reasons"))
    assert series.names("gpu_") == READINGS | ALWAYS
    assert series("gpu_memory_used_bytes") == (40960 + 480) * MIB


def test_an_unsupported_reading_is_absent_and_not_zero(node):
    series = when_up(node(count=2, unsupported="util@0,throttle@0"))
    missing = {"gpu_utilization_ratio", "gpu_throttled"}
    assert series.names("gpu_", gpu="0") == (READINGS | ALWAYS) - missing
    assert series.names("gpu_", gpu="1") == READINGS | ALWAYS


def test_a_garbled_name_costs_only_the_name(node):
    series = when_up(node(name="\udcf8\udc95"))
    assert (series("gpu_info", name=""), series("gpu_power_watts")) == (1, 350)


@pytest.mark.parametrize("fault", ["lost", "fallen"])
def test_a_lost_gpu_is_down_and_the_others_keep_their_readings(node, driver, fault):
    when_up(daemon := node(count=8))
    driver.set(**{fault: 3})
    series = daemon.scrape_when(lambda series: series("gpu_up", gpu="3") == 0)
    assert series.names("gpu_", gpu="3", uuid=driver.uuid(3)) == ALWAYS
    assert (len(series.find("gpu_power_watts")), series("nvml_up")) == (7, 1)
    driver.set(**{fault: ""})
    daemon.scrape_when(lambda series: series("gpu_power_watts", gpu="3"))


def test_a_gpu_that_is_not_ours_to_see_is_not_lost(node):
    series = when_up(node(count=2, denied=0))
    assert [sample.labels["gpu"] for sample in series.find("gpu_up")] == ["1"]


def test_a_driver_that_loads_late_or_fails_for_a_while_needs_no_restart(node, driver):
    daemon = node(init_error=9)
    assert (daemon.scrape()("nvml_up"), daemon.scrape().names("gpu_")) == (0, set())
    assert "DriverNotLoaded" in daemon.get("/healthz")["nvml_problem"]
    driver.set(init_error="")
    when_up(daemon)
    driver.set(error=999)
    daemon.scrape_when(lambda series: not series.names("gpu_") and series("nvml_up") == 0)
    driver.set(error="")
    assert when_up(daemon).names("gpu_") == READINGS | ALWAYS


@pytest.mark.parametrize("call", ["power", "init"])
def test_a_call_that_never_returns_holds_up_nothing(node, driver, call):
    daemon = node(hang_ms=600_000, hang="init" if call == "init" else "")
    if call != "init":
        when_up(daemon)
        driver.set(hang=call)

    def threads_at_age(seconds):
        series = daemon.scrape_when(lambda series: series("nvml_poll_age_seconds") > seconds)
        assert (series("nvml_up"), series.names("gpu_")) == (0, set())
        return len(os.listdir(f"/proc/{daemon.process.pid}/task"))

    assert threads_at_age(0.3) + 1 >= threads_at_age(1.5)  # a scrape may start a worker
    run_python("import perfd; perfd.client.report(1, 5)", daemon.env)
    assert daemon.scrape()("run_trained_tokens") == 5
    daemon.process.terminate()
    assert daemon.process.wait(30) == 0


@pytest.mark.parametrize("joined", [False, True])
def test_a_bare_report_gives_the_right_mfu_on_a_known_gpu(node, driver, joined):
    when_up(daemon := node(count=8))
    visible = driver.uuid(5) if joined else "5"
    output = run_python(TEN_STEPS, {**daemon.env, "CUDA_VISIBLE_DEVICES": visible}).stdout
    (view,) = daemon.runs().values()
    assert view["overall"]["mfu_ratio"] == rate_of(2e13 / 989.4e12, output)
    series = daemon.scrape()
    assert series("run_info", device=H100, precision="bf16", peak_source="node") == 1
    assert series("rank_info", uuid=visible if joined else "") == 1
