"""What the adapters for Megatron and torchtitan share: they count in place of the plain loop.

An adapter looks for the functions that it needs, and not at the framework's version.
"""

import importlib.metadata
import os
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from perfd._interrupts import suppress
from perfd.client import _default
from perfd.client._session import Session
from perfd.integrations._own_reports import reporting_code
from perfd.integrations._tracking import Request, Tracker

_ADVICE = "Count it yourself with perfd.client.report()."


class Framework:
    """A framework with a loop of its own. The plain loop's counts would be wrong inside it."""

    tracker: Tracker | None = None
    has_given_up = False
    is_a_plain_loop = False  # its adapter has left this model to the plain loop after all

    def __init__(self, distribution: str, package: str, versions: str) -> None:
        self._distribution, self._versions = distribution, versions
        self.package = package  # whose functions call the model
        self._has_warned = False

    @property
    def is_counting(self) -> bool:
        """False before `start`, after the run's end, and once the script reports by itself."""
        tracker = self.tracker
        return not (tracker is None or tracker.session.has_ended or _default.has_own_client())

    @property
    def counting(self) -> Tracker | None:
        """The tracker, while it counts."""
        return self.tracker if self.is_counting else None

    def start(self, found: Mapping[str, Any]) -> Tracker | None:
        """Start a run, unless something else reports. `found` are arguments of `init`."""
        self.end(is_finished=False)
        session = _default.session
        if _default.options_with({}).disabled or (session and session.owned_by_callback):
            return None
        if _default.script_reports_itself() or _default.has_own_client():
            Session.withdraw_provisional()  # this rank may leave the reporting to another
            return None
        if where := reporting_code(in_modules=True):
            Session.withdraw_provisional()
            self._warn(
                f"perfd is not attached to {self._distribution}, because {where} uses perfd's "
                "report(). If that is what you want, `perfd run --no-attach` removes this warning"
            )
            return None
        self.tracker = Tracker(Request(None, None, {}), found, _ADVICE)
        _default.make_automatic(self.tracker.session, {})
        return self.tracker

    def end(self, *, is_finished: bool) -> None:
        tracker, self.tracker = self.tracker, None
        if tracker is not None:
            tracker.end(is_finished=is_finished)

    def give_up(self, problem: str) -> None:
        """Stop counting for good, because this version differs from those that perfd knows."""
        self.has_given_up = True
        Session.withdraw_provisional()
        self._warn(
            f"{self._distribution} {self._version()} is not counted, because {problem}. perfd "
            f"supports the standard loop of versions {self._versions}. Training goes on. {_ADVICE}"
        )
        if self.tracker is not None:
            self.tracker.session.end("exited", deadline=0.0)
            self.end(is_finished=False)

    def _version(self) -> str:
        """A clone that is only on the path has no metadata."""
        parts = self.package.split(".")
        for name in (".".join(parts[:2]), parts[0]):
            version = getattr(sys.modules.get(name), "__version__", None)
            if isinstance(version, str) and "unknown" not in version:
                return version
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(self._distribution)
        return "(of an unknown version)"

    def _warn(self, message: str) -> None:
        if not self._has_warned and os.environ.get("RANK", "0") == "0":
            _default.current_log().warn(self._distribution, message)
        self._has_warned = True


MEGATRON = Framework("megatron-core", "megatron.core.pipeline_parallel", "0.14 to 0.21")
TORCHTITAN = Framework("torchtitan", "torchtitan", "0.2 to 0.4")


def calling_framework() -> Framework | None:
    """Return the framework that is among the callers, if any."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        spec = frame.f_globals.get("__spec__")  # it has the true name under `python -m`
        name = f"{getattr(spec, 'name', None)}."
        for framework in (MEGATRON, TORCHTITAN):
            if name.startswith(f"{framework.package}.") and not framework.is_a_plain_loop:
                return framework
        frame = frame.f_back
    return None
