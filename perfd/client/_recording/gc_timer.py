"""Adds up the time that Python's garbage collector takes."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, repeat
from operator import sub


class GcTimer:
    """Keeps the seconds of all collections in `total[0]`, whichever thread starts them.

    The callback must run no Python code. Python would run a pending signal handler inside it, and
    would then swallow the handler's exception, such as that of Ctrl-C. So the callback is made of
    built-in functions alone: `getattr(steps, "start" or "stop", info)` advances an iterator.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.total, began = [0.0], [0.0]
        durations = map(sub, iter(clock, None), map(began.__getitem__, repeat(0)))
        steps = {
            "start": _storing(began, iter(clock, None)),
            "stop": _storing(self.total, accumulate(durations)),
        }
        self._callback = partial(getattr, type("Steps", (), steps)())

    def start(self) -> None:
        if self._callback not in gc.callbacks:
            gc.callbacks.append(self._callback)

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)


def _storing(cell: list[float], values: Iterator[float]) -> property:
    """Return a property that puts the next value into `cell` whenever it is read."""
    return property(partial(next, map(cell.__setitem__, repeat(0), values)))
