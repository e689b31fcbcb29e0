"""Tells the run that reports now which phase the training thread is in."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from perfd.client._default import options_with
from perfd.client._session import End, Phase, PhaseClock, Session

Entered = tuple[PhaseClock, Phase]

_graph_task: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", lambda: -1)


class _State:
    is_on = False
    without_gradients: str | None = None  # the phase of a model's call under no_grad, if any
    has_ddp = False


state = _State()


def is_wanted() -> bool:
    options = options_with({})
    return options.phases and not options.disabled


def enter(name: str) -> Entered | None:
    """Begin a phase, unless nobody waits for this thread. Return what `leave` takes."""
    session = Session.reporting
    if session is None or not state.is_on:
        return None
    recorder = session.recorder
    # On an accelerator, a backward pass runs on a thread of autograd's.
    if recorder.device_clock.thread != threading.get_ident() and not _is_autograds(recorder.phases):
        return None
    clock = recorder.phases
    if not clock.times_collections:
        clock.time_collections()
    phase = clock.enter(name)
    return None if phase is None else (clock, phase)


def leave(entered: Entered) -> None:
    entered[0].leave(entered[1])


def begin(name: str) -> End:
    entered = enter(name)
    return lambda: leave(entered) if entered else None


def _is_autograds(clock: PhaseClock) -> bool:
    return clock.open.outer is not None and _graph_task() != -1


def times_a_wait_on(stream: Any = None) -> bool:
    """Return whether to time a wait of this stream, or else of the current one.

    Only the stream that the step's own work is queued on keeps the step waiting.
    """
    session = Session.reporting
    if session is None or not session.recorder.phases.times_a_wait:
        return False
    return session.recorder.device_clock.is_its_stream(stream)
