"""Show runs, ranks and GPUs in the terminal, from one daemon or from all of a run's."""

import argparse
import contextlib
import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from perfd.cli._arguments import daemon_url, within
from perfd.client._options import Options
from perfd.client._transport import Connection, DaemonError
from perfd.protocol import RUNS_PATH, read_variable

# rich and the daemon's modules are imported where they are used: --help needs neither.
if TYPE_CHECKING:
    from perfd.server.replies import Runs

JSON_VERSION = 1
_TIMEOUT_SECONDS = 3.0
_MOST_THREADS = 64
_ROWS = 8


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("urls", nargs="*", metavar="URL", help="daemons, such as node1 (default: PERFD_URL)")
    add("--once", action="store_true", help="print once and end, as it does in a pipe")
    add("--json", action="store_true", help="print once, as JSON, with every rank and GPU")
    add("--run", metavar="NAME", help="show this run alone")
    add(
        "--rows",
        type=within(0, 10**7, int),
        metavar="N",
        help=f"ranks and GPUs to list (default: what fits, or {_ROWS} with --once)",
    )
    add(
        "--interval",
        type=within(0.1, 3600, float),
        default=2.0,
        metavar="SECONDS",
        help="time between looks (default: 2)",
    )


def main(arguments: argparse.Namespace) -> int:
    from rich.console import Console

    from perfd.cli._screen import screen

    daemons = _Daemons(_urls(arguments.urls), arguments.run)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    is_terminal = sys.stdout.isatty()
    console = Console(force_terminal=is_terminal, highlight=False, markup=False, emoji=False)
    if arguments.json or arguments.once or not is_terminal:
        seen = daemons.look()
        rows = _ROWS if arguments.rows is None else arguments.rows
        with contextlib.suppress(BrokenPipeError):
            if arguments.json:
                print(json.dumps({"version": JSON_VERSION, **seen}), flush=True)
            else:
                console.print(screen(seen, console, rows))
        return int(any(daemon["problem"] for daemon in seen["daemons"]))

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is restored
    with (
        contextlib.suppress(KeyboardInterrupt),
        console.screen() as shown,
        _keys() as is_told_to_quit,
    ):
        while True:
            shown.update(screen(daemons.look(), console, arguments.rows, console.height))
            if is_told_to_quit(arguments.interval):
                break
    return 0


def _urls(given: list[str]) -> list[str]:
    urls = [daemon_url(text) for each in given for text in each.split(",")]
    if not urls and (text := read_variable(os.environ, "PERFD_URL")):
        return [daemon_url(text, "PERFD_URL")]
    return list(dict.fromkeys(urls)) or [Options.url]


class _Daemons:
    def __init__(self, urls: list[str], run: str | None) -> None:
        self._connections = [Connection(url, None, _TIMEOUT_SECONDS, 1 << 28) for url in urls]
        self._path = f"{RUNS_PATH}?history=true&sources={str(len(urls) > 1).lower()}"
        self._run = run
        self._pool = ThreadPoolExecutor(_MOST_THREADS)

    def look(self) -> dict[str, Any]:
        from perfd.server.overview import overview

        urls = [connection.url for connection in self._connections]
        results = dict(zip(urls, self._pool.map(self._ask, self._connections), strict=True))
        answers = {url: each for url, each in results.items() if not isinstance(each, str)}
        seen = overview(answers)
        if self._run is not None:
            seen["runs"] = [run for run in seen["runs"] if run["run"] == self._run]
            seen["history"] = {run["run"]: seen["history"][run["run"]] for run in seen["runs"]}
            seen["gpus"] = [gpu for gpu in seen["gpus"] if self._run in gpu["runs"]]
        daemons = [
            {
                "url": url,
                "problem": result if isinstance(result, str) else None,
                "nvml_problem": None if isinstance(result, str) else result.nvml_problem,
            }
            for url, result in results.items()
        ]
        is_simulated = any(answer.simulated for answer in answers.values())
        return {"daemons": daemons, "simulated": is_simulated, "only": self._run, **seen}

    def _ask(self, connection: Connection) -> "Runs | str":
        from perfd.server.overview import parse

        try:
            return parse(connection.request(self._path))
        except (DaemonError, ValueError) as error:
            return str(error)


@contextlib.contextmanager
def _keys() -> Iterator[Callable[[float], bool]]:
    """Gives a function that waits for some seconds, and says whether q was pressed."""
    if os.name != "posix" or not sys.stdin.isatty():
        yield lambda seconds: bool(time.sleep(seconds))  # type: ignore[func-returns-value]
        return
    import termios
    import tty

    def is_told_to_quit(seconds: float) -> bool:
        if not select.select([0], [], [], seconds)[0]:
            return False
        keys = os.read(0, 64)
        return not keys or b"q" in keys.lower()

    settings = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield is_told_to_quit
    finally:
        with contextlib.suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(0, termios.TCSADRAIN, settings)
