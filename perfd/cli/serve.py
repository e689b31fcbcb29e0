"""Run the daemon. It receives trainers' reports, reads the GPUs and serves /metrics."""

import argparse
import contextlib
import gc
import logging
import time

from perfd._version import __version__
from perfd.cli._arguments import within
from perfd.cli._daemon import StopSignals, add_flags, settings_from, start_daemon
from perfd.cli._messages import CommandError, say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--linger",
        type=within(0, 3600, float),
        default=0.0,
        metavar="SECONDS",
        help="keep serving for this many seconds after SIGTERM or Ctrl-C, so that Prometheus can "
        "scrape once more (default: 0)",
    )
    add_flags(parser, "settings")


def _allow_more_files() -> None:
    """Each rank holds a connection, and the usual soft limit is 1,024."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def main(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    if settings.token and settings.token == settings.read_token:
        raise CommandError("--read-token must differ from --token, or every reader could write")
    logging.basicConfig(level=logging.INFO, format="perfd: %(message)s")
    stop = StopSignals()

    _allow_more_files()
    daemon = start_daemon(settings)
    # A large run's views are many short-lived objects, and next to none of them is in a cycle.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    say(f"version {__version__} is listening on {settings.scheme}://{daemon.address}")
    if settings.token and settings.allow_from:
        say("--allow-from has no effect: a token is set, so every write needs that token")
    while daemon.is_serving:
        if stop.comes_within(1):
            time.sleep(arguments.linger)
            daemon.stop()
            return 0
    raise CommandError("the HTTP server has stopped", exit_code=1)
