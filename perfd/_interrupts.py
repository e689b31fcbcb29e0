"""Tells the trainer's own exceptions from the errors that perfd may catch.

Python runs a signal handler on the main thread, in the middle of whatever that thread does. So an
exception from the trainer's handler can appear anywhere inside perfd, with any type. Every
`except` on the training thread calls `reraise_interrupt` first.
"""

import contextlib
import functools
import inspect
import signal
from collections.abc import Iterator
from types import FrameType

_FAULTS = [getattr(signal, name, None) for name in ("SIGCHLD", "SIGALRM")]


def reraise_interrupt(error: BaseException) -> None:
    """Raise the exception of a signal handler, if `error` is one or has replaced one."""
    if (interrupt := find_interrupt(error)) is not None:
        raise interrupt


@contextlib.contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """Work like `contextlib.suppress`, but let a signal handler's exception through."""
    try:
        yield
    except kinds as error:
        reraise_interrupt(error)


def find_interrupt(error: BaseException) -> BaseException | None:
    """Return the exception of a signal handler, if `error` is one or has replaced one."""
    frames = _frames_of(error)
    if any(_is_handler(frame) for frame in frames[1:]):
        return error
    # Follow only what was caught inside this call. The trainer may be handling an earlier signal.
    earlier = error.__context__
    if earlier and earlier.__traceback__ and earlier.__traceback__.tb_frame in frames:
        return find_interrupt(earlier)
    return None


def is_a_request_to_stop(error: BaseException) -> bool:
    """Return whether a signal handler has raised `error`, other than to report a fault.

    torch raises in its handler of SIGCHLD when a loader's worker dies. SIGALRM is for timeouts.
    """
    if (interrupt := find_interrupt(error)) is None:
        return False
    handlers = filter(_is_handler, _frames_of(interrupt)[1:])
    numbers = (each for frame in handlers for each in _arguments(frame) if type(each) is int)
    return not any(number in _FAULTS for number in numbers)


def _frames_of(error: BaseException) -> list[FrameType]:
    frames, entry = [], error.__traceback__
    while entry is not None:
        frames.append(entry.tb_frame)
        entry = entry.tb_next
    return frames


def _is_handler(frame: FrameType) -> bool:
    """Return whether a frame is a signal handler's.

    A handler gets the interrupted frame as an argument. It may delete that argument, or it may
    uninstall itself, so either sign is enough.
    """
    if any(type(each) is FrameType and each is frame.f_back for each in _arguments(frame)):
        return True
    return any(_code_of(signal.getsignal(n)) is frame.f_code for n in range(1, signal.NSIG))


def _arguments(frame: FrameType) -> list[object]:
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest or "")
    return [*map(values.get, names), *(extra if type(extra) is tuple else ())]


def _code_of(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler if inspect.isroutine(handler) else type(handler).__call__, "__code__", 0)
