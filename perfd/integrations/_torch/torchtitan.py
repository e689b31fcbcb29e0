"""Counts torchtitan 0.2 to 0.4 under `perfd run`.

It wraps `Trainer.train`. For the time of that call, it also wraps some methods of the one trainer.

One call of `train_step` is one step. The run is `finished` when `train` returns. The 2 s that
torchtitan sleeps at its end count as `other`.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from perfd._interrupts import reraise_interrupt
from perfd.client._default import script_reports_itself
from perfd.integrations._guards import guarded
from perfd.integrations._staging import total
from perfd.integrations._torch import brackets, hooks, watching
from perfd.integrations._torch.frameworks import TORCHTITAN
from perfd.integrations._torch.torchtitan_saves import Saves
from perfd.integrations._torch.torchtitan_trainer import MovedError, TrainerView
from perfd.integrations._torch.torchtitan_work import WorkCounter, hardware_in_use
from perfd.integrations._tracking import StepWork, Tracker


def watch(module: Any) -> None:
    """If the trainer has moved, the plain loop gives the warning at the model's first call."""
    if module.__name__.endswith(".metrics"):
        hooks.wrap(getattr(module, "MetricsProcessor", None), "__init__", _create_metrics)
    else:
        hooks.wrap(getattr(module, "Trainer", None), "train", _train)


def _create_metrics(create: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    create(*args, **kwargs)
    _watch_the_main_module()


@guarded
def _watch_the_main_module() -> None:
    """torchtitan 0.2 defines its trainer in the main module, which no import hook sees."""
    main = sys.modules.get("__main__")
    if Path(getattr(main, "__file__", None) or "").parts[-2:] == ("torchtitan", "train.py"):
        watch(main)


def _train(train: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    resume = guarded(watching.suspend)()
    _start(trainer)
    try:
        result = train(trainer, *args, **kwargs)
    except BaseException as error:
        _leave(error)
        raise
    else:
        guarded(TORCHTITAN.end)(is_finished=TORCHTITAN.is_counting)
        return result
    finally:
        if resume:
            guarded(resume)()


@guarded
def _start(trainer: Any) -> None:
    brackets.start()  # a script that reports by itself gets the phases too
    try:
        view = TrainerView(trainer)
        found = {"shared_by": view.shared_by, "total_steps": view.total_steps}
        if tracker := TORCHTITAN.start(found | hardware_in_use(view)):
            _Training(view, tracker).attach()
    except (MovedError, AttributeError, LookupError, TypeError) as error:
        reraise_interrupt(error)
        if not script_reports_itself():
            is_explained = isinstance(error, MovedError)
            TORCHTITAN.give_up(str(error) if is_explained else f"reading it raised {error!r}")


@guarded
def _leave(error: BaseException) -> None:
    if tracker := TORCHTITAN.counting:
        tracker.session.leave(error)
    TORCHTITAN.end(is_finished=False)


class _Training:
    """Reports the steps and the pauses of one call of `train`."""

    def __init__(self, view: TrainerView, tracker: Tracker) -> None:
        self._view, self._tracker = view, tracker
        self._counter, self._saves = WorkCounter(view, tracker), Saves(view, tracker)
        self._parts: list[Any] = []

    def attach(self) -> None:
        view, patches = self._view, self._tracker.patches
        self._tracker.session.describe_parallelism(**view.parallelism)
        patches.wrap(view.trainer, view.generator_name, self._generate)
        patches.wrap(view.trainer, "train_step", self._step)
        validator = getattr(view.trainer, "validator", None)
        patches.wrap(validator, "validate", self._tracker.pausing("eval"))
        self._saves.attach()

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The trainer makes its generator once, after it has loaded the checkpoint."""
        self._saves.resume()
        timed = [self._tracker.session.timed(loader) for loader in args[:1]]
        return generate(*timed, *args[1:], **kwargs)

    def _step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not TORCHTITAN.is_counting:
            return step(*args, **kwargs)
        self._parts = []
        guarded(self._counter.notice_freezing)()
        if args and isinstance(args[0], Iterator):
            args = (map(self._see, args[0]), *args[1:])
        result = step(*args, **kwargs)
        self._report()
        return result

    def _see(self, batch: Any) -> Any:
        """Count a batch at once: the trainer then moves it to the device, and may cut it up."""
        self._parts.append(guarded(self._counter.count)(batch) or {})
        return batch

    @guarded
    def _report(self) -> None:
        if not TORCHTITAN.is_counting:  # the script has reported this step by itself
            return
        if not self._parts:
            TORCHTITAN.give_up("its train_step() takes no batch from its first argument")
            return
        self._tracker.report(self._view.step, StepWork(total(self._parts), "formula"))
