"""Run the daemon: take trainers' reports, poll NVML and serve /metrics."""

import argparse
import logging
import queue
import signal

from perfd._version import __version__
from perfd.cli._daemon import add_flags, settings_from, start_daemon
from perfd.cli._messages import CommandError, say


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "settings")


def main(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    logging.basicConfig(level=logging.INFO, format="perfd: %(message)s")
    stop: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: stop.put(received))

    daemon = start_daemon(settings)
    say(f"version {__version__} is listening on http://{daemon.address}")
    if settings.token and settings.allow_from:
        say("--allow-from has no effect: with a token set, every write needs it")
    while daemon.is_serving:
        try:
            stop.get(timeout=1)
        except queue.Empty:
            continue
        daemon.stop()
        return 0
    raise CommandError("the HTTP server has stopped", exit_code=1)
