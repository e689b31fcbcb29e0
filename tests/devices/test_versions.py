"""Drivers that number their fields differently, and bindings that lack names.

Outside this suite, perfd's field ids and struct versions were checked against nvml.h from CUDA 12.0
to 13.5, and nvidia-ml-py from 11.470 to 13.620. Public output of nvidia-smi matches the Windows
versions to the Linux ones.
"""

import json
import os
import sys

import pytest

from perfd.devices.nvml.table import ROWS
from tests.support.processes import H100, ROOT, FakeDriver, run, run_python

MIB = 1 << 20
GPM = {f"{name}_active_ratio" for name in ("engine", "sm", "tensor", "dram")}
GPM |= {"sm_occupancy_ratio"}

# A driver, the release of its NVML, and the first of the three slowdown times' ids in that
# release's nvml.h or nvidia-ml-py. Windows has versions of its own.
DRIVERS = [
    ("535.54.03", "535.54", None),
    ("570.172.08", "570.172", None),  # 251 to 253 are power smoothing
    ("575.51.03", "575.51", 251),
    ("580.65.06", "580.65", 251),  # 269 to 271 are power smoothing
    ("580.82.07", "580.82", 269),
    ("580.126.09", "580.126", 269),
    ("595.80", "595.80", 269),
    ("580.88", "580.65", 251),
    ("580.97", "580.76", 251),
    ("581.08", "580.82", None),  # its release is not known, so neither set of ids is safe
    ("581.15", "580.82", 269),
    ("unknown", "580.82", None),
]


def test_throttle_times_are_asked_for_by_the_drivers_own_numbers(polls):
    for driver, library, first in DRIVERS:
        polls.at(0, error=999)  # NVML fails while a driver is replaced
        (gpu,) = polls.at(2, error="", driver=driver, library=library)
        times = {k.partition("/")[2]: v for k, v in gpu.readings.items() if "throttled_" in k}
        later = {"hw_thermal": 3, "hw_power_brake": 2} if first else {}
        assert times == {"sw_power_cap": 5, "sw_thermal": 4, "sync_boost": 1, **later}, driver


def test_the_stand_in_driver_numbers_its_fields_as_the_releases_did(driver):
    """It gives the software thermal time as 4 s, and 777 for a field with another meaning."""
    code = """
        import os, sys, pynvml
        pynvml.nvmlInit()
        for os.environ["FAKENVML_DRIVER"] in ("570.172.08", "580.65.06", "580.82.07"):
            handle = pynvml.nvmlDeviceGetHandleByIndex(0)
            for field in pynvml.nvmlDeviceGetFieldValues(handle, [251, 269]):
                print("none" if field.nvmlReturn else field.value.uiVal)
    """
    answers = run_python(code, driver.set()).stdout.split()
    assert answers == ["777", "none", "4000000000", "777", "777", "4000000000"]


@pytest.mark.parametrize(
    ("version", "absent", "used_mib", "reason"),
    [
        (
            "11.4.1",
            {"memory_reserved_bytes", "temperature_margin_celsius", *GPM},
            40960 + 480,
            "reserved memory (it is counted as used), GPM's activity ratios, the temperature",
        ),
        ("11.5.0", {"temperature_margin_celsius"}, 40960, "the temperature margin."),
    ],
    ids=["11.4.1", "11.5.0"],
)
def test_the_package_pynvml_hides_nvidia_ml_py_and_readings_still_come(
    serve, driver, tmp_path, version, absent, used_mib, reason
):
    folder = tmp_path / "packages"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder]
    assert (installed := run([*pip, f"pynvml=={version}"])).returncode == 0, installed.stderr
    path = os.pathsep.join(map(str, (folder, ROOT)))
    env = {**driver.set(field_type=5), "PYTHONPATH": path}  # neither has that type of value
    daemon = serve("--poll-interval", 0.15, env=env)
    series = daemon.scrape_when(lambda series: series.find("gpu_pcie_bytes_per_second"))
    missing = {row.name for row in ROWS if not series.find(f"gpu_{row.name}")}
    assert missing == {*absent, "memory_temperature_celsius"}
    assert series("gpu_info", name=H100, driver="580.00.00", uuid=FakeDriver.uuid(0)) == 1
    assert (series("gpu_up"), series("gpu_xid_watched"), series("gpu_power_watts")) == (1, 1, 350)
    assert series("gpu_memory_used_bytes") == used_mib * MIB
    assert daemon.log.count(f"{folder}/pynvml/__init__.py is too old to read: {reason}") == 1


def test_no_name_that_a_binding_lacks_takes_a_gpu_down(driver):
    """Finds the names of pynvml that a poll uses, and hides each in turn."""
    code = """
        import json, sys, time, types
        import pynvml as real

        def poll(hidden, used):
            def look_up(name):
                used.add(name)
                return getattr(real, "no such name" if name == hidden else name)

            sys.modules["pynvml"] = binding = types.ModuleType("pynvml")
            binding.__getattr__ = look_up
            for name in [name for name in sys.modules if name.startswith("perfd.devices.nvml")]:
                del sys.modules[name]
            from perfd.devices.nvml import Nvml, gpm

            gpm._LEAST_SECONDS, nvml = 0, Nvml(30)
            nvml.read()
            (gpu,) = nvml.read()[1]
            return gpu.up and len(gpu.readings.keys() & {"power_watts", "sm_clock_hertz"}) > 0

        poll(None, used := set())
        # NVML cannot be used at all without these, and every binding has them.
        basic = ("nvmlInit", "nvmlSystem", "nvmlDeviceGetCount", "nvmlDeviceGetHandle")
        basic += ("NVMLError", "NVML_ERROR", "NVML_SUCCESS", "__")
        names = [name for name in used if not name.startswith(basic)]
        print(json.dumps({name: poll(name, set()) for name in names}))
    """
    result = run_python(code, driver.set())
    is_up = json.loads(result.stdout)
    assert is_up.keys() > {"nvmlMemory_v2", "c_nvmlGpmMetricsGet_t", "nvmlEventSetWait"}
    assert [name for name, up in is_up.items() if not up] == []
    assert "Traceback" not in result.stderr
