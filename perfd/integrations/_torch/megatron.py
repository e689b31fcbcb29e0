"""Counts each trainer that runs megatron-core's schedules: Megatron-LM, Bridge, NeMo, ms-swift.

One call of a schedule is one step. The passes and the pipeline's waits are timed at the functions
that Megatron's own timers are around. Those timers stay as they are: they synchronise the device.

A step ends before its optimizer runs, so the last step's optimizer is in no rate. The phase
`optimizer` includes Megatron's clipping. The run ends as `exited` when its processes end.

A step that is one CUDA graph is all `forward`, and has no bubble. perfd cannot count packed rows in
it.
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
from perfd.integrations._torch.megatron_model import hardware_in_use, language_model_of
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
            return MEGATRON.give_up(f"its {name}() has different arguments than perfd expects")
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
    stays_out = MEGATRON.has_given_up or MEGATRON.is_a_plain_loop or watching.counts_given_work()
    if stays_out or _state.is_in_a_schedule:
        return schedule(*args, **kwargs)
    end, has_returned, was_inside = None, False, hooks.state.is_inside
    try:
        _state.is_in_a_schedule = True
        end = untraced(_begin_evaluation if kwargs.get("forward_only") else _begin_step, kwargs)
        # The passes are timed here, so each module's call can take the short path.
        hooks.state.is_inside = was_inside or hooks.state.listener is None
        result = schedule(*args, **kwargs)
        has_returned = True
        return result
    finally:
        _state.is_in_a_schedule, hooks.state.is_inside = False, was_inside
        if end is not None:
            untraced(end, has_returned)


def _begin_evaluation(_: object) -> Callable[[bool], None]:
    resume = watching.suspend()  # a plain loop may use Megatron only for a teacher
    tracker = MEGATRON.counting
    end_pause: End | None = tracker.session.begin_pause("eval") if tracker else None

    def end(_: bool) -> None:
        resume()
        if end_pause:
            end_pause()

    return end


def _begin_step(arguments: Mapping[str, Any]) -> Callable[[bool], None] | None:
    try:
        work = _prepare(arguments)
    except (AttributeError, KeyError, TypeError, AssertionError) as error:
        reraise_interrupt(error)
        MEGATRON.give_up(f"perfd cannot read its model or its process groups: {error!r}")
        return None
    if work is None or (tracker := MEGATRON.tracker) is None:
        return None
    step = _state.progress.next_step()
    work.begin()

    def end(has_returned: bool) -> None:
        done = work.take()
        if has_returned and MEGATRON.is_counting:
            tracker.report(step, done)

    return end


def _prepare(arguments: Mapping[str, Any]) -> ModelWork | None:
    """Start the run at the first step. Return what counts this model, if perfd counts here."""
    model = arguments["model"]
    chunks = model if isinstance(model, list) else [model]
    layout = layout_of(arguments.get("pg_collection"), chunks[0])
    is_first, _state.has_begun = not _state.has_begun, True
    if is_first and _leave_to_the_plain_loop(chunks[0], layout):
        return None
    watching.suspend()
    if is_first:
        brackets.start()
        _start(chunks[0], layout)
    _describe(layout, len(chunks), arguments["num_microbatches"])
    if (tracker := MEGATRON.counting) is None:
        return None
    if chunks[0] not in _state.models:
        if not is_first:  # a restart inside the process also has a new trainer
            _state.progress.find_trainer()
        _state.models[chunks[0]] = ModelWork(chunks, layout, tracker.session.options.attention)
    return _state.models[chunks[0]]


def _leave_to_the_plain_loop(chunk: Any, layout: Layout) -> bool:
    """The probe can count a model such as BERT, if no pipeline or context parallelism cuts it."""
    is_whole = layout.shared_by == layout.of("tensor") and not layout.problem
    if is_whole and language_model_of(chunk) is None and (loop := watching.begin()):
        loop.shared_by, MEGATRON.is_a_plain_loop = layout.shared_by, True
    return MEGATRON.is_a_plain_loop


def _start(chunk: Any, layout: Layout) -> None:
    (progress := _state.progress).find_trainer()
    found = {"shared_by": layout.shared_by, "total_steps": progress.total_steps}
    if tracker := MEGATRON.start(hardware_in_use(chunk) | found):
        megatron_trainers.resume(tracker, progress)


def _describe(layout: Layout, chunks: int, microbatches: int) -> None:
    """A script that reports by itself also gets its stages."""
    if layout.pipeline_group is not None:
        phases.state.join_pipeline(layout.pipeline_group)
    tracker = MEGATRON.counting
    session = tracker.session if tracker else Session.reporting
    if session is not None and layout.degrees:
        session.describe_parallelism(**layout.degrees, chunks=chunks, microbatches=microbatches)
