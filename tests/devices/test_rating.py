"""Which peak a rank gets, and which GPU it is joined to."""

from dataclasses import replace

import pytest

from perfd.devices.peaks import Peaks
from perfd.devices.rating import Rater
from perfd.devices.readings import Gpu
from perfd.protocol import Snapshot
from tests.support.processes import H100, FakeDriver

uuid = FakeDriver.uuid
ALIKE = [Gpu(index=i, uuid=uuid(i), name=H100, up=True) for i in range(8)]
MIXED = [*ALIKE[:5], Gpu(index=5, uuid="GPU-5b1e-and-so-on", name="NVIDIA L4", up=True)]
FILE = {"h100 80gb hbm3": Peaks({"bf16": 800}), "future x1": Peaks({"fp16": 50})}


def rate(gpus=(), file=None, **fields):
    fields = {"boot_id": "here", "seconds_since_report": 0, **fields}
    snapshot = Snapshot(run="job", client_id="a", sequence=0, age_seconds=1, **fields)
    return Rater(file or {}, "here").rate(snapshot, gpus)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"device_name": H100, "peak_tflops": 700}, (700e12, "bf16", "client")),
        ({"device_name": H100}, (800e12, "bf16", "file")),
        ({"device_name": H100, "precision": "tf32"}, (494.7e12, "tf32", "table")),
        ({"device_name": "Future X1"}, (50e12, "fp16", "file")),
        ({"device_name": "Tesla T4"}, (65e12, "fp16", "table")),
        ({"device_name": "Tesla T4", "precision": "bf16"}, (None, "bf16", "unknown")),
        ({"precision": "tf32"}, (494.7e12, "tf32", "node")),
    ],
)
def test_the_client_goes_before_the_file_and_the_file_before_the_table(fields, expected):
    rating = rate(ALIKE, FILE, **fields)
    assert (rating.peak_flops_per_second, rating.precision, rating.source) == expected
    assert (rating.problem is None) == (expected[0] is not None)


def test_a_partitioned_amd_device_has_its_share_of_the_peak():
    rating = rate(device_name="AMD Instinct MI300X", device_units=38)
    assert rating.peak_flops_per_second == 1307.4e12 / 8


def test_a_job_that_sees_gpu_five_as_its_first_is_joined_to_gpu_five():
    assert rate(ALIKE, device_name=H100, device_uuids=(uuid(5),)).uuids == (uuid(5),)
    assert rate(ALIKE, device_name=H100).uuids == ()


def test_a_shortened_uuid_must_fit_one_gpu():
    rating = rate(MIXED, device_uuids=("GPU-5B1E",))
    assert (rating.device, rating.uuids) == ("NVIDIA L4", (MIXED[5].uuid,))
    rating = rate(MIXED, device_uuids=("GPU-fa4e",))
    assert (rating.device, rating.uuids) == (None, ())


def test_a_rank_on_another_node_keeps_its_uuid_for_prometheus_to_join():
    assert rate(ALIKE, boot_id="there", device_uuids=(uuid(99),)).uuids == (uuid(99),)


def test_a_cpu_job_on_a_gpu_node_gets_no_gpus_peak():
    rating = rate(ALIKE, device_name="cpu")
    assert (rating.device, rating.peak_flops_per_second, rating.uuids) == ("cpu", None, ())


@pytest.mark.parametrize(
    ("gpus", "fields"),
    [
        pytest.param([], {}, id="no GPU"),
        pytest.param(MIXED, {}, id="unlike GPUs"),
        pytest.param(ALIKE, {"boot_id": "there"}, id="another machine"),
        pytest.param(ALIKE, {"device_uuids": ("MIG-1234",)}, id="a slice"),
        pytest.param([replace(ALIKE[0], is_partitioned=True)], {}, id="a partitioned GPU"),
        pytest.param([*ALIKE, Gpu(index=8, up=True)], {}, id="a GPU without a name"),
    ],
)
def test_the_node_names_no_device_that_it_would_have_to_guess(gpus, fields):
    rating = rate(gpus, **fields)
    assert (rating.device, rating.peak_flops_per_second) == (None, None)
    assert "PERFD_DEVICE_NAME" in rating.problem
