"""Counts Lightning's Trainer, whether it is imported as `lightning` or as `pytorch_lightning`.

trainer = Trainer(callbacks=[PerfdCallback()])
"""

import importlib
import importlib.util
import math
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from perfd.client._session import End
from perfd.integrations import _states
from perfd.integrations._batch_counts import BatchCounter
from perfd.integrations._counting import WorkOf
from perfd.integrations._guards import guarded
from perfd.integrations._torch import brackets, phases
from perfd.integrations._torch.formula import Setting
from perfd.integrations._torch.inputs import as_batch
from perfd.integrations._torch.models import hardware_of
from perfd.integrations._torch.probe import Probe
from perfd.integrations._tracking import Request, Tracker

__all__ = ["PerfdCallback"]

_AUTOCASTS = {"bf16-mixed": "bf16", "16-mixed": "fp16", "transformer-engine": "fp8"}
# The ends of the profiler's names for these two:
_FETCH, _STEP = "train_dataloader_next", ".training_step"
_KEY = "perfd"


def _callback_classes() -> list[Any]:
    """Each package's Trainer takes only its own."""
    names = ("lightning.pytorch", "pytorch_lightning")
    in_use = [name for name in names if name in sys.modules]
    installed = [name for name in names if importlib.util.find_spec(name.partition(".")[0])]
    return [importlib.import_module(name).Callback for name in in_use or installed or names]


class PerfdCallback(*_callback_classes()):  # type: ignore[misc]
    """Reports a Trainer's work, pauses and waits for data, and sends MFU to its loggers.

    It takes the arguments of `perfd.client.init`, and `work`: a function from a batch to a dict
    of `report`'s arguments. Without `work`, it counts the calls of the module's models.

    The loggers get `mfu`, from 0 to 1, and `tokens_per_second_per_device`. All of `training_step`
    is the phase `forward`. Rank 0's totals are saved in the checkpoint. With several ranks, each
    rank's are also in `.perfd/FILE/` beside it, except on remote storage.
    `help(perfd.integrations)` has the rules for all callbacks.
    """

    def __init__(self, run: str | None = None, *, work: WorkOf | None = None, **options: Any):
        self._request = Request(run, work, options)
        self._tracker: Tracker | None = None
        self._probe: Probe | None = None
        self._batches: BatchCounter | None = None  # for `work`, which gets the loader's batches
        self._open: dict[str, End] = {}
        self._loaded: object = None
        self._last_state: dict[str, Any] = {}  # for a save after fit()
        self._batch: Any = None
        self._step = 0

    def __getstate__(self) -> dict[str, Any]:
        """Strategies that spawn pickle the trainer."""
        return {
            **vars(self),
            "_tracker": None,
            "_probe": None,
            "_batches": None,
            "_batch": None,
            "_open": {},
        }

    @guarded
    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._loaded = checkpoint.get(_KEY)

    @guarded
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        # Not as the callback's own state, which Lightning would miss in a resume without perfd.
        if self._tracker:
            checkpoint[_KEY] = self._tracker.session.state_dict()
        elif self._last_state.get("step") == trainer.global_step:
            checkpoint[_KEY] = self._last_state

    @guarded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._stop(is_finished=False)
        if self is not next(each for each in trainer.callbacks if isinstance(each, PerfdCallback)):
            return  # it was added twice
        tracker = Tracker(self._request, _found(trainer, pl_module))
        if tracker.is_disabled:
            tracker.end(is_finished=False)
            return
        self._tracker, self._step = tracker, trainer.global_step
        brackets.start()
        if self._request.work:
            self._batches = BatchCounter(tracker, self._request.work)
        else:
            self._probe = Probe(pl_module, Setting(tracker.session.options.attention), None)
            self._probe.report_to(tracker)
            self._probe.start()
            self._probe.is_listening = False
        tracker.patches.wrap(trainer.profiler, "start", self._start_action)
        tracker.patches.wrap(trainer.profiler, "stop", self._stop_action)
        tracker.patches.wrap(trainer, "save_checkpoint", partial(_save, tracker, trainer))
        tracker.patches.wrap(trainer.strategy, "remove_checkpoint", partial(_remove, tracker))
        loaded, self._loaded = self._loaded, None
        if trainer.ckpt_path and trainer.global_step:
            tracker.resume(_beside(trainer.ckpt_path), trainer.global_step, loaded)

    @guarded
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        if self._batches:
            self._batches.count(batch)
        if self._probe:
            self._probe.is_listening = True
            self._batch = dict(batch) if type(batch) is dict else batch  # the module may pop keys

    @guarded
    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self._probe:
            batch, self._batch, self._probe.is_listening = self._batch, None, False
            self._probe.close([as_batch(batch, {})], prefers_batches=True)
        is_accumulating = trainer.global_step == self._step and pl_module.automatic_optimization
        counter = self._probe or self._batches
        if self._tracker is None or counter is None or is_accumulating:
            return
        self._step = trainer.global_step
        self._tracker.report(self._step, counter.take())
        if trainer.is_global_zero and trainer._logger_connector.should_update_logs:
            logs = self._tracker.logs()
            # On the axis of Lightning's own metrics.
            step = trainer.fit_loop.epoch_loop._batches_that_stepped
            for logger in trainer.loggers if logs else ():
                logger.log_metrics(logs, step=step)

    @guarded
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._tracker:
            self._begin("eval", partial(self._tracker.session.begin_pause, "eval"))

    @guarded
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._end("eval")

    @guarded
    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._tracker:
            self._last_state = self._tracker.session.state_dict()
        self._stop(is_finished=True)

    @guarded
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        for name in list(self._open):  # the rest stays, for a checkpoint on the way out
            self._end(name)
        if self._probe:
            self._probe.stop()
        if self._tracker:
            self._tracker.session.leave(exception)

    def _stop(self, *, is_finished: bool) -> None:
        for name in list(self._open):
            self._end(name)
        if self._probe:
            self._probe.stop()
        tracker, self._tracker = self._tracker, None
        self._probe = self._batches = self._batch = None
        if tracker is not None:
            tracker.end(is_finished=is_finished)

    def _begin(self, name: str, begin: Callable[[], End]) -> None:
        self._end(name)
        self._open[name] = begin()

    def _end(self, name: str) -> None:
        if end := self._open.pop(name, None):
            end()

    def _start_action(self, start: Callable[[str], None], action_name: str) -> None:
        start(action_name)
        if action_name.endswith(_FETCH) and self._tracker:
            self._begin("data", partial(self._tracker.session.begin_pause, "data"))
        elif action_name.endswith(_STEP):  # it runs inside the optimizer's step, as its closure
            self._begin("forward", partial(phases.begin, "forward"))

    def _stop_action(self, stop: Callable[[str], None], action_name: str) -> None:
        if action_name.endswith(_FETCH):
            self._end("data")
        elif action_name.endswith(_STEP):
            self._end("forward")
        stop(action_name)


