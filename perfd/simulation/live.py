"""The simulation in real time, over HTTP, to daemons of its own or to one that is running."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from perfd.client._transport import Connection, DaemonError
from perfd.devices.readings import Gpu
from perfd.protocol import ENDINGS_PATH, SNAPSHOTS_PATH, Ending
from perfd.server.daemon import Daemon
from perfd.server.settings import Address, Settings
from perfd.simulation.cluster import INVALID, Cluster, Message
from perfd.simulation.hardware import Node

TIMEOUT_SECONDS = 3.0


def _path_of(message: Message) -> str:
    return ENDINGS_PATH if isinstance(message, Ending) else SNAPSHOTS_PATH


def _read_gpus(node: Node) -> tuple[str, tuple[Gpu, ...]]:
    while node.nvml_is_stuck:
        time.sleep(0.1)
    return node.read_gpus()


class OwnDaemons:
    """A real daemon for each node, on consecutive ports. Raises SettingsError for a taken one."""

    def __init__(self, nodes: list[Node], settings: Settings) -> None:
        host, port = settings.listen
        self.addresses = {
            node: Address(host, port and port + number) for number, node in enumerate(nodes)
        }
        self._settings = settings
        self._running: dict[Node, tuple[Daemon, Connection]] = {}
        for node in nodes:  # even one that is down, to learn its port and that it is free
            self._start(node)
        self.follow_nodes()

    def follow_nodes(self) -> None:
        for node in self.addresses:
            if node.is_up and node not in self._running:
                self._start(node)
            elif not node.is_up and node in self._running:
                self._stop(node)

    def deliver(self, node: Node, message: Message) -> None:
        self.follow_nodes()
        self._running[node][1].request(_path_of(message), message)

    def close(self) -> None:
        for node in list(self._running):
            self._stop(node)

    def _start(self, node: Node) -> None:
        settings = replace(self._settings, listen=self.addresses[node]).open_to_itself()
        daemon = Daemon(settings, read_gpus=partial(_read_gpus, node), read_xids=node.read_xids)
        daemon.start()
        self.addresses[node] = daemon.address
        url = f"{settings.scheme}://{daemon.address.local}"
        connection = Connection(url, settings.token, TIMEOUT_SECONDS, is_own_daemon=True)
        self._running[node] = daemon, connection

    def _stop(self, node: Node) -> None:
        daemon, connection = self._running.pop(node)
        connection.close()
        daemon.stop()


class OtherDaemon:
    """A daemon that is already running. All ranks report to it. It keeps its own GPU readings."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def follow_nodes(self) -> None:
        """It is on none of them."""

    def deliver(self, node: Node, message: Message) -> None:
        self._connection.request(_path_of(message), message)

    def close(self) -> None:
        self._connection.close()


def run(
    cluster: Cluster,
    daemons: OwnDaemons | OtherDaemon,
    wait: Callable[[float], bool],
    complain: Callable[[DaemonError], None],
) -> None:
    """Keep the cluster's clock on the real one, until `wait(seconds)` returns False."""
    timeline = cluster.timeline
    origin = time.monotonic() - timeline.now
    failed_at: float | None = None

    def deliver(node: Node, message: Message) -> None:
        nonlocal failed_at
        # After a time-out, drop what is overdue: waiting for each in turn would never catch up.
        if failed_at is not None and timeline.now < failed_at:
            return
        try:
            daemons.deliver(node, message)
        except DaemonError as error:
            if message is INVALID:
                return
            if failed_at is None:
                complain(error)
            failed_at = time.monotonic() - origin
        else:
            failed_at = None

    cluster.deliver = deliver
    while wait(max(origin + timeline.next_at - time.monotonic(), 0)):
        timeline.run_until(timeline.next_at)
        daemons.follow_nodes()
