"""Declares the fields of what a trainer posts, with their descriptions and limits."""

from dataclasses import MISSING, field
from typing import Any

MAX_TEXT = 256
MAX_INTEGER = 2**53


def described(description: str, default: Any = MISSING, **limits: float) -> Any:
    """A dataclass field with its description and limits, under the names pydantic reads."""
    return field(default=default, metadata={"description": description, **limits})


class Strict:
    """Tells the daemon's validator to convert nothing: "5" and true are not numbers."""

    __slots__ = ()
    __pydantic_config__: Any = {  # noqa: RUF012
        "strict": True,
        "allow_inf_nan": False,
        "str_max_length": MAX_TEXT,
    }
