"""Counts a training loop that has no trainer. Its optimizers show where a step ends.

Several optimizers in a row, such as Muon and AdamW, end one step. A step that GradScaler skips
counts too, because its work was done. The numbers go on from the step in an optimizer's loaded
state, if that is on the CPU. Otherwise they start at 1.

A call under `no_grad`, after a switch from `train()` to `eval()`, begins an `eval` pause. The pause
lasts until training goes on. It does not begin inside a named phase of this step.
"""

import atexit
import os
import threading
from typing import Any

import torch

from perfd.client import _default
from perfd.client._session import End, Session
from perfd.integrations._own_reports import reporting_code
from perfd.integrations._torch import frameworks, hooks, parallel
from perfd.integrations._torch.formula import Setting
from perfd.integrations._torch.hardware import hardware_in_use
from perfd.integrations._torch.probe import Events, Probe
from perfd.integrations._torch.subjects import Subject
from perfd.integrations._tracking import Loaded, Request, StepWork, Tracker

PATIENCE_SECONDS = 60.0
_ADVICE = "Count it yourself with perfd.client.report()."
_MOST_IDLE_STEPS = 3


class Loop(Events):
    """It reports from the end of its first step, when the model, the device and the ranks show."""

    tracker: Tracker | None = None
    follows_optimizers = True  # False if a library says where its steps end
    # What a library knows better than the probe.
    autocast: str | None = None
    shared_by: int | None = None
    cuts_rows = False
    resumed: Loaded | None = None

    def __init__(self, request: Request, model: Any = None, *, was_asked_for: bool = False) -> None:
        self._request, self._was_asked_for = request, was_asked_for
        self.has_given_work = request.work is not None
        self._options = _default.options_with(request.options)
        setting = Setting(self._options.attention or "causal")
        self.probe = Probe(model, setting, request.work, self)
        self.only_optimizer: object = None
        self.step = 0
        self._stepped: set[object] | None = None  # the optimizers of a step that may go on
        self._waiting: list[Any] = []  # optimizers that have stepped inside a backward pass
        self._idle_steps = 0
        self._signs: parallel.Signs | None = parallel.Signs()
        self._sharing = parallel.Sharing()
        self._withheld: tuple[str, ...] = ()  # counts that this rank cannot know
        self._end_evaluation: End | None = None
        self._timer: threading.Timer | None = None
        self._has_spoken = self._has_been_called = False
        self._why_not: str | None = None
        if not self._options.disabled:
            self.probe.start()
            hooks.state.looks_for_autocast, hooks.state.autocast = True, None
            _default.announce(request.options)

    @property
    def is_active(self) -> bool:
        """False while a trainer counts, and once the script reports by itself."""
        return hooks.state.listener is self.probe

    def stop(self, why: str | None = None) -> None:
        self.probe.stop()
        self._why_not = why
        self._has_spoken |= why is None
        self._resume_training()

    def on_call(self, subject: Subject, args: Any) -> None:
        if self._end_evaluation:
            self._resume_training()
        if not self._has_been_called:
            self._has_been_called = True
            if not self.has_given_work and (framework := frameworks.calling_framework()):
                late = ", or attach() came after the script got its schedule" * self._was_asked_for
                framework.give_up(f"it runs the model from a place that perfd does not know{late}")
                self.stop()
        if self._signs:
            self._signs.on_call(args)

    def on_evaluation(self) -> None:
        if self.tracker and self.tracker.session.recorder.phases.is_in_a_named_phase:
            self._resume_training()  # the script has said that this is a part of the step
        elif self.tracker and not (self._end_evaluation or self.probe.is_in_a_step):
            self._end_evaluation = self.tracker.session.begin_pause("eval")

    def on_backward(self, tensors: Any) -> None:
        if self._signs:
            self._signs.on_backward(tensors)
            if self.is_active:
                self._watch_the_time()

    def after_backward(self) -> None:
        while self._waiting:
            self.on_optimizer_step(self._waiting.pop())

    def on_optimizer_step(self, optimizer: Any) -> None:
        """Report the work so far. The step's number rises when an optimizer steps again."""
        if not (self.is_active and self.follows_optimizers):
            return
        key = key_of(optimizer)
        if self.only_optimizer is not None and key != self.only_optimizer:
            return
        if hooks.state.is_inside:  # a backward pass that also applies each gradient
            self._waiting = self._waiting or [optimizer]
            return
        if hooks.is_recording():
            self._give_up("the steps run in a CUDA graph, where perfd cannot see them")
            return
        has_work = self.probe.has_backward
        if self._stepped is None or key in self._stepped or (has_work and self._idle_steps):
            self._stepped, steps = {key}, 1
        else:  # Muon, and then AdamW
            self._stepped.add(key)
            steps = 0
        self._idle_steps = 0 if has_work else self._idle_steps + steps
        if not has_work and (not steps or self._idle_steps < _MOST_IDLE_STEPS):
            return  # a library may step once, to create the optimizer's state
        if self._idle_steps == _MOST_IDLE_STEPS:
            steps = _MOST_IDLE_STEPS
        self.step = self.step + steps if self.step else max(_steps_taken(optimizer), steps)
        self.end_step(self.step)

    def on_scaler_update(self) -> None:
        """End a step, which has no call of an optimizer if the gradients have overflowed."""
        if self.is_active and self.follows_optimizers:
            if self.probe.has_backward:
                self.step += self._stepped is None
                self.end_step(self.step)
            self._stepped = None

    def end_step(self, step: int) -> None:
        self.probe.close()
        if self._end_evaluation:
            self._resume_training()
        tracker = self.tracker
        if tracker is None or tracker.session.has_ended or _default.has_own_client():
            tracker = self._start()
        if tracker is None:
            return
        sharing, withheld = self._sharing, self._withheld
        if is_repeated := sharing.repeats_work and self.probe.totals.is_counting:
            withheld = (*withheld, "flops")
        work = self.probe.take(withheld)
        if sharing.problem:
            work = StepWork({}, work.source, sharing.problem)
        elif is_repeated:
            work = work._replace(problem="each tensor-parallel rank runs some layers whole")
        tracker.report(step, work)

    def _start(self) -> Tracker | None:
        """Start a run, unless the script reports by itself."""
        hooks.state.looks_for_autocast = False
        if self.tracker:
            self.tracker.end(is_finished=False)
        if _default.script_reports_itself() or _default.has_own_client():
            Session.withdraw_provisional()  # this rank may leave the reporting to another
            self.stop()
            return None
        if self.tracker is None and (where := reporting_code(in_modules=not self._was_asked_for)):
            Session.withdraw_provisional()
            self.stop(f"{where} uses perfd's report(), and has not called it")
            return None
        probe, request = self.probe, self._request
        options = _default.options_with(request.options)
        given = options.shared_by if _default.is_set("shared_by", request.options) else None
        if self._signs:
            trained = [each.module() for each in probe.subjects.all() if each.has_trained]
            roots = [m for m in (*trained, *probe.subjects.wrappers) if hasattr(m, "modules")]
            self._share(parallel.sharing_of(roots, self._signs, given or self.shared_by))
            self._signs = None
        found = {**hardware_in_use(probe, self.autocast), "shared_by": self._sharing.shared_by}
        # The session starts after the first step, so that step cannot be timed.
        tracker = Tracker(request, found, _ADVICE, warmup_steps=max(options.warmup_steps, 1))
        _default.make_automatic(tracker.session, request.options)
        probe.report_to(tracker)
        self.tracker, self._has_spoken = tracker, True
        if self._timer:
            self._timer.cancel()
        if self.resumed:
            tracker.load(self.resumed)
            self.resumed = None
        return tracker

    def _share(self, sharing: parallel.Sharing) -> None:
        self._sharing, self._withheld = sharing, ("tokens",) if sharing.is_pipeline else ()
        if (self.cuts_rows or sharing.cuts_rows) and self._request.work is None:
            self.probe.totals.refuse("each rank sees only a slice of each row")
            # A `shared_by` that includes these ranks would divide each slice again.
            is_own = sharing.shared_by == (self.shared_by or sharing.tensor)
            self._withheld += ("samples",) if is_own else ("samples", "tokens")

    def _give_up(self, why: str) -> None:
        Session.withdraw_provisional()
        self.stop(why)
        if self.tracker:
            self.tracker.session.log.warn("stopped", f"perfd stops counting this run: {why}")
        self.speak()
        self.end()

    def end(self) -> None:
        """Stop, and end the run."""
        self.stop()
        if self.tracker:
            self.tracker.end(is_finished=False)
            self.tracker.session.end("exited", deadline=0.0)

    def _resume_training(self) -> None:
        end, self._end_evaluation = self._end_evaluation, None
        if end:
            end()

    def _watch_the_time(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(PATIENCE_SECONDS, self.speak)
            self._timer.daemon, self._timer.name = True, "perfd-patience"
            self._timer.start()
            atexit.register(self.speak, os.getpid())

    def speak(self, process: int | None = None) -> None:
        """Say why nothing has been counted, a minute after the first backward pass or at exit."""
        if self._has_spoken or _default.has_reported() or process not in (None, os.getpid()):
            return
        self._has_spoken = True
        reason = self._why_not or (
            "no step has ended. perfd waits for step() of a torch.optim.Optimizer. If the loop has "
            "no such optimizer, or compiles it with fullgraph=True, call perfd.client.report(step, "
            "tokens, flops) after each step"
        )
        if os.environ.get("RANK", "0") == "0":
            text = f"backward passes have run, and nothing has been counted: {reason}"
            _default.current_log().warn("nothing counted", text)


def key_of(optimizer: Any) -> object:
    """Return what tells an optimizer from others, also behind a library's wrapper."""
    groups = getattr(optimizer, "param_groups", None)
    return id(groups[0]["params"][0]) if groups and groups[0]["params"] else id(optimizer)


def _steps_taken(optimizer: Any) -> int:
    """Return the step count in an optimizer's state, if it can be read without the device."""
    state = next(iter(getattr(optimizer, "state", {}).values()), None)
    step: Any = state.get("step") if isinstance(state, dict) else None
    is_readable = type(step) is int or (type(step) is torch.Tensor and step.is_cpu)
    return int(step) if is_readable else 0
