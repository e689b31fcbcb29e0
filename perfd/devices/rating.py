"""Works out which device a rank runs on, and the peak that its FLOPs are divided by.

If the trainer gives no name, a daemon on the same machine names the device. For that, it must know
the rank's GPU by UUID, or all its GPUs must be one model. A process on different GPU models gets
the sum of their peaks, if each one's name is known.

A MIG slice gets its share of the GPU's SMs, such as 60/132 for an H100's 3g.40gb. An entry with the
slice's whole name in the --peaks file overrides that.
"""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from perfd._compat import forward
from perfd.devices.joining import WHOLE_UUID, Found, find
from perfd.devices.peaks import Peaks, PeakTable, built_in_peaks, name_key
from perfd.devices.readings import Gpu
from perfd.protocol import MAX_UUIDS, PEAK_VARIABLES, PeakSource, Precision, Snapshot

_UNREADABLE = (
    "The peak is unknown, because the value of {} is wrong. The trainer's log says why. "
    "Correct it, and start the run again."
)
_RATED_BY = attrgetter(
    *("boot_id", "devices", "device_name", "device_uuids", "device_units"),
    *("precision", "peak_tflops", "peak_measured", "unreadable_variables"),
)
_NO_PEAKS = Peaks({})
_NO_REASONS: frozenset[str] = frozenset()
_SLICE = re.compile(r"\s+MIG\s+\S+$", re.IGNORECASE)
# vGPUs have names such as "GRID T4-2Q", "A10-24Q", "GB300X-1-35CME" and "... Blackwell DC-2-48".
_VIRTUAL = re.compile(r"^GRID |-\d+([ABCQ]|CME)$|( DC|RTX 6000D)(-\d+)+$")
_NVIDIA = re.compile(r"NVIDIA|Tesla|Quadro|GRID")
_AND = " + "  # between the names of one process's devices, where they differ
_UNNAMED = (
    "The device is not known: the trainer has not imported torch, and this daemon cannot tell "
    "which GPU the trainer uses. Name the device with init(device_name=...) or PERFD_DEVICE_NAME, "
    "or give its dense peak with init(peak_tflops=...) or PERFD_PEAK_TFLOPS."
)


@dataclass(frozen=True, kw_only=True)
class DevicePeak:
    """A process's device and its peak, with the readings of that device that accounting needs."""

    device: str | None
    precision: Precision | None
    peak_flops_per_second: float | None = None  # of one device, or the mean of unlike ones
    source: PeakSource = "unknown"
    problem: str | None = None  # why there is no peak, and what to do
    uuids: tuple[str, ...] = ()
    gpu_uuids: tuple[str, ...] = ()  # the same, with its GPU's in place of a slice's
    gpu_indices: tuple[int, ...] = ()  # of those that are on this node
    throttled: frozenset[str] = frozenset()  # the reasons that hold any of those down now
    # For each of those whose energy is known: its UUID, its joules, and the SMs of the slice.
    energy: tuple[tuple[str, float, float | None], ...] = ()


class _Device(NamedTuple):
    name: str
    units: float | None = None
    is_slice: bool = False
    is_virtual: bool = False


class _Peak(NamedTuple):
    precision: Precision | None
    tflops: float | None = None
    source: PeakSource = "unknown"
    problem: str | None = None


