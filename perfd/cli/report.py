"""Explain a recorded run: what happened, the breakdown of the peak, and what the run cost."""

import argparse
import json
import os
import time
from pathlib import Path

from perfd._records.report import report_of
from perfd.cli._arguments import within
from perfd.cli._messages import CommandError, print_lines, say
from perfd.cli._report_text import report_lines
from perfd.cli._stored import Store, add_folder_flag
from perfd.protocol import printable
from perfd.server._page_files import standalone_report

_EPILOG = """\
A run's name means its latest launch. A summary from any version of perfd works
too, but it has no times and no history, and perfd cannot merge it with other
files. The exit code is 2 if a file is damaged, or is from a newer perfd.

The chart shows work at the time when it was done, to within about 10 s. A
finding's event begins when perfd raised it, which may be after its fault did.
--html has every stored rank and the whole stacks. If a viewer blocks scripts,
that file shows the report as text.

Cost:
  The causes sum to the cost. `startup` is start-up, restarts and shutdown.
  The other causes divide the time after warm-up by their shares of the peak,
  or by their shares of the time if the run has no MFU. A loss is the part of
  a cause that you could save. The cost per million tokens includes redone
  steps, and leaves out the tokens of a loaded state. perfd stores no price.

Several nodes:
  perfd counts each rank once, also if two records have it. The tokens are
  exact if the records have every rank, and the run ended without a restart.
  A record that missed over 5% of the launch, as on a lost node, adds only its
  events, its history and its evidence.

JSON:
  The totals are over all runs. They are null if a summary has the same run
  name as another file, because both may be of one launch. Each run also has
  files, hosts, state, update_time, wall_seconds, omitted_events, omitted_ranks
  and notes, which say what limits its figures. Its `run` is null if the
  command never reported. Each of its causes has cause, peak_ratio,
  device_hours and cost. Each of its losses has a cost too."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add = parser.add_argument
    add(
        "runs",
        nargs="*",
        metavar="RUN|FILE",
        help="a run's name or id, or record files or summary files (default: the latest run)",
    )
    add(
        "--price",
        type=within(0, 1e9, float),
        metavar="PER_DEVICE_HOUR",
        help="show the costs at this price for one device for one hour, in any currency (default: "
        "show no costs)",
    )
    add("--json", action="store_true", help="print JSON instead of text")
    add(
        "--html",
        metavar="FILE",
        help="write the report to this file as one HTML page, and print no text",
    )
    add_folder_flag(parser)


def main(arguments: argparse.Namespace) -> int:
    launches = Store(arguments.records).find(arguments.runs)
    report = report_of(launches, arguments.price, time.time())
    if arguments.html is not None:
        path = Path(arguments.html)
        if (
            path.suffix.lower() not in (".html", ".htm")
            and os.path.isfile(path)
            and os.path.getsize(path)
        ):
            raise CommandError(f"--html would overwrite {path}, which is not an .html file")
        text = "\n".join(map(printable, report_lines(report)))
        try:
            path.write_text(standalone_report(report, text), encoding="utf-8")
        except OSError as error:
            raise CommandError(f"cannot write to {path}: {error.strerror}") from None
        say(f"wrote {path}")
    if arguments.json:
        print_lines([json.dumps(report)])
    elif arguments.html is None:
        print_lines(report_lines(report))
    return 0
