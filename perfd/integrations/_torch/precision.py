"""Finds the precision in which a torch model multiplies, which decides its peak FLOP/s.

Quantised layers are recognised by the names of their classes, so no library is imported.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from perfd.integrations._guards import UncountableError

_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_FASTEST_FIRST = ("fp8", "bf16", "fp16", "fp32")
LEAST_SHARE = 0.01  # of the weights. A precision that fewer of them use does not decide the peak
# The layers of these packages unpack their weights, and multiply in the type of their inputs.
_WEIGHT_ONLY = {"aqlm", "auto_gptq", "awq", "gptqmodel", "hqq"}
_NOT_WEIGHT_ONLY = {"QQQLinear", "W4AFP8Linear"}  # gptqmodel's exceptions
_PACKAGES = {*_WEIGHT_ONLY, "bitsandbytes", "optimum", "torchao"}  # quanto is in optimum
_PACKED_NAMES = ("qweight", "weight_packed")


def precision_of(model: Any, autocast: str | None) -> str | None:
    """Return the fastest precision that 1% or more of the weights are multiplied in.

    A slower one could give an MFU above 100%. The result is None for a model without weights.

    Raises:
        UncountableError: The precision of that many weights is not known.
    """
    plain: Counter[Any] = Counter()
    quantised = []
    for module, is_packed in _modules(model):
        if is_packed:
            quantised.append(module)
        elif not isinstance(module, torch.nn.Embedding):  # a look-up is no matmul
            for weight in module.parameters(recurse=False):
                plain[weight.dtype] += size_of(weight)
    inputs = autocast or next((_NAMES.get(dtype) for dtype, _ in plain.most_common()), None)

    known: Counter[str] = Counter()
    unknown: Counter[str] = Counter()
    kinds = [
        (_NAMES.get(d) and (autocast or _NAMES[d]), f"{d} weights", n) for d, n in plain.items()
    ]
    kinds += [
        (_quantised_precision(each, autocast, inputs), _description(each), packed_size(each))
        for each in quantised
    ]
    for precision, description, size in kinds:
        (known if precision else unknown)[precision or description] += size
    least = LEAST_SHARE * (known.total() + unknown.total())
    if unknown.total() > least:
        raise UncountableError(
            f"perfd does not know which peak fits the model's {unknown.most_common(1)[0][0]}, "
            "so set PERFD_PRECISION or PERFD_PEAK_TFLOPS"
        )
    return next((name for name in _FASTEST_FIRST if known[name] > least), autocast)


def name_of(dtype: Any) -> str | None:
    return _NAMES.get(dtype)


def fastest_of(flops: Counter[Any]) -> str | None:
    """Return the fastest precision of 1% or more of these FLOPs, which are by dtype."""
    used = [dtype for dtype, each in flops.items() if each > LEAST_SHARE * flops.total()]
    names = {"fp8" if "float8" in str(each) else _NAMES.get(each) for each in used}
    return next((name for name in _FASTEST_FIRST if name in names), None)


def size_of(parameter: Any) -> int:
    if isinstance(parameter, torch.nn.parameter.UninitializedParameter):
        return 0
    return int(getattr(parameter, "ds_numel", None) or parameter.numel())  # ZeRO-3 empties them


def features_of(module: Any) -> tuple[int, int] | None:
    """Return a linear layer's numbers of inputs and outputs, which packing and sharding keep."""
    for names in (("in_features", "out_features"), ("infeatures", "outfeatures")):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int):
            return inputs, outputs
    return None


def packed_size(module: Any) -> int:
    """Return how many weights a quantised layer stands for."""
    inputs, outputs = features_of(module) or (1, sum(map(size_of, module.parameters())))
    return inputs * outputs


def is_quantised(module: Any) -> bool:
    """Return whether the module itself has packed weights, or is a quantising library's layer."""
    if _packages(module) & _PACKAGES and features_of(module):
        return True
    for weight in module.parameters(recurse=False):
        if weight.ndim >= 2 and (weight.element_size() == 1 or _packages(weight) & _PACKAGES):
            return True
    return any(name in module._parameters or name in module._buffers for name in _PACKED_NAMES)


def _modules(module: Any) -> Iterator[tuple[Any, bool]]:
    """Yield each module, and whether it is quantised. A quantised one includes its children."""
    yield module, (is_packed := is_quantised(module))
    for child in () if is_packed else module.children():
        yield from _modules(child)


def _quantised_precision(module: Any, autocast: str | None, inputs: str | None) -> str | None:
    """Return None for a layer that multiplies in integers, or in a precision for each pass."""
    classes = {kind.__name__ for kind in type(module).__mro__}
    weight = module._parameters.get("weight")
    if "Linear4bit" in classes:  # bitsandbytes'
        return autocast or _NAMES.get(module.compute_dtype, inputs)
    if "Float8Linear" in classes:  # torchao's, for training
        return inputs if module.config.emulate else "fp8"
    if "FakeQuantizedLinear" in classes:  # torchao's, which only rounds
        return inputs
    if "torchao" in _packages(weight) and type(module) is torch.nn.Linear:
        return inputs if _is_weight_only_tensor(weight) else None
    if "QModuleMixin" in classes:  # quanto's
        return inputs if module.activation_qtype is None else None
    if classes & _NOT_WEIGHT_ONLY:
        return None
    if _packages(module) & _WEIGHT_ONLY or "EetqLinear" in classes:
        return None if inputs == "fp32" else inputs  # some of their kernels cast fp32 to fp16
    return None


def _is_weight_only_tensor(weight: Any) -> bool:
    """Return whether a weight of torchao's leaves the layer's inputs unquantised."""
    name = type(weight).__name__
    if name in ("Int8Tensor", "Float8Tensor"):
        return weight.act_quant_kwargs is None
    return name in ("NF4Tensor", "AffineQuantizedTensor")


def _description(module: Any) -> str:
    weight = module._parameters.get("weight")
    if type(module) is torch.nn.Linear and weight is not None:
        is_plain = type(weight) is torch.nn.Parameter
        return f"{weight.dtype if is_plain else type(weight).__name__} weights"
    return f"{type(module).__name__} layers"


def _packages(thing: object) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(thing).__mro__}
