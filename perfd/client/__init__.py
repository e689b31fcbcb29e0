"""What runs inside the trainer. It needs the standard library alone.

    import perfd
    perfd.client.report(step, tokens, flops)

After `init`, nothing here raises, waits for the network, joins a collective or synchronises a
device. The functions act on one Client for the whole process.
"""

import os
import threading
from contextlib import AbstractContextManager
from typing import Any, Literal

from perfd.client._client import Client
from perfd.protocol import Scope

__all__ = ["Client", "finish", "init", "pause", "report", "stats"]

_default: Client | None = None
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def _create_default() -> Client:
    global _default
    with _lock:
        if _default is None:
            _default = Client._on_first_use()
        return _default


def init(
    run: str | None = None,
    *,
    url: str | None = None,
    shared_by: int | None = None,
    scope: Scope | None = None,
    reporting_rank: int | None = None,
    cumulative: bool | None = None,
    devices: int | None = None,
    device_name: str | None = None,
    precision: object = None,
    peak_tflops: float | Literal["measure"] | None = None,
    total_steps: int | None = None,
    warmup_steps: int | None = None,
    attention: str | None = None,
) -> None:
    """Start a run with these options, which `Client` describes. Optional; ends any earlier run."""
    global _default
    client = Client(**locals())
    with _lock:
        earlier, _default = _default, client
    if earlier is not None:
        earlier._end("exited", deadline=0.0)


def report(
    step: Any,
    tokens: Any,
    flops: Any = None,
    *,
    padding_tokens: Any = 0,
    padding_flops: Any = 0,
    recompute_flops: Any = 0,
    samples: Any = 0,
) -> None:
    """Record the work since the previous call.

    Each count is a number, a numpy scalar or a one-element tensor on the CPU or a GPU.

    Args:
        step: The optimizer step. Micro-batches of one step may each report under its number.
        tokens: Tokens, without padding.
        flops: The whole model's forward and backward FLOPs over those tokens, without
            recomputation. Without it there is throughput but no MFU.
        padding_tokens: Padding positions that were run.
        padding_flops: FLOPs spent on them.
        recompute_flops: FLOPs spent on recomputing activations.
        samples: Samples.
    """
    (_default or _create_default()).report(
        step,
        tokens,
        flops,
        padding_tokens=padding_tokens,
        padding_flops=padding_flops,
        recompute_flops=recompute_flops,
        samples=samples,
    )


def pause(name: str = "other") -> AbstractContextManager[None]:
    """Mark time without steps, such as "checkpoint" or "eval", so that it is no stall."""
    return (_default or _create_default()).pause(name)


def stats() -> dict[str, Any]:
    """The run's figures from the daemon's last reply; empty before the first. Never blocks."""
    return _default.stats() if _default else {}


def finish() -> None:
    """Say that the run ended well. Waits up to a second for the last snapshot to go."""
    if _default:
        _default.finish()
