"""The probe. It sees each call of a model and each backward pass, and counts the micro-batches.

A call counts once a backward pass follows that can reach it.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from perfd.integrations._counting import WorkOf, given_work
from perfd.integrations._torch import brackets, hooks
from perfd.integrations._torch.formula import Setting
from perfd.integrations._torch.graphs import Graph
from perfd.integrations._torch.inputs import InputReader, add_shapes, as_batch
from perfd.integrations._torch.measuring import next_node_number
from perfd.integrations._torch.meter import Meter, Shape, Stop
from perfd.integrations._torch.models import why_no_peak_fits
from perfd.integrations._torch.operators import Tally
from perfd.integrations._torch.parallel import world_size
from perfd.integrations._torch.passes import Call, Reach, training_calls
from perfd.integrations._torch.subjects import GraphSubject, Subject, Subjects
from perfd.integrations._torch.totals import StepTotals
from perfd.integrations._tracking import StepWork, Tracker

_SWEEP_EVERY, _MOST_WAITING = 64, 8192  # calls before one backward pass
_MOST_EXTRA_RATIO = 0.05  # of a formula's model, for other modules that train with it
_UNKNOWN = object()
_NOT_REACHED = "some calls of the model get no backward pass. Put them under torch.no_grad()"
_is_transformed = torch._C._are_functorch_transforms_active


def _nothing(*_: Any) -> None:
    """Ends a call that is no work. The calls inside it are none either."""


class Events:
    """What a loop may want to know at once."""

    def on_call(self, subject: Subject, args: Any) -> None: ...
    def on_evaluation(self) -> None: ...
    def on_backward(self, tensors: Any) -> None: ...
    def after_backward(self) -> None: ...


class Probe:
    """Counts from `start` to `stop`. `root` is the model, if the trainer names it."""

    is_listening = True  # a trainer turns this off between its steps
    has_backward = False  # since the last `take`

    def __init__(
        self, root: Any, setting: Setting, work: WorkOf | None, events: Events | None = None
    ) -> None:
        self.meter = Meter()
        self.totals = totals = StepTotals(work)
        self.thread = threading.get_ident()
        self._work, self._setting, self._events = work, setting, events or Events()
        self.subjects = Subjects(root, setting, totals.refuse, totals.complain, work is None)
        self._has_root, self._tokens = root is not None, None
        if root is not None:
            totals.is_counting = work is None and self.subjects.formula is None
            self._tokens = InputReader(root, setting.pad_id, totals.complain).counter
        self._calls: list[Call] = []
        self._reach = Reach()
        self._begun = False  # whether the meter knows of the present micro-batch
        self._last_node = next_node_number()
        self._outer: hooks.Listener | None = None

    def start(self) -> None:
        """Take the place of any other probe: only the outermost trainer counts."""
        if hooks.state.listener is not self:
            self._outer, hooks.state.listener = hooks.state.listener, self
        hooks.watch_backward_passes()
        hooks.watch_modules()
        brackets.start()

    def stop(self) -> None:
        if hooks.state.listener is self:
            hooks.state.listener, self._outer = self._outer, None
        self._calls, self._reach.waiting = [], []
        self.totals.discard()

    def report_to(self, tracker: Tracker) -> None:
        options = tracker.session.options
        self.totals.shared_by, self.meter.ranks = options.shared_by, world_size()
        self.totals.knows_its_peak = bool(
            options.precision or options.peak_tflops not in (None, "measure")
        )

    @property
    def is_on_its_thread(self) -> bool:
        return threading.get_ident() == self.thread

    @property
    def is_in_a_step(self) -> bool:
        return self.has_backward or bool(self._calls)

    def begin_call(self, module: Any, args: Any, kwargs: Any) -> Stop | None:
        if threading.get_ident() != self.thread:
            return None
        if not self.is_listening:
            return _nothing
        subject: Any = self.subjects.known.get(id(module), _UNKNOWN)
        if not torch.is_grad_enabled():  # generation, a teacher, or evaluation
            if subject not in (None, _UNKNOWN) and subject.switches_modes and not module.training:
                self._events.on_evaluation()
            return _nothing
        if hooks.is_recording():
            return _nothing
        if subject is _UNKNOWN:
            subject = self.subjects.add(module, args)
        if subject is None or (subject.may_redirect and "forward" in vars(module)):
            return None
        self._events.on_call(subject, args)
        if _is_transformed() and self._work is None:  # the call does not show its true sizes
            reason = f"{subject.name} runs inside vmap, or another transform of torch.func"
            self.totals.withhold(["tokens", "flops", "samples"], reason)
        call = Call(subject, module.training)
        if self._work is not None:
            if subject.is_main and not self._setting.is_cut:
                batch = as_batch(args[0], kwargs) if args else kwargs
                call.parts.append(given_work(self._work, batch, self.totals.complain))
        elif not self.totals.is_counting:
            self._begin_with_the_formula(call, args, kwargs)
        if self.totals.is_counting:
            self._describe(call, args, kwargs)
        first = next_node_number()
        end = functools.partial(self._end_call, call, first, self.meter.extra_nodes)
        if call.tally is None:
            return functools.partial(end, None)
        return functools.partial(end, self.meter.start_call(call.tally))

    def _begin_with_the_formula(self, call: Call, args: Any, kwargs: Any) -> None:
        subject, model = call.subject, self.subjects.formula
        if formula := subject.formula:
            if subject.role:
                formula.on_part(subject.role, args, kwargs, call.parts)
            else:
                formula.begin(subject.entrance, subject.may_look_inside, args, kwargs, call.parts)
        elif model is None:  # a model with a formula may still follow a frozen one
            self.totals.is_counting = subject.trains
        elif subject.trains and self._is_beside_the_formula(subject):
            self.totals.refuse(f"{subject.name} trains in addition to the model")

    def _is_beside_the_formula(self, subject: Subject) -> bool:
        if self._has_root and isinstance(subject, GraphSubject):
            return False  # it hides the model's call, and the loader's batch stands in
        formula = self.subjects.formula
        return formula is None or subject.size > _MOST_EXTRA_RATIO * formula.size

    def _describe(self, call: Call, args: Any, kwargs: Any) -> None:
        subject = call.subject
        kinds, sizes = [subject.number, call.in_training_mode], list[int]()
        add_shapes((*args, *kwargs.values()), kinds, sizes)
        call.shape = Shape(tuple(kinds), tuple(sizes))
        call.rows = subject.inputs.samples(args, kwargs)
        if not self._setting.is_cut:
            call.tokens = subject.inputs.tokens(args, kwargs)
        if not self._begun:
            self._begun = True
            self.meter.begin(call.shape)
        if self.meter.is_measuring:
            call.tally = Tally()
            if subject.is_threaded:
                call.tally.problem = "DataParallel runs the model on threads that perfd cannot see"

    def _end_call(
        self,
        call: Call,
        first: int,
        extra: int,
        stop: Stop | None,
        output: Any,
        has_returned: bool,
    ) -> None:
        if stop:
            stop()
        call.nodes = range(first, next_node_number())
        call.span = len(call.nodes) - (self.meter.extra_nodes - extra)
        subject = call.subject
        # A frozen model makes no nodes. Neither does LoRA's base model, as a reference.
        is_a_pass = has_returned and bool(call.span or subject.is_threaded) and call.follow(output)
        if subject.formula and not subject.role:
            if is_a_pass and not self.totals.is_counting:
                subject.formula.notice_changes(call.span)
            subject.formula.end(output, is_training=is_a_pass and not self.totals.is_counting)
        elif subject.formula and subject.role == "backbone" and not is_a_pass:
            subject.formula.end(None, is_training=False)
        self.meter.history.calls.append(call.nodes)
        if is_a_pass:
            self._calls.append(call)
            if len(self._calls) % _SWEEP_EVERY == 0:  # a long evaluation without no_grad
                self._calls = [each for each in self._calls if each.is_alive][-_MOST_WAITING:]
        elif not self._calls:
            self._begun = self.meter.is_measuring = False

    def begin_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> Stop | None:
        if not (self.is_on_its_thread or self.has_backward or self.meter.step):
            self.thread = threading.get_ident()  # another one has made the optimizer
        if not (self.is_listening and self.is_on_its_thread) or hooks.is_recording():
            return None
        tensors = tensors if isinstance(tensors, tuple | list) else (tensors,)
        self._events.on_backward(tensors)
        if self.subjects.formula:
            self.subjects.formula.flush()
        seen, self._calls = self._calls, []
        calls = training_calls(seen)
        self._add(self._reach.take(calls, tensors))
        if not self.totals.is_counting:
            return functools.partial(self._end_backward, None)

        meter = self.meter
        if not calls:
            meter.begin(None)
        # The arguments of torch's engine: gradients, keep_graph, create_graph and inputs.
        makes_a_graph = bool(args[2] if len(args) > 2 else kwargs.get("create_graph"))
        how = makes_a_graph, len(args[3] or ()) if len(args) > 3 else 0
        latest = seen[-1].nodes.stop if seen else self._last_node
        nodes = sum(call.span for call in calls) + next_node_number() - latest
        tally = stop = None
        if meter.is_measuring and all(call.tally for call in calls):
            tally = Tally()
            stop = meter.start_backward(tensors, tally)

        def count() -> None:
            if stop and tally:
                stop()
                for call in seen:
                    if not call.is_alive and call.nodes in meter.history.reached:
                        call.subject.is_always_used = True  # hooks take its inner results
                        tally.add(call.tally or Tally())
                for call in calls:
                    tally.add(call.tally or Tally())
            meter.history.has_second_order = makes_a_graph
            shapes = [call.shape for call in calls if call.shape]
            is_whole = len(shapes) == len(calls)
            self.totals.open.add_flops(meter.end(shapes, how, nodes, tally) if is_whole else None)

        return functools.partial(self._end_backward, count)

    def _end_backward(self, count: Callable[[], None] | None, has_returned: bool) -> None:
        self._begun, self.has_backward = False, True
        if count is None:
            self.totals.open.add_flops(None)
        else:
            count()
        self._last_node = next_node_number()
        if has_returned:
            self._events.after_backward()

    def begin_inner_backward(self, tensors: Any, *_: Any, **__: Any) -> Stop | None:
        if not self.meter.is_measuring:
            return None
        return self.meter.start_inner_backward(
            tensors if isinstance(tensors, tuple | list) else (tensors,)
        )

    def begin_inner_graph(self, graph: Graph, args: Any) -> Stop | None:
        return self.meter.start_graph(graph, args)

    def _add(self, calls: list[Call]) -> None:
        """Add the tokens of calls that train, and their FLOPs if those are a formula's."""
        for call in calls:
            subject = call.subject
            self.totals.open.has_calls = True
            self.totals.open.add_parts(call.parts)
            subject.switches_modes = call.in_training_mode
            if not subject.has_trained:
                subject.has_trained = True
                self._on_first_training(subject)
        if self.totals.is_counting:
            self.totals.open.add_inputs([(call.subject, call.rows, call.tokens) for call in calls])

    def _on_first_training(self, subject: Subject) -> None:
        if self._work is not None:
            return
        if isinstance(module := subject.module(), torch.nn.Module):
            self.totals.no_peak = self.totals.no_peak or why_no_peak_fits(module)
        if not (subject.formula or self.totals.is_counting) and self._is_beside_the_formula(
            subject
        ):
            self.totals.refuse(f"gradients go through {subject.name}, which has no formula")

    def close(self, batches: Sequence[Any] = (), *, prefers_batches: bool = False) -> None:
        """End some micro-batches. `batches` are their loader's, for calls that do not show theirs.

        With `prefers_batches`, those also give the tokens of a model without a formula.
        """
        formula, done = self.subjects.formula, self.totals.open
        if self._calls and not done.micro_batches:  # the trainer has a backward pass of its own
            if formula:
                formula.flush()
            self._add(training_calls(self._calls))
            done.add_flops(None)
            self._calls, self._begun, self.meter.is_measuring = [], False, False
            self.meter.problem = "perfd saw no backward pass"
        if self._reach.waiting and self.totals.is_counting:  # the count includes these calls
            self.totals.withhold(["flops"], _NOT_REACHED)
        self._reach.waiting = []
        self.totals.close(batches, formula, self._tokens, prefers_batches)

    def take(self, withheld: Sequence[str] = ()) -> StepWork:
        """Return the work that was closed since the last call of this, without these counts."""
        self.has_backward = False
        self.meter.step += 1
        return self.totals.take(withheld, self.meter.problem)
