"""The image, with a read-only root and no capabilities, and each way in for a trainer.

These tests have run with Debian 12 as BASE. Outside this suite, a trainer in another container has
reported to the image too.
"""

import json
import shutil

import pytest
from pytest import approx

from tests.image.conftest import IMAGE
from tests.support.processes import H100, free_port, request, run_python, wait_for
from tests.support.series import Series

# Each report claims 40% of an H100's 989.4 TFLOP/s for the time since the one before.
TRAINER = """
import time, perfd
perfd.client.init("job")
before = time.monotonic()
for step in range(30):
    time.sleep(0.1)
    now = time.monotonic()
    perfd.client.report(step, 1000, 0.4 * 989.4e12 * (now - before))
    before = now
perfd.client.finish()
"""


@pytest.fixture
def gpus(fake_library, tmp_path):
    """Flags that mount the stand-in driver, as the container toolkit does the real one."""
    library = shutil.copy(fake_library / "libnvidia-ml.so.1", tmp_path)
    settings = {"LD_LIBRARY_PATH": "/driver", "FAKENVML_COUNT": 2, "FAKENVML_NAME": H100}
    variables = [f"--env={key}={value}" for key, value in settings.items()]
    return [f"--volume={library}:/driver/libnvidia-ml.so.1:ro,z", *variables]


def trainer_in_a_container(engine, *flags):
    return engine.run("--entrypoint=python", *flags, arguments=["-c", TRAINER])


def check_the_run(port):
    """The trainer names no device, so the peak comes from the daemon's GPUs."""
    series = Series(request(f"127.0.0.1:{port}", "/metrics")[1])
    mfu = series("local_model_flops_total") / series("local_capacity_flops_total")
    assert mfu == approx(0.4, rel=0.02)
    assert (series("run_trained_tokens"), series.state()) == (30_000, "finished")
    assert series("run_info", device=H100, peak_source="node") == 1
    assert len(series.find("gpu_power_watts")) == 2


def test_it_is_small_unprivileged_and_asks_only_for_nvml(engine):
    image, base = engine.inspect(IMAGE), engine.inspect(engine.base)
    print(f"{(image['Size'] - base['Size']) / 1e6:.1f} MB above its base")
    assert image["Size"] - base["Size"] <= 60e6
    assert "NVIDIA_DRIVER_CAPABILITIES=utility" in image["Config"]["Env"]
    probe = "import os, importlib.util as u; print(os.getuid(), u.find_spec('torch'))"
    assert engine.run("--entrypoint=python", arguments=["-c", probe]).stdout == "65534 None\n"


def test_a_trainer_on_the_host(engine, gpus):
    port = free_port()
    name = engine.start("--network=host", *gpus, arguments=["--listen", f"127.0.0.1:{port}"])
    run_python(TRAINER, {"PERFD_URL": f"127.0.0.1:{port}", "PERFD_STRICT": 1})
    check_the_run(port)
    assert engine.is_healthy(name)
    engine("stop", name)
    assert engine.inspect(name)["State"]["ExitCode"] == 0


def test_a_trainer_that_shares_its_network_with_no_settings_at_all(engine, gpus):
    port = free_port()
    name = engine.start(f"--publish=127.0.0.1:{port}:9473", *gpus)
    trainer_in_a_container(engine, f"--network=container:{name}")
    check_the_run(port)
    assert engine.is_healthy(name)


def test_a_published_port_needs_a_token_and_says_so(engine, gpus):
    port = free_port()
    publish, url = f"--publish=127.0.0.1:{port}:9473", f"127.0.0.1:{port}"
    engine.start(publish, *gpus)
    warning = run_python(TRAINER, {"PERFD_URL": url}).stderr
    assert all(way in warning for way in ("403", "PERFD_TOKEN", "--network container:perfd"))
    engine("rm", "--force", engine.containers.pop())

    name = engine.start(publish, "--env=PERFD_TOKEN=secret", *gpus)
    run_python(TRAINER, {"PERFD_URL": url, "PERFD_TOKEN": "secret", "PERFD_STRICT": 1})
    check_the_run(port)
    assert engine.is_healthy(name)


def test_without_a_driver_it_is_healthy_and_says_why_there_are_no_gpus(engine):
    port = free_port()
    name = engine.start(f"--publish=127.0.0.1:{port}:9473", "--env=HTTP_PROXY=http://127.0.0.1:9")
    assert engine.is_healthy(name)
    assert (
        "LibraryNotFound" in json.loads(request(f"127.0.0.1:{port}", "/healthz")[1])["nvml_problem"]
    )
    engine("kill", "--signal=STOP", name)
    assert not engine.is_healthy(name)
    engine("kill", name)


def test_it_holds_the_other_commands(engine):
    name = engine.start("--network=none", arguments=["simulate"])
    assert wait_for(lambda: engine.is_healthy(name))
    written = engine.run("--tmpfs=/out:mode=1777", arguments=["dashboards", "/out"])
    assert "holds dashboards/" in written.stderr
