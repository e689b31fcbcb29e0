import subprocess
import sys

import pytest

from perfd.client._environment.device import Device, find_device
from perfd.client._environment.launchers import RankInfo
from tests.support.fake_torch import fake_torch
from tests.support.processes import H100, ROOT, FakeDriver, require, run_python

uuid = FakeDriver.uuid


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", torch := fake_torch(H100, H100, "NVIDIA L4"))
    return torch.cuda


@pytest.mark.parametrize("reserved", [{2: 1 << 30}, None], ids=["caching", "pluggable allocator"])
def test_torch_names_the_current_device_and_gives_its_uuid(cuda, reserved):
    cuda.current, cuda.reserved = 2, reserved
    assert find_device(RankInfo(), 1, {}) == Device("NVIDIA L4", (uuid(2),), 132)


def test_a_trainer_that_never_sets_its_device_is_found_by_its_memory(cuda):
    cuda.reserved = {0: 2 << 20, 1: 70 << 30}
    assert find_device(RankInfo(), 1, {}).uuids == (uuid(1),)


def test_a_process_on_unlike_devices_is_not_named_after_one_of_them(cuda):
    assert find_device(RankInfo(), 2, {}) == Device(H100, (uuid(0), uuid(1)), 132)
    assert find_device(RankInfo(), 3, {}).name == f"{H100} + NVIDIA L4"


def test_a_job_that_has_only_looked_at_a_gpu_is_on_the_cpu(cuda):
    cuda.reserved = {}
    assert find_device(RankInfo(), 1, {}) == Device("cpu")


def test_torch_without_an_initialised_accelerator_is_on_the_cpu(cuda):
    cuda.initialised = False
    assert find_device(RankInfo(), 1, {"CUDA_VISIBLE_DEVICES": uuid(0)}) == Device("cpu")


@pytest.mark.parametrize(
    ("visible", "local_rank", "count", "device"),
    [
        (None, 1, 1, Device()),
        ("5", 1, 1, Device()),  # an index says nothing outside this container
        ("GPU-a", 1, 1, Device(uuids=("GPU-a",))),
        ("GPU-a, GPU-b", 1, 1, Device(uuids=("GPU-b",))),
        ("GPU-a,GPU-b,GPU-c,GPU-d", 1, 2, Device(uuids=("GPU-c", "GPU-d"))),
        ("GPU-a,GPU-b", None, 1, Device()),
        ("GPU-a,GPU-b", 2, 1, Device()),
        ("", 1, 1, Device("cpu")),
        ("-1", 1, 1, Device("cpu")),
    ],
)
def test_without_torch_only_uuids_are_passed_on(monkeypatch, visible, local_rank, count, device):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    environ = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert find_device(RankInfo("torchrun", 1, 4, local_rank), count, environ) == device


OLD_TORCH = """
    import ctypes, os, sys, types
    from perfd.client._environment.device import find_device
    from perfd.client._environment.launchers import RankInfo
    from tests.support.fake_torch import fake_torch

    sys.modules["torch"] = torch = fake_torch(*[os.environ["GPU_NAME"]] * 2)
    torch.version = types.SimpleNamespace(hip=os.environ.get("HIP"))
    properties = types.SimpleNamespace(name=os.environ["GPU_NAME"], multi_processor_count=132)
    torch.cuda.get_device_properties = lambda index: properties  # 2.1 to 2.4 have no uuid
    torch.cuda.reserved = {0: 2 << 20, 1: 70 << 30}
    if "FAKECUDA_ORDER" in os.environ:
        ctypes.CDLL("libcuda.so.1").cuInit(0)
    rank = RankInfo("torchrun", 0, 2, 0)  # its local rank is not the index of its device
    print(*find_device(rank, int(os.environ["DEVICES"]), os.environ).uuids)
    assert ("libcuda" in open("/proc/self/maps").read()) == ("FAKECUDA_ORDER" in os.environ)
"""


@pytest.fixture(scope="module")
def on_old_torch(tmp_path_factory):
    """Finds the device over a stand-in libcuda, and returns its UUIDs and the warnings."""
    require("gcc")
    folder = tmp_path_factory.mktemp("fakecuda")
    flags = ["-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    source = ROOT / "tests/fakenvml/fakecuda.c"
    subprocess.run(["gcc", *flags, "-o", folder / "libcuda.so.1", source], check=True)

    def find(**variables):
        env = {"LD_LIBRARY_PATH": folder, "PYTHONPATH": ROOT, "GPU_NAME": H100, "DEVICES": 1}
        result = run_python(OLD_TORCH, {**env, "CUDA_VISIBLE_DEVICES": "0,1", **variables})
        return result.stdout.split(), result.stderr

    return find


@pytest.mark.parametrize(
    ("variables", "uuids"),
    [
        ({}, [uuid(3)]),
        ({"DEVICES": 2}, [uuid(3), uuid(6)]),
        ({"CUDA_VISIBLE_DEVICES": f"{uuid(0)},{uuid(1)}"}, [uuid(3)]),
        ({"GPU_NAME": f"{H100} MIG 3g.40gb"}, [uuid(3).replace("GPU", "MIG")]),
    ],
    ids=["one device", "two devices", "the variable was set too late", "MIG"],
)
def test_before_torch_2_5_the_cuda_driver_gives_the_uuid(on_old_torch, variables, uuids):
    assert on_old_torch(FAKECUDA_ORDER="6,3", **variables) == (uuids, "")


def test_without_the_driver_visible_uuids_go_by_torchs_index_and_not_by_rank(on_old_torch):
    assert on_old_torch(CUDA_VISIBLE_DEVICES=f"{uuid(6)},{uuid(3)}") == ([uuid(3)], "")


@pytest.mark.parametrize(
    "variables",
    [{}, {"CUDA_VISIBLE_DEVICES": uuid(6)}, {"FAKECUDA_ORDER": "6", "DEVICES": 2}],
    ids=["indices", "not torch's devices", "the driver lacks one"],
)
def test_a_rank_that_cannot_be_joined_says_why(on_old_torch, variables):
    uuids, warnings = on_old_torch(**variables)
    assert (uuids, warnings.count("cannot tell which GPU this rank uses")) == ([], 1)


def test_an_amd_gpu_does_not_get_the_uuid_of_an_nvidia_one(on_old_torch):
    assert on_old_torch(HIP="6.0", FAKECUDA_ORDER="6,3") == ([], "")
