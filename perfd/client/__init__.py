"""Reports a trainer's work to the daemon. It needs only the standard library.

    import perfd
    perfd.client.report(step, tokens, flops)

After `init`, nothing here raises, waits for the network, joins a collective or synchronises a
device. The functions share one run for the whole process. Warnings go to the logger "perfd".

If several threads report, their counts are added. A forked child starts from zero, and sends
nothing unless it reports. If your signal handler raises inside a call, you get the exception. That
one call may be lost, and the totals stay valid. An exception that the handler raises inside a log
handler or a finalizer is dropped, also while perfd logs.

Use `pause`, `phase`, `timed` and `compute` on the thread that calls `report`, outside code that
`torch.compile` traces. An exception passes through them, and the time up to it counts. As
decorators, they do not time a generator or an `async def`.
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

    You do not have to call this. If you do, it ends any earlier run of this process. If that run
    has made no report, the new one keeps its preparation stages and its loaded state.

    perfd reads the rank and the world size here, and again at the first report. So you may call
    this before `init_process_group`.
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

    Each count is a number, a numpy scalar or a one-element tensor on the CPU or a GPU. perfd reads
    a GPU's tensor during a later call, so that work shows a report or two late.

    perfd drops a count that is NaN or negative, or that it cannot read without waiting: a tensor
    subclass such as DTensor, a tensor on mps or xla, a JAX array that is on a device or not ready,
    or a CUDA tensor during graph capture. That count's rate then leaves out the step.

    Args:
        step: The optimizer step. It may jump or go back. You may report each micro-batch of a step
            with the same number.
        tokens: Tokens, without padding.
        flops: The whole model's forward and backward FLOPs over those tokens, without
            recomputation. If a rank's tokens come without `flops`, or only with 0, perfd reports
            throughput but no MFU.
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

    A pause counts while it is still open. Of nested pauses, the innermost counts, but a wait for
    data belongs to any pause around it. On an accelerator, a pause lasts from the end of the work
    before it to the end of its own work.

    A daemon gives all its ranks the pauses of the rank that has the most. So if ranks pause at
    different times, call this on all of them.

    A pause may hold the GIL, as a large `pickle.dump` does, so perfd tells the daemon first. For
    that, this waits up to 20 ms, at most once in each PERFD_INTERVAL.
    """
    return _blocks.pause(_begin_pause, name)


def phase(name: str) -> _blocks.TimedBlock:
    """Time a named part of the step, such as "generation". Use it in a `with` or as a decorator.

    The phase's time counts as goodput. For work between steps, use `pause`, which also works inside
    a phase. If a phase lasts longer than the daemon's --pause-limit, the run is reported as
    stalled. That limit also holds with PERFD_PHASES=0. Call this on the thread that calls `report`.

    A run may have 16 names, of up to 64 characters each. "kernels", "waiting", "padding" and "rest"
    are taken. With a wrong or a further name, the block runs in the phase around it.

    Outside PyTorch, you can time the built-in phases yourself, as in `phase("backward")`.
    `phase("bubble")` times a wait for another pipeline stage.
    """
    return _blocks.phase(lambda name: _default.get_session().begin_phase(name), name)


def timed(loader: _blocks.Loader) -> _blocks.Loader:
    """Wrap a loader, so that the time inside its `iter()` and `next()` counts as "data".

    The result has the loader's type, length and attributes. Call this after anything that builds a
    new loader, such as Accelerate's `prepare`. A wait counts only for its own rank. So if the
    loader runs a collective, time it on all ranks.

    On an accelerator, a wait is the time in which the device is idle, or runs the loader's own
    copies and kernels. Loading while the device works costs nothing, even in a blocking copy.
    """
    return _blocks.timed(loader, _begin_pause)


def _begin_pause(name: str = "data") -> _blocks.End:
    """Begin a pause. This is not a lambda, so that the result of `timed` can be pickled."""
    return _default.get_session().begin_pause(name)


def compute() -> _blocks.TimedBlock:
    """Time work that this rank does without a collective, such as its forward pass.

    The daemon compares the ranks' times to find a slow device. On CUDA, events measure the times.
    You do not need this where perfd times the phases. It is not timed inside a pause.

    DDP broadcasts a model's buffers before the forward pass. If your model has buffers, decorate
    the inner model's `forward`. Do not put this around tensor-parallel layers, which run
    collectives. Without device events, as in JAX, the block must wait for its result.
    """
    return _blocks.TimedBlock(lambda: _default.get_session().begin_compute())


def progress(stage: str, done: Any, total: Any = None) -> None:
    """Report that a preparation stage, such as tokenizing, has done `done` of `total` items.

    If `done` falls, the stage starts again. A rank keeps its latest 16 stages. Progress prevents a
    stall only before the first step. After it, put the work in a `pause`.
    """
    _default.get_session().progress(stage, done, total)


def state_dict() -> dict[str, Any]:
    """Return this rank's totals since the run's first start, to save in a checkpoint.

    The result contains only JSON types. Call this after the step's `report`, and late in the save,
    because a restart counts all the time after this call as lost.
    """
    return _default.get_session().state_dict()


def load_state_dict(state: object) -> None:
    """Restore the run's totals from a result of `state_dict()`.

    Call this before the process's first report, on any node. It changes no rate and no counter. If
    the process has already reported, the totals go back to the state's, which counts as a restart.

    If `state` is None, nothing happens. If it is damaged or has a newer version, perfd logs a
    warning and ignores it.

    The totals stay exact if each rank loads its own state, with the same world size and
    `shared_by`. Under scope="job", the reporting rank's state is exact at any world size. Other
    states are scaled, and the totals are estimates from then on. They are also estimates with
    `cumulative=True`, or if a count was dropped or was still on the GPU at the save.
    """
    _default.get_session().load_state_dict(state)


def stats() -> dict[str, Any]:
    """Return the run's figures from the daemon's last reply, or {} before the first reply.

    This never blocks. The keys are those of `Figures` in the daemon's /openapi.json, such as
    "mfu_ratio", "tokens_per_second", "state" and "findings". An unknown figure is None, and
    "absent" says why. There are also the reply's "age_seconds" and this process's "dropped_counts".

    With several ranks, the figures may be one PERFD_INTERVAL older than the reply, or more in a
    large run.
    """
    return _default.session.stats() if _default.session else {}


def finish() -> None:
    """Report that the run has finished. This waits up to a second to send the last snapshot.

    The device gets half of that second. Steps that it has not finished by then are in no rate.
    Later reports are ignored. Do not call this in a `finally`, where it would hide a failure.
    """
    if _default.session:
        _default.session.finish()
