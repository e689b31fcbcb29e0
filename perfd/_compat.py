"""Keeps released import paths and names working. No other file knows the old names.

A module that had such names ends with `forward(__name__)`. New code is named here only in strings,
so this file imports nothing that the caller has not asked for.
"""

import functools
import importlib.abc
import importlib.machinery
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any

from perfd.protocol import TimeSpent

_A = "perfd.accounting"
_FINDINGS, _STATE = f"{_A}.findings", f"{_A}._state"
_SUMMARY, _WINDOWS = f"{_A}._summary", f"{_A}._windows"

_get = pkgutil.resolve_name  # takes "module:name.attribute"


def _run_to_end(work: Any) -> Any:
    return _get(f"{_A}._incremental:run_to_end")(work)


# Plain equivalents of what was removed.


def _detector(name: str) -> Callable[..., Any]:
    def find(roster: Any, now: float = 0.0, mfu_ratio: float | None = None) -> Any:
        facts = _get(f"{_FINDINGS}:RunFacts")(roster, now, mfu_ratio)
        return _get(f"{_FINDINGS}._{name}:find")(facts)

    return find


def _causes(roster: Any, now: float) -> list[Any]:
    kinds = [kind for kind in _get(f"{_A}._kinds:KINDS").values() if kind.is_cause]
    findings = _get(_FINDINGS)
    return list(findings.detect(kinds, findings.RunFacts(roster, now), findings.DetectorErrors()))


def _implausible_mfu(mfu_ratio: float | None) -> Any:
    return _detector("implausible_mfu")(SimpleNamespace(live=[]), mfu_ratio=mfu_ratio)


def _stragglers(members: Any) -> Iterator[Any]:
    roster = _get(f"{_STATE}.roster:Roster")([], list(members), list(members), "running", [])
    return (_detector(name)(roster) for name in ("slow_device", "slow_input", "imbalance"))


def _view_of(run: Any, now: float, unix_offset: float, tag: str | None = None) -> Any:
    return _run_to_end(_get(f"{_SUMMARY}.run:build_run_view")(run, now, unix_offset, tag))


def _with_new_counters(run: Any, view: Any, now: float, *, with_ranks: bool) -> Any:
    build = _get(f"{_SUMMARY}.run:build_run_view")
    fresh = yield from build(run, now, 0.0, with_ranks=with_ranks)
    return replace(view, counters=fresh.counters, ranks=fresh.ranks)


def _viewing(
    ledger: Any, now: float, tag: str | None = None, *, with_ranks: bool = True, reuse: bool = False
) -> Any:
    return ledger.build_views(now, tag, with_ranks=with_ranks)


def _recent_view(
    ledger: Any, name: str, now: float, reuse_seconds: float = 0, start: object = None
) -> Any:
    latest = ledger.latest(name)
    if latest.processes < 2 or now - latest.refreshed_at >= reuse_seconds:
        _run_to_end(ledger.refresh(name, now))
    return ledger.latest(name).view


def _receive(receiver: Any, peer: Any, headers: Any, body: bytes) -> tuple[int, bytes]:
    try:
        snapshot, result = receiver._ingest(peer, headers, body)
    except _get("perfd.server.intake:RequestError") as error:
        return error.status, receiver._refuse_snapshot(error)
    _recent_view(receiver._ledger, snapshot.run, receiver._clock())
    view = receiver._ledger.latest(snapshot.run).view
    return 200, receiver._receipt(
        view, result, None, receiver.evidence_refusal(peer, headers, None)
    )


def _decays(stages: Any, snapshot: Any) -> Iterator[str]:
    return map(_get(f"{_FINDINGS}._stage_slowdown:describe"), stages.drops(snapshot))


def _families(scrape: Any) -> Iterator[bytes]:
    exposition = _get("perfd.metrics.exposition")
    for family in exposition.collect(scrape):
        yield exposition.generate_latest(exposition._Collected([family]))


class _Times(TimeSpent):
    """TimeSpent, with the ways of the named tuple that it replaced."""

    def __init__(self, *values: float, **named: float) -> None:
        super().__init__(**dict(zip(TimeSpent.__slots__, values, strict=False)), **named)

    def __iter__(self) -> Iterator[float]:
        return iter(self.values())

    def __getitem__(self, index: int) -> float:
        return self.values()[index]

    def __len__(self) -> int:
        return len(self.values())

    _replace = replace

    @classmethod
    def of(cls, spent: TimeSpent) -> "_Times":
        return cls(*spent.values())

    @classmethod
    def within(cls, span: Any) -> "_Times":
        return cls.of(span.time_spent)

    def with_pauses_of(self, marker: TimeSpent, lag_seconds: float, *, is_waiting: bool) -> Any:
        move = _get(f"{_STATE}.peer_pauses:with_pauses_of")
        return move(self, marker, lag_seconds, is_waiting=is_waiting)


