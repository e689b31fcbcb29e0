"""Measure this device's peak by timing matmuls, and print an entry for a --peaks file."""

import argparse
import importlib.util
import json
import sys
from functools import partial
from typing import Any

from perfd import calibration
from perfd.cli._arguments import precision, within
from perfd.cli._messages import CommandError, say
from perfd.protocol import Precision

_BAR_WIDTH = 30
_EPILOG = """\
Run this on an idle device, in the environment where you train:

  perfd calibrate > peaks.toml
  perfd serve --peaks peaks.toml

The result is the rate of the fastest 0.1 s of large, random matmuls. A power
cap may not sustain that rate. On a data-centre GPU it is still below the
datasheet's peak, so the MFU is higher than published ones. fp4 cannot be
measured. On a CPU, use as many threads as one rank has.

If a precision fails, the command says why, and prints the others. It exits
with 1 if nothing was measured, or if a precision that you named has failed.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add = parser.add_argument
    add(
        "--device",
        help="the device to measure, such as cuda:1, npu or cpu (default: the first accelerator, "
        "or else the CPU)",
    )
    add(
        "--precision",
        type=precision,
        action="append",
        help="measure only this precision, such as bf16. You can repeat it (default: all that the "
        "device supports)",
    )
    add(
        "--seconds",
        type=within(0.01, 600, float),
        default=calibration.SECONDS,
        help=f"measure each precision for this many seconds (default: {calibration.SECONDS:g})",
    )


def main(arguments: argparse.Namespace) -> int:
    torch = _import_torch()
    try:
        device = _choose_device(torch, arguments.device)
        names = dict.fromkeys(arguments.precision or calibration.precisions(torch, device))
    except (RuntimeError, AssertionError) as error:  # as from a driver that is too old
        cause = calibration.first_line(error)
        raise CommandError(f"torch cannot use the device: {cause}", exit_code=1) from None
    results = [_measure(torch, device, name, arguments.seconds) for name in names]
    measurements = [each for each in results if each is not None]
    if measurements:
        print(f"[{json.dumps(measurements[0].device_name, ensure_ascii=False)}]")
        print("measured = true")
        for each in measurements:
            print(f"{each.precision} = {each.tflops:.4g}")
    elif not arguments.precision:
        raise CommandError(f"nothing could be measured on {device}", exit_code=1)
    return 1 if arguments.precision and None in results else 0


def _measure(
    torch: Any, device: Any, name: Precision, seconds: float
) -> calibration.Measurement | None:
    """Measure one precision, and say the result. If that fails, say why and return None."""
    try:
        result = calibration.measure(torch, device, name, seconds, partial(_bar, name))
    except calibration.CalibrationError as error:
        say(str(error))
    except Exception as error:  # no trainer runs here, so no error can be a trainer's
        say(f"{name} cannot be measured on {device}: {calibration.first_line(error)}")
    else:
        say(f"{name}: {result.tflops:.4g} TFLOP/s on {device}, with matrices of size {result.size}")
        return result
    return None


def _import_torch() -> Any:
    try:
        torch = importlib.import_module("torch")
        if importlib.util.find_spec("torch_npu"):  # which adds torch.npu
            importlib.import_module("torch_npu")
    except Exception as error:  # a missing shared library gives OSError, ValueError and others
        cause = calibration.first_line(error)
        raise CommandError(
            f"`perfd calibrate` needs torch ({cause}): run it in the environment where you train",
            exit_code=1,
        ) from None
    return torch


def _choose_device(torch: Any, text: str | None) -> Any:
    if text is None:
        return calibration.find_device(torch)
    kind, _, number = text.partition(":")
    if text == "cpu":
        return torch.device(text)
    if kind not in calibration.KINDS or not (number.isdecimal() or text == kind):
        kinds = ", ".join(calibration.KINDS)
        raise CommandError(f"--device must be cpu or one of {kinds}, as in cuda:1, not {text!r}")
    backend = getattr(torch, kind, None)
    visible = backend.device_count() if backend and backend.is_available() else 0
    if int(number or 0) >= visible:
        raise CommandError(
            f"there is no device {text}: torch sees {visible} {kind} devices", exit_code=1
        )
    return torch.device(kind, int(number or 0))


def _bar(name: str, share: float) -> None:
    if sys.stderr.isatty():
        bar = f"{name} [{'#' * round(share * _BAR_WIDTH):.<{_BAR_WIDTH}}] {share:4.0%}"
        print(
            f"\r{bar}" if share < 1 else f"\r{' ' * len(bar)}\r",
            end="",
            file=sys.stderr,
            flush=True,
        )
