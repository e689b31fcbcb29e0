"""Holds the process's default session, which `perfd.client`'s functions and the callbacks share."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from perfd.client._environment.identity import run_counter
from perfd.client._environment.launchers import in_worker_process
from perfd.client._environment.run_name import is_torchruns_child
from perfd.client._lifecycle import is_sending
from perfd.client._log import WarnOnce, warn
from perfd.client._options import Options, resolve
from perfd.client._session import Session

session: Session | None = None
_init_arguments: dict[str, Any] = {}  # those that the script gave to its latest init()
_lock = threading.RLock()
_log_without_a_session = WarnOnce(strict=False)


def current_log() -> WarnOnce:
    return session.log if session else _log_without_a_session


def check_arguments(arguments: Mapping[str, Any]) -> Options:
    """Read arguments of `init()` without the variables. Raise if one is wrong."""
    return resolve(arguments, {})


def init(arguments: Mapping[str, Any]) -> Session:
    """Replace the default session with a new one."""
    global session, _init_arguments
    with _lock:
        new = Session(resolve(arguments, os.environ))
        given = {name: value for name, value in arguments.items() if value is not None}
        # First, so that an interrupt cannot leave a session that sends and that nobody can end.
        earlier, session, _init_arguments = session, new, given
        new.start(earlier)
        return new


def announce(given: Mapping[str, Any], group: tuple[int, int] | None = None) -> None:
    """Report that this process is there, so that a hang or a crash before its first step shows.

    `group` is its rank and world size, for a process that is about to join a process group.
    """
    with _lock:
        options = options_with(given)
        if options.disabled:
            Session.withdraw_provisional()
        elif not (is_sending() or has_reported() or Session.has_own_client):
            Session(options).start_provisionally(group)


def announce_a_rank() -> None:
    """Announce this process if torchrun has started it, since it is then surely a rank."""
    if is_torchruns_child(os.environ) and not in_worker_process():
        announce({})


def options_with(given: Mapping[str, Any]) -> Options:
    """Return the options that a callback with these arguments would have. Log nothing."""
    return resolve({**_init_arguments, **given}, os.environ, lambda *_: None)


def init_for_script(given: Mapping[str, Any]) -> None:
    """Add these arguments to those of the script's own `init()`."""
    init({**_init_arguments, **given})


def make_automatic(automatic: Session, given: Mapping[str, Any]) -> None:
    """Let the script's first `report()` withdraw this session's counts, and start afresh."""

    def give_way() -> Session:
        global session
        with _lock:
            if session is automatic:
                options = options_with(given).with_warmup()
                session = Session(options)
                session.replace_automatic(automatic)
            return get_session()

    automatic.give_way, automatic.recorder.is_automatic = give_way, True


def init_for_callback(found: Mapping[str, Any], given: Mapping[str, Any], ordinal: int) -> Session:
    """Replace the default session with one that a callback owns.

    `found` are the arguments of `init()` that come from the trainer. The variables, the script's
    own `init()` and the callback's `given` arguments override them, in that order. `ordinal` is
    the number of callbacks made before this one, which a spawned process names its run by.
    """
    global _init_arguments
    earlier = _init_arguments
    arguments = {n: v for n, v in found.items() if not os.environ.get(f"PERFD_{n.upper()}")}
    arguments |= {**earlier, "scope": "rank", "cumulative": False, "reporting_rank": 0, **given}
    if arguments["scope"] == "job":
        arguments.pop("shared_by", None)
    if in_worker_process():
        run_counter.unnamed_runs = run_counter.unnamed_runs or ordinal
    new = init(arguments)
    new.owned_by_callback, _init_arguments = True, earlier
    return new


def script_reports_itself() -> bool:
    """Return whether the script has reported, or has said whose counts it will report."""
    if _init_arguments.keys() & {"scope", "cumulative"}:
        return True
    return session is not None and session.is_recording and not session.owned_by_callback


def is_set(name: str, given: Mapping[str, Any]) -> bool:
    """Return whether an argument or a variable sets this option."""
    return name in {**_init_arguments, **given} or bool(os.environ.get(f"PERFD_{name.upper()}"))


def has_own_client() -> bool:
    return Session.has_own_client


def has_reported() -> bool:
    return run_counter.has_reported


def get_session() -> Session:
    """Return the default session. Without `init()`, the first call creates it."""
    global session
    if session is not None:
        return session
    with _lock:
        if session is None:
            # Without init() there is no start to time a first step from.
            session = Session(resolve({}, os.environ).with_warmup())
            if session.options.peak_tflops == "measure" and not session.options.disabled:
                warn(
                    "the peak is not measured, because training may have begun. To measure it, "
                    "call init() before training"
                )
        return session


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
