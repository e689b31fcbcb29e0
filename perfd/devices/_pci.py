"""Counts NVIDIA GPUs on the PCI bus. That needs no driver, and works inside a container."""

import contextlib
from pathlib import Path

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"  # VGA and 3D controllers. An NVSwitch is a bridge


def count_gpus(devices: Path = Path("/sys/bus/pci/devices")) -> int:
    count = 0
    for device in devices.glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            count += vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS)
    return count
