"""Counts any torch model by running it, with torch's own counter and what that leaves out."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from perfd.flops._labelled import FullFlops
from perfd.flops._operators import FORMULAS, Formula, looks_like_a_matmul


def count(step_fn: Callable[[], object], formulas: Mapping[str, Formula] | None = None) -> int:
    """Run `step_fn` once, and return the FLOPs of its matmuls, attention and convolutions.

    `step_fn` should run one forward and one backward pass, without checkpointing or torch.compile.
    Attention is counted in full, even if it has a mask. `formulas` adds formulas for more
    operators, with keys of the form "namespace::name". A formula takes the operator's arguments,
    with shapes in place of tensors.

    The step really runs, so zero the gradients afterwards. The result holds for batches of that
    shape, padding included. It misses kernels that bypass torch's dispatcher, as Triton's can.

    Raises:
        ValueError: `step_fn` ran none of these operators, or ran an operator that has no formula.
    """
    torch = importlib.import_module("torch")
    counters = importlib.import_module("torch.utils.flop_counter")
    modes = importlib.import_module("torch.utils._python_dispatch")
    seen: set[Any] = set()

    def watch(_: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seen.add(getattr(func, "overloadpacket", func))
        return func(*args, **(kwargs or {}))

    known = {}
    for name, formula in {**FORMULAS, **(formulas or {})}.items():
        space, _, operator = name.partition("::")
        # Which of ours exist depends on the release of torch.
        if operator and hasattr(getattr(torch.ops, space), operator):
            known[getattr(getattr(torch.ops, space), operator)] = formula
        elif name not in FORMULAS:
            raise ValueError(
                f"formulas has the key {name!r}, which is not an operator's name such as "
                '"aten::mm"'
            )
    counter = counters.FlopCounterMode(display=False, custom_mapping=known)
    members = {"__torch_dispatch__": watch, "supports_higher_order_operators": True}
    # The watcher is beneath the counter, so it sees operators after they have been decomposed.
    with type("Watcher", (modes.TorchDispatchMode,), members)(), counter:
        step_fn()

    names = (str(op).replace(".", "::", 1) for op in seen - counter.flop_registry.keys())
    if missed := sorted(n for n in names if looks_like_a_matmul(n.partition("::")[2])):
        raise ValueError(
            f"there is no formula for {', '.join(missed)}, so the count would be too low. Run "
            "the step with plain torch operators, or pass formulas={name: function of its shapes}"
        )
    if not (total := counter.get_total_flops()):
        raise ValueError("step_fn ran no matmul that torch's counter can see")
    return FullFlops(total)
