"""Puts the daemon together, on threads of its own. The caller handles signals."""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

import uvicorn

from perfd._records.folder import Writer
from perfd.accounting import Ledger
from perfd.devices.nvml import Nvml
from perfd.devices.peaks import PeaksFileError, load_peaks_file
from perfd.devices.poller import Poller, ReadGpus, ReadXids
from perfd.devices.rating import PeakResolver
from perfd.protocol import read_boot_id
from perfd.server import _tls
from perfd.server._certificate import Certificate
from perfd.server._past_runs import load_in_background
from perfd.server.app import App, create_app
from perfd.server.connections import ConnectionLimiter
from perfd.server.settings import Address, Settings, SettingsError

_logger = logging.getLogger("perfd.server")

_FIRST_POLL_SECONDS = 1.0
_BACKLOG = 4096
_SPARE_FILES = 128  # for NVML, and for turning connections away


class _Server(uvicorn.Server):
    _wake: Callable[[], object] = tuple
    alongside: Callable[[], AbstractAsyncContextManager[object]] = contextlib.nullcontext

    def stop(self) -> None:
        self.should_exit = True
        with contextlib.suppress(RuntimeError):  # its loop has ended
            self._wake()

    async def main_loop(self) -> None:
        """Sleep until stopped.

        uvicorn's own loop wakes ten times a second, which costs CPU time.
        """
        stopped = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, stopped.set)
        async with self.alongside():
            if not self.should_exit:
                await stopped.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Wait for nobody: a half-sent snapshot is sent again, to the next daemon.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


class Daemon:
    """Reads its files and binds its port at once, and raises SettingsError if it cannot."""

    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
        read_gpus: ReadGpus | None = None,  # in place of NVML
        read_xids: ReadXids = tuple,
    ) -> None:
        try:
            file_peaks = load_peaks_file(settings.peaks) if settings.peaks else {}
        except PeaksFileError as error:
            raise SettingsError(str(error)) from None
        certificate = Certificate.of(settings)
        self._socket = _listen(settings.listen)
        self.address = Address(*self._socket.getsockname()[:2])
        if settings.peaks:
            _logger.info("devices in the peaks file: %d", len(file_peaks))
        if read_gpus is None:
            nvml = Nvml(settings.poll_interval, everything=not settings.no_gpu_metrics)
            read_gpus, read_xids = nvml.read, nvml.xids.read
        self._poller = Poller(read_gpus, settings.poll_interval, clock, read_xids)
        ledger = Ledger(
            settings.limits,
            clock(),
            time.time() - clock(),
            max_runs=settings.max_runs,
            max_ranks=settings.max_ranks,
            max_bytes=settings.bytes_for_runs,
        )
        self._writer = None
        if settings.records:  # with a token, not every user of this machine may read them
            is_private = settings.token is not None or settings.read_token is not None
            self._writer = Writer(Path(settings.records), _logger.warning, is_private=is_private)
        resolver = PeakResolver(file_peaks, read_boot_id())
        app = create_app(settings, ledger, resolver, self._poller, clock, self._writer)
        limiter = ConnectionLimiter(_most_connections(settings), app.refusals, clock)
        self._socket = limiter.pace(self._socket)
        protocol = limiter.protocol_class()
        if certificate:
            protocol = _tls.protocol_class(limiter, certificate)
        self._server = _Server(
            uvicorn.Config(
                app,
                http=protocol,
                loop="asyncio",
                log_config=None,
                log_level="error",
                access_log=False,
                proxy_headers=False,  # or a header could pose as loopback
                lifespan="off",
                ws="none",
                backlog=_BACKLOG,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=2,
            )
        )
        self._server.alongside = partial(_recording, app, self._writer)
        self._thread = threading.Thread(
            target=self._server.run, args=([self._socket],), name="perfd-http", daemon=True
        )

    def start(self) -> None:
        """Early connections wait in the socket's backlog, so the daemon is usable on return."""
        self._poller.start(_FIRST_POLL_SECONDS)
        self._thread.start()

    @property
    def is_serving(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._poller.stop()
        self._server.stop()
        if self._thread.is_alive():
            self._thread.join(5)
        self._socket.close()
        if self._writer:
            self._writer.close()


@contextlib.asynccontextmanager
async def _recording(app: App, writer: Writer | None) -> AsyncIterator[None]:
    task = asyncio.create_task(app.background())
    if writer:
        load_in_background(app.recorder.past, writer.folder)
    yield
    task.cancel()
    if writer:
        app.recorder.save_all()


def _most_connections(settings: Settings) -> int:
    with contextlib.suppress(ImportError):  # Windows
        import resource

        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if files != resource.RLIM_INFINITY:
            return min(settings.max_connections, max(files - _SPARE_FILES, files // 2))
    return settings.max_connections


def _listen(address: Address) -> socket.socket:
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, where = min(found, key=lambda entry: entry[0])  # IPv4 first
        # With its protocol named, asyncio sets TCP_NODELAY on each connection.
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if address.host == "::":
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            listener.bind(where)
            listener.listen(_BACKLOG)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingsError(
            f"cannot listen on {address}: {cause}. Choose another address with --listen"
        ) from None
    return listener
