"""Makes the default run name. It is the same on all ranks of a job, and differs between jobs.

It is the script's name, plus the first of these that applies:

    Launch                                    Example             Stays the same for
    Slurm: the job, and a step other than 0   train-4711.2        requeues
      one launcher on one node: also a hash   train-4711-9f3c     requeues
        of the arguments
      Ray workers on one node: also a hash    worker-4711-07b2    only this launch
        of the master's address
    torchrun with --rdzv-id                   train-llama         every launch with that id
    Open MPI, or one node: a hash             train-05cee7ba      torchrun's own restarts
    Several nodes: the master's address       train-node1:29500   every launch at that address

`identify` adds "-2" to the name of a process's second unnamed run.
"""

import os
import re
import socket
import sys
import zlib
from pathlib import Path

from perfd._interrupts import suppress
from perfd.client._environment.launchers import (
    Environ,
    RankInfo,
    has_loopback_master,
    in_worker_process,
    slurm_step,
    slurm_tasks,
)

_RANK_VARIABLE = re.compile(rb"(?:^|\0)(?:RANK|LOCAL_RANK|PADDLE_TRAINER_ID)=")
_RANK_ARGUMENT = re.compile(r"--local[-_]rank[= ][0-9]+ ?")
_WORKER_ARGUMENT = re.compile(r"--(raylet-name|worker-id)[= ]")
_RANDOM_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9]{30,}")


def default_name(info: RankInfo, environ: Environ) -> str:
    return f"{_program()[:64]}-{_job(info, environ)[:128]}"


def shown_default_name(info: RankInfo, environ: Environ) -> str:
    """Describe the default name for `perfd doctor`, with placeholders for what only the script
    knows.
    """
    job = _job(info, environ)
    is_given = any(job in environ.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"))
    return "<script>-" + (
        job
        if is_given
        else re.sub(r"^[0-9a-f]{8}$|(?<=-)[0-9a-f]{4}$", "<digest of the launch>", job)
    )


def is_torchruns_child(environ: Environ) -> bool:
    """Return whether torchrun itself started this process. A rank's helpers have its variables."""
    parents = _proc(os.getppid(), "environ") if "TORCHELASTIC_RUN_ID" in environ else b""
    return bool(parents) and b"TORCHELASTIC_RUN_ID=" not in parents


def _program() -> str:
    path = Path(sys.argv[0] if sys.argv else "")
    name = path.parent.name if path.stem == "__main__" else path.stem
    return name if name and not name.startswith("-") else "python"


def _digest(*parts: object) -> str:
    return f"{zlib.crc32(ascii(parts).encode()):08x}"


def _job(info: RankInfo, environ: Environ) -> str:
    if slurm_job := environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID"):
        return slurm_job + _part_of_slurm_job(info, environ)

    run_id = environ.get("TORCHELASTIC_RUN_ID", "")
    if run_id.lower() not in ("", "none"):
        return run_id[:8] if _RANDOM_ID.fullmatch(run_id) else run_id

    mpi_job = environ.get("PMIX_NAMESPACE") or environ.get("OMPI_MCA_ess_base_jobid")
    if info.launcher == "mpi" and mpi_job:
        # Open MPI 4 hashes its job ids into 16 bits, but also hands out a random key.
        return _digest(mpi_job, environ.get("OMPI_MCA_orte_precondition_transports"))

    master = _master(info, environ)
    if info.local_world_size is None:
        one_node = info.world_size == 1 or not master or has_loopback_master(environ)
    else:
        one_node = info.local_world_size == info.world_size
    if not one_node:
        return master or f"{info.world_size}-ranks"

    # torchrun's agent makes LOG_DIR/<random>/attempt_N/<local rank>/error.json.
    agent = re.match(r"(.+)/attempt_[0-9]+/", environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if agent:
        return _digest(socket.gethostname(), agent[1])
    pid = os.getpid() if info.world_size == 1 else _launcher_pid(environ)
    return _digest(socket.gethostname(), pid, _start_ticks(pid), master)


def _part_of_slurm_job(info: RankInfo, environ: Environ) -> str:
    """Tell apart the trainings in one allocation, by what a requeue leaves alone."""
    step, tasks = slurm_step(environ), slurm_tasks(environ) or 1
    here = info.local_world_size or 1
    # A job that was started with one srun per node has another step id on each.
    suffix = f".{step}" if step and tasks * here >= info.world_size else ""
    if tasks == 1 and here == info.world_size:  # a script or shell, which may start several
        suffix += "-" + _digest(_shared_arguments(info, environ))[:4]
    return suffix


def _shared_arguments(info: RankInfo, environ: Environ) -> str:
    """Return what the command lines of all the ranks have in common."""
    arguments = _RANK_ARGUMENT.sub("", " ".join(sys.argv))
    if info.world_size > 1 and _WORKER_ARGUMENT.search(arguments):
        return _master(info, environ)  # a Ray worker's arguments describe only that worker
    return arguments.strip()


def _master(info: RankInfo, environ: Environ) -> str:
    if info.launcher == "paddle":
        endpoints = environ.get("PADDLE_MASTER") or environ.get("PADDLE_TRAINER_ENDPOINTS", "")
        return endpoints.partition(",")[0]
    return ":".join(filter(None, (environ.get("MASTER_ADDR"), environ.get("MASTER_PORT"))))


def _proc(pid: int, name: str) -> bytes:
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""


def _stat(pid: int) -> list[bytes]:
    """Read the fields of /proc/PID/stat after the command, which may itself hold spaces."""
    return _proc(pid, "stat").rpartition(b")")[2].split()


def _start_ticks(pid: int) -> list[bytes]:
    """Read a process's start time, which tells processes apart when containers reuse pids."""
    return _stat(pid)[19:20]


def _launcher_pid(environ: Environ) -> int:
    """Find the process that started this node's ranks, above any wrapper script."""
    if environ.get("LOCAL_RANK") == "0" and "RANK" not in environ and not in_worker_process():
        return os.getpid()  # Lightning's first rank starts the others
    pid = os.getppid()
    while _RANK_VARIABLE.search(_proc(pid, "environ")) and (stat := _stat(pid)):
        pid = int(stat[1])
    return pid
