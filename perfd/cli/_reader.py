"""Connects the commands that read to a daemon, with whichever token that daemon accepts."""

from collections.abc import Callable, Mapping
from typing import Any

from perfd.client._transport import Connection, DaemonError, RefusedError
from perfd.protocol import parse_token, read_variable

_MAX_REPLY_BYTES = 1 << 28


def needs_token(error: DaemonError | str) -> bool:
    return str(error).startswith("HTTP 401")


def token_from(environ: Mapping[str, str], name: str) -> str | None:
    """Read a token from its variable. Raise ValueError if it is malformed."""
    text = read_variable(environ, name)
    return parse_token(text) if text else None


class Reader(Connection):
    """Sends the write token first, because only that shows evidence. Then tries the read token."""

    def __init__(
        self, url: str, token: str | None, read_token: str | None, timeout_seconds: float
    ) -> None:
        super().__init__(url, token or read_token, timeout_seconds, _MAX_REPLY_BYTES)
        self._spare = f"Bearer {read_token}" if token and read_token else None

    def request(
        self, path: str, payload: object = None, on_sent: Callable[[], None] | None = None
    ) -> dict[str, Any]:
        try:
            return super().request(path, payload, on_sent)
        except RefusedError as error:
            if self._spare is None or not needs_token(error):
                raise
        self._spare, self._headers["Authorization"] = self._headers["Authorization"], self._spare
        return super().request(path, payload, on_sent)
