"""Follows the schedules of torch.distributed.pipelining: their stages, and their waits."""

from collections.abc import Callable
from typing import Any

import torch

from perfd.client import _default
from perfd.client._session import Session
from perfd.integrations._torch import brackets, hooks, phases, watching
from perfd.integrations._torch.untraced import untraced

# The usual formula gives the bubble of these schedules. The zero-bubble ones have a smaller one.
_WITH_A_FORMULA = ("ScheduleGPipe", "Schedule1F1B", "ScheduleInterleaved1F1B", "ScheduleLoopedBFS")


def watch(schedules: Any) -> None:
    hooks.wrap(schedules, "_wait_batch_p2p", brackets.in_a_bubble)
    for name in ("PipelineScheduleSingle", "PipelineScheduleMulti"):
        hooks.wrap(getattr(schedules, name, None), "step", _step)
    hooks.wrap(getattr(schedules, "_PipelineSchedule", None), "_initialize_pp_stages", _prepare)


def _prepare(prepare: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In its first step, a schedule runs each stage once to learn its shapes. That is no work."""
    if (loop := watching.active()) is None:
        return prepare(*args, **kwargs)
    loop.probe.is_listening = False
    try:
        return prepare(*args, **kwargs)
    finally:
        loop.probe.is_listening = True


def _step(step: Callable[..., Any], schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
    untraced(_note_schedule, schedule)
    return step(schedule, *args, **kwargs)


def _note_schedule(schedule: Any) -> None:
    stages = getattr(schedule, "_stages", None) or [schedule._stage]
    group = stages[0].group or torch.distributed.group.WORLD
    phases.state.join_pipeline(group)
    session = Session.reporting or _default.session or Session.provisional
    if session is not None and schedule._has_backward:
        has_formula = type(schedule).__name__ in _WITH_A_FORMULA
        session.describe_parallelism(
            pipeline=group.size(),
            stage=group.rank(),
            chunks=len(stages),
            microbatches=schedule._n_microbatches if has_formula else None,
        )
