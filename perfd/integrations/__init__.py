"""Callbacks that count a trainer's work. Only the submodules import their trainers.

from perfd.integrations.torch import attach
from perfd.integrations.transformers import PerfdCallback, attach
from perfd.integrations.lightning import PerfdCallback
from perfd.integrations.paddlenlp import PerfdCallback
"""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("lightning", "paddlenlp", "torch", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
