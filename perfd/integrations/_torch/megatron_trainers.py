"""Reads what megatron-core does not know from the trainer above it: the step, and the saves."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from types import FrameType
from typing import Any

from perfd._interrupts import suppress
from perfd.integrations import _states
from perfd.integrations._torch import hooks, watching
from perfd.integrations._torch.frameworks import MEGATRON
from perfd.integrations._torch.untraced import untraced
from perfd.integrations._tracking import Tracker, read_state
from perfd.protocol import MAX_INTEGER

_LIGHTNING = ("self.trainer.global_step", "self.trainer.max_steps")
# A package among the callers, its variable for the completed steps, and that for all steps.
# The first that is found counts: Megatron-LM 0.21 still has curr_iteration, and leaves it at 0.
_COUNTERS = (
    ("megatron.training.", "train_state.iteration", "cfg.train.train_iters"),
    ("megatron.training.", "args.curr_iteration", "args.train_iters"),
    ("megatron.bridge.", "global_state.train_state.step", "global_state.cfg.train.train_iters"),
    ("swift.megatron.", "self.state.iteration", "self.args.train_iters"),
    ("lightning.pytorch.", *_LIGHTNING),
    ("pytorch_lightning.", *_LIGHTNING),
)


class Progress:
    """Numbers the steps. Without a trainer's counter, it counts them itself."""

    total_steps: int | None = None
    _read: Callable[[], int | None] | None = None
    steps = 0

    @property
    def completed(self) -> int | None:
        """The trainer's own count of the completed steps, if there is one."""
        return self._read() if self._read else None

    def next_step(self) -> int:
        completed = self.completed
        self.steps = (self.steps if completed is None else completed) + 1
        return self.steps

    def find_trainer(self) -> None:
        for package, done, total in _COUNTERS:
            for variables in _variables_of_callers(package):
                if read := _reader(variables, done):
                    read_total = _reader(variables, total)
                    steps = (read_total and read_total()) or 0
                    self._read, self.total_steps = read, steps if 0 < steps < MAX_INTEGER else None
                    return


class _Loaded:
    """The latest checkpoint that was loaded."""

    folder: Path | None = None
    has_optimizer = False


def _variables_of_callers(package: str) -> Iterator[dict[str, Any]]:
    """Yield those of the outermost caller first, since its variables last the longest."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(package):
            frames.append(frame)
        frame = frame.f_back
    return (each.f_locals for each in reversed(frames))


def _reader(variables: dict[str, Any], path: str) -> Callable[[], int | None] | None:
    """The variable may be a trainer that holds its model, so it must not be kept alive."""
    name, _, attributes = path.partition(".")
    get = attrgetter(attributes)
    with suppress(AttributeError, TypeError, RuntimeError):  # Lightning's, without a trainer
        if type(get(variables.get(name))) is int:
            owner = weakref.ref(variables[name])
            return lambda: None if (alive := owner()) is None else int(get(alive))
    return None


def resume(tracker: Tracker, progress: Progress) -> None:
    """Load perfd's state, unless the checkpoint only gave the weights for a new run.

    A user's own loop has no step number. It resumes if the load included an optimizer's state.
    """
    if (step := progress.completed) is not None:
        if step:
            tracker.resume(_Loaded.folder, step)
    elif _Loaded.has_optimizer:
        tracker.load(loaded := read_state(_Loaded.folder, tracker.rank, None))
        if isinstance(loaded.state, dict) and isinstance(saved := loaded.state.get("step"), int):
            progress.steps = saved


def watch_checkpoints(serialization: Any) -> None:
    hooks.wrap(serialization, "save", _save)
    hooks.wrap(serialization, "load", _load)


def watch_saves(module: Any) -> None:
    """A trainer's save does more than write the checkpoint. ms-swift's is a method."""
    hooks.wrap(getattr(module, "BaseMegatronTrainer", module), "save_checkpoint", watching.saving)


def watch_loaders(module: Any) -> None:
    """Megatron-LM and Bridge put this class around a loader of any kind."""
    hooks.wrap(getattr(module, "RerunDataIterator", None), "__next__", watching.waiting_for_data)


def _save(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    untraced(_discard_state, args, kwargs)
    result = watching.saving(save, *args, **kwargs)
    untraced(_save_state, args, kwargs)
    return result


def _discard_state(args: Any, kwargs: Any) -> None:
    """If Megatron overwrites a checkpoint, its list of checksums must not get the old state's."""
    if (tracker := MEGATRON.counting) and (folder := _folder_in(args, kwargs)):
        _states.discard(folder, tracker.rank)


def _save_state(args: Any, kwargs: Any) -> None:
    """The folder must be empty until Megatron has saved. A URL is no folder."""
    if (tracker := MEGATRON.counting) and (folder := _folder_in(args, kwargs)):
        tracker.save(folder)


def _load(load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    untraced(_note_load, args, kwargs)
    return load(*args, **kwargs)


def _note_load(args: Any, kwargs: Any) -> None:
    wanted = args[0] if args else kwargs.get("sharded_state_dict")
    _Loaded.folder = _folder_in(args, kwargs)
    _Loaded.has_optimizer = isinstance(wanted, dict) and any("optim" in str(k) for k in wanted)


def _folder_in(args: Any, kwargs: Any) -> Path | None:
    given = args[1] if len(args) > 1 else kwargs.get("checkpoint_dir")
    return Path(str(given)) if os.path.isdir(str(given)) else None
