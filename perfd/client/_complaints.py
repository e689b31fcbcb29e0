"""What the client does in place of raising."""

import contextlib
import logging

from perfd.protocol import printable

_logger = logging.getLogger("perfd")


def warn(message: str) -> None:
    with contextlib.suppress(Exception):  # a trainer's log filter or handler may raise
        _logger.warning("perfd: %s", printable(message))


class Complaints:
    """Logs each kind of trouble once, or raises it under PERFD_STRICT."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._said: set[str] = set()

    def once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            warn(message)

    def bad_input(self, kind: str, message: str) -> None:
        if self.strict:
            raise ValueError(f"perfd: {message}")
        self.once(kind, message)

    def unexpected(self, where: str, error: Exception) -> None:
        if self.strict:
            raise error
        self.once(where, f"{where} failed, and training goes on: {error!r}")
