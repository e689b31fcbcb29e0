"""Tells the run that reports now which phase the training thread is in."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from perfd.client._default import options_with
from perfd.client._session import End, Session

_graph_task: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", lambda: -1)


class _State:
    is_on = False
    without_gradients: str | None = None  # the phase of a model's call under no_grad, if any
    has_ddp = False
    other_stages: frozenset[int] = frozenset()  # the other ranks of this rank's pipeline
    _pipeline: str | None = None

    def __init__(self) -> None:
        self._spanning: dict[str, bool] = {}  # by the name of a process group

    def join_pipeline(self, group: Any) -> None:
        if group.group_name != self._pipeline:
            ranks = frozenset(torch.distributed.get_process_group_ranks(group))
            self.other_stages = ranks - {torch.distributed.get_rank()}
            self._pipeline, self._spanning = group.group_name, {}

    def spans_stages(self, group: Any) -> bool:
        """Return whether a process group holds another stage of this rank's pipeline."""
        if (spans := self._spanning.get(name := group.group_name)) is None:
            ranks = torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, ())
            spans = self._spanning[name] = not self.other_stages.isdisjoint(ranks)
        return spans


state = _State()


def is_wanted() -> bool:
    options = options_with({})
    return options.phases and not options.disabled


def enter(name: str) -> End | None:
    """Begin a phase, unless nobody waits for this thread. Return the function that ends it."""
    session = Session.reporting
    if session is None or not state.is_on or not _step_waits_for_this_thread(session):
        return None
    clock = session.recorder.phases
    if not clock.times_collections:
        clock.time_collections()
    phase = clock.enter(name)
    return None if phase is None else partial(clock.leave, phase)


def _step_waits_for_this_thread(session: Session) -> bool:
    """On an accelerator, a backward pass runs on a thread of autograd's."""
    recorder = session.recorder
    if recorder.device_clock.is_on_its_thread:
        return True
    return recorder.phases.open.outer is not None and _graph_task() != -1


def begin(name: str) -> End:
    return enter(name) or (lambda: None)


def begin_waiting(stream: object = None) -> End | None:
    """Begin a wait of this stream, or else of the current one, if that holds the step up."""
    return enter("communication") if times_a_wait_on(stream) else None


def times_a_wait_on(stream: object = None) -> bool:
    """A wait of another stream than the step's runs beside the compute, and costs nothing."""
    session = Session.reporting
    if session is None or not session.recorder.phases.times_a_wait:
        return False
    if not _step_waits_for_this_thread(session):  # any other must not call CUDA
        return False
    clock = session.recorder.device_clock
    return stream is None if clock.stream is None else clock.is_its_stream(stream)
