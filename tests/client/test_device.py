import sys

import pytest

from perfd.client._environment.device import Device, find_device
from perfd.client._environment.launchers import RankInfo
from tests.support.fake_torch import fake_torch
from tests.support.processes import H100, FakeDriver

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