# Old modules that are gone, each with the module that took its place.
_MOVED = {
    f"{_A}.attempts": f"{_STATE}.attempts",
    f"{_A}.checks": f"{_STATE}.validation",
    f"{_A}.counting": f"{_STATE}.counters",
    f"{_A}.energy": f"{_STATE}.energy",
    f"{_A}.figures": f"{_SUMMARY}.run",
    f"{_A}.goodput": f"{_SUMMARY}.goodput",
    f"{_A}.hangs": f"{_FINDINGS}._hung_rank",
    f"{_A}.history": f"{_STATE}.totals",
    f"{_A}.pace": f"{_WINDOWS}.changepoint",
    f"{_A}.process": f"{_STATE}.process",
    f"{_A}.profile": f"{_WINDOWS}.step_stats",
    f"{_A}.ranks": f"{_SUMMARY}.ranks",
    f"{_A}.rates": f"{_SUMMARY}.rates",
    f"{_A}.roster": f"{_STATE}.roster",
    f"{_A}.run": f"{_STATE}.run",
    f"{_A}.setbacks": f"{_STATE}.redone_steps",
    f"{_A}.slices": f"{_A}._incremental",
    f"{_A}.slowdown": f"{_STATE}.slowdown",
    f"{_A}.sources": f"{_SUMMARY}.merge",
    f"{_A}.spans": f"{_WINDOWS}.window",
    f"{_A}.split": f"{_STATE}.peak_shares",
    f"{_A}.stages": f"{_WINDOWS}.stages",
    f"{_A}.stragglers": f"{_STATE}.data_waits",
    f"{_A}.throttling": f"{_WINDOWS}.throttling",
    f"{_A}.times": f"{_STATE}.peer_pauses",
    f"{_A}.trend": f"{_WINDOWS}.recent_rates",
    "perfd.server.shortcut": "perfd.server.connections",
    "perfd.server.turns": "perfd.server._scheduler",
}

# Old names, by their old module. A target is a name in that module's successor, a
# "module:name", or the value itself.
_RENAMED: dict[str, dict[str, Any]] = {
    f"{_A}.attempts": {"Member": "RankProcess"},
    f"{_A}.counting": {"Meter": "CounterDeltas"},
    f"{_A}.figures": {
        "TOO_EARLY": f"{_SUMMARY}.reasons:TOO_EARLY.text",
        "view_of": _view_of,
        "viewing": "build_run_view",
        "with_new_counters": _with_new_counters,
    },
    _FINDINGS: {
        "ambiguous_scope": _detector("ambiguous_scope"),
        "causes": _causes,
        "duplicate_ranks": _detector("duplicate_rank"),
        "implausible_mfu": _implausible_mfu,
        "unknown_peak": _detector("unknown_peak"),
    },
    f"{_A}.goodput": {"NO_STATE": "NO_STATE.text", "UNTIMED": "UNTIMED.text"},
    f"{_A}.hangs": {"hung_ranks": _detector("hung_rank")},
    f"{_A}.pace": {"Fall": "RateDrop", "Pace": "SlowdownDetector"},
    f"{_A}.process": {"Rating": "DevicePeakLike"},
    f"{_A}.profile": {"Profile": "StepStats", "Summary": "StepSummary"},
    f"{_A}.setbacks": {"Setbacks": "RedoneSteps"},
    f"{_A}.slices": {"Sliced": "Incremental", "at_once": "run_to_end"},
    f"{_A}.slowdown": {"LEAST_FALL": "SLOWDOWN.threshold", "RunPace": "RunSlowdown"},
    f"{_A}.sources": {
        "Rated": "DevicePeakExport",
        "Source": "ProcessExport",
        "whole_run": "merge_daemon_views",
    },
    f"{_A}.spans": {"Span": "WorkInterval"},
    f"{_A}.split": {"Split": "PeakShares", "split_of": "peak_shares_of"},
    f"{_A}.stages": {"LEAST_FALL": "STAGE_SLOWDOWN.threshold", "Stages": "StageRates"},
    f"{_A}.stragglers": {
        "LEAST_DATA_RATIO": f"{_A}._kinds:SLOW_INPUT.threshold",
        "LEAST_RATIO": f"{_A}._kinds:SLOW_DEVICE.threshold",
        "stragglers": _stragglers,
    },
    f"{_A}.throttling": {"LEAST_SHARE": "THROTTLED.threshold"},
    f"{_A}.times": {"NO_TIMES": _Times(), "Times": _Times},
    f"{_A}.trend": {"Trend": "RecentRates"},
    f"{_A}.views": {"State": "RunState"},
    "perfd.devices.rating": {
        "Rater": "PeakResolver",
        "Rating": "DevicePeak",
        "Source": "PeakSource",
    },
    "perfd.metrics.exposition": {
        "CONTENT_TYPE": f"{__name__}:_CONTENT_TYPE",
        "families": _families,
    },
    "perfd.server.connections": {"Connection": "LimitedConnection", "Door": "ConnectionLimiter"},
    "perfd.server.shortcut": {"Shortcut": "HttpToolsProtocol"},
    "perfd.server.turns": {
        "GatheringSelector": "selectors:DefaultSelector",
        "Turns": "CooperativeScheduler",
    },
    "perfd.simulation.hardware": {"Model": "GpuModel"},
}
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Old attributes and methods, by their class. A target is the new name, or a method.
_MEMBERS: dict[str, dict[str, Any]] = {
    f"{_A}.ledger:Ledger": {"recent_view": _recent_view, "viewing": _viewing},
    f"{_STATE}.attempts:Attempt": {
        "has_heard": "has_seen",
        "heard_at": "last_seen",
        "marker": "pausing_rank",
        "pace": "slowdown",
    },
    f"{_STATE}.attempts:RankProcess": {
        "born_in": "started_in_attempt",
        "heard_in": "seen_in_attempt",
        "meter": "deltas",
    },
    f"{_STATE}.process:Process": {
        "first_heard_at": "first_seen",
        "heard_at": "last_seen",
        "profile": "step_stats",
        "rating": "device_peak",
    },
    f"{_STATE}.roster:Roster": {"speakers": "reporting_ranks"},
    f"{_STATE}.run:Run": {
        "hear": "update",
        "members": "processes",
        "setbacks": "redone",
        "trend": "recent_rates",
        "viewed_at": "refreshed_at",
    },
    f"{_STATE}.slowdown:RunSlowdown": {
        "findings": lambda self: _get(f"{_FINDINGS}._slowdown:describe")(self)
    },
    f"{_WINDOWS}.changepoint:SlowdownDetector": {"fall": "drop"},
    f"{_WINDOWS}.stages:StageRates": {"decays": _decays},
    f"{_WINDOWS}.step_stats:StepStats": {"last_summaries": "summaries"},
    "perfd.devices.rating:PeakResolver": {"rate": "resolve"},
    "perfd.server.connections:ConnectionLimiter": {
        "let_write": "admit_writer",
        "protocol": lambda self, receiver: self.protocol_class(),
    },
    "perfd.server.receiving:Receiver": {"receive": _receive},
}

