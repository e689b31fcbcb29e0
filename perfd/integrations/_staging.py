"""Brings the few tensors that counting needs from a device to the host, in one copy for a step."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from perfd.client._session import DeviceCounts
from perfd.integrations._guards import UncountableError

Arrays = Mapping[str, Any]
BatchCounts = dict[str, Any]  # without `flops`, or without `tokens`, if those are unknown


def is_numpy(values: Any) -> bool:
    return type(values).__name__ == "ndarray"


def is_readable(values: Any) -> bool:
    """Return False for a Paddle tensor on a device. Paddle's loaders leave theirs on the host."""
    if not type(values).__module__.startswith("paddle"):
        return True
    return bool(values.place.is_cpu_place() or values.place.is_cuda_pinned_place())


def is_on_the_host(tensor: Any) -> bool:
    """Tests and the benchmark replace this, to take a GPU's path on a CPU."""
    return bool(tensor.is_cpu)


def array(values: Any) -> Any:
    """Return a tensor on the host as a numpy array, and a torch tensor on a device as it is."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(values, torch.Tensor):
        if type(values) is not torch.Tensor:  # an operation on a DTensor may be a collective
            raise UncountableError(f"a batch holds a {type(values).__name__}")
        if not is_on_the_host(values):
            return values
        if values.is_floating_point():  # numpy has no bfloat16, and takes no gradient
            values = values.detach().float()
        return values.numpy()
    if not is_readable(values):
        raise UncountableError(
            "a batch is already on the device, and reading it would make training wait"
        )
    return values if is_numpy(values) else values.numpy()


class Staged(NamedTuple):
    """Counts that wait for a flat tensor of whole numbers to arrive from a device."""

    flat: Any
    finish: Callable[[Any], BatchCounts]  # takes `flat` as a numpy array, or None if it cannot come


def stage(arrays: Arrays, count: Callable[[Arrays | None], BatchCounts]) -> BatchCounts | Staged:
    """Call `count` now if all `arrays` are on the host. Otherwise, copy them for a later call.

    The copy stays on the device. It is needed because a trainer may overwrite its batch.
    """
    tensors = {name: each for name, each in arrays.items() if not is_numpy(each)}
    if not tensors:
        return count(arrays)
    on_the_host = {name: each.copy() for name, each in arrays.items() if name not in tensors}
    bool_type = sys.modules["torch"].bool
    kinds = {name: (tuple(each.shape), each.dtype == bool_type) for name, each in tensors.items()}

    def unpack(flat: Any) -> BatchCounts:
        if flat is None:
            return count(None)
        arrived, start = dict(on_the_host), 0
        for name, (shape, is_bool) in kinds.items():
            values = flat[start : (start := start + math.prod(shape))].reshape(shape)
            arrived[name] = values.astype(bool) if is_bool else values
        return count(arrived)

    whole = [each.long() if each.is_floating_point() else each for each in tensors.values()]
    return Staged(_joined([each.reshape(-1) for each in whole]), unpack)


def _joined(tensors: Sequence[Any]) -> Any:
    device = tensors[0].device  # a device map can leave a batch on several
    return sys.modules["torch"].cat([each.to(device) for each in tensors])


def total(
    parts: Sequence[BatchCounts | Staged], fixed: BatchCounts | None = None
) -> BatchCounts | DeviceCounts:
    """Add up a step's counts. If some are staged, the client adds them up once they arrive.

    The counts in `fixed` replace the sums.
    """
    fixed = fixed or {}
    known = [part for part in parts if not isinstance(part, Staged)]
    staged = [part for part in parts if isinstance(part, Staged)]
    if not staged:
        return _sum(known) | fixed
    # `read` must not hold on to the device's tensors.
    later = [(part.flat.numel(), part.finish) for part in staged]
    flat = staged[0].flat if len(staged) == 1 else _joined([part.flat for part in staged])
    return DeviceCounts(flat, partial(_read, known, later, fixed))


def _read(
    known: list[BatchCounts], later: list[tuple[int, Any]], fixed: BatchCounts, tensor: Any
) -> BatchCounts:
    # The client does not copy from mps or xla, which have no way to do that without waiting.
    flat, start = tensor.numpy() if tensor.is_cpu else None, 0
    counts = list(known)
    for size, finish in later:
        counts.append(finish(None if flat is None else flat[start : start + size]))
        start += size
    return _sum(counts) | fixed


def _sum(parts: Sequence[BatchCounts]) -> BatchCounts:
    """Tokens or FLOPs that any part lacks are unknown in the sum."""
    counts: BatchCounts = {}
    for part in parts:
        for name, amount in part.items():
            counts[name] = counts[name] + amount if name in counts else amount
    for name in ("tokens", "flops"):
        if not all(name in part for part in parts):
            counts.pop(name, None)
    return counts
