"""Logs the client's warnings. The client warns where other code would raise."""

import contextlib
import logging
from collections.abc import Iterator

from perfd.protocol import printable

_logger = logging.getLogger("perfd")


def warn(message: str) -> None:
    with contextlib.suppress(Exception):  # a trainer's log filter or handler may raise
        _logger.warning("perfd: %s", printable(message))


class WarnOnce:
    """Logs each kind of problem once. With `strict` (PERFD_STRICT), errors are raised instead."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._logged: set[str] = set()

    def warn(self, kind: str, message: str) -> None:
        if kind not in self._logged:
            self._logged.add(kind)
            warn(message)

    def bad_input(self, kind: str, message: str) -> None:
        if self.strict:
            raise ValueError(f"perfd: {message}")
        self.warn(kind, message)

    def unexpected(self, where: str, error: Exception) -> None:
        if self.strict:
            raise error
        self.warn(where, f"{where} failed, and training goes on: {error!r}")

    @contextlib.contextmanager
    def guard(self, where: str) -> Iterator[None]:
        """Turn an exception in the block into a warning."""
        try:
            yield
        except Exception as error:
            self.unexpected(where, error)
