"""What the callbacks for transformers' Trainer and for PaddleNLP's, a fork of it, share."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from perfd.integrations._counting import WorkOf
from perfd.integrations._guards import guarded
from perfd.integrations._tracking import Request, StepWork, Tracker

_MOST_FRAMES = 16


class TrainerEvents:
    def __init__(self, run: str | None = None, *, work: WorkOf | None = None, **options: Any):
        self._request = Request(run, work, options)
        self._tracker: Tracker | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Hyperparameter searches pickle the trainer."""
        return {"_request": self._request, "_tracker": None}

    def _start(self, trainer: Any, args: Any, state: Any, kwargs: dict[str, Any]) -> Tracker:
        raise NotImplementedError

    def _take(self) -> StepWork:
        raise NotImplementedError

    def _logs(self, tracker: Tracker) -> dict[str, float]:
        return tracker.logs()

    def _stop(self, *, is_finished: bool) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker is not None:
            tracker.end(is_finished=is_finished)

    @guarded
    def _leave(self, error: BaseException) -> None:
        """End the run, because an exception leaves `train()`. A save may still follow."""
        if self._tracker:
            self._tracker.session.leave(error)

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop(is_finished=False)  # an earlier try may have raised
        trainer, resumed_from = _find_caller(state)
        if trainer is not None:
            handler = trainer.callback_handler
            ours = [each for each in handler.callbacks if isinstance(each, TrainerEvents)]
            if self not in ours[:1]:
                return  # it was added twice
            # Ahead of those that send the logs on. The handler is still walking its old list.
            handler.callbacks = [self, *(each for each in handler.callbacks if each is not self)]
        tracker = self._start(trainer, args, state, kwargs)
        if tracker.is_disabled:
            tracker.end(is_finished=False)
            return
        self._tracker = tracker
        if trainer is not None:
            tracker.patches.wrap(trainer, "evaluate", tracker.pausing("eval"))
            tracker.patches.wrap(trainer, "_save_checkpoint", _saving(tracker, trainer))
        if state.global_step:
            path = resumed_from or getattr(args, "resume_from_checkpoint", None)
            folder = Path(path) if isinstance(path, str | Path) else _folder(trainer, args, state)
            tracker.resume(folder, state.global_step)

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._tracker:
            self._tracker.report(state.global_step, self._take())

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self._tracker and logs and "loss" in logs:
            figures = {k: v for k, v in self._logs(self._tracker).items() if k not in logs}
            logs.update(figures)
            if state.log_history and state.log_history[-1].get("step") == state.global_step:
                state.log_history[-1].update(figures)  # a copy, made before any callback ran

    @guarded
    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop(is_finished=True)


def watch_for_exceptions(trainer_class: Any) -> None:
    """Tell the callbacks when an exception leaves `train()`. The trainer has no event for that."""
    train = trainer_class.train
    if getattr(train, "_perfd_watches", False):
        return

    @functools.wraps(train)
    def watching(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return train(self, *args, **kwargs)
        except BaseException as error:
            for each in getattr(getattr(self, "callback_handler", None), "callbacks", ()):
                if isinstance(each, TrainerEvents):
                    each._leave(error)
            raise

    watching._perfd_watches = True  # type: ignore[attr-defined]
    trainer_class.train = watching


def _find_caller(state: Any) -> tuple[Any, Any]:
    """The trainer, and the checkpoint that it resumes from. No event names either."""
    frame: FrameType | None = sys._getframe()
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if "self" in frame.f_code.co_varnames:
            names = frame.f_locals
            owner = getattr(names.get("self"), "__dict__", {})
            if "callback_handler" in owner and owner.get("state") is state:
                return names["self"], names.get("resume_from_checkpoint")
        frame = frame.f_back
    return None, None


def _folder(trainer: Any, args: Any, state: Any) -> Path:
    trial = getattr(trainer, "_trial", None)
    root = args.output_dir if trial is None else trainer._get_output_dir(trial)
    return Path(root, f"checkpoint-{state.global_step}")


def _saving(tracker: Tracker, trainer: Any) -> Callable[..., Any]:
    @guarded
    def save_state() -> None:
        tracker.save(_folder(trainer, trainer.args, trainer.state))

    def around(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tracker.session.pause("checkpoint"):
            result = save(*args, **kwargs)
            save_state()
        return result

    return around