class PeakResolver:
    """Finds the peak for a snapshot: from the trainer, the peaks file or the built-in table."""

    def __init__(self, file_peaks: PeakTable, boot_id: str) -> None:
        self._file = file_peaks
        self._table = built_in_peaks()
        self._boot_id = boot_id
        self.gpus_in_use: set[str] = set()  # NVIDIA GPUs that ranks on this node have named
        self._peak = functools.lru_cache(maxsize=256)(self._look_up)

    def resolve(
        self, snapshot: Snapshot, gpus: Sequence[Gpu], now: float | None = None
    ) -> DevicePeak:
        """Return the device and peak of a snapshot's process. `gpus` are this node's."""
        found = [(uuid, find(uuid, gpus) if gpus else None) for uuid in snapshot.device_uuids]
        # Another node's GPUs are named too, for Prometheus to join with that node's series.
        named = [(uuid, each) for uuid, each in found if each or WHOLE_UUID.fullmatch(uuid)]
        own = [each for _, each in found if each]
        devices = self._devices(snapshot, own if len(own) == len(found) else [], gpus)
        if self._is_local(snapshot) and _NVIDIA.match(snapshot.device_name or ""):
            self.gpus_in_use.update(snapshot.device_uuids[: MAX_UUIDS - len(self.gpus_in_use)])
        peak, units = self._mean_peak(snapshot, devices), snapshot.device_units
        return DevicePeak(
            device=snapshot.device_name or _AND.join(sorted({d.name for d in devices})) or None,
            precision=peak.precision,
            peak_flops_per_second=peak.tflops and peak.tflops * 1e12,
            source=peak.source,
            problem=peak.problem,
            uuids=tuple(each.uuid if each else uuid for uuid, each in named),
            gpu_uuids=tuple(each.gpu.uuid if each else uuid for uuid, each in named),
            gpu_indices=tuple(each.gpu.index for each in own),
            throttled=frozenset(r for each in own for r, on in each.gpu.throttled.items() if on)
            or _NO_REASONS,
            energy=tuple(
                (each.gpu.uuid, joules, each.sms or (units if each.gpu.is_partitioned else None))
                for each in own
                if (joules := each.gpu.joules_at(now)) is not None
            ),
        )

    def is_elsewhere_and_alike(self, one: Snapshot, other: Snapshot) -> bool:
        """Return whether two snapshots must resolve alike: same devices, and on another node."""
        is_elsewhere = bool(self._boot_id and one.boot_id) and one.boot_id != self._boot_id
        return is_elsewhere and _RATED_BY(one) == _RATED_BY(other)

    def _is_local(self, snapshot: Snapshot) -> bool:
        return bool(self._boot_id) and snapshot.boot_id == self._boot_id

    def _devices(self, snapshot: Snapshot, own: list[Found], gpus: Sequence[Gpu]) -> list[_Device]:
        """Return the process's devices, or one that stands for all.

        Return none if they are unknown.
        """
        is_local = self._is_local(snapshot)
        candidates = [each.gpu for each in own] or [
            g for g in gpus if is_local and (g.up or g.name)
        ]
        is_virtual = bool(candidates) and all(gpu.is_virtual for gpu in candidates)
        name, units = snapshot.device_name, snapshot.device_units
        if name and _AND not in name:
            is_slice = bool(_SLICE.search(name)) or any(each.gpu.is_partitioned for each in own)
            return [_Device(name, (own[0].sms if own else None) or units, is_slice, is_virtual)]
        if name and len(own) != snapshot.devices:
            parts = name.split(_AND)  # it does not say how many there are of each
            return [_Device(each) for each in (parts if len(parts) == snapshot.devices else [name])]

        # Until its first report, a trainer has not looked for its device.
        if not name and (not is_local or snapshot.seconds_since_report is None):
            return []
        if own:
            each_own = [_named_by_the_node(each) for each in own]
            is_whole = len(own) == snapshot.devices or len(set(each_own)) == 1
            return each_own if is_whole and all(each.name for each in each_own) else []
        if any(uuid.startswith("MIG-") for uuid in snapshot.device_uuids):
            return []
        names = {"" if gpu.is_partitioned else gpu.name for gpu in candidates}
        is_one_model = len(names) == 1 and all(names)
        return [_Device(names.pop(), is_virtual=is_virtual)] if is_one_model else []

    def _mean_peak(self, snapshot: Snapshot, devices: list[_Device]) -> _Peak:
        peaks = [self._peak(d, snapshot.precision, bool(snapshot.device_name)) for d in devices]
        peaks = peaks or [_Peak(snapshot.precision or "bf16", problem=_UNNAMED)]
        unreadable = [name for name in snapshot.unreadable_variables if name in PEAK_VARIABLES]
        if "PERFD_PRECISION" in unreadable:
            peaks[0] = peaks[0]._replace(precision=None)
        # A peak that was given depends on neither. A measured one was taken at the wrong precision.
        if unreadable and (snapshot.peak_tflops is None or snapshot.peak_measured):
            return _Peak(peaks[0].precision, problem=_UNREADABLE.format(" and ".join(unreadable)))
        if snapshot.peak_tflops is not None:
            source: PeakSource = "measured" if snapshot.peak_measured else "client"
            return _Peak(peaks[0].precision, snapshot.peak_tflops, source)
        if len(peaks) == 1:
            return peaks[0]
        if unknown := [peak for peak in peaks if peak.tflops is None]:
            return unknown[0]
        return peaks[0]._replace(tflops=sum(peak.tflops or 0 for peak in peaks) / len(peaks))

    def _look_up(self, device: _Device, wanted: Precision | None, is_named: bool) -> _Peak:
        key = name_key(device.name)
        share: float | None = 1
        if device.is_slice and not (key in self._file and _SLICE.search(device.name)):
            key = name_key(_SLICE.sub("", device.name))
            sms = self._table.get(key, _NO_PEAKS).sms
            share = device.units / sms if sms and device.units else None
        in_file, in_table = self._file.get(key, _NO_PEAKS), self._table.get(key, _NO_PEAKS)
        known = {**in_table.tflops, **in_file.tflops}
        default: Precision = "fp16" if "fp16" in known and "bf16" not in known else "bf16"
        precision = wanted or default

        if share is not None and precision in in_file.tflops:
            source: PeakSource = "measured" if in_file.measured else "file"
            return _Peak(precision, in_file.tflops[precision] * share, source)
        if share is not None and precision in in_table.tflops and not device.is_virtual:
            if in_table.units and device.units:
                share = device.units / in_table.units
            source = "table" if is_named else "node"
            return _Peak(precision, in_table.tflops[precision] * share, source)

        why = f" (only {', '.join(known)}; see init(precision=...))" if known else ""
        if device.is_virtual or _VIRTUAL.search(device.name):
            why = ", a vGPU whose share of the GPU is known only to the host"
        elif share is None:
            why = ", a MIG slice whose share of the SMs is not known"
        problem = _no_peak(device.name, precision, why)
        if not known and precision != "fp4":  # a known device may simply lack the precision
            problem += " `perfd calibrate` can measure it."
        return _Peak(precision, problem=problem)


def _named_by_the_node(found: Found) -> _Device:
    gpu, part = found
    if part is not None:
        return _Device(part.name or gpu.name, found.sms, True, gpu.is_virtual)
    return _Device("" if gpu.is_partitioned else gpu.name, is_virtual=gpu.is_virtual)


def _no_peak(name: str, precision: Precision, why: str) -> str:
    quoted = json.dumps(name, ensure_ascii=False)
    return (
        f"No {precision} peak is known for {quoted}{why}. Give its dense TFLOP/s with "
        f"init(peak_tflops=...) or PERFD_PEAK_TFLOPS, or add [{quoted}] and {precision} = ... to "
        "the daemon's --peaks file."
    )


forward(__name__)
