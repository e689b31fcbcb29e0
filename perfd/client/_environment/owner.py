"""Finds who owns this process: its user, its Slurm job and its Kubernetes namespace."""

import getpass
from collections.abc import Mapping

from perfd._fields import MAX_TEXT
from perfd._interrupts import suppress
from perfd.client._options import clean_text

with suppress(ImportError):  # Windows has none
    import pwd  # noqa: F401  (getpass loads it lazily, which must not race with a fork)

_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


def find_labels(environ: Mapping[str, str]) -> dict[str, str]:
    """Call this only on the sender's thread. The login name may come from a server."""
    found = {
        "user": environ.get("SLURM_JOB_USER") or _login_name(),
        "slurm_job": environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID"),
        "slurm_account": environ.get("SLURM_JOB_ACCOUNT"),
        "slurm_partition": environ.get("SLURM_JOB_PARTITION"),
        "k8s_namespace": environ.get("POD_NAMESPACE") or _namespace(),
    }
    return {key: clean_text(value.strip()) for key, value in found.items() if value}


def _login_name() -> str | None:
    with suppress(KeyError, OSError, ImportError):  # a container's user may have no name
        return getpass.getuser()
    return None


def _namespace() -> str | None:
    with suppress(OSError, ValueError), open(_NAMESPACE_FILE, encoding="utf-8") as file:
        return file.read(MAX_TEXT)
    return None
