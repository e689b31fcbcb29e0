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

_EPILOG = """\
Pass the tokens as PERFD_TOKEN and PERFD_READ_TOKEN, because `ps` shows flags.
The daemon never logs a token. With either token, only the daemon's user can
read the files in --records. Quotes around a variable's value are dropped,
except around a token.

TLS is version 1.2 or later, without client certificates. Put intermediate
certificates after the daemon's own. If you replace the files, new connections
use them. If the new files are broken, the daemon logs that and keeps the old
certificate. It does not log failed handshakes.

In --max-memory, M is 1000 x 1000 bytes and Mi is 1024 x 1024. The daemon keeps
128 MiB for itself, but leaves at least an eighth for runs. With short names,
it takes about this many, or 70 percent of them with TLS:

  --max-memory   ranks of one run   runs of one rank   the same, with 16 stages
  256Mi                     1,700                790                        310
  512Mi                     5,100              2,300                        920

Each rank holds a connection, so the daemon raises `ulimit -n` to the hard
limit. /openapi.json lists all limits.

After a restart, the daemon has live rates again with the next snapshots. The
exit code is 0 after SIGTERM or Ctrl-C. It is 2 if a setting is wrong or the
port is taken.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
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
