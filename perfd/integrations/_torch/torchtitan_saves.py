"""Times torchtitan's saves, and keeps each rank's state in a file inside the checkpoint's folder.

torchtitan reads no such file, so a checkpoint loads without perfd. It removes the file with the
folder when it purges old checkpoints.

torchtitan waits for an asynchronous save's copy to the host inside the step, so that wait is no
pause. Remote storage and torchft get no state.
"""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from perfd._interrupts import reraise_interrupt
from perfd.client._session import End
from perfd.integrations import _states
from perfd.integrations._guards import guarded
from perfd.integrations._torch.frameworks import TORCHTITAN
from perfd.integrations._torch.torchtitan_trainer import TrainerView
from perfd.integrations._tracking import Tracker


class Saves:
    """With a checkpointer that lacks torchtitan's methods, only torch's own saves are pauses."""

    def __init__(self, view: TrainerView, tracker: Tracker) -> None:
        self._view, self._tracker, self._checkpointer = view, tracker, view.checkpointer
        self._is_inside = self._has_resumed = False
        self._end_pause: End | None = None

    def attach(self) -> None:
        self._tracker.patches.wrap(self._checkpointer, "save", self._save)
        self._tracker.patches.wrap(self._checkpointer, "_should_save", self._decide)

    @guarded
    def resume(self) -> None:
        """Load this rank's state. After a load of only the weights, the step is 0."""
        has_resumed, self._has_resumed = self._has_resumed, True
        if has_resumed or not (step := self._view.step):
            return
        folder = self._folder(step)
        if not (folder and folder.is_dir()):
            folder = _local(getattr(self._checkpointer, "initial_load_path", None))
        self._tracker.resume(folder, step)

    def _save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The trainer calls this after every step. It is a pause only once it decides to save."""
        self._is_inside = True
        try:
            result = save(*args, **kwargs)
            if self._end_pause:
                self._keep_state()
            return result
        finally:
            end, self._end_pause, self._is_inside = self._end_pause, None, False
            if end:
                guarded(end)()

    def _decide(self, should_save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        answer = should_save(*args, **kwargs)
        if answer is True and self._is_inside and not self._end_pause and TORCHTITAN.is_counting:
            self._end_pause = guarded(self._tracker.session.begin_pause)("checkpoint")
        return answer

    @guarded
    def _keep_state(self) -> None:
        """Take the state now. Write it once the checkpoint is complete, which may be later."""
        if (folder := self._folder(self._view.step)) is None:
            return
        state = self._tracker.session.state_dict()
        if isinstance(saving := getattr(self._checkpointer, "save_future", None), Future):
            saving.add_done_callback(lambda _: self._write(folder, state))
        else:
            self._write(folder, state)

    @guarded
    def _write(self, folder: Path, state: dict[str, Any]) -> None:
        """It never creates the folder: a writer may still rename its own folder to that name."""
        try:
            if folder.is_dir():
                _states.write(folder, self._tracker.rank, state)
        except OSError as error:
            reraise_interrupt(error)
            self._tracker.session.log.warn(
                "save", f"the run's totals were not saved in the checkpoint: {error}"
            )

    def _folder(self, step: int) -> Path | None:
        """Under torchft, the replicas share one folder and have the same rank numbers."""
        name_of = getattr(self._checkpointer, "_create_checkpoint_id", None)
        has_replicas = getattr(getattr(self._view.trainer, "ft_manager", None), "enabled", False)
        # A checkpointer that is switched off has no folder.
        if name_of is None or has_replicas or not hasattr(self._checkpointer, "folder"):
            return None
        return _local(name_of(step))


def _local(path: object) -> Path | None:
    return Path(path) if isinstance(path, str | Path) and path and "://" not in str(path) else None
