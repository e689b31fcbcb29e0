import gc
import os
import subprocess
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from perfd.client._session import Session
from tests.support.async_device import AsyncDevice, train_on
from tests.support.history import write_histories
from tests.support.processes import ROOT, FakeDriver, Served, require
from tests.support.simulation import Simulation

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

INHERITED = (
    *("PERFD_", "DEVICE_TFLOPS", "FAKENVML_", "SLURM", "OMPI_", "PMIX_", "PADDLE_"),
    *("TORCHELASTIC_", "MASTER_", "RANK", "WORLD_SIZE", "LOCAL_"),
)


def pytest_configure(config):
    """Tests may themselves run under a launcher, or beside a real daemon."""
    for name in [name for name in os.environ if name.startswith(INHERITED)]:
        del os.environ[name]
    os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and their models are tiny
    os.environ["GOGC"] = "400"  # Prometheus and promtool then spend less time collecting garbage
    state = tempfile.TemporaryDirectory()  # keeps the records of `perfd run` out of the user's own
    config.add_cleanup(state.cleanup)
    os.environ["XDG_STATE_HOME"] = state.name


def pytest_collection_finish():
    """Without this, each full garbage collection walks through all of torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def sim():
    return Simulation()


@pytest.fixture(autouse=True)
def no_earlier_run(monkeypatch):
    """A run that an earlier test has left open would get this test's phases."""
    monkeypatch.setattr(Session, "reporting", None)
    yield
    Session.withdraw_provisional()


@pytest.fixture
def device(sim, monkeypatch):
    """An asynchronous device, which `perfd.client` times and reports to `sim`."""
    train_on(stand_in := AsyncDevice(sim), monkeypatch)
    return stand_in


@pytest.fixture(scope="session")
def fake_library(tmp_path_factory):
    require("gcc")
    folder = tmp_path_factory.mktemp("fakenvml")
    subprocess.run([sys.executable, ROOT / "tests/fakenvml/build.py", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def histories(tmp_path_factory):
    return write_histories(tmp_path_factory.mktemp("history"))


@pytest.fixture
def driver(fake_library, tmp_path):
    return FakeDriver(fake_library, tmp_path / "fakenvml.env")


@pytest.fixture
def serve(tmp_path):
    """Starts real `perfd serve` processes, and checks that none logged a traceback."""
    started = []

    def start(*flags, **options):
        started.append(Served(tmp_path / f"daemon{len(started)}.log", *flags, **options))
        return started[-1].wait_until_listening()

    yield start
    for daemon in started:
        daemon.kill()
    for daemon in started:
        assert not daemon.log.count("Traceback"), daemon.log[:3000]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """One daemon for a module's tests, which each use run names of their own."""
    served = Served(tmp_path_factory.mktemp("daemon") / "daemon.log")
    try:
        yield served.wait_until_listening()
    finally:
        served.kill()
    assert not served.log.count("Traceback"), served.log[:3000]
