"""Keeps perfd's own code out of what torch.compile traces."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from perfd.client._default import current_log

_set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame


def untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function of perfd's. torch.compile leaves it alone, and an error is only logged."""
    compiler = _set_eval_frame(None)
    try:
        return function(*args, **kwargs)
    except Exception as error:
        current_log().unexpected(f"{getattr(function, 'func', function).__name__}()", error)
        return None
    finally:
        _set_eval_frame(compiler)


def is_under_the_compiler() -> bool:
    """Return whether a compiled function is among the callers. Skip this function's frame."""
    compiler = _set_eval_frame(None)
    _set_eval_frame(compiler)
    return compiler is not None


def may_break_the_graph() -> bool:
    """Return False under `fullgraph=True`, where a graph break would raise an exception."""
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        is_strict = getattr(sys.modules["torch._dynamo.utils"], "_get_error_on_graph_break", bool)
        return not (tracer.one_graph or is_strict())
    except (AttributeError, KeyError):
        return False


# torch.compiler.assume_constant_result(), without its slow import. The tracer really calls it.
vars(may_break_the_graph)["_dynamo_marked_constant"] = True
