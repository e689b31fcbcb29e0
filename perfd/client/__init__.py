"""Reports a trainer's work to the daemon. It needs only the standard library.

    import perfd
    perfd.client.report(step, tokens, flops)

After `init`, nothing here raises, waits for the network, joins a collective or synchronises a
device. The functions share one run for the whole process.
"""

from collections.abc import Mapping
from typing import Any, Literal

from perfd.client import _blocks, _default
from perfd.client._client import Client
from perfd.protocol import Scope

__all__ = [
    "Client",
    "compute",
    "finish",
    "init",
    "load_state_dict",
    "pause",
    "phase",
    "progress",
    "report",
    "state_dict",
    "stats",
    "timed",
]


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
    labels: Mapping[str, str] | None = None,
) -> None:
    """Start a run with these options, which `Client` describes.

    You do not have to call this. If you do, it ends any earlier run of this process.
    """
    _default.init(dict(locals()))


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
        step: The optimizer step. You may report each micro-batch of a step with the same number.
        tokens: Tokens, without padding.
        flops: The whole model's forward and backward FLOPs over those tokens, without
            recomputation. Without `flops`, perfd reports throughput but no MFU.
        padding_tokens: Padding positions that were run.
        padding_flops: FLOPs spent on padding.
        recompute_flops: FLOPs spent on recomputing activations.
        samples: The number of samples.
    """
    (_default.session or _default.get_session()).report(
        (step, tokens, flops, padding_tokens, padding_flops, recompute_flops, samples)
    )


def pause(name: str = "other") -> _blocks.TimedBlock:
    """Time a pause in training, such as a checkpoint. Use it in a `with` or as a decorator.

    "checkpoint", "eval" and "data" are counted under those names, and any other name as "other".
    The run is not reported as stalled during a pause, up to the daemon's --pause-limit. A "data"
    pause is the exception: a long wait for data is a stall.
    """
    return _blocks.pause(_begin_pause, name)


def phase(name: str) -> _blocks.TimedBlock:
    """Time a named part of the step, such as "generation". Use it in a `with` or as a decorator.

    The phase's time counts as goodput. If a phase lasts longer than the daemon's --pause-limit,
    the run is reported as stalled. A run may have at most 16 phase names. Call this on the thread
    that calls `report`.
    """
    return _blocks.phase(lambda name: _default.get_session().begin_phase(name), name)


def timed(loader: _blocks.Loader) -> _blocks.Loader:
    """Wrap a loader, so that the time inside its `iter()` and `next()` counts as "data"."""
    return _blocks.timed(loader, _begin_pause)


def _begin_pause(name: str = "data") -> _blocks.End:
    """Begin a pause. This is not a lambda, so that the result of `timed` can be pickled."""
    return _default.get_session().begin_pause(name)


def compute() -> _blocks.TimedBlock:
    """Time work that this rank does without a collective, such as its forward pass.

    The daemon compares the ranks' times to find a slow device. On CUDA, events measure the times.
    """
    return _blocks.TimedBlock(lambda: _default.get_session().begin_compute())


def progress(stage: str, done: Any, total: Any = None) -> None:
    """Report that a preparation stage, such as tokenizing, has done `done` of `total` items."""
    _default.get_session().progress(stage, done, total)


def state_dict() -> dict[str, Any]:
    """Return this rank's totals since the run's first start, to save in a checkpoint.

    The result contains only JSON types.
    """
    return _default.get_session().state_dict()


def load_state_dict(state: object) -> None:
    """Restore the run's totals from a result of `state_dict()`.

    If `state` is None, nothing happens. If it is damaged, perfd logs a warning and ignores it.
    """
    _default.get_session().load_state_dict(state)


def stats() -> dict[str, Any]:
    """Return the run's figures from the daemon's last reply, or {} before the first reply.

    This never blocks.
    """
    return _default.session.stats() if _default.session else {}


def finish() -> None:
    """Report that the run has finished. This waits up to a second to send the last snapshot."""
    if _default.session:
        _default.session.finish()
