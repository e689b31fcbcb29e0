"""Run a training command, and print a summary of its MFU and throughput when it ends."""

import argparse
import contextlib
import os
import shlex
import time
from dataclasses import replace
from pathlib import Path

from perfd._records import Json
from perfd._records.comparison import percent, why_no_mfu
from perfd._records.folder import Writer, default_folder
from perfd._records.secrets import Secrets
from perfd.cli import _summary
from perfd.cli._arguments import GATE_FAILED, parse_share
from perfd.cli._child import Supervisor
from perfd.cli._daemon import add_flags, given_flags, settings_from, start_daemon
from perfd.cli._launch import Launch
from perfd.cli._messages import CommandError, say, show
from perfd.cli._reader import Reader
from perfd.cli._summary_file import SummaryFile
from perfd.cli._watcher import Watcher
from perfd.client._options import resolve
from perfd.client._transport import Connection, DaemonError, RefusedError, why_not_reached
from perfd.protocol import ENDINGS_PATH, HEALTH_PATH, Ending
from perfd.server.settings import Address, Settings, flag_of

_TIMEOUT_SECONDS = 3.0
_FOREVER_SECONDS = 1e9
_OWN_SETTINGS = ("token", "read_token", "records")  # these also apply beside a running daemon
_BOOT_FOLDER = str(Path(__file__).absolute().parents[1] / "integrations/_boot")
_EPILOG = """\
The daemon:
  perfd uses the daemon at PERFD_URL, or at http://127.0.0.1:9473. A private
  daemon uses plain HTTP, and stops with the command. The command gets
  PERFD_URL, PERFD_TAG, any tokens, and a folder on PYTHONPATH. The summary
  covers the runs that have this tag. It misses a trainer that reports to
  another daemon with init(url=...).

The summary:
  loss      the three largest avoidable losses of 2% or more
  note      a finding that held at the end, or why a figure is unknown
  earlier   a finding that had cleared (perfd keeps the last 16)
  evidence  the stacks or exceptions of the latest hang or crash
  Shares below 0.05% are left out.

Signals:
  perfd forwards SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2 and
  SIGALRM, and waits for the command to end. Add --no-forward-signals if the
  sender signals every process: scancel, systemd's default KillMode, or
  `kill -- -PGID`. perfd still records the cancel. Do not add it under Docker
  or Kubernetes, or for `kill PID`: the command would never get the signal.
  Ctrl-C and Ctrl-\\ in a terminal reach the command once, without the flag.

Exit code:
  The command's own, or 128 + N if signal N killed it. A later problem with
  the summary, the log or the record does not change that code. Otherwise:
  2         a flag is wrong, or --summary or --log is not writable. The
            command was not started
  3         the command exited with 0, and --min-mfu failed for any run
  126, 127  the command cannot be run, or was not found"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    parser.usage = "perfd run [options] [settings] -- COMMAND..."
    parser.add_argument(
        "--summary", metavar="FILE", help="also write the summary to this file, as JSON"
    )
    parser.add_argument(
        "--log",
        metavar="FILE",
        help="append one JSON line for each live run to this file, every PERFD_INTERVAL seconds (2 "
        "by default). A run without live ranks gets a line only when it changes. A line's rates "
        "are the live ones, and its `overall` has the others",
    )
    records = parser.add_mutually_exclusive_group()
    records.add_argument(
        "--records",
        metavar="DIR",
        help="save the run's record in this folder (default: PERFD_RECORDS, or "
        "$XDG_STATE_HOME/perfd/runs, or ~/.local/state/perfd/runs)",
    )
    records.add_argument(
        "--no-records", action="store_true", help="do not save a record of the run"
    )
    parser.add_argument(
        "--min-mfu",
        metavar="SHARE",
        help="exit with code 3 if the MFU is unknown or below this share, such as 0.3 or 30%% "
        "(default: no check)",
    )
    parser.add_argument(
        "--no-attach",
        action="store_true",
        help="do not count PyTorch loops and trainers automatically. perfd then counts only what "
        "the script itself reports",
    )
    parser.add_argument(
        "--no-forward-signals",
        action="store_true",
        help="do not forward signals to the command. Use this under Slurm or systemd, which "
        "already send signals to the command",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add_flags(
        parser,
        "settings of the private daemon, which starts if no daemon answers at PERFD_URL",
        without=("records", "tls_cert", "tls_key"),
        listen="a free port on 127.0.0.1",
        expire_after="never",
    )


def main(arguments: argparse.Namespace) -> int:
    _check_outputs(arguments.summary, arguments.log)
    summary_file = SummaryFile(Path(arguments.summary)) if arguments.summary else None
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise CommandError("name a command to run, as in `perfd run -- python train.py`")
    min_mfu = parse_share(arguments.min_mfu, "--min-mfu")
    settings = settings_from(
        arguments, listen=Address("127.0.0.1", 0), expire_after=_FOREVER_SECONDS
    )

    supervisor = Supervisor(forward_signals=not arguments.no_forward_signals)
    secrets = Secrets(command, {**os.environ, **_token_variables(settings)})
    writer = None
    if not arguments.no_records:
        folder = Path(settings.records or default_folder(os.environ))
        writer = Writer(folder, say, is_private=not settings.records, secrets=secrets)
    with contextlib.closing(writer) if writer else contextlib.nullcontext():
        launch = Launch(secrets.command, writer)
        _supervise(supervisor, command, launch, secrets, replace(settings, records=None), arguments)

    summary = secrets.hide(launch.summary())
    reports = {
        run["run"]: _report_command(writer, launch.record_id(run["run"]), arguments)
        for run in summary["runs"]
    }
    for line in _summary.as_text(summary, reports):
        show(line)
    if summary_file:
        summary_file.write(summary)
    has_passed = min_mfu is None or _passes(summary["runs"], min_mfu)
    return int(summary["exit_code"] or (0 if has_passed else GATE_FAILED))


def _supervise(
    supervisor: Supervisor,
    command: list[str],
    launch: Launch,
    secrets: Secrets,
    settings: Settings,
    arguments: argparse.Namespace,
) -> None:
    """Run the command beside a daemon, and tell `launch` how it goes."""
    options = resolve({}, {**os.environ, "PERFD_STRICT": "0"})
    if options.disabled:
        say("PERFD_DISABLED is set, so the command will report nothing")
    with contextlib.ExitStack() as stack:
        url = options.url
        unused = [flag_of(name) for name in given_flags(arguments) if name not in _OWN_SETTINGS]
        if not _is_usable(url, settings):
            url = _start_private_daemon(settings, stack)
        elif unused:
            say(
                f"using the daemon at {url}. It keeps its own settings, so perfd ignores "
                f"{' '.join(unused)}"
            )
        else:
            say(f"using the daemon at {url}")

        tag = os.urandom(8).hex()
        environ = {**os.environ, "PERFD_URL": url, "PERFD_TAG": tag, **_token_variables(settings)}
        _set_python_path(environ, attach=not (arguments.no_attach or options.disabled))
        connection = Reader(url, settings.token, settings.read_token, _TIMEOUT_SECONDS)
        watcher = Watcher(connection, tag, launch, options.interval, arguments.log, secrets)
        launch.start()
        watcher.start()
        try:
            exit_code = supervisor.run(command, environ)
        except CommandError as error:
            watcher.stop()
            launch.end(error.exit_code, time.monotonic())
            raise
        ended_at = time.monotonic()
        _report_ending(url, settings.token, tag, exit_code, supervisor.cancelled_at)
        watcher.stop()
        launch.end(exit_code, ended_at)
    if watcher.problem:
        say(f"the summary may be incomplete: {watcher.problem}")


def _token_variables(settings: Settings) -> dict[str, str]:
    tokens = {"PERFD_TOKEN": settings.token, "PERFD_READ_TOKEN": settings.read_token}
    return {name: token for name, token in tokens.items() if token}


def _report_command(
    writer: Writer | None, record_id: str, arguments: argparse.Namespace
) -> str | None:
    """Return the command that shows a run's full report, if any file has it."""
    if path := writer and writer.saved_path(record_id):
        which = path.absolute() if arguments.records else record_id
    elif arguments.summary and Path(arguments.summary).parts[:2] != ("/", "dev"):
        which = Path(arguments.summary).absolute()
    else:
        return None
    return f"perfd report {shlex.quote(str(which))}"


