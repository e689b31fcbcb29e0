"""Provides what the timing calls, such as `pause()`, return. Exceptions pass through them."""

import functools
from collections.abc import Callable, Iterable
from contextlib import ContextDecorator
from typing import Any, TypeVar

Loader = TypeVar("Loader", bound=Iterable[Any])

End = Callable[[], None]
Begin = Callable[[], End]  # called anew each time, since init() may have replaced the client


class TimedBlock(ContextDecorator):
    """Times a `with` block or a decorated function. It may be used any number of times."""

    def __init__(self, begin: Begin) -> None:
        self._begin = begin
        self._ends: tuple[End, ...] = ()

    def __enter__(self) -> None:
        # An end that gets lost is noticed, but one that stays here is not. So in these two
        # methods, no call comes between a signal handler's exception and the change to `_ends`.
        end = self._begin()
        self._ends += (end,)

    def __exit__(self, *_: object) -> None:
        self._ends, end = self._ends[:-1], self._ends[-1]
        end()

    def _recreate_cm(self) -> "TimedBlock":
        """Give each call of a decorated function its own block."""
        return TimedBlock(self._begin)


def pause(begin: Callable[[str], End], name: Any) -> TimedBlock:
    if callable(name):  # `@pause` without a name. The function must still run
        return TimedBlock(lambda: begin("other"))(name)  # type: ignore[no-any-return]
    return TimedBlock(lambda: begin(name))


def phase(begin: Callable[[object], End], name: Any) -> TimedBlock:
    if callable(name):  # `@phase` without a name takes the function's
        block = TimedBlock(lambda: begin(getattr(name, "__name__", None)))
        return block(name)  # type: ignore[no-any-return]
    return TimedBlock(lambda: begin(name))


class _Timed:
    """Stands in for a loader, also to isinstance(): Accelerate shards only a DataLoader."""

    __slots__ = ("__weakref__", "__wrapped__", "_perfd_begin")
    __wrapped__: Any
    _perfd_begin: Begin

    def __init__(self, loader: Iterable[Any], begin: Begin) -> None:
        object.__setattr__(self, "__wrapped__", loader)
        object.__setattr__(self, "_perfd_begin", begin)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.__wrapped__.__class__

    def __iter__(self) -> Any:
        return timed(_wait(self, iter), self._perfd_begin)  # a DataLoader starts its workers

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __repr__(self) -> str:
        return f"timed({self.__wrapped__!r})"

    def __reduce_ex__(self, _: object) -> Any:
        return timed, (self.__wrapped__, self._perfd_begin)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # the loader's __deepcopy__ would drop the timing
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)


def _wait(self: _Timed, call: Callable[[Any], Any]) -> Any:
    end = self._perfd_begin()
    try:
        return call(self.__wrapped__)
    finally:
        end()


def _enter(self: _Timed) -> Any:
    entered = self.__wrapped__.__enter__()
    return self if entered is self.__wrapped__ else entered


# Python looks these up on the type, and libraries ask whether they are there.
_OPTIONAL: dict[str, Callable[..., Any]] = {
    "__next__": lambda self: _wait(self, next),
    "__len__": lambda self: len(self.__wrapped__),
    "__getitem__": lambda self, key: self.__wrapped__[key],
    "__contains__": lambda self, item: item in self.__wrapped__,
    "__reversed__": lambda self: timed(reversed(self.__wrapped__), self._perfd_begin),
    "__enter__": _enter,
    "__exit__": lambda self, *error: self.__wrapped__.__exit__(*error),
}


@functools.lru_cache(maxsize=64)
def _stand_in_for(kind: type) -> Any:
    methods = {name: method for name, method in _OPTIONAL.items() if getattr(kind, name, None)}
    return type("Timed", (_Timed,), {"__slots__": (), **methods})


def timed(loader: Loader, begin: Begin) -> Loader:
    stand_in: Loader = _stand_in_for(type(loader))(loader, begin)
    return stand_in
