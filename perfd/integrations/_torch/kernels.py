"""Recognises kernels that run outside torch's dispatcher, where no counter sees their matmuls.

They are Triton kernels, other libraries' operators, and extensions inside an autograd.Function.
"""

import functools
import re
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch

from perfd.flops._operators import looks_like_a_matmul

# Of communication, bookkeeping and image processing.
_HARMLESS_OWNERS = re.compile(
    r"(_?c10d\w*|_dtensor|fsdp|profiler|streams|inductor|torchvision)::(?!deform)"
    r"|(torch\.(distributed|nn|utils)|deepspeed\.(runtime|utils)|liger_kernel)\."
)
_HARMLESS_WORDS = re.compile(
    r"norm|rope|rotary|[gr]e?lu|silu|swish|mish|sigmoid|softmax|entropy|dropout|bias|quant"
    r"|gather|scatter|reduce|all_?to_?all|permut|topk|sort|checkpoint|hook|offload"
)
_ALLOCATES = re.compile(r"aten::(new_)?(empty|zeros)")
_LEAST_FROM_NUMPY = 64  # elements. A smaller tensor is a constant that was typed into the code


def is_harmless(name: str) -> bool:
    """Return whether the full name of an operator or a class says that it has no matmul."""
    if _HARMLESS_OWNERS.match(name):
        return True
    short = _short(name)
    return bool(_HARMLESS_WORDS.search(short)) and not names_a_matmul(name)


def names_a_matmul(name: str) -> bool:
    return looks_like_a_matmul(short := _short(name)) or "mlp" in short


def _short(name: str) -> str:
    """Turn `flash_attn.FlashAttnFunc` into `flash_attn_func`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.split(r"[.:]", name)[-1]).lower()


def suspect_in(operator: str, kwargs: dict[str, Any]) -> str | None:
    """Return what to name for an operator without a formula. torch.compile has one for Triton."""
    if "kernel_idx" not in kwargs:
        return operator
    table = sys.modules["torch._higher_order_ops.triton_kernel_wrap"].kernel_side_table
    return triton_matmul(table.get_kernel(kwargs["kernel_idx"]))


def triton_matmul(kernel: Any) -> str | None:
    """Return a name for a Triton kernel if it calls `tl.dot`, itself or through another one."""
    function = _source_of(kernel)
    return f"the Triton kernel {function.__name__}" if _calls_dot(function) else None


def _source_of(kernel: Any) -> Any:
    while not isinstance(kernel, FunctionType):  # autotune() and heuristics() wrap jit()
        kernel = kernel.fn
    return kernel


@functools.cache
def _calls_dot(function: FunctionType) -> bool:
    names = function.__code__.co_names
    if "dot" in names or "dot_scaled" in names:
        return True
    kind = sys.modules["triton.runtime.jit"].KernelInterface
    called = (function.__globals__.get(name) for name in names if name != function.__name__)
    return any(_calls_dot(_source_of(each)) for each in called if isinstance(each, kind))


class Writes:
    """Follows the memory in one autograd.Function's backward pass.

    An extension gets its memory from torch, and fills it unseen. So its results are tensors that
    no operator has written.
    """

    def __init__(self, gradients: Iterable[Any]) -> None:
        self.is_explained = False  # by a Triton kernel, which is judged by its code
        self._written = set(_storages(gradients))
        self._blank: set[int] = set()
        self._has_read_a_blank = False

    def note(self, function: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if getattr(function, "is_view", True) and "lift_fresh" not in str(function):
            return
        schema, results = function._schema, _storages([output])
        is_from_numpy = "lift_fresh" in schema.name and output.numel() >= _LEAST_FROM_NUMPY
        if is_from_numpy or _ALLOCATES.match(schema.name):
            self._written -= results
            self._blank = self._blank - results if "zeros" in schema.name else self._blank | results
            return
        values = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        # A collective's schema does not say what it writes.
        targets = _storages(
            values.get(each.name)
            for each in schema.arguments
            if "c10d" in schema.name or (each.alias_info and each.alias_info.is_write)
        )
        self._has_read_a_blank |= bool((_storages(values.values()) - targets) & self._blank)
        self._written |= results | targets
        self._blank -= results | targets

    def were_hidden(self, gradients: Iterable[Any]) -> bool:
        """Return whether something other than torch's operators has computed these gradients."""
        is_hidden = self._has_read_a_blank or not _storages(gradients) <= self._written
        return is_hidden and not self.is_explained


def _storages(values: Iterable[Any]) -> set[int]:
    found: set[int] = set()
    for value in values:
        if isinstance(value, tuple | list):
            found |= _storages(value)
        elif type(value) is torch.Tensor and value.layout == torch.strided and value.numel():
            found.add(value.untyped_storage()._cdata)
    return found
