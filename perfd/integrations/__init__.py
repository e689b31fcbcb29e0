"""Callbacks that count a trainer's work. Only the submodules import their trainers.

from perfd.integrations.torch import attach
from perfd.integrations.transformers import PerfdCallback, attach
from perfd.integrations.lightning import PerfdCallback
from perfd.integrations.paddlenlp import PerfdCallback

Every PerfdCallback follows these rules:
- An option comes from the first of these that sets it: the callback, an earlier `init()`, a
  variable, the trainer. The trainer gives `precision`, `shared_by`, `devices` and `total_steps`.
  Only the callback can set `scope` and `cumulative`, and only together with `work`.
- Each training is one run, which is `finished` when the training ends. An error ends it as
  `failed`, unless the script recovers. Ctrl-C, a signal handler's exception and a pruned Optuna
  trial end it as `exited`.
- `pause()`, `phase()`, `progress()` and `stats()` still work. `report()` is ignored, with a
  warning, until the next `init()`.
- Evaluations and saves are pauses.
- The figures in the trainer's logs are live rates, up to PERFD_INTERVAL old. They are missing
  during warm-up, and while no daemon answers.
"""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("lightning", "paddlenlp", "torch", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
