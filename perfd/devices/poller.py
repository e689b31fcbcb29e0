"""Polls NVML on a thread of its own, so that a stuck driver holds up nothing else."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace

from perfd.devices.derived import Deriver
from perfd.devices.nvml import NvmlError
from perfd.devices.readings import Gpu, NodeStatus, Xid

_logger = logging.getLogger("perfd.devices")

ReadGpus = Callable[[], tuple[str, tuple[Gpu, ...]]]  # the driver's version, and every GPU
ReadXids = Callable[[], tuple[Xid, ...]]  # never blocks

_STALE_AFTER_POLLS = 3
_MOST_POLLS_SKIPPED = 7  # between tries while NVML fails: a failing init can be costly


class Poller:
    """There is one thread, ever: while a call is stuck, no other poll starts."""

    def __init__(
        self,
        read: ReadGpus,
        interval_seconds: float,
        clock: Callable[[], float],
        read_xids: ReadXids = tuple,
    ) -> None:
        self._read_xids = read_xids
        self._deriver = Deriver()
        self._last_seen: tuple[Gpu, ...] = ()
        self._read = read
        self._interval_seconds = interval_seconds
        self._clock = clock
        self._latest = (clock(), NodeStatus(problem="the first NVML poll has not finished"))
        self._failures = self._polls_to_skip = 0
        self._up_at: float | None = None  # the latest good poll, once a GPU has answered
        self._polled = threading.Event()
        self._stopped = threading.Event()

    def start(self, wait_seconds: float) -> None:
        """Start polling, and wait at most this long for the first result."""
        threading.Thread(target=self._run, name="perfd-nvml", daemon=True).start()
        self._polled.wait(wait_seconds)

    def stop(self) -> None:
        """Does not wait: the thread may never come back."""
        self._stopped.set()

    @property
    def inventory(self) -> tuple[Gpu, ...]:
        """The GPUs last seen. Who they are does not go stale as their readings do."""
        polled_at, status = self._latest
        if status.gpus and not self._is_stale(self._clock() - polled_at):
            return status.gpus
        return tuple(gpu.without_readings() for gpu in self._last_seen)

    def _is_stale(self, age_seconds: float) -> bool:
        return age_seconds >= _STALE_AFTER_POLLS * self._interval_seconds

    def status(self) -> NodeStatus:
        polled_at, status = self._latest
        age = self._clock() - polled_at
        if self._is_stale(age):
            status = NodeStatus(problem=f"no NVML poll has finished for {age:.0f} s")
        return replace(status, poll_age_seconds=age, xids=self._read_xids())

    def seconds_down(self) -> float | None:
        """Return how long NVML has been down, or None if it is up or no GPU has ever answered.

        So if a restart of the daemon does not bring the GPUs back, nothing asks for another.
        """
        if self._up_at is None or self.status().nvml_up:
            return None
        return self._clock() - self._up_at

    def poll(self) -> None:
        earlier = status = self._latest[1]
        if self._polls_to_skip:
            self._polls_to_skip -= 1
        else:
            status = self._ask()
        # NVML also counts as up while its first calls to the GPUs are still stuck.
        if status.nvml_up and (status.gpus or self._up_at is not None):
            self._up_at = self._clock()
        self._latest = (self._clock(), status)
        if status.problem and status.problem != earlier.problem:
            _logger.info("no GPU readings: %s", status.problem)
        elif status.nvml_up and not earlier.nvml_up:
            _logger.info("NVML is up, with %d GPUs", len(status.gpus))

    def _ask(self) -> NodeStatus:
        try:
            driver, gpus = self._read()
        except Exception as error:
            self._polls_to_skip = min(self._failures, _MOST_POLLS_SKIPPED)
            self._failures += 1
            cause, code = repr(error), None
            if isinstance(error, NvmlError):
                cause, code = str(error), error.code
            return NodeStatus(problem=f"NVML is not available ({cause})", problem_code=code)
        gpus = self._deriver.extend(gpus, self._clock())
        self._failures, self._last_seen = 0, gpus
        if gpus and not any(gpu.up for gpu in gpus):
            return NodeStatus(problem="no GPU answers", driver=driver, gpus=gpus)
        return NodeStatus(nvml_up=True, driver=driver, gpus=gpus)

    def _run(self) -> None:
        while not self._stopped.is_set():
            self.poll()
            self._polled.set()
            self._stopped.wait(self._interval_seconds)
