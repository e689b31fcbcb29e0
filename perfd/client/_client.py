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

    Args:
        run: The run's name. Default: the script's name and the launcher's job id.
        url: The daemon's URL. Default: http://127.0.0.1:9473.
        shared_by: The number of ranks that report the same work, as with tensor, pipeline or
            context parallelism. Default: 1.
        scope: "rank" if the counts are this rank's, "job" if they are the whole job's.
        reporting_rank: The rank that reports under scope="job". -1 is the last rank. Default: 0.
        cumulative: True if the counts are running totals, and not the work since the last call.
        devices: The number of devices that each process drives. Default: 1.
        device_name: The device's name, to look up its peak. Default: from torch or the driver.
        precision: The precision whose peak the FLOP/s are divided by. Default: bf16, or fp16 on
            devices without bf16.
        peak_tflops: Dense TFLOP/s of one device, in place of the daemon's tables. "measure"
            times matmuls on this rank's device now, for about 3 seconds.
        total_steps: The step at which the run ends, for its ETA.
        warmup_steps: The number of first steps that every rate leaves out. Default: 1.
        attention: A label for the attention convention that `flops` follows.
        labels: Who owns the run, such as {"team": "vision"}. PERFD_LABELS adds to these.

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
