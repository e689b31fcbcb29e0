"""Adds TLS to a connection, inside the limits that a plain connection has.

uvicorn's own TLS is asyncio's, which does not fit those limits. It hides a connection until its
handshake ends. From Python 3.11 on, it also takes 256 KiB for each connection, and it does not
pause a writer whose one large reply is never read.
"""

import asyncio
import contextlib
import ssl
from typing import Any

from perfd.server._certificate import Certificate
from perfd.server.connections import (
    REQUEST_SECONDS,
    ConnectionLimiter,
    LimitedConnection,
    write_reply,
)
from perfd.server.replies import Problem, as_json

_HANDSHAKE_RECORD = 0x16  # the first byte that a TLS client sends
_RECORD_BYTES = 16 * 1024
_HANDSHAKE_BYTES = 56 * 1024  # what a connection takes during its handshake, with OpenSSL 3.0
# A MemoryBIO never shrinks, so data goes through it in small pieces.
_PIECE_BYTES = 4096
_NOT_TLS = as_json(Problem(detail="this daemon uses TLS, so its URL must start with https://"))


def protocol_class(limiter: ConnectionLimiter, certificate: Certificate) -> type[asyncio.Protocol]:
    """Return the class that uvicorn is to make its connections of."""
    return type("TlsConnection", (TlsConnection,), {"limiter": limiter, "certificate": certificate})


class _Encrypted:
    """Wraps a TCP transport, and encrypts what is written. Other calls go to that transport."""

    def __init__(self, tcp: asyncio.Transport) -> None:
        self.tcp = tcp
        self.is_established = False
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls: ssl.SSLObject

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tcp, name)

    def begin(self, context: ssl.SSLContext) -> None:
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def decrypt(self, data: bytes) -> tuple[bytes, bool]:
        """Return the plain text that `data` completes, and whether the session has ended."""
        self._incoming.write(data)
        plain, has_ended = b"", True
        try:
            if not self.is_established:
                self._tls.do_handshake()
                self.is_established = True
            while record := self._tls.read(_RECORD_BYTES):
                plain += record
        except ssl.SSLError as error:
            has_ended = not isinstance(error, ssl.SSLWantReadError)
        self.tcp.write(self._outgoing.read())  # the handshake's answer, or an alert
        return plain, has_ended

    def write(self, data: bytes) -> None:
        if not self.is_established or self.tcp.is_closing():
            return
        records, view = bytearray(), memoryview(data)
        for start in range(0, len(view), _PIECE_BYTES):
            self._tls.write(view[start : start + _PIECE_BYTES])
            records += self._outgoing.read()
        self.tcp.write(records)

    def close(self) -> None:
        if self.is_established and not self.tcp.is_closing():
            with contextlib.suppress(ssl.SSLError):  # it would wait for the peer's close_notify
                self._tls.unwrap()
            self.tcp.write(self._outgoing.read())
        self.tcp.close()


class TlsConnection(LimitedConnection):
    """A connection whose handshake counts as the start of its first request."""

    certificate: Certificate
    _handshake_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._encrypted = _Encrypted(transport)
        self.transport, self.scheme = self._encrypted, "https"  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        encrypted = self._encrypted
        if not self._handshake_bytes:
            if data[0] != _HANDSHAKE_RECORD:
                write_reply(encrypted.tcp, 400, _NOT_TLS, b"connection: close\r\n")
                encrypted.close()
                return
            encrypted.begin(self.certificate.context())
        was_established = encrypted.is_established
        plain, has_ended = encrypted.decrypt(data)
        if not was_established:
            self._handshake_bytes += len(data)
            self._wait_for_first_request()
        if has_ended:
            encrypted.close()
        elif plain and not encrypted.is_closing():
            super().data_received(plain)

    def _wait_for_first_request(self) -> None:
        if self._encrypted.is_established:
            self.limiter.wait_for(self, REQUEST_SECONDS, 0, None)
        else:
            held = _HANDSHAKE_BYTES + self._handshake_bytes
            self.limiter.wait_for(self, REQUEST_SECONDS, held, "slow_sender")
