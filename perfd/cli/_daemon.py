"""The daemon's flags and start-up, which `serve`, `run` and `simulate` share."""

import argparse
import os
import queue
import signal
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from perfd.cli._messages import CommandError
from perfd.server.settings import Settings, SettingsError, flag_of, read_settings

if TYPE_CHECKING:
    from perfd.server.daemon import Daemon


class StopSignals:
    """Catches SIGTERM and Ctrl-C from now on."""

    def __init__(self) -> None:
        self._received: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda received, _: self._received.put(received))

    def comes_within(self, seconds: float) -> bool:
        try:
            self._received.get(timeout=seconds)
        except queue.Empty:
            return False
        return True


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    *,
    without: tuple[str, ...] = (),
    **shown_defaults: str,
) -> None:
    """Add a flag for each setting, except for those in `without`."""
    group = parser.add_argument_group(
        title,
        "You can also set each of these with a variable PERFD_<FLAG>, such as\n"
        "PERFD_STALL_AFTER. A flag overrides its variable.",
    )
    for setting in (each for each in fields(Settings) if each.name not in without):
        default = shown_defaults.get(setting.name, setting.default)
        shown = f"{default:g}" if isinstance(default, float | bool) else default
        how: dict[str, Any] = {"action": "store_const", "const": "true"}
        if metavar := setting.metadata["metavar"]:
            how = {"action": "append" if setting.name == "allow_from" else None, "metavar": metavar}
        help = setting.metadata["help"] + (f" (default: {shown})" if default else "")
        group.add_argument(flag_of(setting.name), help=help, **how)


def given_flags(arguments: argparse.Namespace) -> dict[str, str]:
    values = {setting.name: vars(arguments).get(setting.name) for setting in fields(Settings)}
    return {
        name: ",".join(value) if isinstance(value, list) else value
        for name, value in values.items()
        if value is not None
    }


def settings_from(arguments: argparse.Namespace, **defaults: Any) -> Settings:
    try:
        return read_settings(given_flags(arguments), os.environ, **defaults)
    except SettingsError as error:
        raise CommandError(str(error)) from None


def start_daemon(settings: Settings) -> "Daemon":
    from perfd.server.daemon import Daemon  # slow to import, and --help has no use for it

    try:
        daemon = Daemon(settings)
    except SettingsError as error:
        raise CommandError(str(error)) from None
    daemon.start()
    return daemon