# Old names of parameters, by their new names.
_KEYWORDS = {
    "device_peak": "rating",
    "least_drop": "least_fall",
    "pausing_rank": "marker",
    "process": "member",
    "processes": "members",
    "reporting_ranks": "speakers",
    "resolver": "rater",
    "scheduler": "turns",
}


def forward(module_name: str) -> None:
    """Give a module its old names back. Call it on the module's last line."""
    module = sys.modules[module_name]
    _add_old_names(module)
    _accept_old_keywords(module)
    if not any(isinstance(finder, _OldModuleFinder) for finder in sys.meta_path):
        sys.meta_path.append(_OldModuleFinder())
    for path, members in _MEMBERS.items():
        if path.startswith(module_name) and path.partition(":")[0] in sys.modules:
            kind = _get(path)
            for old, new in members.items():
                setattr(kind, old, _alias(kind, new) if isinstance(new, str) else new)


def _add_old_names(module: ModuleType) -> None:
    names, old = vars(module), list(_RENAMED.get(module.__name__, ()))
    successor = vars(sys.modules[_MOVED.get(module.__name__, module.__name__)])
    public = [name for name in successor if not name.startswith("_")]
    names["__all__"] = [*names.get("__all__", public), *old]
    names["__dir__"] = lambda: sorted({*names, *names["__all__"]})
    names["__getattr__"] = functools.partial(_look_up, module.__name__)


def _look_up(module_name: str, name: str) -> Any:
    successor = _MOVED.get(module_name, module_name)
    if name in _RENAMED.get(module_name, ()):
        target = _RENAMED[module_name][name]
        if not isinstance(target, str):
            return target
        return _get(target if ":" in target else f"{successor}:{target}")
    if f"{module_name}.{name}" in _MOVED:
        return importlib.import_module(f"{module_name}.{name}")
    if name in (names := vars(sys.modules[successor])) and not name.startswith("__"):
        return names[name]
    raise AttributeError(f"module {module_name!r} has no attribute {name!r}")


def _alias(kind: type, name: str) -> Any:
    if inspect.isfunction(getattr(kind, name, None)):
        return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)
    return property(
        lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)
    )


def _accept_old_keywords(module: ModuleType) -> None:
    """Wrap the module's public functions and methods that have a renamed parameter."""
    own = [each for each in vars(module).values() if inspect.isclass(each)]
    for owner in (module, *(kind for kind in own if kind.__module__ == module.__name__)):
        for name, function in list(vars(owner).items()):
            is_public = name == "__init__" or not name.startswith("_")
            if is_public and inspect.isfunction(function) and not hasattr(function, "__wrapped__"):
                parameters = inspect.signature(function).parameters
                if renamed := {old: new for new, old in _KEYWORDS.items() if new in parameters}:
                    setattr(owner, name, _with_keywords(function, renamed))


def _with_keywords(function: Callable[..., Any], new_names: dict[str, str]) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            kwargs = {new_names.get(key, key): value for key, value in kwargs.items()}
        return function(*args, **kwargs)

    return call


class _OldModuleFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports an old module that is gone, as an empty one that forwards every name."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        _accept_old_keywords(importlib.import_module(_MOVED[module.__name__]))
        _add_old_names(module)
