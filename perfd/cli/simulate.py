"""Simulate a cluster with scripted faults, to try the dashboards and alerts without a GPU."""

import argparse
import contextlib
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from perfd._records.folder import draft_of
from perfd.cli._arguments import within
from perfd.cli._daemon import StopSignals, add_flags, given_flags, settings_from
from perfd.cli._messages import CommandError, say
from perfd.client._options import Options, resolve
from perfd.client._transport import Connection, DaemonError, why_not_reached
from perfd.protocol import HEALTH_PATH
from perfd.server.settings import Settings, SettingsError, flag_of

# The simulation is imported where it is used: it needs the daemon's modules, and --help does not.
if TYPE_CHECKING:
    from perfd.simulation.cluster import Cluster
    from perfd.simulation.live import OtherDaemon, OwnDaemons

_DEFAULT_HOURS = 3
_HISTORY_INTERVAL_SECONDS = 10.0  # between snapshots: quicker to make, and silent no later
_ONLY_LIVE = {
    *("skip", "url", "listen", "token", "allow_from", "peaks", "records"),
    *("read_token", "tls_cert", "tls_key", "nvml_down_limit"),
}
_EPILOG = """\
With --central, the last port is that daemon's, and the nodes' daemons still
read the GPUs. With --url, there are no GPU readings. With --tls-cert, the
simulated ranks do not check the certificate, as the daemons are their own.

--history writes a scrape of each daemon for every 15 s, for up to 168 hours,
with job="perfd" and the node's name as instance. With four nodes, an hour is
about 60 MB, and takes about 9 s of an AMD EPYC vCPU. The lines are sorted by
time. promtool accepts that, but stricter OpenMetrics parsers may not. To add
the present, scrape a live simulator under the same instance names, as
deploy/prometheus/simulated/nodes.yaml does.

The run pretrain uses H100s on all nodes but the last, at an MFU of 0.42. The
other runs share the last node's A100s, under new names each hour."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add = parser.add_argument
    add(
        "--nodes",
        type=within(3, 64, int),
        default=4,
        metavar="N",
        help="simulate this many nodes with 8 GPUs each, from 3 to 64. The large run uses all "
        "nodes but one (default: 4)",
    )
    add(
        "--central",
        action="store_true",
        help="add one more daemon, and let every rank report to it",
    )
    add(
        "--skip",
        type=within(0, 59, float),
        metavar="MINUTES",
        help="start this many minutes into the one-hour script (default: 0)",
    )
    add(
        "--url",
        help="let every rank report to the running daemon at this URL, and start no daemons",
    )
    add(
        "--history",
        metavar="FILE",
        help="write simulated past metrics to this file and exit. promtool can load the file into "
        "Prometheus",
    )
    add(
        "--hours",
        type=within(0.01, 168, float),
        help=f"with --history, write this many hours, ending now (default: {_DEFAULT_HOURS})",
    )
    add_flags(
        parser, "settings of the simulated daemons, which each use one port, from --listen upwards"
    )


def main(arguments: argparse.Namespace) -> int:
    _check_combination(arguments)
    settings = settings_from(arguments)
    if arguments.history is not None:
        _write_history(arguments, settings)
    else:
        _play(arguments, settings)
    return 0


def _check_combination(arguments: argparse.Namespace) -> None:
    given = set(given_flags(arguments))
    given |= {name for name in ("skip", "url", "hours") if getattr(arguments, name) is not None}
    given |= {"central"} if arguments.central else set()
    if arguments.history in ("", "-"):
        raise CommandError("--history needs a file name, because promtool cannot read a pipe")
    if arguments.history is not None:
        mode, unused = "--history", given & _ONLY_LIVE
    elif "hours" in given:
        raise CommandError("--hours needs --history FILE")
    elif "url" in given:
        mode, unused = "--url", given - {"url", "skip", "token"}
    else:
        return
    if unused:
        raise CommandError(
            f"{mode} cannot be used with {' or '.join(map(flag_of, sorted(unused)))}"
        )


def _write_history(arguments: argparse.Namespace, settings: Settings) -> None:
    from perfd.simulation import history, script
    from perfd.simulation.cluster import Cluster

    hours = arguments.hours or _DEFAULT_HOURS
    seconds = round(hours * 3600)
    began_at = int(time.time()) - seconds
    interval = min(_HISTORY_INTERVAL_SECONDS, settings.stall_after / 3)
    cluster = Cluster(arguments.nodes - 1, max(interval, 1), central=arguments.central)
    script.play(cluster, began_at, announce=lambda scene: None)
    try:
        with _whole_or_not_at_all(Path(arguments.history)) as file:
            say(f"writing {hours:g} h of simulated history to {arguments.history}")
            file.writelines(history.scrapes(cluster, settings, began_at, seconds))
            file.write("# EOF\n")
    except OSError as error:
        raise CommandError(f"cannot write to {arguments.history}: {error.strerror}") from None
    name = shlex.quote(arguments.history)
    say(f"load it with: promtool tsdb create-blocks-from openmetrics {name} DATA_DIR")


@contextlib.contextmanager
def _whole_or_not_at_all(path: Path) -> Iterator[TextIO]:
    if path.exists() and not path.is_file():  # a pipe or a device; a folder fails here
        with path.open("w", encoding="utf-8") as file:
            yield file
        return
    with draft_of(path.resolve()) as draft, draft.open("w", encoding="utf-8") as file:
        yield file


def _play(arguments: argparse.Namespace, settings: Settings) -> None:
    from perfd.simulation import live, script
    from perfd.simulation.cluster import Cluster

    stop, skipped = StopSignals(), 60 * (arguments.skip or 0)
    cluster = Cluster(arguments.nodes - 1, Options.interval, central=arguments.central)
    daemons: OwnDaemons | OtherDaemon | None = None

    def announce(scene: script.Scene) -> None:
        if daemons is not None:
            say(f"minute {scene.minute:g}: {scene.text}")

    script.play(cluster, time.time() - skipped, announce)
    if skipped:  # to just before that minute's scenes, so that they are seen
        cluster.timeline.run_until(skipped - 1e-6)
    if arguments.url is None:
        daemons = _start_daemons(cluster, settings)
    else:
        daemons = _find_daemon(arguments.url, settings.token)
    say("all of this is simulated, and repeats every hour. Press Ctrl-C to stop")
    try:
        live.run(
            cluster,
            daemons,
            wait=lambda seconds: not stop.comes_within(seconds),
            complain=lambda error: say(f"snapshots do not reach the daemon: {error}"),
        )
    except SettingsError as error:  # a lost node's port was taken meanwhile
        raise CommandError(str(error), exit_code=1) from None
    finally:
        daemons.close()


def _start_daemons(cluster: "Cluster", settings: Settings) -> "OwnDaemons":
    from perfd.simulation.live import OwnDaemons

    if settings.listen.port + len(cluster.nodes) > 65536:
        raise CommandError(f"--listen must leave room for {len(cluster.nodes)} ports below 65536")
    try:
        daemons = OwnDaemons(cluster.nodes, settings)
    except SettingsError as error:
        raise CommandError(str(error)) from None
    for node, address in daemons.addresses.items():
        say(f"{node.name} is at {settings.scheme}://{address}")
    return daemons


def _find_daemon(text: str, token: str | None) -> "OtherDaemon":
    from perfd.simulation.live import TIMEOUT_SECONDS, OtherDaemon

    try:
        url = resolve({"url": text}, {}).url
    except ValueError:
        raise CommandError("--url must look like http://HOST:9473") from None
    connection = Connection(url, token, TIMEOUT_SECONDS)
    try:
        health = connection.request(HEALTH_PATH)
    except DaemonError as error:
        raise CommandError(why_not_reached(url, error)) from None
    if health.get("service") != "perfd":
        raise CommandError(f"the server at {url} is not a perfd daemon")
    if problem := health.get("write_problem"):
        raise CommandError(f"the daemon at {url} would refuse the simulation: {problem}")
    say(f"every rank reports to {url}")
    return OtherDaemon(connection)
