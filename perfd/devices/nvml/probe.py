"""Reads one GPU on a thread of its own, so that one that hangs holds up no other."""

import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pynvml

from perfd.devices.nvml import gpm, table
from perfd.devices.nvml._kept import Kept
from perfd.devices.nvml.calls import GpuLostError, Worker, address_of, get, text
from perfd.devices.nvml.events import Xids
from perfd.devices.nvml.table import Poll, readings_of
from perfd.devices.readings import Gpu, Slice

_logger = logging.getLogger("perfd.devices")

_CHANGING_ROWS = table.rows_read("every poll")
_MOST_SLICES = 64
_POLLS_PER_PCIE_SAMPLE = 5


class Probe:
    """Polls the GPU at one index. Without `xids`, it reads only what runs need."""

    def __init__(
        self, index: int, xids: Xids | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.worker = Worker(f"perfd-gpu-{index}")
        self.gpu: Gpu | None = Gpu(index=index)  # None if it is not ours to see
        self.asked_at = time.monotonic()
        self.has_answered = False
        self._known = Gpu(index=index)
        self._xids, self._clock = xids, clock
        self._kept = Kept(everything=xids is not None)
        self._kept_for: object = None  # the handle, the number of GPUs and the MIG mode
        self._is_watched = self._has_failed = False
        self._samplers: dict[int | None, gpm.Sampler] = {}  # by GPU instance
        self._pcie_worker: Worker | None = None
        self._pcie: dict[str, float] = {}
        self._polls = 0

    @property
    def down(self) -> Gpu:
        """It keeps the name and UUID that it had."""
        return replace(self._known.without_readings(), up=False)

    @property
    def is_idle(self) -> bool:
        return all(worker.idle.is_set() for worker in (self.worker, self._pcie_worker) if worker)

    def start(self, driver: str, gpu_count: int = 0) -> bool:
        if self.worker.idle.is_set():
            self.asked_at = time.monotonic()
        return self.worker.start(partial(self._poll, driver, gpu_count))

    def forget_the_driver(self) -> None:
        """Drop all that came from the driver, since NVML is about to stop or the GPU is down."""
        self._kept_for = None
        self._forget_events_and_samples()

    def _forget_events_and_samples(self) -> None:
        self._is_watched, self._pcie, self._polls = False, {}, 0
        while self._samplers:
            self._samplers.popitem()[1].free()

    def end(self) -> None:
        self.worker.start(self.forget_the_driver)
        for worker in filter(None, (self.worker, self._pcie_worker)):
            worker.end()

    def _poll(self, driver: str, gpu_count: int) -> None:
        try:
            gpu = self._read(driver, gpu_count)
        except GpuLostError:
            gpu = self.down
        except Exception:
            if not self._has_failed:
                _logger.exception("reading GPU %d failed", self._known.index)
            gpu, self._has_failed = self.down, True
        if gpu is not None and gpu.up:
            self._known = gpu
        else:
            self.forget_the_driver()  # a reset ends its events and its counters
        self.gpu, self.has_answered = gpu, True

    def _read(self, driver: str, gpu_count: int) -> Gpu | None:
        known = self._known
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(known.index)
        except pynvml.NVMLError as error:
            return None if error.value == pynvml.NVML_ERROR_NO_PERMISSION else self.down
        is_partitioned = bool((get(handle, "MigMode") or [0])[0])
        # When a GPU joins or leaves, another may take this index. MIG changes what is supported.
        poll, kept_for = Poll(handle, driver), (address_of(handle), gpu_count, is_partitioned)
        kept = self._refresh(poll, anew=kept_for != self._kept_for)
        self._kept_for = kept_for
        if kept.uuid and kept.uuid != known.uuid:
            self._forget_events_and_samples()
            known = Gpu(index=known.index)

        activity = _Activity(handle, self._samplers, kept.has_gpm)
        if self._xids is None:
            readings = readings_of(table.ENERGY_ROWS, poll)
        else:
            poll.gpm = {} if is_partitioned else activity.of(None)
            if table.PCIE_TX not in poll.gpm and (is_partitioned or self._polls):
                poll.sampled_pcie = self._sample_pcie(handle)
            readings = readings_of(_CHANGING_ROWS, poll)
        # A fallen GPU may give UNKNOWN for everything, or for all but its identity. Answers from
        # earlier polls must not make it look alive.
        if len(readings) <= len(poll.sampled_pcie):
            readings, kept = {}, self._refresh(poll, anew=True)
        readings |= kept.readings
        has_identity = bool(kept.uuid or kept.name)
        if not readings and (known.readings.keys() - {"xid_watched"} or not has_identity):
            return self.down
        if self._xids is not None:
            self._is_watched = self._is_watched or self._xids.watch(handle, known.index, kept.uuid)
            readings["xid_watched"] = self._is_watched and self._xids.is_listening
        slices = _slices(handle, driver, activity) if is_partitioned else ()
        activity.drop_the_rest()
        self._polls += 1
        return Gpu(
            index=known.index,
            uuid=kept.uuid or known.uuid,
            name=kept.name or known.name,
            is_partitioned=is_partitioned,
            is_virtual=kept.is_virtual,
            up=True,
            readings=readings,
            throttled=poll.throttled(),
            slices=slices,
        )

    def _refresh(self, poll: Poll, *, anew: bool) -> Kept:
        if anew:
            self._kept = Kept(everything=self._xids is not None)
        xid_count = self._xids.count_of(self._known.index) if self._xids else 0
        self._kept.refresh(poll, self._clock(), xid_count)
        return self._kept

    def _sample_pcie(self, handle: Any) -> dict[str, float]:
        """The latest sample. Taking one blocks for 40 ms, so it is done aside, and rarely."""
        if self._pcie_worker is None:
            self._pcie_worker = Worker(f"perfd-pcie-{self._known.index}")
        elif self._polls % _POLLS_PER_PCIE_SAMPLE:
            return self._pcie
        if not self._pcie_worker.start(partial(self._take_pcie_sample, handle)):
            self._pcie = {}
        return self._pcie

    def _take_pcie_sample(self, handle: Any) -> None:
        sample = {}
        with contextlib.suppress(GpuLostError):
            for number, way in enumerate(("tx", "rx")):
                if (kilobytes := get(handle, "PcieThroughput", arguments=[number])) is not None:
                    sample[way] = kilobytes * 1000  # NVML says KB, which is taken as 1,000
        self._pcie = sample


class _Activity:
    """One poll's use of the samplers."""

    def __init__(self, handle: Any, samplers: dict[int | None, gpm.Sampler], is_supported: bool):
        self._handle, self._samplers = handle, samplers
        self._is_supported = is_supported
        self._read: dict[int | None, dict[int, float]] = {}

    def of(self, gpu_instance: int | None) -> dict[int, float]:
        if self._is_supported and gpu_instance not in self._read:
            if gpu_instance not in self._samplers:
                self._samplers[gpu_instance] = gpm.Sampler(gpu_instance)
            self._read[gpu_instance] = self._samplers[gpu_instance].read(self._handle)
        return self._read.get(gpu_instance, {})

    def drop_the_rest(self) -> None:
        for gone in self._samplers.keys() - self._read.keys():
            self._samplers.pop(gone).free()


def _slices(handle: Any, driver: str, activity: _Activity) -> tuple[Slice, ...]:
    """Read the MIG slices. Nothing is kept, since a new slice can get an old one's ids."""
    slots = range(min(get(handle, "MaxMigDeviceCount") or 0, _MOST_SLICES))
    slices = []
    for slot in slots:  # some are empty
        device = get(handle, "MigDeviceHandleByIndex", arguments=[slot])
        if device is None or not (uuid := text(get(device, "UUID"))):
            continue
        poll, instance = Poll(device, driver), get(device, "GpuInstanceId")
        poll.gpm = {} if instance is None else activity.of(instance)
        slices.append(
            Slice(
                uuid=uuid,
                name=text(get(device, "Name")),
                gpu_instance=instance,
                compute_instance=get(device, "ComputeInstanceId"),
                readings=readings_of(table.SLICE_ROWS, poll),
            )
        )
    return tuple(slices)
