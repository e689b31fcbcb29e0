"""Every reading of a GPU: its series, where it comes from, and its factor to base units."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from perfd.devices.nvml.calls import Field, fields_of, get, memory_of

MIB = 1 << 20
_SM, _MEMORY = 1, 2  # clocks
_VOLATILE = 0  # ECC counts since the driver was loaded
_ALL_LINKS = 0xFFFFFFFF  # a bare field id would mean link 0 alone
_MEMORY_TEMPERATURE, _LINK_COUNT = (82, 0), (91, 0)
_NVLINK_KIB = {"tx": (138, _ALL_LINKS), "rx": (139, _ALL_LINKS)}
_NVLINK_5_BYTES = {"tx": 202, "rx": 204}  # by link
_MOST_LINKS = 64

# The ids of GPM's metrics. They are percentages, or MiB/s.
ENGINE, SM_ACTIVE, OCCUPANCY, TENSOR, DRAM, PCIE_TX, PCIE_RX = GPM_METRICS = (
    1,
    2,
    3,
    5,
    10,
    20,
    21,
)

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


def throttle_fields(driver: str) -> dict[str, Field]:
    """The driver, not the binding, decides what an id means, and three were renumbered in 580."""
    major = int(head) if (head := driver.partition(".")[0]).isdecimal() else 0
    ids = {"sw_power_cap": 74, "sync_boost": 76, "sw_thermal": 75}
    if major >= 575:
        first = 269 if major >= 580 else 251
        ids |= {"sw_thermal": first, "hw_thermal": first + 1, "hw_power_brake": first + 2}
    return {reason: (number, 0) for reason, number in ids.items()}


class Poll:
    """One poll of one GPU. What several rows need is asked once, and only if one is read."""

    def __init__(self, handle: Any, driver: str) -> None:
        self.handle = handle
        self.gpm: Mapping[int, float] = {}
        self.sampled_pcie: Mapping[str, float] = {}  # in bytes per second
        self._throttle_fields = throttle_fields(driver)

    def get(self, name: str, *arguments: Any) -> Any:
        return get(self.handle, *name.split("|"), arguments=arguments)

    @cached_property
    def utilization(self) -> Any:
        return self.get("UtilizationRates")

    @cached_property
    def memory(self) -> Any:
        return memory_of(self.handle)

    @cached_property
    def remapped(self) -> Any:
        return self.get("RemappedRows") or (None,) * 4

    @cached_property
    def fields(self) -> dict[Field, float]:
        wanted = [_MEMORY_TEMPERATURE, _LINK_COUNT, *_NVLINK_KIB.values()]
        return fields_of(self.handle, [*wanted, *self._throttle_fields.values()])

    def throttled_nanoseconds(self) -> dict[str, float | None]:
        return {reason: self.fields.get(field) for reason, field in self._throttle_fields.items()}

    def nvlink_bytes(self) -> dict[str, float]:
        if all(field in self.fields for field in _NVLINK_KIB.values()):
            return {way: self.fields[field] * 1024 for way, field in _NVLINK_KIB.items()}
        links = range(min(int(self.fields.get(_LINK_COUNT, 0)), _MOST_LINKS))
        wanted = {way: [(id_, link) for link in links] for way, id_ in _NVLINK_5_BYTES.items()}
        found = fields_of(self.handle, [*wanted["tx"], *wanted["rx"]]) if links else {}
        # With a link left out, the sum would fall, and then leap.
        return {
            way: sum(found[field] for field in fields)
            for way, fields in wanted.items()
            if fields and all(field in found for field in fields)
        }

    def pcie_bytes_per_second(self) -> Mapping[str, float]:
        ways = {"tx": PCIE_TX, "rx": PCIE_RX}
        counted = {way: self.gpm[id_] * MIB for way, id_ in ways.items() if id_ in self.gpm}
        return counted or self.sampled_pcie

    def throttled(self) -> dict[str, bool]:
        mask = self.get("CurrentClocksEventReasons|CurrentClocksThrottleReasons")
        return {} if mask is None else {k: bool(mask & bit) for k, bit in THROTTLE_REASONS.items()}


class Row(NamedTuple):
    name: str  # after `perfd_gpu_`
    help: str
    read: Callable[[Poll], Any]  # a number or None; with a label, those by its value
    factor: float = 1
    label: str | None = None

    def readings(self, poll: Poll) -> dict[str, float]:
        found = self.read(poll)
        named = (
            {f"{self.name}/{k}": v for k, v in found.items()} if self.label else {self.name: found}
        )
        # 57 / 100 is 0.57, and 57 * 0.01 is not.
        times, over = (self.factor, 1) if self.factor >= 1 else (1, round(1 / self.factor))
        return {name: value * times / over for name, value in named.items() if value is not None}


def _call(name: str, *arguments: Any) -> Callable[[Poll], Any]:
    return lambda poll: poll.get(name, *arguments)


def _member(whole: str, name: str) -> Callable[[Poll], Any]:
    return lambda poll: getattr(getattr(poll, whole), name, None)


def _gpm(metric: int) -> Callable[[Poll], Any]:
    return lambda poll: poll.gpm.get(metric)


def _ecc_errors(poll: Poll) -> dict[str, Any]:
    kinds = enumerate(("corrected", "uncorrected"))
    return {kind: poll.get("TotalEccErrors", number, _VOLATILE) for number, kind in kinds}


# What the daemon needs itself, for a run's energy. It reads these under --no-gpu-metrics too.
ENERGY_ROWS = (
    Row("power_watts", "Power draw of the GPU, in watts.", _call("PowerUsage"), 1e-3),
    Row(
        "energy_joules_total",
        "Energy used by the GPU since the driver was loaded, in joules.",
        _call("TotalEnergyConsumption"),
        1e-3,
    ),
)
ROWS = (
    Row(
        "utilization_ratio",
        "Share of time in which the GPU ran any kernel, even a waiting one.",
        _member("utilization", "gpu"),
        1e-2,
    ),
    Row(
        "memory_activity_ratio",
        "Share of time in which the GPU's memory was read or written.",
        _member("utilization", "memory"),
        1e-2,
    ),
    Row("memory_used_bytes", "Memory in use on the GPU, in bytes.", _member("memory", "used")),
    Row(
        "memory_reserved_bytes",
        "GPU memory that the driver keeps, in bytes. Drivers before 510 count it as used.",
        _member("memory", "reserved"),
    ),
    Row("memory_total_bytes", "Total memory of the GPU, in bytes.", _member("memory", "total")),
    *ENERGY_ROWS,
    Row(
        "power_limit_watts",
        "Power limit in force on the GPU, in watts.",
        _call("EnforcedPowerLimit"),
        1e-3,
    ),
    Row(
        "temperature_celsius",
        "Temperature of the GPU's die, in degrees Celsius.",
        _call("TemperatureV|Temperature", 0),
    ),
    Row(
        "temperature_margin_celsius",
        "Degrees Celsius left until the GPU slows itself down.",
        _call("MarginTemperature"),
    ),
    Row(
        "memory_temperature_celsius",
        "Temperature of the GPU's memory, in degrees Celsius.",
        lambda poll: poll.fields.get(_MEMORY_TEMPERATURE) or None,
    ),  # 0 without a sensor
    Row(
        "fan_speed_ratio",
        "Intended speed of the GPU's fan, as a share of its nominal maximum. It may exceed 1.",
        _call("FanSpeed"),
        1e-2,
    ),
    Row("sm_clock_hertz", "Current SM clock of the GPU, in hertz.", _call("ClockInfo", _SM), 1e6),
    Row(
        "sm_clock_max_hertz",
        "Maximum SM clock of the GPU, in hertz.",
        _call("MaxClockInfo", _SM),
        1e6,
    ),
    Row(
        "memory_clock_hertz",
        "Current memory clock of the GPU, in hertz.",
        _call("ClockInfo", _MEMORY),
        1e6,
    ),
    Row(
        "memory_clock_max_hertz",
        "Maximum memory clock of the GPU, in hertz.",
        _call("MaxClockInfo", _MEMORY),
        1e6,
    ),
    Row(
        "throttled_seconds_total",
        "Seconds for which the GPU's clocks were held down for this reason.",
        Poll.throttled_nanoseconds,
        1e-9,
        "reason",
    ),
    Row(
        "ecc_errors_total",
        "Corrected and uncorrected memory errors of the GPU since the driver was loaded.",
        _ecc_errors,
        label="kind",
    ),
    Row(
        "remapped_rows",
        "Rows of GPU memory that were replaced for good, by the kind of error that caused it.",
        lambda poll: {"correctable": poll.remapped[0], "uncorrectable": poll.remapped[1]},
        label="cause",
    ),
    Row(
        "remap_pending",
        "1 if the GPU needs a reset to replace a bad row of memory, else 0.",
        lambda poll: poll.remapped[2],
    ),
    Row(
        "remap_failed",
        "1 if the GPU could not replace a bad row of memory, else 0.",
        lambda poll: poll.remapped[3],
    ),
    Row(
        "page_retirement_pending",
        "1 if the GPU needs a reset to retire a bad page of memory, else 0. Only before Ampere.",
        _call("RetiredPagesPendingStatus"),
    ),
    Row(
        "pcie_replays_total",
        "PCIe packets that the GPU had to send again.",
        _call("PcieReplayCounter"),
    ),
    Row(
        "pcie_bytes_per_second",
        "PCIe traffic from (tx) and to (rx) the GPU, in bytes per second. Without NVML's GPM,"
        " it is a 20 ms sample.",
        Poll.pcie_bytes_per_second,
        label="direction",
    ),
    Row(
        "nvlink_bytes_total",
        "Bytes that the GPU sent (tx) and received (rx) over all its NVLinks.",
        Poll.nvlink_bytes,
        label="direction",
    ),
    Row(
        "engine_active_ratio",
        "Share of time in which the GPU had any work. It needs NVML's GPM.",
        _gpm(ENGINE),
        1e-2,
    ),
    Row(
        "sm_active_ratio",
        "Share of the GPU's SMs that were busy. It needs NVML's GPM.",
        _gpm(SM_ACTIVE),
        1e-2,
    ),
    Row(
        "sm_occupancy_ratio",
        "Active warps on the GPU, as a share of the maximum. It needs NVML's GPM.",
        _gpm(OCCUPANCY),
        1e-2,
    ),
    Row(
        "tensor_active_ratio",
        "Share of time that the GPU spent in tensor operations. It needs NVML's GPM.",
        _gpm(TENSOR),
        1e-2,
    ),
    Row(
        "dram_active_ratio",
        "Share of the GPU's memory bandwidth in use. It needs NVML's GPM.",
        _gpm(DRAM),
        1e-2,
    ),
)
SLICE_ROWS = (
    Row(
        "sms",
        "Number of streaming multiprocessors (SMs) in the GPU.",
        lambda poll: getattr(poll.get("Attributes"), "multiprocessorCount", None),
    ),
    *(
        row
        for row in ROWS
        if row.name
        in (
            "memory_used_bytes",
            "memory_total_bytes",
            "sm_active_ratio",
            "tensor_active_ratio",
            "dram_active_ratio",
        )
    ),
)


def readings_of(rows: tuple[Row, ...], poll: Poll) -> dict[str, float]:
    return {name: value for row in rows for name, value in row.readings(poll).items()}
