"""Show live runs, ranks and GPUs in the terminal, from one daemon or from several."""

import argparse
import contextlib
import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator

from perfd.cli._arguments import within
from perfd.cli._daemons import Daemons

JSON_VERSION = 1
_ROWS = 8
_EPILOG = """\
The screen (press q to quit):
  A run     its live rates, and two minutes of MFU on a scale from 0. A run
            that has ended shows its overall rates
  The bar   the breakdown of the peak since warm-up
  Unused    the largest causes of the unused peak
  Step      the largest phases of a step
  Ranks     the worst first. s/FLOP is the rank's time per FLOP, divided by
            the median rank's. Data and Comm are the shares of a step in which
            it waits for data, and for other ranks
  GPUs      broken ones first, then those that are throttled or held idle. A
            hardware Xid counts for 15 minutes
  !  a finding or a stall              ?  why a figure is absent or scaled
  >  the frames of a hang or a crash   -  unknown   ~  a shortened name

Several daemons:
  The first daemon's settings apply. The findings slowdown and stage_slowdown
  come from single daemons. After processes have expired, the overall rates
  are the estimate of the daemon that has known the run longest. So are the
  totals, unless saved states were loaded.

--json prints version (1), time, simulated, only (the value of --run), and
daemons, each with url, problem and nvml_problem. It also has runs, history,
gpus and expired_evidence as in /api/v1/runs, the worst first. Each GPU and
each piece of expired evidence names its daemon.

If it prints once, it exits with 1 when a daemon does not answer within 3 s.
A wrong argument gives 2."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add = parser.add_argument
    add(
        "urls",
        nargs="*",
        metavar="URL",
        help="the daemons to show, such as node1 or http://node1:9473 (default: PERFD_URL, or "
        "http://127.0.0.1:9473)",
    )
    add(
        "--once",
        action="store_true",
        help="print once and exit. This is the default if the output is not a terminal",
    )
    add(
        "--json",
        action="store_true",
        help="print JSON once and exit. The JSON has every rank and GPU",
    )
    add("--run", metavar="NAME", help="show only the run with this name (default: all runs)")
    add(
        "--rows",
        type=within(0, 10**7, int),
        metavar="N",
        help="list at most this many ranks and GPUs (default: as many as fit on the screen, or "
        f"{_ROWS} with --once)",
    )
    add(
        "--interval",
        type=within(0.1, 3600, float),
        default=2.0,
        metavar="SECONDS",
        help="seconds between two updates of the screen (default: 2)",
    )


def main(arguments: argparse.Namespace) -> int:
    from rich.console import Console  # here, because --help does not need it

    from perfd.cli._screen import screen

    daemons = Daemons(arguments.urls, arguments.run)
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
