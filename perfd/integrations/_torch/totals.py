"""Turns the micro-batches that the probe has seen into the work of a step."""

from collections.abc import Sequence
from typing import Any

from perfd.client._default import current_log
from perfd.integrations._batches import samples_in, shape_of
from perfd.integrations._counting import Counter, WorkOf, given_work
from perfd.integrations._staging import total
from perfd.integrations._torch.formula import Formula
from perfd.integrations._torch.steps import StepCounts
from perfd.integrations._torch.subjects import Subject
from perfd.integrations._tracking import StepWork


class StepTotals:
    """FLOPs come from `work` if it is given, and else from a formula while one fits.

    From the first call that the formula does not fit, they are counted.
    """

    is_counting = False
    shared_by = 1
    knows_its_peak = False
    no_peak: str | None = None  # why the precision is unknown

    def __init__(self, work: WorkOf | None) -> None:
        self.open = StepCounts()
        self._work = work
        self._closed: StepCounts | None = None
        self._problem: str | None = None
        self._has_tokens = self._has_used_a_formula = False
        self._earlier_rows: dict[Subject | None, int] = {}
        self._withheld: dict[str, str] = {}  # this step's unknown counts, with the reasons
        self._was_whole = False  # whether the step before had none of those

    def discard(self) -> None:
        self._closed, self.open = None, StepCounts()

    def close(
        self,
        batches: Sequence[Any],
        formula: Formula | None,
        tokens: Counter | None,
        prefers_batches: bool,
    ) -> None:
        """End the open micro-batches. `tokens` counts a loader's batch without a formula."""
        done = self.open
        if self.is_counting and tokens and batches:
            if all(map(shape_of, batches)) and (prefers_batches or not done.parts):
                done.parts, done.readers = [], set()
                done.add_parts([tokens.count(batch) for batch in batches])
            elif not done.parts and (rows := sum(map(samples_in, batches))):
                done.rows = {None: rows}
        elif not done.parts and self._work is not None:
            done.add_parts([given_work(self._work, each, self.complain) for each in batches])
        elif not done.parts and formula and not self.is_counting:
            done.add_parts([formula.counter.count(batch, formula.head) for batch in batches])
            if done.has_calls and not batches:
                self.refuse("the model's call does not show its batch")
        self._closed = self._closed.extend(done) if self._closed else done
        self.open = StepCounts()

    def take(self, withheld: Sequence[str], why_not_counted: str | None) -> StepWork:
        """Return the work that was closed since the last call of this, without these counts."""
        step, self._closed = self._closed or StepCounts(), None
        fixed: dict[str, Any] = {}
        problem, self._problem = self._problem, None
        if not (step.has_calls or step.parts):
            fixed, problem = {"flops": None}, "a step ran no batch that perfd could see"
        elif self.is_counting:
            fixed = self._counted(step)
            problem = (why_not_counted if step.flops is None else None) or problem
        if self.no_peak and not self.knows_its_peak:
            fixed, problem = {**fixed, "flops": None}, self.no_peak
        self._earlier_rows = step.rows
        source: Any = "reported" if self._work else "counted" if self.is_counting else "formula"
        self._has_used_a_formula |= source == "formula"
        for name in (*withheld, *self._withheld):
            fixed[name] = None
        if not self._was_whole:  # a single step without FLOPs leaves the run its MFU
            problem = self._withheld.get("flops", problem)
        self._was_whole, self._withheld = not self._withheld, {}
        return StepWork(total(step.parts, fixed), source, problem)

    def _counted(self, step: StepCounts) -> dict[str, Any]:
        """Each rank of a group runs a part of the model, and reports for the whole."""
        fixed: dict[str, Any] = {"flops": None, "padding_flops": 0, "recompute_flops": 0}
        if step.flops is not None and step.micro_batches:
            fixed["flops"] = step.flops * self.shared_by
            fixed["recompute_flops"] = step.recompute_flops * self.shared_by
        if len(step.readers) != 1:
            fixed["samples"] = step.samples(self._earlier_rows)
        self._has_tokens |= bool(step.parts)
        if not step.parts:
            fixed["tokens"] = 0 if self._has_tokens and step.flops else None
        return fixed

    def withhold(self, names: Sequence[str], reason: str) -> None:
        """Leave these counts out of the present step."""
        self._withheld |= dict.fromkeys(names, reason)

    def refuse(self, reason: str) -> None:
        """Stop using the formula. A step that it has begun gets no FLOPs."""
        if self._has_used_a_formula and not self.is_counting:
            text = "FLOPs are counted from now on, and include padding and full attention"
            current_log().warn("counted", f"{text}. The formula does not fit: {reason}")
        self.is_counting = True

    def complain(self, reason: str) -> None:
        if self._work is not None:  # a model that is counted has an MFU without its tokens
            self._problem = self._problem or reason
