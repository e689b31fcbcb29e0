"""Counts the batches that a trainer hands over, where the probe is not used.

That is a trainer without torch, or a user's `work` function for the loader's batches.
"""

from collections.abc import Callable
from typing import Any

from perfd._interrupts import reraise_interrupt
from perfd.flops import Model
from perfd.integrations._batches import samples_in
from perfd.integrations._counting import BatchCounts, Counter, WorkOf, given_work, why
from perfd.integrations._guards import guarded
from perfd.integrations._staging import Staged, total
from perfd.integrations._tracking import StepWork, Tracker


class BatchCounter:
    def __init__(self, tracker: Tracker, work: WorkOf | None) -> None:
        self._tracker, self._work = tracker, work
        self._counter = Counter(None, None, 1, tracker.complain)
        self._parts: list[BatchCounts | Staged] = []

    def learn(self, costs_of: Callable[[Any], Model], pad_id: int | None, shards: int) -> None:
        """Find out what the model costs. `costs_of` takes the attention convention."""
        costs = None
        try:
            if self._work is None:
                costs = costs_of(self._tracker.session.options.attention)
        except Exception as error:
            reraise_interrupt(error)
            self._tracker.complain(why(error))
        self._counter = Counter(costs, pad_id, shards, self._tracker.complain)

    @guarded
    def count(self, batch: Any) -> None:
        if self._work is None:
            self._parts.append(self._counter.count(batch))
        else:
            self._parts.append(given_work(self._work, batch, self._tracker.complain))

    def count_tokens_with(self, tokens_of: Callable[[Any], BatchCounts], batch: Any) -> None:
        """Count the tokens of a batch whose images are not in its input_ids yet."""
        try:
            self._parts.append(tokens_of(batch))
            self._tracker.complain("perfd has no formula for this model's vision tower")
        except Exception as error:
            reraise_interrupt(error)
            self._parts.append({"samples": samples_in(batch)})
            self._tracker.complain(why(error))

    def take(self) -> StepWork:
        parts, self._parts = self._parts, []
        problem = None if parts else "a step ran no batch that perfd could see"
        return StepWork(total(parts), "reported" if self._work else "formula", problem)
