"""Attaches perfd to trainers under `perfd run`. _boot/ calls `prepare` after their import."""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Container, Sequence
from typing import Any

import perfd.client
from perfd.client._default import current_log, script_reports_itself
from perfd.client._session import Session
from perfd.integrations._guards import guarded
from perfd.integrations._own_reports import reporting_method
from perfd.integrations._trainer_events import watch_for_exceptions

_PROCESSES = re.compile(r" \(num_proc=\d+\)$")
# Each module, and the function in _torch/ that takes it.
_FOR_PLAIN_LOOPS = {
    "torch": ("watching", "watch_torch"),
    "torch._dynamo": ("hooks", "prepare"),
    "torch.distributed.checkpoint": ("watching", "watch_saves"),
    "torch.distributed.pipelining.schedules": ("pipelines", "watch"),
    "safetensors.torch": ("watching", "watch_saves"),
    "accelerate.accelerator": ("libraries", "watch_accelerate"),
    "deepspeed.runtime.engine": ("libraries", "watch_deepspeed"),
    "megatron.core.pipeline_parallel.schedules": ("megatron", "watch_schedules"),
    "megatron.core.full_cuda_graph": ("megatron", "watch_graphs"),
    "megatron.core.optimizer.optimizer": ("megatron", "watch_optimizers"),
    "megatron.core.dist_checkpointing.serialization": ("megatron_trainers", "watch_checkpoints"),
    "megatron.core.rerun_state_machine": ("megatron_trainers", "watch_loaders"),
    "megatron.training.checkpointing": ("megatron_trainers", "watch_saves"),
    "megatron.bridge.training.checkpointing": ("megatron_trainers", "watch_saves"),
    "swift.megatron.trainers.base": ("megatron_trainers", "watch_saves"),
    "torchtitan.trainer": ("torchtitan", "watch"),
    "torchtitan.train": ("torchtitan", "watch"),
    "torchtitan.components.metrics": ("torchtitan", "watch"),
}


def prepare(module: Any) -> None:
    package = module.__name__.partition(".")[0]
    if module.__name__ in _FOR_PLAIN_LOOPS:
        prepare_torch([module.__name__])
    elif package == "datasets":
        module.hf_tqdm = _reporting(module.hf_tqdm)
    elif package in ("transformers", "paddlenlp"):
        watch_for_exceptions(module.Trainer)
        _before(module.Trainer, "train", functools.partial(_attach_to_trainer, package))
    else:
        _before(module.Trainer, "fit", _attach_to_lightning)


def prepare_torch(imported: Container[str]) -> None:
    """Get ready for a plain loop in those of its modules that are imported."""
    for name, (helper, function) in _FOR_PLAIN_LOOPS.items():
        if name in imported:
            found = importlib.import_module(f"perfd.integrations._torch.{helper}")
            getattr(found, function)(sys.modules[name])


def _before(kind: type, name: str, attach: Callable[..., None]) -> None:
    method = getattr(kind, name)

    @functools.wraps(method)
    def attaching(*args: Any, **kwargs: Any) -> Any:
        attach(*args, **kwargs)
        watching = sys.modules.get("perfd.integrations._torch.watching")
        resume = watching and guarded(watching.suspend)()
        try:
            return method(*args, **kwargs)
        finally:
            if resume:
                guarded(resume)()

    setattr(kind, name, attaching)


@guarded
def _attach_to_trainer(package: str, trainer: Any, *_: Any, **__: Any) -> None:
    kind = importlib.import_module(f"perfd.integrations.{package}").PerfdCallback
    callbacks = trainer.callback_handler.callbacks
    if _is_wanted(kind, callbacks, trainer):
        callbacks.insert(0, kind())


@guarded
def _attach_to_lightning(trainer: Any, model: Any = None, *_: Any, **__: Any) -> None:
    if any("Megatron" in each.__name__ for each in type(trainer.strategy).__mro__):
        return  # NeMo runs Megatron's schedules, and perfd counts there
    kind = importlib.import_module("perfd.integrations.lightning").PerfdCallback
    if _is_wanted(kind, trainer.callbacks, model):
        trainer.callbacks.insert(0, kind())


def _is_wanted(kind: type, callbacks: Sequence[object], owner: object) -> bool:
    """Return whether to add a callback of this kind. If the trainer gets none, log the reason."""
    if any(isinstance(each, kind) for each in callbacks):
        return False
    if script_reports_itself():
        reason = "the script has called report(), or has set scope or cumulative"
    elif method := next(filter(None, map(reporting_method, (*callbacks, owner))), None):
        reason = f"{method}() calls perfd's report()"
    else:
        return True
    Session.withdraw_provisional()
    current_log().warn(
        "not attached",
        f"perfd is not attached to the trainer, because {reason}. Only the script's own reports "
        "count. If that is what you want, `perfd run --no-attach` removes this warning",
    )
    return False


def _reporting(bar: Any) -> Any:
    """Make the progress bar of `datasets.map` report a stage. It is updated even if hidden."""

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
