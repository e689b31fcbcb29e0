"""A measured peak: on the real CPU, with the time given where the figure matters."""

import os
import pty
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from pytest import approx

from perfd import calibration
from perfd.cli import main
from perfd.client._environment.device import Device
from perfd.client._environment.identity import Identity
from perfd.client._environment.launchers import RankInfo
from perfd.client._options import Options
from perfd.client._recording.recorder import Recorder
from perfd.devices.peaks import load_peaks_file
from tests.support.processes import H100, PERFD, run_python

CPU = torch.device("cpu")


def test_the_figure_is_the_flops_over_the_time_once_the_device_has_caught_up(monkeypatch):
    """A device of 0.1 TFLOP/s, whose work takes time only when it is waited for."""
    now, queued, sizes = [0.0], [], []

    class Backend:
        device = staticmethod(lambda device: torch.no_grad())
        empty_cache = staticmethod(queued.clear)
        get_device_name = staticmethod(lambda device: "X1")
        mem_get_info = staticmethod(lambda device: (12e6, 80e9))  # room for 512, not for 1024

        @staticmethod
        def synchronize(device):
            now[0] += sum(queued)
            queued.clear()

    def matmul(torch, device, precision, size):
        sizes.append(size)
        return lambda: queued.append(2 * size**3 / 1e11)

    monkeypatch.setattr(calibration, "_matmul", matmul)
    monkeypatch.setattr(torch, "xpu", Backend)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())
    shares = []
    result = calibration.measure(
        torch, torch.device("xpu"), "bf16", 1, shares.append, lambda: now[0]
    )
    assert result == ("X1", "bf16", approx(0.1), 512)
    assert (sizes, shares == sorted(shares), shares[-1]) == ([256, 512], True, 1)


def test_it_leaves_the_random_state_alone_and_ignores_autocast(monkeypatch):
    state, kinds, multiply = torch.get_rng_state(), set(), torch.mm
    monkeypatch.setattr(torch, "mm", lambda *a, **k: kinds.add(multiply(*a, **k).dtype))
    with torch.autocast("cpu"):
        calibration.measure(torch, CPU, "fp32", 0.01)
    assert kinds == {torch.float32}
    assert torch.equal(state, torch.get_rng_state())


def test_its_entry_is_a_peaks_file_whose_runs_are_labelled(serve, tmp_path):
    leader, terminal = pty.openpty()
    command = [*PERFD, "calibrate", "--device=cpu", "--precision=fp32", "--seconds=0.2"]
    entry = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, check=True).stdout
    assert b"fp32 [#" in os.read(leader, 4096)
    for descriptor in (leader, terminal):
        os.close(descriptor)
    (tmp_path / "peaks.toml").write_bytes(entry)
    daemon = serve("--peaks", tmp_path / "peaks.toml")
    env = {**daemon.env, "PERFD_DEVICE_NAME": "cpu", "PERFD_PRECISION": "fp32"}
    run_python("import perfd; perfd.client.report(1, 1, 1)", env)
    (run,) = daemon.runs().values()
    assert run["peak_source"] == "measured"
    assert run["device_peak_flops_per_second"] == approx(float(entry.split()[-1]) * 1e12)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--device=gpu", "--device must be"),
        ("--device=cuda:99", "no device cuda:99"),
        ("--precision=fp4", "fp4 cannot"),
    ],
)
def test_a_mistake_gets_one_line(flags, cause, capsys):
    assert main(["calibrate", flags]) > 0
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n"), cause in output.err) == ("", 1, True)


# From native_functions.yaml in the wheels of torch 2.1.2, 2.2.2, and so on to 2.13.0.
SCALED_MM_SCHEMAS = {
    "2.1": "(Tensor self, Tensor mat2, *, Tensor? bias=None, ScalarType? out_dtype=None, "
    "Tensor? scale_a=None, Tensor? scale_b=None, Tensor? scale_result=None) -> (Tensor, Tensor)",
    "2.2 to 2.4": "(Tensor self, Tensor mat2, *, Tensor? bias=None, ScalarType? out_dtype=None, "
    "Tensor? scale_a=None, Tensor? scale_b=None, Tensor? scale_result=None, "
    "bool use_fast_accum=False) -> (Tensor, Tensor)",
    "2.5 to 2.13": "(Tensor self, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? bias=None, "
    "Tensor? scale_result=None, ScalarType? out_dtype=None, bool use_fast_accum=False) -> Tensor",
}


@pytest.fixture
def calibrate(monkeypatch, capsys, tmp_path):
    """Runs the command on a CPU that claims three precisions, with small matrices."""
    monkeypatch.setattr(calibration, "precisions", lambda *_: ["bf16", "fp8", "fp32"])
    monkeypatch.setattr(calibration, "_SMALLEST", 32)
    monkeypatch.setattr(calibration, "_LARGEST", 128)

    def run(*flags):
        status = main(["calibrate", "--device=cpu", "--seconds=0.01", *flags])
        output = capsys.readouterr()
        (path := tmp_path / "peaks.toml").write_text(output.out)
        measured = [name for peaks in load_peaks_file(str(path)).values() for name in peaks.tflops]
        return status, measured, output.err.splitlines()

    return run


