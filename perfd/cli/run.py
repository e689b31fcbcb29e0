"""Run a training command, and end with a summary of its MFU and throughput."""

import argparse
import contextlib
import json
import os
import time
from pathlib import Path

from perfd.cli import _summary
from perfd.cli._child import Supervisor
from perfd.cli._daemon import add_flags, given_flags, settings_from, start_daemon
from perfd.cli._messages import CommandError, say, show
from perfd.cli._watcher import Watcher
from perfd.client._options import resolve
from perfd.client._transport import Connection, DaemonError
from perfd.protocol import ENDINGS_PATH, HEALTH_PATH, Ending
from perfd.server.settings import Address, Settings, flag_of

_TIMEOUT_SECONDS = 3.0
_FOREVER_SECONDS = 1e9
_BOOT_FOLDER = str(Path(__file__).absolute().parents[1] / "integrations/_boot")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "perfd run [options] [settings] -- COMMAND..."
    parser.add_argument("--summary", metavar="FILE", help="write the summary here, as JSON")
    parser.add_argument(
        "--log", metavar="FILE", help="append a JSON line per interval and live run"
    )
    parser.add_argument(
        "--no-attach",
        action="store_true",
        help="do not count PyTorch loops and trainers; only the script's own reports count",
    )
    parser.add_argument(
        "--no-forward-signals",
        action="store_true",
        help="pass no signal on. Use it under Slurm or systemd, which signal the command too",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add_flags(
        parser,
        "settings of the private daemon, which starts unless one answers at PERFD_URL",
        listen="a free port on 127.0.0.1",
        expire_after="for good",
    )


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise CommandError("name a command to run, as in `perfd run -- python train.py`")
    settings = settings_from(
        arguments, listen=Address("127.0.0.1", 0), expire_after=_FOREVER_SECONDS
    )
    options = resolve({}, {**os.environ, "PERFD_STRICT": "0"})
    _check_outputs(arguments.summary, arguments.log)
    if options.disabled:
        say("PERFD_DISABLED is set, so the command will report nothing")

    supervisor = Supervisor(forward_signals=not arguments.no_forward_signals)
    with contextlib.ExitStack() as stack:
        url = options.url
        if not _is_usable(url, settings.token):
            url = _start_private_daemon(settings, stack)
        elif unused := [flag_of(name) for name in given_flags(arguments) if name != "token"]:
            say(f"using the daemon at {url}, with its own settings in place of {' '.join(unused)}")
        else:
            say(f"using the daemon at {url}")

        tag = os.urandom(8).hex()
        environ = {**os.environ, "PERFD_URL": url, "PERFD_TAG": tag}
        if settings.token:
            environ["PERFD_TOKEN"] = settings.token
        _set_python_path(environ, attach=not (arguments.no_attach or options.disabled))
        connection = Connection(url, settings.token, _TIMEOUT_SECONDS, max_reply_bytes=1 << 28)
        watcher = Watcher(connection, tag, options.interval, arguments.log)
        watcher.start()
        stack.callback(watcher.stop)
        started_at = time.monotonic()
        exit_code = supervisor.run(command, environ)
        wall_seconds = time.monotonic() - started_at
        _report_ending(url, settings.token, tag, exit_code, supervisor.cancelled_at)

    summary = _summary.summarize(
        watcher.runs.values(), exit_code, wall_seconds, watcher.earlier_findings()
    )
    if watcher.problem:
        say(f"the summary may be incomplete: {watcher.problem}")
    for line in _summary.as_text(summary):
        show(line)
    if arguments.summary:
        try:
            Path(arguments.summary).write_text(json.dumps(summary, indent=2) + "\n")
        except OSError as error:
            say(f"cannot write to {arguments.summary}: {error.strerror}")
            show(json.dumps(summary))
    return exit_code


def _report_ending(
    url: str, token: str | None, tag: str, exit_code: int, cancelled_at: float | None
) -> None:
    """Tell the daemon how the command ended. An older daemon answers 404, which is harmless."""
    since_cancel = None if cancelled_at is None else time.monotonic() - cancelled_at
    ending = Ending(tag=tag, exit_code=exit_code, seconds_since_cancel=since_cancel)
    with (
        contextlib.closing(Connection(url, token, _TIMEOUT_SECONDS)) as connection,
        contextlib.suppress(DaemonError),  # the watcher's last look names a daemon that is down
    ):
        connection.request(ENDINGS_PATH, ending)


def _set_python_path(environ: dict[str, str], *, attach: bool) -> None:
    """The folder's sitecustomize attaches to trainers. An outer `perfd run` may have added it."""
    given = environ.pop("PYTHONPATH", "")
    entries = [entry for entry in given.split(os.pathsep) if given and entry != _BOOT_FOLDER]
    if entries := [_BOOT_FOLDER] * attach + entries:
        environ["PYTHONPATH"] = os.pathsep.join(entries)


def _check_outputs(summary: str | None, log: str | None) -> None:
    """Find out now, not after hours of training."""
    paths = [Path(name) for name in (summary, log) if name is not None]
    for path in paths:
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            cause = "it is a folder" if path.is_dir() else "it is not writable"
            if not path.parent.is_dir():
                cause = f"there is no folder {path.parent}"
            raise CommandError(f"cannot write to {path}: {cause}")
    if len(paths) == 2 and paths[0].resolve() == paths[1].resolve() and not path.is_char_device():
        raise CommandError("--summary would overwrite --log: give them different files")


def _is_usable(url: str, token: str | None) -> bool:
    problem = None
    with contextlib.closing(Connection(url, token, _TIMEOUT_SECONDS)) as connection:
        try:
            health = connection.request(HEALTH_PATH)
        except DaemonError:
            health = {}
    if health.get("service") == "perfd":
        if not health.get("write_problem"):
            return True
        problem = f"the daemon at {url} would refuse this job ({health['write_problem']})"
    elif os.environ.get("PERFD_URL"):
        problem = f"no daemon answers at {url}"
    if problem:
        say(f"{problem}; starting a private one")
    return False


def _start_private_daemon(settings: Settings, stack: contextlib.ExitStack) -> str:
    daemon = start_daemon(settings.open_to_itself())
    stack.callback(daemon.stop)
    url = daemon.address.local_url
    say(f"live figures are at {url}/metrics")
    return url
