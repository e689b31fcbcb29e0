"""Servers on loopback that misbehave in a daemon's place."""

import contextlib
import socket
import struct
import threading


def _http(status, body):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


REPLIES = {
    "error": _http(500, b"Internal Server Error"),
    "no route": _http(404, b'{"detail": "Not Found"}'),
    "garbage": b"\x00\xff\x1b[2J not HTTP\r\n\r\n",
    "html": _http(200, b"<html>a login page</html>"),
    "other json": _http(200, b'{"figures": 5}'),
    "odd findings": _http(200, b'{"figures": {"findings": [1]}}'),
    "deep json": _http(200, b"[" * 100_000),
    "reset": None,
    "hang": None,
}


class Stub:
    """Gives every request the reply of that name. `down` holds the port and does not listen."""

    def __init__(self, behaviour):
        self.connections = []
        self._behaviour = behaviour
        self._socket = socket.socket()
        self._socket.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        if behaviour != "down":
            self._socket.listen()
            threading.Thread(target=self._serve, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # ends accept()
        for each in (self._socket, *self.connections):
            each.close()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                self.connections.append(connection := self._socket.accept()[0])
                if self._behaviour == "reset":
                    connection.setsockopt(
                        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                    )
                    connection.close()
                elif self._behaviour != "hang":
                    connection.recv(1 << 16)
                    connection.sendall(REPLIES[self._behaviour])
                    connection.shutdown(socket.SHUT_WR)
