"""Reports one training for any integration: its options, steps, states and figures."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import perfd.client
from perfd._interrupts import reraise_interrupt
from perfd.client._default import check_arguments, init_for_callback
from perfd.client._session import DeviceCounts
from perfd.integrations import _states
from perfd.integrations._counting import BatchCounts, WorkOf
from perfd.integrations._guards import Patches, guarded
from perfd.protocol import FlopsSource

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
            raise ValueError(
                'perfd: cumulative and scope="job" apply only to the counts of `work`. Pass '
                "`work`, or leave them out"
            )
        if work is None and self.options.get("attention") not in (None, "causal", "full"):
            raise ValueError('perfd: attention must be "causal" or "full"')


class StepWork(NamedTuple):
    counts: BatchCounts | DeviceCounts
    source: FlopsSource
    problem: str | None = None  # why a count is missing


class Loaded(NamedTuple):
    state: object
    problem: str  # if there is no state


def read_state(folder: Path | None, rank: int, step: int | None) -> Loaded:
    """Read the state in `folder`, if it was saved at this step."""
    try:
        state = _states.read(folder, rank) if folder else None
    except (OSError, ValueError) as error:
        reraise_interrupt(error)
        return Loaded(None, str(error))
    if isinstance(state, Mapping) and step is not None and state.get("step", step) != step:
        return Loaded(None, f"the state in {folder} was not saved at step {step}")
    return Loaded(state, "the checkpoint contains no perfd state")


class Tracker:
    """Reports one training, on the default session, so that `perfd.client.pause` works beside it.

    `found` are the arguments of `init` that come from the trainer.
    """

    def __init__(
        self,
        request: Request,
        found: Mapping[str, Any],
        advice: str = "Count it yourself with PerfdCallback(work=...).",
        **fixed: Any,
    ) -> None:
        if request.work is None:
            found = {**found, "attention": "causal"}
        self.session = init_for_callback(found, request.options | fixed, request.number)
        self.rank = self.session.rank
        self.patches = Patches()
        self._advice = "" if request.work else f" {advice}"
        self._has_stepped = self._has_complained = False

    @property
    def is_disabled(self) -> bool:
        return self.session.options.disabled

    def complain(self, reason: str) -> None:
        """Warn once. A problem in the first step is on every rank, so only rank 0 logs it."""
        self.session.explain(reason)
        if not self._has_complained and (self.rank == 0 or self._has_stepped):
            advice = "" if "PERFD_" in reason else self._advice
            self.session.log.warn("uncounted", f"there is no MFU: {reason}.{advice}")
        self._has_complained = True

    def report(self, step: int, work: StepWork) -> None:
        if work.problem:
            self.complain(work.problem)
        self.session.label_flops(work.source)
        self.session.report_for_callback(step, work.counts)
        self._has_stepped = True

    def pausing(self, name: str) -> Callable[..., Any]:
        """Return a function for `Patches.wrap` that times a method as a pause."""

        def around(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self.session.pause(name):
                return method(*args, **kwargs)

        return around

    def in_phase(self, name: str) -> Callable[..., Any]:
        """Return a function for `Patches.wrap` that times a method as a named phase."""

        def around(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self.session.phase(name):
                return method(*args, **kwargs)

        return around

    def figures(self) -> dict[str, Any]:
        """Return the run's figures from the daemon, or {} if it has not answered lately."""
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
            reraise_interrupt(error)
            self.session.log.warn(
                "save", f"the run's totals were not saved in the checkpoint: {error}"
            )

    def resume(self, folder: Path | None, step: int, otherwise: object = None) -> None:
        """Load the state in `folder`, if it was saved at this step."""
        self.load(read_state(folder, self.rank, step), otherwise)

    def load(self, loaded: Loaded, otherwise: object = None) -> None:
        if loaded.state is None and otherwise is None:
            self.session.resume_without_state(loaded.problem)
        self.session.load_state_dict(otherwise if loaded.state is None else loaded.state)

    def end(self, *, is_finished: bool) -> None:
        self.patches.undo()
        self.session.owned_by_callback = False
        if is_finished:
            self.session.finish()
