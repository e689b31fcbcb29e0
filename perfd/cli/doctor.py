"""Find out why perfd shows no run or no MFU. Run it in the trainer's own environment."""

import argparse
import logging
import os
import shutil
import textwrap

from perfd.cli import _checks
from perfd.cli._arguments import daemon_url
from perfd.protocol import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        help="the URL of the daemon to check (default: PERFD_URL, or http://127.0.0.1:9473)",
    )
    parser.add_argument(
        "--peaks",
        metavar="FILE",
        help="also look up peaks in this file. Give the daemon's --peaks file, if it has one "
        "(default: PERFD_PEAKS)",
    )


def main(arguments: argparse.Namespace) -> int:
    logging.getLogger("perfd").setLevel(logging.CRITICAL)  # the checks say the same, with a fix
    url = None if arguments.url is None else daemon_url(arguments.url, "--url")
    given = {"PERFD_URL": url, "PERFD_PEAKS": arguments.peaks}
    environ = {**os.environ, **{name: value for name, value in given.items() if value is not None}}
    width, failures = min(shutil.get_terminal_size().columns, 100), 0
    for title, checks in _checks.sections(environ):
        print(title)
        for check in checks:
            failures += check.verdict == "FAIL"
            lines = [(f"  {check.verdict:<5}", check.text), (" " * 7 + "Fix: ", check.fix)]
            for lead, text in lines:
                indents = {"initial_indent": lead, "subsequent_indent": " " * len(lead)}
                rules = {"break_long_words": False, "break_on_hyphens": False}
                for line in textwrap.wrap(printable(text), width, **indents, **rules):  # type: ignore[arg-type]
                    print(line, flush=True)
    print(f"\n{failures} to fix." if failures else "\nNothing to fix.")
    return int(failures > 0)
