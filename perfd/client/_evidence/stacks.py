"""Reads the Python stacks of the training threads. It never reads a frame's variables."""

import gc
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable
from itertools import chain, islice
from operator import methodcaller
from pathlib import Path
from types import FrameType
from typing import Any

from perfd._evidence import MAX_THREADS, Frame, Stack, stack_of
from perfd.client._options import clean_text

_MOST_PATH_CHARACTERS = 120
_MOST_WALKED_FRAMES = 100_000
_PACKAGES = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_PYTHON = os.path.dirname(threading.__file__) + os.sep
_PERFD = str(Path(__file__).parents[2]) + os.sep
_WRAPPERS = _PERFD + "integrations"
# Each call of a module adds these, and which ones depends on its hooks.
_MODULE_CALLS = ("torch/nn/modules/module.py", ("_wrapped_call_impl", "_call_impl", "inner"))

Place = tuple[str, int | None, str]  # a file, a line and a function


def current_frames() -> dict[int, FrameType]:
    """Call `sys._current_frames()` with the garbage collector off.

    Python 3.11 can deadlock if a collection starts inside that call. Only built-in functions run
    from `isenabled` to `enable`, so the trainer's thread cannot switch the collector in between.
    """
    results: list[Any] = []
    restore = map({True: gc.enable, False: bool}.__getitem__, islice(results, 1))
    calls = chain((gc.isenabled, gc.disable, sys._current_frames), restore)
    try:
        results.extend(map(methodcaller("__call__"), calls))
    except BaseException:  # an audit hook may refuse the call
        if results[:1] == [True]:
            gc.enable()
        raise
    frames: dict[int, FrameType] = results[2]
    results.clear()
    del frames[threading.get_ident()]  # this frame would hold itself, and so all the others
    return frames


def training_stacks(training_thread: int | None) -> tuple[Stack, ...]:
    """Return the stack of the training thread, and those of threads that Python did not start.

    On an accelerator, autograd runs the backward pass on such a thread. That thread has a stack
    only while it runs Python code, such as a hook or a checkpointed block.
    """
    frames = current_frames()
    names = {
        thread.ident: thread.name
        for thread in threading.enumerate()
        if not isinstance(thread, threading._DummyThread)
    }
    first = training_thread if training_thread in frames else threading.main_thread().ident
    own = [_stack(names.get(first, "training"), frames[first])] if first in frames else []
    native = [_stack("native", frames[n]) for n in frames if n not in names and n != first]
    return (*own, *sorted(native, key=repr))[:MAX_THREADS]


def _stack(name: str, innermost: FrameType) -> Stack:
    return stack_from(clean_text(name), places_up_to(innermost))


def places_up_to(innermost: FrameType | None) -> list[Place]:
    walked = traceback.walk_stack(innermost) if innermost else ()
    return places_in(islice(walked, _MOST_WALKED_FRAMES))[::-1]


def places_in(entries: Iterable[tuple[FrameType, int | None]]) -> list[Place]:
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in entries]


def stack_from(thread: str, places: list[Place]) -> Stack:
    """Describe frames, the outermost first. Leave out perfd's wrappers and torch's module calls."""
    frames = [
        _frame(*place)
        for number, place in enumerate(places, 1)
        if not place[0].startswith(_PERFD if number < len(places) else _WRAPPERS)
    ]
    file, functions = _MODULE_CALLS
    return stack_of(thread, [f for f in frames if f.file != file or f.function not in functions])


def _frame(path: str, line: int | None, function: str) -> Frame:
    short = _PACKAGES.sub("", path).removeprefix(_PYTHON)
    is_library = short != path or path.startswith(("<frozen ", "<eval_with_key>"))
    # A torch that is installed from its source is in no site-packages.
    torch = os.path.dirname(getattr(sys.modules.get("torch"), "__dict__", {}).get("__file__") or "")
    if torch and path.startswith(torch + os.sep):
        short, is_library = "torch" + path.removeprefix(torch), True
    return Frame(
        file=clean_text(short[-_MOST_PATH_CHARACTERS:]).replace(os.sep, "/"),
        line=max(line or 0, 0),
        function=clean_text(function),
        library=is_library,
    )
