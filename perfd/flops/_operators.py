"""Formulas for the operators that torch's counter leaves out or gets wrong.

It reads attention on the CPU, grouped experts, fused RNNs and matrix-vector products as 0. Here,
the backward pass of fused attention is twice its forward pass, on every device.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

Shape = Sequence[int]
Formula = Callable[..., int]  # takes an operator's arguments, with shapes in place of tensors

_MATMUL = re.compile(
    r"attention|attn|rnn|lstm|gemm|matmul|(^|_)(trilinear|linear)(_|$)|conv(\dd|olution|_)"
    r"|(^|_)(add)?[bg]?mm(_|$)|transformer_encoder"
)
_NO_MATMUL = re.compile(r"_thnn_fused_|flatten_weight")  # the other parts of an RNN


def looks_like_a_matmul(name: str) -> bool:
    """Return whether a name such as `flash_attn_fwd` says that its kernel multiplies matrices."""
    return bool(_MATMUL.search(name)) and not _NO_MATMUL.search(name)


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _flash_attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    """flash-attn has the positions before the heads."""
    if len(query) != 4:
        raise ValueError("the lengths of its documents are on the device")
    return 2 * math.prod(query[:-1]) * key[1] * (query[-1] + value[-1])


def _backward_of(attention: Formula) -> Formula:
    """A fused kernel also computes the scores again, which is no model FLOP."""
    return lambda gradient, *shapes, **_: 2 * attention(*shapes)


def _product(left: Shape, right: Shape, *_: Any, **__: Any) -> int:
    """Where one side has no group dimension, the groups divide its rows or columns."""
    groups = left[0] if len(left) == len(right) == 3 else 1
    return 2 * groups * left[-2] * left[-1] * right[-1]


def _convolution_backward(
    gradient: Shape, inputs: Shape, weight: Shape, *rest: Any, **_: Any
) -> int:
    """torch's own formula for the weight's gradient leaves out `groups`."""
    is_transposed, wanted = rest[4], rest[7]
    positions = inputs[0] * math.prod((inputs if is_transposed else gradient)[2:])
    return 2 * positions * math.prod(weight) * sum(wanted[:2])


def _linears(inputs: Shape, weights: Sequence[Shape], *_: Any, **__: Any) -> int:
    """Each position goes through each matrix once, as in all the layers of an RNN."""
    return 2 * math.prod(inputs[:-1]) * sum(math.prod(each) for each in weights if len(each) == 2)


def _linear_backward(*shapes: Any, **_: Any) -> int:
    inputs, _gradient, weight, wanted = shapes
    return _linears(inputs, [weight]) * sum(map(bool, wanted[:2]))


def _first(shape: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(shape)


_SDPA = [
    f"aten::_scaled_dot_product_{kind}"
    for kind in (
        *("flash_attention", "flash_attention_for_cpu"),
        *("efficient_attention", "cudnn_attention"),
    )
]
_FLASH = ("flash_attn::_flash_attn", "flash_attn_3::_flash_attn")
_RNNS = ("aten::_cudnn_rnn", "aten::miopen_rnn")
FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(_SDPA, _attention),
    **{f"{name}_backward": _backward_of(_attention) for name in _SDPA},
    **{f"{name}_forward": _flash_attention for name in _FLASH},
    **{f"{name}_backward": _backward_of(_flash_attention) for name in _FLASH},
    **dict.fromkeys(("aten::_grouped_mm", "aten::_scaled_grouped_mm", "aten::_int_mm"), _product),
    **dict.fromkeys(
        ("aten::addmm_", "aten::baddbmm_", "aten::addbmm", "aten::_addmm_activation"),
        lambda bias, *shapes, **_: _product(*shapes),
    ),
    "transformers::grouped_mm_fallback": _product,
    "transformers::grouped_mm_fallback_backward": lambda *shapes, **_: 2 * _product(*shapes),
    "aten::convolution_backward": _convolution_backward,
    "aten::mv": _first,
    "aten::dot": _first,
    "aten::addmv": lambda bias, *shapes, **_: _first(*shapes),
    **dict.fromkeys(_RNNS, _linears),
    **{f"{name}_backward": lambda *shapes, **_: 2 * _linears(*shapes) for name in _RNNS},
    "aten::mkldnn_rnn_layer": lambda inputs, a, b, *_, **__: _linears(inputs, (a, b)),
    "aten::mkldnn_rnn_layer_backward": lambda inputs, a, b, *_, **__: 2 * _linears(inputs, (a, b)),
    # On Apple's GPUs, these two are not split into matmuls.
    "aten::linear": lambda inputs, weight, *_, **__: _linears(inputs, [weight]),
    "aten::linear_backward": _linear_backward,
}
