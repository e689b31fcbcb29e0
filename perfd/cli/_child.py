"""Runs a command as if perfd were not there: same streams, signals and exit code."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable, Mapping, Sequence

from perfd.cli._messages import CommandError

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_CANCELS = {signal.SIGTERM, signal.SIGINT}
# A scheduler signals a job's processes one by one, so the command can die before our turn comes.
_LATE_SIGNAL_SECONDS = 0.2
_ONE_CANCEL_SECONDS = 5.0  # signals this close together are one cancel, which began with the first


class Supervisor:
    """Create it before any thread: it blocks the signals that it later waits for."""

    def __init__(self, *, forward_signals: bool = True) -> None:
        if not hasattr(os, "posix_spawnp"):
            raise CommandError(
                "`perfd run` needs Linux or macOS. On this system, use `perfd serve`"
            )
        self.cancelled_at: float | None = None  # the latest SIGTERM or SIGINT, by time.monotonic()
        self._forward_signals = forward_signals
        self._awaited = {getattr(signal, name) for name in _PASSED_ON} | {signal.SIGCHLD}
        signal.signal(signal.SIGCHLD, lambda *_: None)  # an ignored signal may never arrive
        self._original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._awaited)

    def run(self, command: Sequence[str], environ: Mapping[str, str]) -> int:
        """Return the command's exit code, or 128 plus the signal that killed it."""
        try:
            pid = os.posix_spawnp(
                command[0],
                list(command),
                environ,
                setsigmask=self._original_mask,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these
            )
        except (FileNotFoundError, ValueError):
            raise CommandError(f"command not found: {command[0]}", 127) from None
        except OSError as error:
            raise CommandError(f"cannot run {command[0]}: {error.strerror}", 126) from None
        while True:
            number, from_keyboard = self._next_signal()
            if number == signal.SIGCHLD:
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    break
                continue
            self._note({number})
            # The terminal sends Ctrl-C to the command too. A second one could abort its save.
            if self._forward_signals and not from_keyboard:
                os.kill(pid, number)
        code = os.waitstatus_to_exitcode(status)
        if code and self.cancelled_at is None:
            time.sleep(_LATE_SIGNAL_SECONDS)
        self._note(signal.sigpending())
        return code if code >= 0 else 128 - code

    def _note(self, numbers: Iterable[int]) -> None:
        now = time.monotonic()
        is_new = self.cancelled_at is None or now - self.cancelled_at > _ONE_CANCEL_SECONDS
        if is_new and _CANCELS.intersection(numbers):
            self.cancelled_at = now

    def _next_signal(self) -> tuple[int, bool]:
        if hasattr(signal, "sigwaitinfo"):
            info = signal.sigwaitinfo(self._awaited)
            number, from_terminal = info.si_signo, info.si_code > 0  # the kernel's, not kill()'s
        else:
            number, from_terminal = signal.sigwait(self._awaited), _is_in_foreground()
        return number, from_terminal and number in (signal.SIGINT, signal.SIGQUIT)


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False
