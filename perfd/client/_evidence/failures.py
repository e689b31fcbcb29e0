"""Describes the exception that ends a process.

An exception is a peer's fault if it says that a collective has lost a rank or has timed out. Any
other exception is the rank's own. Newer Pythons drop the exception of a `multiprocessing` worker,
so its failure has no text.
"""

import re
import traceback

from perfd._evidence import Failure
from perfd._interrupts import suppress
from perfd.client._evidence.stacks import Place, places_in, places_up_to, stack_from
from perfd.client._options import clean_text

_MOST_CHAINED = 16
_PLAIN = (str, bytes, int, float, type(None), BaseException)
_BACKEND = re.compile(r"gloo|[nrxh]ccl|c10d|TCPStore|monitoredBarrier|^Dist\w*Error", re.IGNORECASE)
_PEER_IS_GONE = re.compile(
    r"by peer|connection (was likely |is )?(closed|reset|refused)|broken pipe|socket.{0,20}closed"
    r"|(read|write|recv) error|failed to (recv|send|pass)|timed out|timeout|aborted"
    r"|remote process|RemoteError",
    re.IGNORECASE,
)
_NO_MEMORY = re.compile(r"^\w*MemoryError|out of memory|can't allocate memory", re.IGNORECASE)
_FROM_A_WORKER = re.compile(r"Caught (\w+) in .*\nOriginal Traceback")
_PRINTED_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}), in (.*)$', re.MULTILINE)


def describe(error: BaseException | None, *, with_text: bool, handled_id: int = 0) -> Failure:
    """Describe an exception. None stands for one that Python has not kept.

    `handled_id` is the id of an earlier exception after which the training went on.
    """
    if error is None:
        return Failure()
    root = _root_of(error, handled_id)
    from_a_peer = _is_from_a_peer(root)
    if not with_text:
        return Failure(from_a_peer=from_a_peer)
    if _is_from_a_peer(error):  # a barrier in a `finally` may have hidden the real exception
        error = root
    text, inner_places = _unwrapped(_text(error))
    return Failure(
        exception=clean_text(type(error).__name__),
        message=clean_text(next(iter(text.strip().splitlines()), "")),
        traceback=stack_from("", [*_places_of(error), *inner_places]),
        from_a_peer=from_a_peer,
        out_of_memory=bool(_NO_MEMORY.search(_type_and_text(error))),
    )


def _places_of(error: BaseException) -> list[Place]:
    """A traceback begins where the exception is caught, so add the callers of that frame."""
    if (first := error.__traceback__) is None:
        return []
    return [*places_up_to(first.tb_frame.f_back), *places_in(traceback.walk_tb(first))]


def _unwrapped(text: str) -> tuple[str, list[Place]]:
    """torch raises a loader worker's exception again, with the whole traceback as its message."""
    if not (caught := _FROM_A_WORKER.match(text)):
        return text, []
    last = text.rpartition("Traceback (most recent call last):")[2]
    frames, *rest = re.split(rf"^[\w.<>]*\b{caught[1]}\b:?", last, maxsplit=1, flags=re.MULTILINE)
    found = _PRINTED_FRAME.findall(frames)
    return "".join(rest), [(file, int(line), function) for file, line, function in found]


def _root_of(error: BaseException, handled_id: int) -> BaseException:
    for _ in range(_MOST_CHAINED):
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if earlier is None or id(earlier) == handled_id or isinstance(earlier, StopIteration):
            break
        error = earlier
    return error


def _is_from_a_peer(error: BaseException) -> bool:
    """Return whether a collective or a rendezvous has lost a peer, or waited too long for one."""
    text = _type_and_text(error)
    is_a_backends = isinstance(error, RuntimeError) and _BACKEND.search(text)
    return bool(is_a_backends and _PEER_IS_GONE.search(text))


def _type_and_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {_text(error)[:4096]}"


def _text(error: BaseException) -> str:
    """Return the message. One with a tensor is left out, since printing it waits for the device."""
    with suppress(Exception):
        if all(isinstance(each, _PLAIN) for each in error.args):
            return str(error)
    return ""
