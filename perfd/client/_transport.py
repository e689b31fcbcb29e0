"""Sends JSON over one kept-alive connection to the daemon. Proxy variables are ignored."""

import dataclasses
import encodings.idna  # noqa: F401  (sockets load it lazily, which must not race with a fork)
import functools
import http.client
import json
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

_TLS_FIXES = {  # by a part of the error. The first match counts
    "uses TLS": "Use https:// in the URL",
    "WRONG_VERSION_NUMBER": "That port does not use TLS. Use http:// in the URL",
    "mismatch, certificate is not valid": "Use a host name that is in the daemon's certificate",
    "certificate has expired": "Renew the daemon's certificate",
    "CERTIFICATE_VERIFY_FAILED": "Set SSL_CERT_FILE to a file that has the system's certificates, "
    "and also the daemon's certificate or its CA",
}


class DaemonError(Exception):
    """The daemon was not reached, or what answered is not one."""


class RefusedError(DaemonError):
    """The daemon understood and said no."""


def tls_fix(error: DaemonError | str) -> str | None:
    """Return what to do about an error, if its cause is TLS and not a missing daemon."""
    return next((fix for part, fix in _TLS_FIXES.items() if part in str(error)), None)


def why_not_reached(url: str, error: DaemonError | str) -> str:
    """Say why a request failed. For a TLS error, also say what to do."""
    if fix := tls_fix(error):
        return f"cannot connect to {url} ({error}). {fix}"
    return f"no daemon answers at {url} ({error})"


@functools.cache
def _names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def _fields(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    return {name: item for name in _names(kind) if (item := getattr(value, name)) is not None}


def encode(payload: object) -> bytes:
    return json.dumps(payload, default=_fields, separators=(",", ":"), allow_nan=False).encode()


class _Plain(http.client.HTTPConnection):
    """Sends a request's head and body together, which wakes the daemon once and not twice."""

    _unsent = b""

    def send(self, data: Any) -> None:
        self._unsent += data

    def close(self) -> None:
        self._unsent = b""
        super().close()

    def request(self, *args: Any, **kwargs: Any) -> None:
        super().request(*args, **kwargs)
        data, self._unsent = self._unsent, b""
        super().send(data)


class Connection:
    """A connection to a daemon. Use it from one thread at a time.

    With `is_own_daemon`, the certificate is not checked. That is for a caller that dials its own
    daemon on its own machine, at an address that the certificate need not name.
    """

    def __init__(
        self,
        url: str,
        token: str | None,
        timeout_seconds: float,
        max_reply_bytes: int = 1 << 20,
        *,
        is_own_daemon: bool = False,
    ) -> None:
        parts = urlsplit(url)
        self.url = url
        self._http: http.client.HTTPConnection = _Plain(parts.netloc, timeout=timeout_seconds)
        self._closed_errors: tuple[type[OSError], ...] = (ConnectionError,)
        if parts.scheme == "https":
            import ssl  # a Python can be built without it

            context = ssl._create_unverified_context() if is_own_daemon else None
            self._http = http.client.HTTPSConnection(
                parts.netloc, timeout=timeout_seconds, context=context
            )
            self._closed_errors += (ssl.SSLEOFError, ssl.SSLZeroReturnError)
        self._prefix = parts.path
        self._max_reply_bytes = max_reply_bytes
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"

    def request(
        self, path: str, payload: object = None, on_sent: Callable[[], None] | None = None
    ) -> dict[str, Any]:
        """POST `payload`, or GET without one. Raise DaemonError unless a JSON object comes back.

        `on_sent` is called between the request and the wait for its reply.
        """
        body = None if payload is None else encode(payload)
        reused = self._http.sock is not None
        try:
            try:
                status, data = self._exchange(path, body, on_sent)
            except self._closed_errors:
                if not reused:
                    raise
                self.close()  # the daemon had closed it; repeating a request is harmless
                status, data = self._exchange(path, body, on_sent)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.close()
            raise DaemonError(f"{type(error).__name__}: {str(error)[:200]}") from None

        try:
            reply = json.loads(data)
        except (ValueError, RecursionError):
            reply = None
        if status == 200 and isinstance(reply, dict):
            return reply
        self.close()
        if status == 404:
            raise DaemonError("HTTP 404: the URL should be the daemon's root, without a path")
        if 400 <= status < 500 and isinstance(reply, dict) and "detail" in reply:
            raise RefusedError(f"HTTP {status}: {str(reply['detail'])[:500]}")
        raise DaemonError(f"HTTP {status}, and the reply is not from a perfd daemon")

    def _exchange(
        self, path: str, body: bytes | None, on_sent: Callable[[], None] | None
    ) -> tuple[int, bytes]:
        method = "GET" if body is None else "POST"
        self._http.request(method, self._prefix + path, body, self._headers)
        if on_sent:
            on_sent()
        response = self._http.getresponse()
        data = response.read(self._max_reply_bytes)
        if not response.isclosed():
            self.close()
        return response.status, data

    def close(self) -> None:
        self._http.close()

    def abandon(self) -> None:
        """Close only the descriptor. This takes no lock and sends nothing, so a child may do it."""
        if self._http.sock is not None and (descriptor := self._http.sock.detach()) >= 0:
            os.close(descriptor)
