"""Peak tables: the built-in one, and the user's `--peaks` file."""

import codecs
import functools
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from perfd.protocol import MAX_PEAK_TFLOPS, MIN_PEAK_TFLOPS, Precision, parse_precision

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_EXAMPLE = 'Write each device as a line ["Device Name"], then lines such as bf16 = 989.4'


class PeaksFileError(ValueError):
    pass


@dataclass(frozen=True)
class Peaks:
    tflops: Mapping[Precision, float]
    units: int | None = None  # the compute units that those peaks are for
    measured: bool = False  # as by `perfd calibrate`
    sms: int | None = None  # of the whole GPU, which MIG's slices have a share of
    clock_megahertz: float | None = None  # at which its SMs give those peaks


PeakTable = Mapping[str, Peaks]  # by name_key


def name_key(name: str) -> str:
    """Return the key that a device's name is looked up by.

    Names match whole, since a substring would give an H200 the peak of an H20.
    """
    return " ".join(name.casefold().split()).removeprefix("nvidia ")


def built_in_data() -> dict[str, Any]:
    text = (resources.files("perfd.devices") / "peaks.toml").read_text(encoding="utf-8")
    return tomllib.loads(text)


@functools.cache
def built_in_peaks() -> PeakTable:
    return {
        name_key(name): Peaks(
            device["tflops"],
            device.get("units"),
            sms=device.get("sms"),
            clock_megahertz=device.get("clock_megahertz"),
        )
        for device in built_in_data()["devices"]
        for name in device["names"]
    }


def load_peaks_file(path: str) -> PeakTable:
    try:
        data = Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise PeaksFileError(f"cannot read the peaks file {path}: {error.strerror}") from None
    try:
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return _read_tables(tomllib.loads(data.decode("utf-16" if is_utf16 else "utf-8-sig")))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PeaksFileError(f"{path}: line {line} is not UTF-8 text") from None
    except PeaksFileError as error:
        raise PeaksFileError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:  # tomllib's own, and a number of 5,000 digits
        raise PeaksFileError(f"{path} is not valid TOML: {error}. {_EXAMPLE}") from None


def _read_tables(document: dict[str, Any]) -> PeakTable:
    table: dict[str, Peaks] = {}
    for name, entries in document.items():
        header = f"[{json.dumps(name, ensure_ascii=False)}]"
        if not isinstance(entries, dict):
            raise PeaksFileError(f"{name} is not a device's table. {_EXAMPLE}")
        if type(measured := entries.pop("measured", False)) is not bool:
            raise PeaksFileError(f"{header} measured must be true or false, without quotes")
        if not entries or not name_key(name):
            raise PeaksFileError(f"{header} needs a name and at least one peak. {_EXAMPLE}")
        if name_key(name) in table:
            raise PeaksFileError(
                f'{header} appears twice (perfd ignores case and a leading "NVIDIA")'
            )
        table[name_key(name)] = Peaks(_read_peaks(header, entries), measured=measured)
    return table


def _read_peaks(header: str, entries: dict[str, Any]) -> dict[Precision, float]:
    tflops: dict[Precision, float] = {}
    for key, value in entries.items():
        if isinstance(value, dict):
            raise PeaksFileError(
                f"{header} contains the table {key}. If a device's name has a dot, put the name in "
                "quotes"
            )
        try:
            precision = parse_precision(key)
        except ValueError as error:
            raise PeaksFileError(f"{header} has the key {key}, which {error}") from None
        if precision in tflops:
            raise PeaksFileError(f"{header} gives {precision} twice")
        if type(value) not in (int, float) or not MIN_PEAK_TFLOPS <= value <= MAX_PEAK_TFLOPS:
            raise PeaksFileError(
                f"{header} {key} must be a positive number of TFLOP/s without quotes, "
                f"such as 989.4, not {value!r}"
            )
        tflops[precision] = value
    return tflops
