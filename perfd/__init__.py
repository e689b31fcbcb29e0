"""perfd reports the model FLOPs utilization (MFU) of training runs."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from perfd import client
from perfd._version import __version__

if TYPE_CHECKING:
    from perfd import flops, integrations

__all__ = ["__version__", "client", "flops", "integrations"]


def __getattr__(name: str) -> ModuleType:
    """Import an optional sub-package. The client never uses these, so report() never gets here."""
    if name in ("flops", "integrations"):
        return importlib.import_module(f"perfd.{name}")
    raise AttributeError(f"module 'perfd' has no attribute {name!r}")
