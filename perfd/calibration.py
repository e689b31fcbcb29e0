"""Measures a peak by timing large matmuls. `torch` is an argument: nothing here imports it.

The matrices double in size until one product takes 10 ms, the side is 16,384, or half of the free
memory would not hold them. After a warm-up, the result is the rate of the fastest round of 0.1 s.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from perfd.protocol import Precision

KINDS = ("cuda", "npu", "xpu")  # ROCm builds answer as cuda
SECONDS = 2.0

_DTYPES = {
    "fp32": "float32",
    "tf32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
}
_SMALLEST, _LARGEST = 256, 16384
_SLOW_ENOUGH_SECONDS = 0.01  # for one matmul: a larger one would be no faster per FLOP
_ROUND_SECONDS = 0.1  # between synchronisations
_BYTES_PER_ELEMENT = 16  # two inputs and an output, and a float32 copy while one is made
_SHARE_OF_FREE_MEMORY = 0.5


class CalibrationError(Exception):
    pass


class Measurement(NamedTuple):
    device_name: str  # as the client would report it
    precision: Precision
    tflops: float
    size: int  # of the square matrices


def find_device(torch: Any, index: int | None = 0) -> Any:
    """Return the accelerator in use, or else the one at `index`, or else the CPU.

    `index` wraps around the visible devices. Return None if it is None and there are several.
    """
    for kind in KINDS:
        backend: Any = getattr(torch, kind, None)
        if backend is None or not backend.is_available():
            continue
        if backend.is_initialized():
            # A process that has not chosen a device also has 0 as its current one.
            current = backend.current_device()
            if current or index is None or backend.memory_reserved(0):
                return torch.device(kind, current)
        if index is None and backend.device_count() > 1:
            return None
        return torch.device(kind, (index or 0) % backend.device_count())
    return torch.device("cpu")


def precisions(torch: Any, device: Any) -> list[Precision]:
    """Return the precisions to try on this device. The first is the default for a run."""
    if device.type == "cpu":
        return ["fp32", "bf16"]
    if device.type != "cuda":
        return ["bf16", "fp16", "fp32"]
    if torch.version.hip:
        return ["bf16", "fp16", "fp32", "fp8"]
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0):
        return ["fp16", "fp32"]
    usual: list[Precision] = ["bf16", "fp16", "tf32", "fp32"]
    return [*usual, "fp8"] if capability >= (8, 9) else usual


def measure(
    torch: Any,
    device: Any,
    precision: Precision,
    seconds: float = SECONDS,
    progress: Callable[[float], object] = lambda share: None,
    clock: Callable[[], float] = time.perf_counter,
) -> Measurement:
    """Time matmuls for about `seconds`, and return the rate of the fastest round.

    torch's seeds and flags are left as they were.
    """
    if precision not in _DTYPES or (precision == "tf32" and device.type != "cuda"):
        raise CalibrationError(f"{precision} cannot be measured on {device}")
    backend = None if device.type == "cpu" else getattr(torch, device.type)

    def timed(multiply: Callable[[], object], times: int) -> float:
        wait = backend.synchronize if backend else lambda device: None
        wait(device)
        started_at = clock()
        for _ in range(times):
            multiply()
        wait(device)
        return max(clock() - started_at, 1e-9) / times

    def run() -> Measurement:
        largest, size = _largest_size(backend, device), _SMALLEST
        while True:
            multiply = _matmul(torch, device, precision, size)
            timed(multiply, 1)  # the first call picks and loads a kernel
            each = timed(multiply, 2)
            if each >= _SLOW_ENOUGH_SECONDS or 2 * size > largest:
                break
            size *= 2
            del multiply
        times = math.ceil(min(_ROUND_SECONDS, seconds / 4) / each)
        timed(multiply, times)  # for the clocks to rise
        fastest, spent = math.inf, 0.0
        while spent < seconds:
            each = timed(multiply, times)
            fastest, spent = min(fastest, each), spent + each * times
            progress(min(spent / seconds, 1))
        name = backend.get_device_name(device) if backend else "cpu"
        return Measurement(name, precision, 2 * size**3 / fastest / 1e12, size)

    try:
        with contextlib.ExitStack() as stack:
            if backend:
                stack.enter_context(backend.device(device))
                stack.callback(backend.empty_cache)
            stack.enter_context(torch.autocast(device.type, enabled=False))
            if _DTYPES[precision] == "float32":
                stack.enter_context(_float32_as(torch, device, precision))
            return run()
    except (RuntimeError, AssertionError, AttributeError, TypeError, ValueError) as error:
        cause = first_line(error)
        raise CalibrationError(f"{precision} cannot be measured on {device}: {cause}") from error


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _largest_size(backend: Any, device: Any) -> float:
    if not hasattr(backend, "mem_get_info"):
        return _LARGEST / 4
    free, _ = backend.mem_get_info(device)
    return min(_LARGEST, math.sqrt(free * _SHARE_OF_FREE_MEMORY / _BYTES_PER_ELEMENT))


@contextlib.contextmanager
def _float32_as(torch: Any, device: Any, precision: Precision) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    matmul = torch.backends.cuda.matmul
    # From torch 2.9, reading the older flag fails once the newer one has been set.
    name: str = "fp32_precision" if hasattr(matmul, "fp32_precision") else "allow_tf32"
    wanted = precision == "tf32"
    earlier = getattr(matmul, name)
    setattr(matmul, name, wanted if name == "allow_tf32" else "tf32" if wanted else "ieee")
    try:
        yield
    finally:
        setattr(matmul, name, earlier)


def _matmul(torch: Any, device: Any, precision: Precision, size: int) -> Callable[[], object]:
    """Return a function that multiplies random matrices.

    Zeros would draw less power, and so run at higher clocks.
    """
    generator = torch.Generator(device).manual_seed(0)
    name = _DTYPES[precision]
    if precision == "fp8" and torch.version.hip:
        is_mi300 = torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx94")
        name += "uz" * is_mi300
    options = {"generator": generator, "device": device, "dtype": torch.float32}
    left, right = (torch.randn(size, size, **options).to(getattr(torch, name)) for _ in range(2))
    right = right.t()  # as in a linear layer, and the only layout that fp8 takes
    if precision == "fp8":
        one = torch.ones((), device=device, dtype=torch.float32)
        # Up to torch 2.4, the scales can only be given by keyword. Later versions take that too.
        return lambda: torch._scaled_mm(
            left, right, scale_a=one, scale_b=one, out_dtype=torch.bfloat16
        )
    product = torch.empty_like(left)
    return lambda: torch.mm(left, right, out=product)
