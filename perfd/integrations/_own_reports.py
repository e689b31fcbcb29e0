"""Finds out whether a script or an object's methods call perfd's `report()`, without running them.

It reads bytecode, because a notebook or `python -c` has no source file.

perfd does not count for such code, so that no batch counts twice. If this search misses the code,
the first `report()` on any rank removes perfd's own counts.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType

import perfd.client
from perfd._interrupts import suppress

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_NAME")
_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_NAME")


def reporting_method(owner: object) -> str | None:
    """Return the name of a method that uses `report`, directly or through one other function."""
    for base in type(owner).__mro__:
        for name, method in vars(base).items():
            if _uses_report(method, owner, depth=1):
                return f"{base.__name__}.{name}"
    return None


def reporting_code(*, in_modules: bool) -> str | None:
    """Return the name of code that uses `report`, in this thread's stack or in any module."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code, names = frame.f_code, frame.f_globals
        if not _is_ours(names.get("__name__")) and any(
            map(_is_report, _values_read(code, dict(names)))
        ):
            return f"{code.co_name} in {code.co_filename}"
        frame = frame.f_back
    for name, module in list(sys.modules.items()) if in_modules else ():
        values = list(vars(module).values()) if type(module) is ModuleType else []
        if not _is_ours(name) and (name == "__main__" or any(map(_is_the_client, values))):
            classes = [each for each in values if type(each) is type]
            for function in (*values, *(m for each in classes for m in vars(each).values())):
                if _uses_report(function, None, depth=0) and not _is_ours(function.__module__):
                    return f"{function.__qualname__}() in {name}"
    return None


def _is_ours(module_name: object) -> bool:
    return str(module_name).partition(".")[0] == "perfd"


def _is_the_client(value: object) -> bool:
    return value is perfd or value is perfd.client or value is perfd.client.report


def _uses_report(function: object, owner: object, depth: int) -> bool:
    if type(function) is not FunctionType:
        return False
    code = function.__code__
    variables = {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            variables[name] = cell.cell_contents

    def reports(value: object) -> bool:
        return _is_report(value) or (depth > 0 and _uses_report(value, None, depth - 1))

    # Reading the bytecode of all of a Trainer's methods would be slow.
    if "report" not in variables and not any(map(reports, variables.values())):
        return False
    if code.co_argcount:
        variables[code.co_varnames[0]] = owner
    return any(map(reports, _values_read(code, variables)))


def _values_read(code: CodeType, variables: dict[str, object]) -> Iterator[object]:
    """Follow chains such as `self.client.report`, to tell them from Optuna's `trial.report`."""
    value: object = None  # the value of the chain so far, or None if it is not known
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        # Since Python 3.13, one instruction may handle two variables.
        names = argument if isinstance(argument, tuple) else (argument,)
        if operation.startswith(_STORES):
            variables[names[0]] = value
            value = variables.get(names[-1])
        elif operation.startswith(_LOADS):
            value = variables.get(names[-1])
        elif operation == "IMPORT_NAME":
            value = perfd if argument.partition(".")[0] == "perfd" else None
        elif operation in _ATTRIBUTES and _is_perfds(value):
            if argument == "report":
                yield perfd.client.report
        elif operation in _ATTRIBUTES:
            value = inspect.getattr_static(value, argument, None)
        elif operation != "EXTENDED_ARG":
            value = None
        yield value


def _is_report(thing: object) -> bool:
    function = thing.__func__ if type(thing) is MethodType else thing
    return type(function) is FunctionType and function.__name__ == "report" and _is_perfds(function)


def _is_perfds(thing: object) -> bool:
    """Return whether this is a module, a function or an instance of a class of perfd's."""
    if type(thing) is ModuleType:
        name = thing.__name__
    else:
        name = (thing if type(thing) is FunctionType else type(thing)).__module__
    return _is_ours(name)
