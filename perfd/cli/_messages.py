"""perfd's own words go to standard error, so that standard output stays the command's."""

import contextlib
import sys
from collections.abc import Iterable

from perfd.protocol import printable


class CommandError(Exception):
    """Ends the command with one line."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def show(line: str) -> None:
    with contextlib.suppress(OSError):  # the terminal or pipe may be gone
        print(printable(line), file=sys.stderr, flush=True)


def say(message: str) -> None:
    show(f"perfd: {message}")


def print_lines(lines: Iterable[str]) -> None:
    """Print the result of a command that runs no other command."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    with contextlib.suppress(BrokenPipeError):
        for line in lines:
            print(printable(line), flush=True)
