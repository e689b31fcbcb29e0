"""Finds this process's rank in its job, from torch.distributed or the launcher's variables."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

from perfd.protocol import MAX_INTEGER, MAX_RANKS

Environ = Mapping[str, str]

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # the batch script's and salloc's shell's ids lie above


@dataclass(frozen=True)
class RankInfo:
    launcher: str = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    local_world_size: int | None = None


def _integer(environ: Environ, *names: str) -> int | None:
    """Read the first of these variables that holds a natural number."""
    for name in names:
        if re.fullmatch(r"[0-9]{1,18}", text := environ.get(name, "").strip()):
            return int(text)
    return None


def restarts(environ: Environ) -> int:
    """Return how often the launchers say that they have restarted this job."""
    counts = (_integer(environ, f"{name}_RESTART_COUNT") for name in ("SLURM", "TORCHELASTIC"))
    return min(sum(count or 0 for count in counts), MAX_INTEGER)


def slurm_step(environ: Environ) -> int | None:
    """Return the id of the `srun` step around this process. A batch script alone has none."""
    step = _integer(environ, "SLURM_STEP_ID", "SLURM_STEPID")
    return step if step is not None and step < _FIRST_SPECIAL_SLURM_STEP else None


def slurm_tasks(environ: Environ) -> int | None:
    """Count the tasks only inside `srun`. `sbatch --ntasks=8` alone starts one process."""
    if slurm_step(environ) is None:
        return None
    return _integer(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


def _slurm_tasks_here(environ: Environ) -> int | None:
    """Look this node up in a list such as `8(x2),4`."""
    node = _integer(environ, "SLURM_NODEID") or 0
    layout = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE", "")
    for tasks, repeats in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", layout):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None


def has_loopback_master(environ: Environ) -> bool:
    address = environ.get("MASTER_ADDR", "")
    return address in ("localhost", "::1", "0.0.0.0") or address.startswith("127.")


def _from_variables(environ: Environ) -> RankInfo:
    def read(*names: str) -> int | None:
        return _integer(environ, *names)

    # Innermost launcher first: `srun torchrun` leaves both sets of variables.
    candidates = {
        "torchrun": (
            read("RANK"),
            read("WORLD_SIZE"),
            read("LOCAL_RANK"),
            read("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),  # the second is DeepSpeed's
        ),
        "paddle": (
            read("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"),
            read("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE"),
            read("PADDLE_RANK_IN_NODE", "PADDLE_LOCAL_RANK"),
            read("PADDLE_LOCAL_SIZE"),
        ),
        "mpi": (
            read("OMPI_COMM_WORLD_RANK"),
            read("OMPI_COMM_WORLD_SIZE"),
            read("OMPI_COMM_WORLD_LOCAL_RANK"),
            read("OMPI_COMM_WORLD_LOCAL_SIZE"),
        ),
        "slurm": (
            read("SLURM_PROCID"),
            slurm_tasks(environ),
            read("SLURM_LOCALID"),
            _slurm_tasks_here(environ),
        ),
    }
    found = [
        RankInfo(launcher, rank, world, local_rank, min(local_world or 0, world) or None)
        for launcher, (rank, world, local_rank, local_world) in candidates.items()
        if rank is not None and world is not None and rank < world <= MAX_RANKS
    ]
    if not found:
        return RankInfo(local_rank=read("LOCAL_RANK"))
    # Scripts copy the real launcher's rank into RANK for torch, and leave out the local sizes.
    # A platform may also set RANK per node, under a launcher that starts more ranks on each.
    widest = max(info.world_size for info in found)
    return max(
        (info for info in found if info.world_size == widest),
        key=lambda info: info.local_world_size is not None,
    )


def in_worker_process() -> bool:
    """Return whether multiprocessing started this process."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.current_process().name != "MainProcess"


def has_process_group() -> bool:
    # A build without distributed support lacks is_initialized.
    return bool(getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)())


def find_rank_info(environ: Environ, group: tuple[int, int] | None = None) -> RankInfo:
    """`group` is the rank and the world size of a process group that does not exist yet."""
    info = _from_variables(environ)
    if has_process_group():
        distributed = sys.modules["torch.distributed"]  # both calls read local state
        group = distributed.get_rank(), distributed.get_world_size()
    if group is None:
        return info
    rank, world_size = group
    if world_size != info.world_size:  # the variables describe some outer launcher
        info = RankInfo(local_rank=_integer(environ, "LOCAL_RANK"))
    if info.local_world_size is None and has_loopback_master(environ):
        info = replace(info, local_world_size=world_size)
    return replace(info, rank=rank, world_size=world_size)
