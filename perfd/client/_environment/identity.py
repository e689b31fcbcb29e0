"""Identifies who is reporting: the run, the rank and the node."""

import os
import socket
from dataclasses import dataclass

from perfd.client._environment.launchers import Environ, RankInfo, find_rank_info, restarts
from perfd.client._environment.run_name import default_name
from perfd.client._options import clean_text
from perfd.protocol import read_boot_id

_LAUNCH_VARIABLES = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")


@dataclass(frozen=True)
class Identity:
    run: str
    rank_info: RankInfo
    host: str = ""
    boot_id: str = ""
    launch_id: str = ""
    restarts: int = 0


class RunCounter:
    """Counts this process's runs that have reported."""

    def __init__(self) -> None:
        self.unnamed_runs = 0
        self._reporting_pid: int | None = None  # a forked child has another

    @property
    def has_reported(self) -> bool:
        return self._reporting_pid == os.getpid()

    def count_run(self, *, is_unnamed: bool) -> int:
        """Count a run's first report, and return the `ordinal` for `identify`."""
        self._reporting_pid = os.getpid()
        self.unnamed_runs += is_unnamed
        return self.unnamed_runs


run_counter = RunCounter()


def identify(
    run: str | None, environ: Environ, ordinal: int = 1, group: tuple[int, int] | None = None
) -> Identity:
    """Read the identity. `ordinal` numbers a process's unnamed runs, so that their names differ."""
    rank_info = find_rank_info(environ, group)
    if run is None:
        run = default_name(rank_info, environ) + (f"-{ordinal}" if ordinal > 1 else "")
    return Identity(
        run=clean_text(run),
        rank_info=rank_info,
        host=clean_text(socket.gethostname()),
        boot_id=read_boot_id(),
        launch_id=clean_text("/".join(environ.get(name, "") for name in _LAUNCH_VARIABLES)),
        restarts=restarts(environ),
    )
