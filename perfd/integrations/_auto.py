"""Under `perfd run`: prepares a trainer's module once it is imported. _boot/ sees to that."""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

import perfd.client
from perfd.client._default import script_reports_itself
from perfd.integrations._guards import guarded

_PROCESSES = re.compile(r" \(num_proc=\d+\)$")


def prepare(module: Any) -> None:
    package = module.__name__.partition(".")[0]
    if package == "datasets":
        module.hf_tqdm = _reporting(module.hf_tqdm)
    elif package in ("transformers", "paddlenlp"):
        _before(module.Trainer, "train", functools.partial(_attach_to_trainer, package))
    else:
        _before(module.Trainer, "fit", _attach_to_lightning)


def _before(kind: type, name: str, attach: Callable[..., None]) -> None:
    method = getattr(kind, name)

    @functools.wraps(method)
    def attaching(*args: Any, **kwargs: Any) -> Any:
        attach(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(kind, name, attaching)


@guarded
def _attach_to_trainer(package: str, trainer: Any, *_: Any, **__: Any) -> None:
    kind = importlib.import_module(f"perfd.integrations.{package}").PerfdCallback
    callbacks = trainer.callback_handler.callbacks
    if _is_wanted(kind, callbacks, trainer):
        callbacks.insert(0, kind())


@guarded
def _attach_to_lightning(trainer: Any, model: Any = None, *_: Any, **__: Any) -> None:
    kind = importlib.import_module("perfd.integrations.lightning").PerfdCallback
    if _is_wanted(kind, trainer.callbacks, model):
        trainer.callbacks.insert(0, kind())


def _is_wanted(kind: type, callbacks: Iterable[object], owner: object) -> bool:
    """Return whether to attach: not if the callback is there, or if the script reports itself."""
    if script_reports_itself():
        return False
    return not any(isinstance(each, kind) or _reports(type(each)) for each in (*callbacks, owner))


def _reports(kind: type) -> bool:
    methods = [each for base in kind.__mro__ for each in vars(base).values()]
    return any(_calls_report(method, depth=1) for method in methods)


def _calls_report(function: object, depth: int) -> bool:
    """Whether it names both perfd and `report`, or names a function that does."""
    if not isinstance(function, FunctionType):
        return False
    names = function.__code__.co_names
    used = [function.__globals__.get(name) for name in names]
    if "report" in names and any(_package_of(each) == "perfd" for each in (*names, *used)):
        return True
    return depth > 0 and any(_calls_report(each, depth - 1) for each in used)


def _package_of(thing: object) -> str:
    if isinstance(thing, ModuleType):
        thing = thing.__name__
    name = thing if isinstance(thing, str) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0]


def _reporting(bar: Any) -> Any:
    """The progress bar of `datasets.map`, which is updated even while it is not shown."""

    class Reporting(bar):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._stage = _PROCESSES.sub("", str(kwargs.get("desc") or "")) or "Map"
            self._done, self._total = kwargs.get("initial", 0), kwargs.get("total")
            self._tell(0)

        def update(self, n: Any = 1) -> Any:
            self._tell(n)
            return super().update(n)

        @guarded
        def _tell(self, n: Any) -> None:
            self._done += n
            # A loader's workers may map too, and are no ranks.
            processes = sys.modules.get("multiprocessing")
            if self._total and not (processes and processes.current_process().daemon):
                perfd.client.progress(self._stage, self._done, self._total)

    return Reporting
