"""Ways into a trainer that cannot stop it, and that can be taken back."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from perfd.client._default import current_log

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class UncountableError(Exception):
    """Its text says why a model or a batch cannot be counted."""


def guarded(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result | None]:
    """An exception becomes one warning, unless PERFD_STRICT is set."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            current_log().unexpected(f"{function.__name__}()", error)
            return None

    return call


class _Wrapper:
    """It copies and pickles as the method: a loader's spawned workers may get the whole trainer."""

    __wrapped__: Callable[..., Any]

    def __init__(self, around: Callable[..., Any], method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())  # trainers inspect their own signatures
        self._around = around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __reduce_ex__(self, _: object) -> Any:
        return operator.getitem, ((self.__wrapped__,), 0)


class Patches:
    """Methods of single objects that are replaced for the time of a training."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str, object, object]] = []

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Have `around(method, *args, **kwargs)` called in the method's place, if there is one."""
        if (method := getattr(owner, name, None)) is None:
            return

        wrapper = _Wrapper(around, method)
        self._made.append((owner, name, vars(owner).get(name), wrapper))
        setattr(owner, name, wrapper)

    def undo(self) -> None:
        while self._made:
            owner, name, own, wrapper = self._made.pop()
            if vars(owner).get(name) is not wrapper:
                continue  # someone else has wrapped it since
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)
