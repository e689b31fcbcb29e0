"""Turns the arguments of `report()` into plain numbers. None stands for an unknown count."""

import numbers
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from perfd._interrupts import reraise_interrupt
from perfd.client._log import WarnOnce
from perfd.client._recording.device_copies import (
    MAX_WAITING,
    DeviceCopy,
    DeviceCounts,
    on_accelerator,
)
from perfd.protocol import MAX_INTEGER

Counts = Sequence[float | None]  # in the order of NAMES

NAMES = ("step", "tokens", "flops", "padding_tokens", "padding_flops", "recompute_flops", "samples")
STEP, TOKENS, FLOPS = range(3)
MAX_COUNT = 1e30
IN_FLIGHT = object()  # holds the place of a count that is still being copied from a device
UNKNOWN = object()  # a count that an integration lacks. The integration logs the reason
NO_TOKENS = object()  # of a model that takes none. Nothing is lost

_LIMITS = (MAX_INTEGER, *[MAX_COUNT] * (len(NAMES) - 1))
_ABSENT = {**dict.fromkeys(NAMES[1:], 0), "tokens": UNKNOWN, "flops": None}
_DLPACK_CPU = 1
_PLAIN = (int, float)


def in_order(counts: Mapping[str, Any]) -> list[Any]:
    """Return an integration's counts in the order of NAMES, without the step."""
    values = [*{**_ABSENT, **counts}.values()]
    if values[0] is None:
        values[0] = NO_TOKENS
    return values


def to_number(index: int, value: Any) -> float:
    """Convert the count at `index` of NAMES and check its range, or raise with the reason."""
    if type(value) not in _PLAIN:
        value = to_plain(value)
    if not 0 <= value <= _LIMITS[index]:  # NaN fails this too
        shown = f"{value:g}" if abs(value) < 1e300 or type(value) is float else "a larger one"
        raise ValueError(f"it must be a number from 0 to {_LIMITS[index]:g}, not {shown}")
    number: float = value
    return number


def to_plain(value: Any) -> float:
    """Convert a scalar to Python's own int or float, or raise with the reason. Never waits."""
    if isinstance(value, int) and type(value) is not bool:  # also one that perfd.flops labelled
        return int(value)
    kind = type(value).__name__
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        # Reading a subclass, such as a DTensor, can join or wait for a collective.
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.device.type != "cpu":
            raise ValueError(f"a {kind} on {value.device.type} cannot be read without waiting")
        value = value.item()
    elif hasattr(value, "__dlpack_device__"):  # numpy, JAX, CuPy, Paddle
        ready = value.is_ready() if hasattr(value, "is_ready") else True
        if value.__dlpack_device__()[0] != _DLPACK_CPU or not ready:
            raise ValueError(f"this {kind} cannot be read without waiting for its device")
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"it must be a number, not a {type(value).__name__}")
    # Python's own types: numpy's integers overflow at 2**63.
    return int(value) if isinstance(value, numbers.Integral) else float(value)


class _Pending(NamedTuple):
    copy: DeviceCopy
    read: Callable[[Any], list[Any]]  # from the tensor on the host to one value for each position
    counts: list[Any]  # the list that gets the values
    positions: range
    report_number: int


class CountReader:
    """Reads each report's counts on the training thread, and drops the bad ones."""

    def __init__(self, log: WarnOnce) -> None:
        self.dropped = 0
        self._log = log
        self._reports = 0
        self._pending: deque[_Pending] = deque()
        self._lock = threading.RLock()  # re-entrant: a signal handler may call the client

    def read(self, values: Sequence[Any]) -> list[Any]:
        """Return the counts. One on a device is IN_FLIGHT, until a later call fills it in.

        `values` are in the order of NAMES. One DeviceCounts may stand for all but the step.
        """
        self._reports += 1
        counts = list(values)
        for index, value in enumerate(values):
            if type(value) not in _PLAIN or not 0 <= value <= _LIMITS[index]:
                self._convert(counts, index, value)
        if self._pending:
            self.collect()
        return counts

    def collect(self, *, give_up: bool = False) -> bool:
        """Fill in the counts that have arrived from a device. Return whether all have."""
        with self._lock:
            while self._pending:
                copy, read, counts, positions, number = self._pending[0]
                try:
                    if counts[positions[-1]] is not IN_FLIGHT:
                        self._pending.popleft()  # only now, so that Ctrl-C cannot leave a gap
                    elif copy.has_arrived():
                        self._fill(counts, positions, read(copy.host_tensor))
                    elif give_up or self._reports - number >= MAX_WAITING:
                        raise ValueError("the device did not deliver it in time")
                    else:
                        return False
                except Exception as error:  # also a CUDA error that is about to end training
                    self._drop(counts, positions, error)
        return True

    def _convert(self, counts: list[Any], index: int, value: Any) -> None:
        if value is NO_TOKENS or (value is None and index >= FLOPS):
            counts[index] = None
            return
        if isinstance(value, int) and type(value) is not bool and 0 <= value <= _LIMITS[index]:
            counts[index] = int(value)  # perfd.flops labels its integers with a subclass
            return
        positions = range(index, len(NAMES) if type(value) is DeviceCounts else index + 1)
        try:
            if value is UNKNOWN:
                self._drop(counts, positions, None)
            elif type(value) is DeviceCounts:
                self._fetch(counts, positions, value.tensor, lambda t: in_order(value.read(t)))
            elif not on_accelerator(value):
                counts[index] = to_number(index, value)
            elif value.numel() == 1:
                self._fetch(counts, positions, value, lambda tensor: [tensor])
            else:
                raise ValueError(f"it must be one number, not a tensor of {value.numel()}")
        except Exception as error:
            self._drop(counts, positions, error)

    def _fetch(
        self, counts: list[Any], positions: range, tensor: Any, read: Callable[[Any], list[Any]]
    ) -> None:
        counts[positions.start : positions.stop] = [IN_FLIGHT] * len(positions)
        if on_accelerator(tensor):
            copy = DeviceCopy(tensor)
            self._pending.append(_Pending(copy, read, counts, positions, self._reports))
        else:
            self._fill(counts, positions, read(tensor))

    def _fill(self, counts: list[Any], positions: range, values: list[Any]) -> None:
        for index, value in zip(positions, values, strict=True):
            self._convert(counts, index, value)

    def _drop(self, counts: list[Any], positions: range, error: Exception | None) -> None:
        if error is not None:
            reraise_interrupt(error)
        self.dropped += 1
        counts[positions.start : positions.stop] = [None] * len(positions)
        if error is not None:
            name = NAMES[positions.start]
            self._log.bad_input(name, f"dropped report()'s {name}: {error}")
