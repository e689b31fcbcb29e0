"""Handles exit and fork for all the sessions of a process."""

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Protocol

from perfd._interrupts import is_a_request_to_stop
from perfd.client._environment.launchers import in_worker_process
from perfd.protocol import Status

FLUSH_SECONDS = 1.0


class Flushable(Protocol):
    def end(self, status: Status, deadline: float) -> None: ...
    def note_failure(self, error: BaseException | None) -> None: ...
    def wait_until_sent(self, deadline: float) -> bool: ...
    def reset_after_fork(self) -> None: ...


_sessions: weakref.WeakSet[Flushable] = weakref.WeakSet()
_sending: set[Flushable] = set()  # strong: a client that nobody holds still ends with the process
_earlier_error: object = None
_worker_frame: FrameType | None = None


def is_sending() -> bool:
    """Return whether some session of this process sends snapshots."""
    return bool(_sending)


def reset_on_fork(session: Flushable) -> None:
    _sessions.add(session)


def flush_at_exit(session: Flushable) -> None:
    global _earlier_error, _worker_frame
    if not _sending:
        _earlier_error = getattr(sys, "last_value", None)
        if in_worker_process() and (util := sys.modules.get("multiprocessing.util")):
            util.Finalize(None, _at_exit, exitpriority=0)  # forked workers skip atexit
            _worker_frame = _find_worker_frame()
    _sending.difference_update([each for each in list(_sending) if each.wait_until_sent(0.0)])
    _sending.add(session)


def flush(sessions: Sequence[Flushable], status: Status) -> None:
    """End the sessions, and wait for their last snapshots, for one second in all."""
    deadline = time.monotonic() + FLUSH_SECONDS
    for session in sessions:
        session.end(status, deadline)
    for session in sessions:
        session.wait_until_sent(deadline)
    _sending.difference_update(sessions)  # only now: after an interrupt, the exit tries again


def _find_worker_frame() -> FrameType | None:
    """Find the call in which multiprocessing runs this worker and works out its exit code."""
    # This thread's stack only: sys._current_frames() can deadlock on Python 3.11.
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_bootstrap":
        frame = frame.f_back
    return frame


def status_after(error: BaseException) -> Status:
    """Return the status of a run that this exception has ended, in a process that may live on."""
    is_wanted = type(error).__name__ == "TrialPruned"  # Optuna's way to stop a trial early
    is_error = isinstance(error, Exception) and not is_wanted and not is_a_request_to_stop(error)
    return "failed" if is_error else "exited"


def _exit_error() -> BaseException | None:
    """Return the exception that is ending this process, if Python still has it."""
    # Older Pythons run a worker's finalizers with it still in flight. torch's spawn turns it into
    # sys.exit(1).
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    # The interpreter notes an uncaught exception in sys.last_value, so no hook is needed.
    # At a prompt, that exception has not ended the process.
    last: BaseException | None = getattr(sys, "last_value", None)
    is_uncaught = last is not _earlier_error and not hasattr(sys, "ps1")
    return last if error is None and is_uncaught else error


def _note_failure() -> bool:
    """Tell the sessions of the exception that ends this process. Return whether there is one."""
    error = _exit_error()
    # Newer Pythons swallow a worker's exception before its finalizers run, and leave only this.
    is_swallowed = _worker_frame is not None and _worker_frame.f_locals.get("exitcode") == 1
    if is_swallowed if error is None else status_after(error) == "failed":
        for session in list(_sending):
            session.note_failure(error)
    return is_swallowed or error is not None


def _before_exit() -> None:
    """Send the exception at once. A thread that never ends would keep `_at_exit` from running."""
    with contextlib.suppress(KeyboardInterrupt):
        _note_failure()


def _at_exit() -> None:
    with contextlib.suppress(KeyboardInterrupt):  # the process is on its way out already
        flush(list(_sending), "failed" if _note_failure() else "exited")


def _after_fork() -> None:
    global _worker_frame
    _worker_frame = None
    _sending.clear()
    for session in list(_sessions):
        session.reset_after_fork()


# Registered on import, so that it runs after the trainer's own exit handlers.
atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
with contextlib.suppress(AttributeError, RuntimeError):  # it is private, and refuses at the exit
    threading._register_atexit(_before_exit)  # type: ignore[attr-defined]
