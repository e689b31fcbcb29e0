"""What follows from a GPU's readings, and from its earlier ones. Time is an argument."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from perfd.devices.peaks import built_in_peaks, name_key
from perfd.devices.readings import Gpu

# More than a CUDA context or a desktop takes.
_HELD_BYTES, _HELD_RATIO = 1 << 30, 0.1
_IDLE_RATIO = 0.05
_LAG_SECONDS = 30  # by which a reading may be older than the poll that brings it
_MOST_WATTS = 2000  # of a GPU whose limit is not read


class _Past(NamedTuple):
    at: float
    given: Gpu
    gpu: Gpu
    held_since: float | None


class Deriver:
    def __init__(self) -> None:
        self._table = built_in_peaks()
        self._past: dict[str | int, _Past] = {}  # each GPU's last readings, however long ago

    def extend(self, gpus: Sequence[Gpu], now: float) -> tuple[Gpu, ...]:
        return tuple(self._extend(gpu, now) for gpu in gpus)

    def _extend(self, given: Gpu, now: float) -> Gpu:
        past = self._past.get(given.uuid or given.index)
        if past and past.given is given:  # its poll has not ended yet
            return past.gpu
        if not given.readings:
            return given
        readings, held_since = dict(given.readings), None
        if (is_held := _is_held_idle(given)) is not None:
            if is_held:
                held_since = now if past is None or past.held_since is None else past.held_since
            readings["held_idle_seconds"] = 0 if held_since is None else now - held_since
        if (estimate := self._flops_utilization(given, past)) is not None:
            readings["estimated_flops_utilization_ratio"] = estimate
        gpu = replace(given, readings=readings, joules=_joules(given, past, now), read_at=now)
        self._past[given.uuid or given.index] = _Past(now, given, gpu, held_since)
        return gpu

    def _flops_utilization(self, gpu: Gpu, past: _Past | None) -> float | None:
        """Estimate the HFU, as tensor activity x SM clock / the clock of the datasheet's peak.

        That clock is from the peak table, or else it is the GPU's maximum. The estimate includes
        padding, recomputation and partly filled tiles, and misses work outside the tensor cores.
        Tensor activity covers the time since the last poll, so this uses the mean SM clock.
        """
        active, clock = map(gpu.readings.get, ("tensor_active_ratio", "sm_clock_hertz"))
        peaks = self._table.get(name_key(gpu.name))
        rated = peaks and peaks.clock_megahertz and peaks.clock_megahertz * 1e6
        rated = rated or gpu.readings.get("sm_clock_max_hertz")
        if active is None or clock is None or not rated:
            return None
        earlier = past.gpu.readings.get("sm_clock_hertz", clock) if past else clock
        return active * (clock + earlier) / 2 / rated


def _is_held_idle(gpu: Gpu) -> bool | None:
    names = ("utilization_ratio", "memory_used_bytes", "memory_total_bytes")
    utilization, used, total = map(gpu.readings.get, names)
    if utilization is None or used is None or total is None:
        return None
    return utilization < _IDLE_RATIO and used >= max(_HELD_BYTES, _HELD_RATIO * total)


def _joules(gpu: Gpu, past: _Past | None, now: float) -> float | None:
    """By the driver's counter. Where that is missing, reset, stuck or wild, by the power."""
    counter, watts = map(gpu.readings.get, ("energy_joules_total", "power_watts"))
    if counter is None and watts is None:
        return None
    if past is None or past.gpu.joules is None:
        return 0.0
    before, seconds = past.gpu.readings.get("energy_joules_total"), now - past.at
    powers = [each for each in (watts, past.gpu.readings.get("power_watts")) if each is not None]
    if counter is not None and before is not None:
        most_watts = max([*powers, gpu.readings.get("power_limit_watts", _MOST_WATTS)])
        is_stuck = counter == before and seconds >= 1
        if not is_stuck and 0 <= counter - before <= 2 * most_watts * (seconds + _LAG_SECONDS):
            return past.gpu.joules + counter - before
    return past.gpu.joules + (sum(powers) / len(powers) * seconds if powers else 0)
