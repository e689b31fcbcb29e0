"""/livez fails only once NVML was up and has then stayed down."""

import json
from types import SimpleNamespace

import pytest

from perfd.devices.nvml import NvmlError
from perfd.devices.poller import Poller
from perfd.devices.readings import Gpu
from tests.support.processes import request, wait_for

UP, LOST, ERROR = Gpu(index=0, up=True), Gpu(index=1), NvmlError("Unknown, code 999")


@pytest.fixture
def gpus():
    """`gpus(answer, seconds)` polls every 2 s, and returns how long NVML has then been down."""
    state = SimpleNamespace(now=0, answer=None)

    def read():
        if state.answer is ERROR:
            raise ERROR
        return "580", state.answer

    def play(answer, seconds):
        state.answer = answer
        for _ in range(seconds // 2):
            state.now += 2
            if answer != "stuck":
                poller.poll()
        return poller.seconds_down()

    poller = Poller(read, 2, lambda: state.now)
    return play


@pytest.mark.parametrize("failure", [ERROR, (LOST,), "stuck"], ids=["error", "all lost", "stuck"])
def test_the_time_counts_from_the_last_good_poll_and_a_recovery_resets_it(gpus, failure):
    assert gpus((UP,), 10) is None
    assert gpus(failure, 400) == 400
    assert gpus((UP,), 20) is None
    assert gpus(failure, 10) == 10


def test_one_lost_gpu_among_others_is_no_reason_to_restart(gpus):
    gpus((UP, UP), 10)
    assert gpus((UP, LOST), 400) is None


@pytest.mark.parametrize("failure", [ERROR, (LOST,), "stuck"], ids=["error", "all lost", "stuck"])
def test_a_restart_that_did_not_help_is_not_repeated(gpus, failure):
    gpus((), 2)  # the first poll may end before any GPU has answered
    assert gpus(failure, 400) is None


def test_livez_follows_the_driver_and_healthz_does_not(serve, driver):
    def when(status):
        return wait_for(lambda: (got := request(daemon.address, "/livez"))[0] == status and got[1])

    daemon = serve("--poll-interval", 0.05, "--nvml-down-limit", 0.3, env=driver.set(count=2))
    daemon.scrape_when(lambda series: len(series.find("gpu_power_watts")) == 2)
    driver.set(error=999)
    failure = json.loads(when(503))
    assert (failure["nvml_down_seconds"] >= 0.3, "999" in failure["nvml_problem"]) == (True, True)
    assert daemon.get("/healthz")["status"] == "ok"
    driver.set(error="")
    assert json.loads(when(200))["nvml_down_seconds"] is None
