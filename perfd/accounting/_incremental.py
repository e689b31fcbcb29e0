"""Lets long work stop at each `yield`, so that the daemon can take snapshots in between."""

from collections.abc import Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Incremental = Generator[None, None, _Result]


def run_to_end(work: Incremental[_Result]) -> _Result:
    """Do the work without a break, and return its result."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: _Result = end.value
        return result