def _found(trainer: Any, module: Any) -> dict[str, Any]:
    precision = str(trainer.precision).removesuffix("-float16")
    found = hardware_of(module, trainer.strategy.root_device, _AUTOCASTS.get(precision))
    sampling = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    found["shared_by"] = trainer.world_size // sampling.get("num_replicas", trainer.world_size)
    # With manual optimization, a batch may be any number of steps.
    steps = (
        trainer.estimated_stepping_batches if module.automatic_optimization else trainer.max_steps
    )
    found["total_steps"] = int(steps) if 0 < steps < math.inf else None
    return found


def _beside(checkpoint: Any) -> Path | None:
    """Where the ranks' states are: only rank 0 writes the checkpoint. None if it is remote."""
    if "://" in str(checkpoint):
        return None
    path = Path(os.path.realpath(checkpoint))  # last.ckpt may be a link
    return path.parent / ".perfd" / path.name


def _save(
    tracker: Tracker, trainer: Any, save: Callable[..., Any], filepath: Any, *args: Any, **more: Any
) -> Any:
    @guarded
    def save_state() -> None:
        if trainer.world_size > 1 and (folder := _beside(filepath)):
            tracker.save(folder)

    with tracker.session.pause("checkpoint"):
        result = save(filepath, *args, **more)
        save_state()
    return result


def _remove(tracker: Tracker, remove: Callable[..., Any], filepath: Any) -> Any:
    @guarded
    def remove_state() -> None:
        if not os.path.islink(filepath) and (folder := _beside(filepath)):
            _states.remove(folder, tracker.rank)

    remove_state()
    return remove(filepath)
