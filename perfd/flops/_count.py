"""Counts any torch model by running it, with torch's own counter and what that leaves out."""

import importlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from perfd.flops._labelled import FullFlops

Shape = Sequence[int]
Formula = Callable[..., int]  # takes an operator's arguments, with shapes in place of tensors

_LOOKS_LIKE_A_MATMUL = re.compile(
    r"attention|attn|rnn|lstm|gemm|matmul|(^|_)(trilinear|linear)(_|$)|conv(\dd|olution|_)"
    r"|(^|_)(add)?[bg]?mm(_|$)|transformer_encoder"
)


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(gradient: Shape, *shapes: Any, **_: Any) -> int:
    """A fused kernel also computes the scores again, which is no model FLOP."""
    return 2 * _attention(*shapes)


def _grouped(left: Shape, right: Shape, *_: Any, **__: Any) -> int:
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


def _first(shape: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(shape)


_SDPA = [
    f"aten::_scaled_dot_product_{kind}"
    for kind in ("flash_attention", "efficient_attention", "cudnn_attention")
]
_MENDED: dict[str, Formula] = {
    "aten::_scaled_dot_product_flash_attention_for_cpu": _attention,
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    **dict.fromkeys(_SDPA, _attention),
    **dict.fromkeys((f"{name}_backward" for name in _SDPA), _attention_backward),
    "aten::_grouped_mm": _grouped,
    "aten::_scaled_grouped_mm": _grouped,
    "transformers::grouped_mm_fallback": _grouped,
    "transformers::grouped_mm_fallback_backward": lambda *shapes, **_: 2 * _grouped(*shapes),
    "aten::convolution_backward": _convolution_backward,
    "aten::mv": _first,
    "aten::dot": _first,
    "aten::addmv": lambda bias, *shapes, **_: _first(*shapes),
}


def count(step_fn: Callable[[], object], formulas: Mapping[str, Formula] | None = None) -> int:
    """Run `step_fn` once, and return the FLOPs of its matmuls, attention and convolutions.

    It should be one forward and one backward pass, without checkpointing or torch.compile.
    Attention is charged in full, whatever its mask. `formulas` adds operators, by "space::name".

    Raises:
        ValueError: It ran no such operator, or one that has no formula.
    """
    torch = importlib.import_module("torch")
    counters = importlib.import_module("torch.utils.flop_counter")
    modes = importlib.import_module("torch.utils._python_dispatch")
    seen: set[Any] = set()

    def watch(_: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seen.add(getattr(func, "overloadpacket", func))
        return func(*args, **(kwargs or {}))

    known = {}
    for name, formula in {**_MENDED, **(formulas or {})}.items():
        space, _, operator = name.partition("::")
        # Which of ours exist depends on the release of torch.
        if operator and hasattr(getattr(torch.ops, space), operator):
            known[getattr(getattr(torch.ops, space), operator)] = formula
        elif name not in _MENDED:
            raise ValueError(f'formulas has {name!r}, which is no operator such as "aten::mm"')
    counter = counters.FlopCounterMode(display=False, custom_mapping=known)
    members = {"__torch_dispatch__": watch, "supports_higher_order_operators": True}
    # The watcher is beneath the counter, so it sees operators after they have been decomposed.
    with type("Watcher", (modes.TorchDispatchMode,), members)(), counter:
        step_fn()

    names = (str(op).replace(".", "::", 1) for op in seen - counter.flop_registry.keys())
    if missed := sorted(n for n in names if _LOOKS_LIKE_A_MATMUL.search(n.partition("::")[2])):
        raise ValueError(
            f"there is no formula for {', '.join(missed)}, so the count would be too low. Run "
            "the step with plain torch operators, or pass formulas={name: function of its shapes}"
        )
    if not (total := counter.get_total_flops()):
        raise ValueError("step_fn ran no matmul that torch's counter can see")
    return FullFlops(total)