@pytest.mark.parametrize("versions", SCALED_MM_SCHEMAS)
def test_fp8_is_measured_with_every_signature_of_scaled_mm(versions, calibrate, monkeypatch):
    """torch itself binds the arguments to the schema. Only the kernel is a stand-in."""
    schema, name = SCALED_MM_SCHEMAS[versions], f"scaled_mm_{versions[2]}"

    def kernel(left, right, *_, **__):
        assert left.dtype == right.dtype == torch.float8_e4m3fn
        product = left.float() @ right.float()
        return (product, product.amax()) if schema.endswith("(Tensor, Tensor)") else product

    library = torch.library.Library("perfd_test", "FRAGMENT")
    library.define(name + schema)
    library.impl(name, kernel, "CPU")
    monkeypatch.setattr(torch, "_scaled_mm", getattr(torch.ops.perfd_test, name))
    assert calibrate()[:2] == (0, ["bf16", "fp8", "fp32"])


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (TypeError("takes 2 positional arguments"), "takes 2 positional arguments"),
        (torch.OutOfMemoryError("out of memory\nand advice"), "out of memory"),
        (KeyError("gfx1201"), "'gfx1201'"),
        (MemoryError(), "MemoryError"),
    ],
)
def test_a_precision_that_fails_costs_one_line_and_no_other(error, cause, calibrate, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", Mock(side_effect=error))
    status, measured, lines = calibrate()
    assert (status, measured, len(lines)) == (0, ["bf16", "fp32"], 3)
    assert lines[1].endswith(f"fp8 cannot be measured on cpu: {cause}")
    assert calibrate("--precision=fp8", "--precision=fp32")[:2] == (1, ["fp32"])


def test_a_driver_that_torch_cannot_use_gets_one_line(calibrate, monkeypatch):
    error = RuntimeError("The NVIDIA driver on your system is too old\nUpdate it")
    monkeypatch.setattr(calibration, "precisions", Mock(side_effect=error))
    status, measured, (line,) = calibrate()
    assert (status, measured, line.endswith("is too old")) == (1, [], True)


@pytest.mark.parametrize("module", ["torch", "torch_npu"])
def test_a_broken_installation_gets_one_line(module, calibrate, monkeypatch, tmp_path):
    (tmp_path / f"{module}.py").write_text("raise OSError('libx.so: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, module, raising=False)
    status, measured, (line,) = calibrate()
    assert (status, measured, "libx.so" in line) == (1, [], True)


def test_init_measures_once_and_training_never(serve):
    daemon = serve()
    trainer = """
        import torch, perfd
        calls, multiply = [], torch.mm
        torch.mm = lambda *arguments, **options: calls.append(multiply(*arguments, **options).shape)
        perfd.client.init("first", peak_tflops="measure", device_name="cpu")
        assert calls
        calls.clear()
        perfd.client.report(1, 1, 1)
        perfd.client.init("second", peak_tflops="measure", device_name="cpu")
        perfd.client.report(1, 1, 1)
        assert not calls
    """
    run_python(trainer, daemon.env)
    first, second = daemon.runs().values()
    assert (second["peak_source"], second["precision"]) == ("measured", "fp32")
    assert first["device_peak_flops_per_second"] == second["device_peak_flops_per_second"] > 0


@pytest.mark.parametrize(
    ("trainer", "reason"),
    [
        ("import torch", "call init() before training"),
        ("perfd.client.init()", "import torch before init()"),
        ("import torch; perfd.client.init(precision='fp4')", "fp4 cannot be measured"),
    ],
)
def test_where_it_cannot_measure_it_says_why_and_training_goes_on(serve, trainer, reason):
    daemon = serve()
    code = f"import perfd; {trainer}; perfd.client.report(1, 1, 1)"
    result = run_python(code, {**daemon.env, "PERFD_PEAK_TFLOPS": "measure"})
    assert reason in result.stderr
    assert daemon.scrape()("run_info", peak_source="unknown") == 1


def test_a_gpus_peak_is_not_used_for_a_job_on_the_cpu(caplog):
    measured = calibration.Measurement(H100, "bf16", 700, 8192)
    for name, peak in ((H100, 700), ("cpu", None)):
        parts = (Identity("job", RankInfo()), lambda name=name: Device(name), lambda: 0.0, measured)
        recorder = Recorder(Options(peak_tflops="measure"), *parts)
        recorder.report((1, 1, 1, 0, 0, 0, 0))
        assert recorder.snapshot().peak_tflops == peak
    assert caplog.text.count("is not used") == 1


@pytest.mark.parametrize(
    ("current", "reserved", "local_rank", "expected"),
    [
        (None, 0, 3, 3),
        (None, 0, 5, 1),
        (None, 0, None, None),  # as under mp.spawn, before set_device()
        (2, 0, None, 2),
        (2, 0, 3, 2),
        (0, 0, 3, 3),
        (0, 1, 3, 0),
    ],
)
def test_a_rank_measures_its_own_gpu_or_none(current, reserved, local_rank, expected):
    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 4,
        is_initialized=lambda: current is not None,
        current_device=lambda: current,
        memory_reserved=lambda index: reserved,
    )
    stand_in = SimpleNamespace(cuda=cuda, device=lambda kind, index: index)
    assert calibration.find_device(stand_in, local_rank) == expected
