"""One training, as every integration reports it: its options, steps, states and figures."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import perfd.client
from perfd.client._default import check_arguments, init_for_callback
from perfd.integrations import _states
from perfd.integrations._batches import samples_in
from perfd.integrations._counting import BatchCounts, Costs, Counter, WorkOf, added, given_work, why
from perfd.integrations._guards import Patches, guarded

_FRESH_SECONDS = 10.0
_requests = itertools.count()


class Request:
    """A callback's arguments, which are checked at once."""

    def __init__(self, run: str | None, work: WorkOf | None, options: Mapping[str, Any]) -> None:
        if work is not None and not callable(work):
            raise TypeError("perfd: work must be a function from a batch to report()'s arguments")
        given = inspect.signature(perfd.client.init).bind(run, **options).arguments
        self.options = {name: value for name, value in given.items() if value is not None}
        self.work = work
        self.number = next(_requests)
        resolved = check_arguments(self.options)
        if work is None and (resolved.cumulative or resolved.scope == "job"):
            raise ValueError('perfd: cumulative and scope="job" are for the counts of `work`')
        if work is None and self.options.get("attention") not in (None, "causal", "full"):
            raise ValueError('perfd: attention must be "causal" or "full"')


class Tracker:
    """Counts one training, on the default session, so that `perfd.client.pause` works beside it.

    `found` are the arguments of `init` that come from the trainer.
    """

    def __init__(self, request: Request, found: Mapping[str, Any]) -> None:
        if request.work is None:
            found = {**found, "attention": "causal"}
        self.session = init_for_callback(found, request.options, request.number)
        self.rank = self.session.rank
        self.patches = Patches()
        self._work_of = request.work
        self._counter = Counter(None, None, 1, self._complain)
        self._pending: BatchCounts | None = None
        self._has_stepped = self._has_complained = False

    @property
    def is_disabled(self) -> bool:
        return self.session.options.disabled

    def learn(self, costs_of: Callable[[Any], Costs], pad_id: int | None, shards: int = 1) -> None:
        """Find out what the model costs. `costs_of` takes the attention convention."""
        costs = None
        try:
            if self._work_of is None:
                costs = costs_of(self.session.options.attention)
        except Exception as error:
            self._complain(why(error))
        self._counter = Counter(costs, pad_id, shards, self._complain)

    def _complain(self, reason: str) -> None:
        """Once. What is wrong from the start is wrong on every rank, and rank 0 says it."""
        if not self._has_complained and (self.rank == 0 or self._has_stepped):
            advice = "" if self._work_of else " Count it yourself with PerfdCallback(work=...)."
            self.session.log.warn("uncounted", f"there is no MFU: {reason}.{advice}")
        self._has_complained = True

    @guarded
    def count(self, batch: Any) -> None:
        """Take one micro-batch."""
        if self._work_of is None:
            self._add(self._counter.count(batch))
        else:
            self._add(given_work(self._work_of, batch, self._complain))

    def count_tokens_with(self, tokens_of: Callable[[Any], BatchCounts], batch: Any) -> None:
        """For a batch whose images are not in its input_ids yet."""
        try:
            self._add(tokens_of(batch))
            self._complain("perfd has no formula for this model's vision tower")
        except Exception as error:
            self._add({"samples": samples_in(batch)})
            self._complain(why(error))

    def _add(self, work: BatchCounts) -> None:
        self._pending = work if self._pending is None else added(self._pending, work)

    @property
    def has_counted(self) -> bool:
        return self._pending is not None

    def end_step(self, step: int) -> None:
        work, self._pending = self._pending, None
        if work is None:
            self._complain("a step ran no batch that perfd could see")
        self._has_stepped = True
        self.session.report_for_callback(step, work or {})

    def pausing(self, name: str) -> Callable[..., Any]:
        """For `Patches.wrap`."""

        def around(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self.session.pause(name):
                return method(*args, **kwargs)

        return around

    def figures(self) -> dict[str, Any]:
        """The run's, from the daemon. Empty if it has not answered lately."""
        figures = self.session.stats()
        limit = max(_FRESH_SECONDS, 3 * self.session.options.interval)
        return figures if figures and figures["age_seconds"] <= limit else {}

    def logs(self) -> dict[str, float]:
        figures = self.figures()
        names = {"mfu": "mfu_ratio", "tokens_per_second_per_device": "tokens_per_second_per_device"}
        return {log: figures[key] for log, key in names.items() if figures.get(key) is not None}

    @guarded
    def save(self, folder: Path) -> None:
        try:
            _states.write(folder, self.rank, self.session.state_dict())
        except OSError as error:
            self.session.log.warn("save", f"its state is not in the checkpoint: {error}")

    def resume(self, folder: Path | None, step: int, otherwise: object = None) -> None:
        """From the state in `folder`, if that was saved at this step."""
        problem = "the checkpoint has no state of perfd's"
        try:
            state = _states.read(folder, self.rank) if folder else None
        except (OSError, ValueError) as error:
            state, problem = None, str(error)
        if isinstance(state, Mapping) and state.get("step", step) != step:
            state, problem = None, f"the state in {folder} is not of step {step}"
        if state is None and otherwise is None:
            self.session.resume_without_state(problem)
        self.session.load_state_dict(otherwise if state is None else state)

    def end(self, *, is_finished: bool) -> None:
        self.patches.undo()
        self.session.owned_by_callback = False
        if is_finished:
            self.session.finish()
