"""Which peak a rank gets, and which GPU it is joined to."""

from dataclasses import replace

import pytest
from pytest import approx

from perfd.devices.peaks import Peaks
from perfd.devices.rating import PeakResolver
from perfd.devices.readings import Gpu, Slice
from perfd.protocol import Snapshot
from tests.support.processes import H100, FakeDriver

uuid = FakeDriver.uuid
ALIKE = [Gpu(index=i, uuid=uuid(i), name=H100, up=True) for i in range(8)]
MIXED = [*ALIKE[:5], Gpu(index=5, uuid="GPU-5b1e-and-so-on", name="NVIDIA L4", up=True)]
FILE = {"h100 80gb hbm3": Peaks({"bf16": 800}), "future x1": Peaks({"fp16": 50})}


def rate(gpus=(), file=None, **fields):
    fields = {"boot_id": "here", "seconds_since_report": 0, **fields}
    snapshot = Snapshot(run="job", client_id="a", sequence=0, age_seconds=1, **fields)
    return PeakResolver(file or {}, "here").resolve(snapshot, gpus)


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


SLICES = (
    Slice(
        uuid="MIG-aa11",
        name=f"{H100} MIG 3g.40gb",
        gpu_instance=2,
        compute_instance=0,
        readings={"sms": 60},
    ),
    Slice(uuid="MIG-bb22", name=f"{H100} MIG 1g.10gb", readings={"sms": 16}),
)
PARTITIONED = [replace(ALIKE[0], is_partitioned=True, slices=SLICES)]
AS_TORCH_SEES_IT = {"device_name": SLICES[0].name, "device_units": 60}


@pytest.mark.parametrize(
    ("gpus", "fields", "file", "tflops"),
    [
        (PARTITIONED, {"device_uuids": ("MIG-aa11",)}, {}, 989.4 * 60 / 132),
        (PARTITIONED, {"device_uuids": (f"MIG-{uuid(0)}/2/0",)}, {}, 989.4 * 60 / 132),
        (PARTITIONED, {"device_uuids": ("MIG-bb",), "device_name": H100}, {}, 989.4 * 16 / 132),
        (PARTITIONED, {"device_uuids": (uuid(0),), "device_name": H100}, {}, None),
        ([], AS_TORCH_SEES_IT, {}, 989.4 * 60 / 132),
        ([], AS_TORCH_SEES_IT, FILE, 800 * 60 / 132),
        ([], AS_TORCH_SEES_IT, {"h100 80gb hbm3 mig 3g.40gb": Peaks({"bf16": 300})}, 300),
        ([], {"device_name": SLICES[0].name}, {}, None),
    ],
)
def test_a_slice_has_its_share_of_the_sms_or_no_peak(gpus, fields, file, tflops):
    rating = rate(gpus, file, **fields)
    assert rating.peak_flops_per_second == (tflops and approx(tflops * 1e12))
    assert tflops or "a MIG slice" in rating.problem


@pytest.mark.parametrize("name", [None, H100, "NVIDIA A10-24Q", "GRID A100D-4C"])
def test_a_vgpu_needs_an_explicit_peak(name):
    gpus = [replace(ALIKE[0], is_virtual=name in (None, H100))]
    rating = rate(gpus, device_name=name)
    assert (rating.peak_flops_per_second, "a vGPU" in rating.problem) == (None, True)
    assert rate(gpus, device_name=name, peak_tflops=100).peak_flops_per_second == 100e12
    assert rate(gpus, FILE).peak_flops_per_second == 800e12


@pytest.mark.parametrize(
    ("fields", "tflops"),
    [
        ({"devices": 3, "device_uuids": (uuid(0), uuid(1), "GPU-5b1e")}, (2 * 989.4 + 121) / 3),
        ({"devices": 2, "device_name": f"{H100} + NVIDIA L4"}, (989.4 + 121) / 2),
        ({"devices": 3, "device_name": f"{H100} + NVIDIA L4"}, None),
    ],
)
def test_one_process_on_unlike_gpus_has_the_mean_of_their_peaks(fields, tflops):
    assert rate(MIXED, **fields).peak_flops_per_second == (tflops and approx(tflops * 1e12))


@pytest.mark.parametrize(
    ("name", "precision", "can_be_measured"),
    [("cpu", "fp32", True), ("Future X2", "fp4", False), ("Tesla T4", "fp8", False)],
)
def test_measuring_is_advised_only_where_it_can_work(name, precision, can_be_measured):
    problem = rate(device_name=name, precision=precision).problem
    assert ("perfd calibrate" in problem) == can_be_measured
