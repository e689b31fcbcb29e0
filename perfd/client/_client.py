"""Defines `Client`, for a process that reports several runs."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from perfd.client._blocks import Loader, TimedBlock, pause, phase
from perfd.client._options import resolve
from perfd.client._session import Session
from perfd.protocol import Scope


class Client:
    """Reports one run to the daemon.

    If an argument is None, perfd uses the variable PERFD_<NAME>, or else the default.

    Give every rank the same arguments. If `scope` or `shared_by` differs between ranks, the run has
    no rates. To allow different values of `shared_by`, set scope="rank" on all ranks.

    Args:
        run: The run's name. Default: the script's name and the launcher's job id.
        url: The daemon's URL. Proxy variables are ignored. Default: http://127.0.0.1:9473.
        shared_by: The number of ranks that report the same work, as with tensor, pipeline or
            context parallelism. Default: 1.
        scope: "rank" if the counts are this rank's, "job" if they are the whole job's.
        reporting_rank: The rank that reports under scope="job". -1 is the last rank. Default: 0.
        cumulative: True if the counts are running totals, and not the work since the last call.
            The first call, and any call whose totals have fallen, only sets a starting point.
        devices: The number of devices that each process drives. GPUs that are only visible do not
            count. Default: 1.
        device_name: The device's name, to look up its peak. Default: from torch or the driver.
        precision: The precision whose peak the FLOP/s are divided by: fp32, tf32, fp16, bf16, fp8,
            fp4 or a torch dtype. Default: bf16, or fp16 on devices without bf16.
        peak_tflops: Dense TFLOP/s of one device, in place of the daemon's tables. "measure"
            times matmuls on this rank's device now, for about 3 seconds. See below.
        total_steps: The step at which the run ends, for its ETA.
        warmup_steps: The number of first steps that every rate leaves out. With 0, the clock starts
            at this call, and the time up to the first report is the host's. Without this call or
            `init`, 0 acts as 1. Default: 1.
        attention: A label for the attention convention that `flops` follows, such as "causal" or
            "full". If counts from `perfd.flops` have the other of these two, theirs wins.
        labels: Who owns the run, such as {"team": "vision"}. PERFD_LABELS adds to these. They
            replace any label with the same key, from the variable or from perfd. A key has at most
            64 characters, and a value 256. In the variable, a value cannot hold a comma, and needs
            quotes if it holds = or #.

    Measuring the peak:
        Import torch first, and set CUDA_VISIBLE_DEVICES and the allocator's options, because this
        initialises the device. perfd frees the memory, but `max_memory_allocated` includes it.

        perfd measures the current device if that is not the first, or if it holds tensors.
        Otherwise it measures the local rank's. With no local rank, as under `mp.spawn`, call
        `set_device` first. For the CPU of a GPU machine, pass device_name="cpu".

        It measures at `precision`, whose default on a CPU is then fp32. It does so once in each
        process. If that fails, perfd logs why, and looks up the peak as usual.

    Raises:
        TypeError, ValueError: An argument is wrong. No method raises after that.
    """

    def __init__(
        self,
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
        arguments = dict(locals())
        del arguments["self"]
        self._session = Session(resolve(arguments, os.environ))
        Session.has_own_client = True
        self._session.start()

    def report(
        self,
        step: Any,
        tokens: Any,
        flops: Any = None,
        *,
        padding_tokens: Any = 0,
        padding_flops: Any = 0,
        recompute_flops: Any = 0,
        samples: Any = 0,
    ) -> None:
        """Record the work since the previous call. See `perfd.client.report`."""
        self._session.report(
            (step, tokens, flops, padding_tokens, padding_flops, recompute_flops, samples)
        )

    def pause(self, name: str = "other") -> TimedBlock:
        """Time a pause in training, such as a checkpoint. See `perfd.client.pause`."""
        return pause(self._session.begin_pause, name)

    def phase(self, name: str) -> TimedBlock:
        """Time a named part of the step. See `perfd.client.phase`."""
        return phase(self._session.begin_phase, name)

    def timed(self, loader: Loader) -> Loader:
        """Count the waits for a loader's items as "data". See `perfd.client.timed`."""
        return self._session.timed(loader)

    def compute(self) -> TimedBlock:
        """Time work that this rank does without a collective. See `perfd.client.compute`."""
        return TimedBlock(self._session.begin_compute)

    def progress(self, stage: str, done: Any, total: Any = None) -> None:
        """Report the progress of a preparation stage. See `perfd.client.progress`."""
        self._session.progress(stage, done, total)

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's totals, for its checkpoint. See `perfd.client.state_dict`."""
        return self._session.state_dict()

    def load_state_dict(self, state: object) -> None:
        """Restore the run's totals from a checkpoint. See `perfd.client.load_state_dict`."""
        self._session.load_state_dict(state)

    def stats(self) -> dict[str, Any]:
        """Return the run's figures from the daemon's last reply. See `perfd.client.stats`."""
        return self._session.stats()

    def finish(self) -> None:
        """Report that the run has finished. This waits up to a second to send the last snapshot."""
        self._session.finish()
