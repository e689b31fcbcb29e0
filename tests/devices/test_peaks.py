import math

import pytest
from pytest import approx

from perfd.devices.peaks import (
    PeaksFileError,
    built_in_data,
    built_in_peaks,
    load_peaks_file,
    name_key,
)
from perfd.protocol import PRECISIONS

TABLE = built_in_peaks()


@pytest.mark.parametrize(
    ("name", "sms", "flops_per_sm_and_cycle", "megahertz"),
    [
        ("NVIDIA H100 80GB HBM3", 132, 4096, 1830),
        ("NVIDIA H100 PCIe", 114, 4096, 1620),
        ("NVIDIA H200", 132, 4096, 1830),
        ("NVIDIA A100-SXM4-80GB", 108, 2048, 1410),
        ("Tesla V100-SXM2-32GB", 80, 1024, 1530),
        ("Tesla T4", 40, 1024, 1590),
        ("NVIDIA GeForce RTX 4090", 128, 512, 2520),
        ("AMD Instinct MI300X", 304, 2048, 2100),
    ],
)
def test_peaks_are_dense_and_follow_from_the_hardware(name, sms, flops_per_sm_and_cycle, megahertz):
    expected = sms * flops_per_sm_and_cycle * megahertz / 1e6
    assert TABLE[name_key(name)].tflops["fp16"] == approx(expected, rel=0.005)


def test_derived_peaks_follow_from_their_arithmetic():
    derived = [device for device in built_in_data()["devices"] if "arithmetic" in device]
    assert derived
    for device in derived:
        expected = math.prod(map(int, device["arithmetic"].split(" x "))) / 1e6
        assert device["tflops"]["fp16"] == approx(expected, abs=0.051), device["names"]


def test_every_device_has_sources_and_names_of_its_own():
    data = built_in_data()
    for device in data["devices"]:
        assert device["sources"] or (device["confidence"] == "low" and device["note"])
        assert set(device["sources"]) <= set(data["sources"])
        assert set(device["tflops"]) <= set(PRECISIONS)
        assert {"bf16", "fp16"} & set(device["tflops"])
    assert len(TABLE) == sum(len(set(map(name_key, d["names"]))) for d in data["devices"])


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA H100",  # SXM, PCIe and NVL differ
        "NVIDIA H20 NVL16",
        "NVIDIA A10M",
        "NVIDIA L2",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb",
        "NVIDIA A10-24Q",  # a vGPU
        "cpu",
        "",
    ],
)
def test_a_name_that_only_resembles_a_known_one_has_no_peak(name):
    assert name_key(name) not in TABLE


def test_case_spacing_and_the_vendors_prefix_do_not_matter():
    assert TABLE[name_key("  h100  pcie ")].tflops["bf16"] == 756.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_peaks_file_as_editors_save_it(tmp_path, encoding):
    text = '# ours\r\n["Zukunft Ü1.5"]\r\nBF16 = 1_000\r\nfloat16 = 5e2\r\n'
    (path := tmp_path / "peaks.toml").write_bytes(text.encode(encoding))
    assert load_peaks_file(str(path))["zukunft ü1.5"].tflops == {"bf16": 1000, "fp16": 500}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[Future X1]\nbf16 = 1", r"not valid TOML.*line 1.*Device Name"),
        (b"bf16 = 1", "bf16 is not a device's table"),
        (b"[X1]", "at least one peak"),
        (b"[X1.5]\nbf16 = 1", "has a dot, put the name in quotes"),
        (b"[X1]\nbf61 = 1", "bf61, which must be one of fp32"),
        (b"[X1]\nbf16 = 1\nbfloat16 = 2", "bf16 twice"),
        (b'[X1]\nbf16 = 1\n["NVIDIA x1"]\nbf16 = 2', "appears twice"),
        (b'[X1]\nbf16 = "989"', "without quotes"),
        (b"[X1]\nbf16 = 989e12", "TFLOP/s"),
        (b"[X1]\nbf16 = 0", "positive"),
        (b"[X1]\nbf16 = nan", "positive"),
        (b"[X1]\nbf16 = true", "positive"),
        (b"[X1]\nbf16 = 1 # \xb5", "line 2 is not UTF-8"),
    ],
)
def test_a_broken_peaks_file_names_itself_and_the_cause(tmp_path, content, cause):
    (path := tmp_path / "ours.toml").write_bytes(content)
    with pytest.raises(PeaksFileError, match=f"ours.toml.*{cause}"):
        load_peaks_file(str(path))
