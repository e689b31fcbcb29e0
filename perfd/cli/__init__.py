"""The `perfd` command. Each subcommand has a file with `configure` and `main`."""

import argparse
import importlib
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from perfd._version import __version__
from perfd.cli._messages import CommandError, say

_USAGE_ERROR = 2
_HELP_WIDTH = 79
_COMMANDS = (
    *("serve", "run", "runs", "report", "compare", "top", "stacks", "doctor", "flops"),
    *("calibrate", "dashboards", "simulate"),
)
_DESCRIPTION = """\
perfd reports the model FLOPs utilization (MFU) of a training run: the share of
your GPUs' peak FLOP/s that trains the model.

To start, put `perfd run --` before your training command:

  perfd run -- python train.py

If the summary has no MFU, its notes say why. To see a command's flags, run
`perfd COMMAND --help`."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see `{self.prog} --help`)")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="perfd", description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"perfd {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"perfd.cli.{name}")
        # No abbreviations: a later flag could make one ambiguous.
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=textwrap.fill(str(module.__doc__), _HELP_WIDTH),
            formatter_class=parser.formatter_class,  # keeps the lines of an epilog
            allow_abbrev=False,
        )
        module.configure(command)
        command.set_defaults(main=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        parser = _build_parser()
        arguments = parser.parse_args(argv)
        if "main" not in arguments:
            parser.print_help()
            return _USAGE_ERROR
        return int(arguments.main(arguments))
    except CommandError as error:
        say(str(error))
        return error.exit_code
    except ModuleNotFoundError as error:
        say(
            f"this command needs the module {error.name}, which is not installed: install perfd "
            "without --no-deps"
        )
        return 1
    except KeyboardInterrupt:
        return 130
