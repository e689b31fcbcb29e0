"""Reads NVML. The only module that imports pynvml. Any call here may block for good."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import pynvml

from perfd.devices.readings import Gpu

_T = TypeVar("_T")

_GPU_IS_GONE = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
THROTTLE_REASONS = {
    "idle": 0x1,
    "application_clocks": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "hw_power_brake": 0x80,
    "display_clocks": 0x100,
}


class NvmlError(Exception):
    """NVML as a whole does not answer."""


class _GpuLostError(Exception):
    pass


def _first(*calls: Callable[[], _T]) -> _T | None:
    """The first answer, newest call first. None if the GPU, driver or binding has none."""
    for call in calls:
        try:
            return call()
        except pynvml.NVMLError as error:
            if error.value in _GPU_IS_GONE:
                raise _GpuLostError from None
        except (AttributeError, UnicodeDecodeError):  # an older binding; a garbled name on WSL
            pass
    return None


def _text(value: str | bytes | None) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""


def _readings(handle: Any) -> dict[str, float]:
    # The older memory call counts the driver's own reservation as used.
    memory = _first(
        lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2),
        lambda: pynvml.nvmlDeviceGetMemoryInfo(handle),
    )
    sensor = pynvml.NVML_TEMPERATURE_GPU
    rows = {
        "utilization_ratio": _first(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100),
        "memory_used_bytes": None if memory is None else memory.used,
        "memory_total_bytes": None if memory is None else memory.total,
        "power_watts": _first(lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1e3),
        "power_limit_watts": _first(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1e3),
        "energy_joules_total": _first(
            lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3
        ),
        "temperature_celsius": _first(
            lambda: pynvml.nvmlDeviceGetTemperatureV(handle, sensor),
            lambda: pynvml.nvmlDeviceGetTemperature(handle, sensor),
        ),
        "sm_clock_hertz": _first(
            lambda: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM) * 1e6
        ),
    }
    return {name: value for name, value in rows.items() if value is not None}


def _throttled(handle: Any) -> dict[str, bool]:
    mask = _first(
        lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle),
        lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
    )
    return {} if mask is None else {name: bool(mask & b) for name, b in THROTTLE_REASONS.items()}


def _read_gpu(known: Gpu) -> Gpu | None:
    """A GPU that does not answer keeps the name and UUID it had. None if it is not ours to see."""
    down = replace(known, up=False, readings={}, throttled={})
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(known.index)
    except pynvml.NVMLError as error:
        return None if error.value == pynvml.NVML_ERROR_NO_PERMISSION else down
    try:
        uuid = _text(_first(lambda: pynvml.nvmlDeviceGetUUID(handle)))
        name = _text(_first(lambda: pynvml.nvmlDeviceGetName(handle)))
        mig_mode = _first(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0])
        readings, throttled = _readings(handle), _throttled(handle)
    except _GpuLostError:
        return down
    if not (uuid or name or readings):  # a fallen GPU may also give UNKNOWN for everything
        return down
    return Gpu(
        index=known.index,
        uuid=uuid or known.uuid,
        name=name or known.name,
        is_partitioned=bool(mig_mode),
        up=True,
        readings=readings,
        throttled=throttled,
    )


class Nvml:
    """Initialises once, and again only after NVML as a whole has failed."""

    def __init__(self) -> None:
        self._is_initialised = False
        self._known: dict[int, Gpu] = {}

    def read(self) -> tuple[str, tuple[Gpu, ...]]:
        """The driver's version and every GPU. Raises NvmlError."""
        try:
            if not self._is_initialised:
                pynvml.nvmlInit()
                self._is_initialised = True
            driver = _text(pynvml.nvmlSystemGetDriverVersion())
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self._shut_down()
            # Not str(error), which calls into the library for some codes.
            name = type(error).__name__.removeprefix("NVMLError_")
            raise NvmlError(f"{name}, code {error.value}") from None
        gpus = (_read_gpu(self._known.get(index) or Gpu(index=index)) for index in range(count))
        self._known = {gpu.index: gpu for gpu in gpus if gpu is not None}
        return driver, tuple(self._known.values())

    def _shut_down(self) -> None:
        if self._is_initialised:
            self._is_initialised = False
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