def _passes(runs: list[Json], min_mfu: float) -> bool:
    """Say how each run has done. One that was not measured fails."""
    problems = [] if runs else ["nothing was measured"]
    for run in runs:
        if why := why_no_mfu(run):
            problems.append(f"{run['run']} {why}")
        elif run["mfu_ratio"] < min_mfu:
            problems.append(f"{run['run']} has an MFU of {100 * run['mfu_ratio']:.4g}%")
    for problem in problems:
        say(f"--min-mfu {percent(min_mfu)} failed: {problem}")
    if not problems:
        say(f"--min-mfu {percent(min_mfu)} passed")
    return not problems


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
        raise CommandError("--summary and --log name the same file: give them different files")


def _is_usable(url: str, settings: Settings) -> bool:
    try:
        refusal = _refusal(url, settings)
    except DaemonError as error:
        if os.environ.get("PERFD_URL"):
            say(f"{why_not_reached(url, error)}. perfd starts a private daemon instead")
        return False
    if refusal:
        say(
            f"the daemon at {url} would refuse this job ({refusal}). perfd starts a private daemon "
            "instead"
        )
    return not refusal


def _refusal(url: str, settings: Settings) -> str | None:
    """Return why a daemon would refuse this job. Raise if none answers."""
    with contextlib.closing(Connection(url, settings.token, _TIMEOUT_SECONDS)) as connection:
        try:
            health = connection.request(HEALTH_PATH)
        except RefusedError as error:
            return str(error)
    if health.get("service") != "perfd":
        raise DaemonError("the server there is not a perfd daemon")
    return health.get("write_problem")


def _start_private_daemon(settings: Settings, stack: contextlib.ExitStack) -> str:
    if settings.tls_cert or settings.tls_key:  # the trainer may not trust that certificate
        say("the private daemon ignores PERFD_TLS_CERT and PERFD_TLS_KEY, and uses plain HTTP")
    daemon = start_daemon(replace(settings, tls_cert=None, tls_key=None).open_to_itself())
    stack.callback(daemon.stop)
    url = daemon.address.local_url
    say(f"live metrics are at {url}/metrics")
    return url
