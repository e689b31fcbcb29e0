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


def configure(parser: argparse.ArgumentParser) -> None:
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
