"""Counts each trainer that runs megatron-core's schedules: Megatron-LM, Bridge, NeMo, ms-swift.

One call of a schedule is one step. The passes and the pipeline's waits are timed at the functions
that Megatron's own timers are around. Those timers stay as they are: they synchronise the device.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from perfd._interrupts import reraise_interrupt
from perfd.client._session import End, Session
from perfd.integrations._torch import brackets, hooks, megatron_trainers, phases, watching
from perfd.integrations._torch.frameworks import MEGATRON
from perfd.integrations._torch.megatron_model import hardware_in_use
from perfd.integrations._torch.megatron_work import Layout, ModelWork, layout_of
from perfd.integrations._torch.untraced import untraced

_SCHEDULES = (
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_with_interleaving",
    "forward_backward_pipelining_without_interleaving",
)
_ARGUMENTS = {"model", "num_microbatches", "forward_only"}
_OPTIMIZERS = ("MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer")


class _State:
    has_begun = is_in_a_schedule = False

    def __init__(self) -> None:
        self.progress = megatron_trainers.Progress()
        self.models: weakref.WeakKeyDictionary[Any, ModelWork] = weakref.WeakKeyDictionary()


_state = _State()


def watch_schedules(schedules: Any) -> None:
    def beside(name: str) -> Any:
        return sys.modules.get(f"{MEGATRON.package}.{name}")

    communicator = getattr(beside("p2p_communication"), "P2PCommunicator", None)
    points: list[tuple[Any, str, hooks.Around]] = [
        *((schedules, name, _run_schedule) for name in _SCHEDULES),
        (schedules, "forward_step", brackets.in_the_forward_pass),
        (schedules, "backward_step", brackets.in_the_backward_pass),
        (communicator, "_communicate", brackets.in_a_bubble),
    ]
    for owner, name, _ in points:
        if not callable(function := getattr(owner, name, None)):
            return MEGATRON.give_up(f"it has no {name}() where perfd expects one")
        if name in _SCHEDULES and not inspect.signature(function).parameters.keys() >= _ARGUMENTS:
            return MEGATRON.give_up(f"its {name}() has other arguments")
    for point in points:
        hooks.wrap(*point)
    # With expert parallelism, this runs a forward and a backward pass at the same time.
    combined = beside("combined_1f1b")
    hooks.wrap(combined, "combined_forward_backward_step", brackets.in_the_forward_pass)


def watch_graphs(module: Any) -> None:
    hooks.wrap(getattr(module, "FullCudaGraphWrapper", None), "__call__", _run_graph)


def watch_optimizers(module: Any) -> None:
    for name in _OPTIMIZERS:
        hooks.wrap(getattr(module, name, None), "step", brackets.optimizing)


def _run_graph(replay: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """After its first steps, this replays the whole schedule as one CUDA graph."""
    return _run_schedule(brackets.in_the_forward_pass, replay, *args, **kwargs)


def _run_schedule(schedule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _state.is_in_a_schedule or MEGATRON.has_given_up or watching.counts_given_work():
        return schedule(*args, **kwargs)
    end, has_returned = None, False
    try:
        _state.is_in_a_schedule = True
        end = untraced(_begin_evaluation if kwargs.get("forward_only") else _begin_step, kwargs)
        result = schedule(*args, **kwargs)
        has_returned = True
        return result
    finally:
        _state.is_in_a_schedule = False
        if end is not None:
            untraced(end, has_returned)


def _begin_evaluation(_: object) -> Callable[[bool], None]:
    resume = watching.suspend()  # a plain loop may use Megatron only for a teacher
    tracker = MEGATRON.tracker if MEGATRON.is_counting else None
    end_pause: End | None = tracker.session.begin_pause("eval") if tracker else None

    def end(_: bool) -> None:
        resume()
        if end_pause:
            end_pause()

    return end


def _begin_step(arguments: Mapping[str, Any]) -> Callable[[bool], None] | None:
    is_first, _state.has_begun = not _state.has_begun, True
    watching.suspend()
    try:
        model = arguments["model"]
        chunks = model if isinstance(model, list) else [model]
        layout = layout_of(arguments.get("pg_collection"), chunks[0])
        if is_first:
            brackets.start()
            _start(chunks[0], layout)
        _describe(layout, len(chunks), arguments["num_microbatches"])
        if (tracker := MEGATRON.tracker) is None or not MEGATRON.is_counting:
            return None
        if (work := _state.models.get(chunks[0])) is None:
            work = _state.models[chunks[0]] = ModelWork(chunks, layout, tracker)
        step = _state.progress.next_step()
    except (AttributeError, KeyError, TypeError, AssertionError) as error:
        reraise_interrupt(error)
        MEGATRON.give_up(f"perfd cannot read its model or its process groups: {error!r}")
        return None
    work.begin()

    def end(has_returned: bool) -> None:
        done = work.take()
        if has_returned and MEGATRON.is_counting:
            tracker.report(step, done)

    return end


def _start(chunk: Any, layout: Layout) -> None:
    _state.progress = progress = megatron_trainers.find_progress()
    found = {"shared_by": layout.shared_by, "total_steps": progress.total_steps}
    if tracker := MEGATRON.start(hardware_in_use(chunk) | found):
        megatron_trainers.resume(tracker, progress)


def _describe(layout: Layout, chunks: int, microbatches: int) -> None:
    """A script that reports by itself also gets its stages."""
    if layout.pipeline_group is not None:
        phases.state.join_pipeline(layout.pipeline_group)
    tracker = MEGATRON.tracker if MEGATRON.is_counting else None
    session = tracker.session if tracker else Session.reporting
    if session is not None and layout.degrees:
        session.describe_parallelism(**layout.degrees, chunks=chunks, microbatches=microbatches)
