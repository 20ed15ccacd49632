"""A task's function and arguments, which decide whether a later run names the same task."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any

import msgspec

from controllerkit.controller.argument_checks import check_arguments, check_printable_name
from controllerkit.controller.loop.run import RunScoped
from controllerkit.objects import Resource

_DEEPEST = 32
_DEEPEST_FUNCTION = 5
_PLAIN = (str, bytes, int, float, Enum, type(None))
_COLLECTIONS = (list, tuple, set, frozenset)


class Arguments:
    """A task's arguments. Comparisons use a copy, so the task may change a dict or list of them."""

    __slots__ = ("_as_given", "_function", "values")

    def __init__(self, fn: Any, values: tuple[Any, ...]) -> None:
        self.values = values
        self._as_given = _snapshot(values, _DEEPEST)
        self._function = _identity(fn, _DEEPEST_FUNCTION)

    def match(self, fn: Any, others: tuple[Any, ...]) -> bool:
        if _identity(fn, _DEEPEST_FUNCTION) != self._function:
            return False
        return len(others) == len(self.values) and all(
            other is value or other == given
            for other, value, given in zip(others, self.values, self._as_given, strict=True)
        )


def _identity(fn: Any, depth: int) -> object:
    """What tells a function from another, and is equal for one that each run makes anew.

    That is its code, the functions that it was built around, and a partial's plain arguments. Other
    captured values are left out: a new one in each run would restart the task for ever.
    """
    if not depth:
        return None
    if isinstance(fn, partial):
        given = [*enumerate(fn.args), *sorted(fn.keywords.items())]
        return _identity(fn.func, depth), [(at, _plain(each, depth - 1)) for at, each in given]
    if inspect.ismethod(fn):
        owner = fn.__self__ if isinstance(fn.__self__, type) else type(fn.__self__)
        return owner.__qualname__, _identity(fn.__func__, depth)
    if inspect.isfunction(fn):
        captured = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # Its variable has no value yet.
                captured.append(cell.cell_contents)
        inner = [_identity(each, depth - 1) for each in captured if _is_function(each)]
        return fn.__module__, fn.__code__, inner
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return getattr(named, "__module__", None), named.__qualname__


def _plain(value: Any, depth: int) -> object:
    if _is_function(value):
        return _identity(value, depth)
    if isinstance(value, tuple) and depth:
        return [_plain(each, depth - 1) for each in value]
    return value if isinstance(value, _PLAIN) else None


def _is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, partial)


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a task's name comes first, and is text, not {type(name).__name__}")
    check_printable_name("a task's name", name)


def check_call(fn: Any, args: tuple[Any, ...]) -> None:
    if inspect.iscoroutine(fn):
        fn.close()
        raise TypeError("give ensure_task the function and its arguments, not the result of a call")
    check_arguments(fn, "task", "task_ctx", *(f"arg{n}" for n in range(1, len(args) + 1)))
    _refuse_changing(args, _DEEPEST)


def _refuse_changing(values: Iterable[Any], depth: int) -> None:
    for value in values:
        if isinstance(value, RunScoped):
            raise TypeError(
                f"a {type(value).__name__} belongs to one run, so it cannot be a task's argument; "
                "the task is given a context of its own"
            )
        if _is_object(value):
            raise TypeError(
                "a whole object cannot be a task's argument, as each change to it would restart "
                "the task; give its key, its spec or the fields that the task needs"
            )
        if depth and isinstance(value, (dict, *_COLLECTIONS)):
            _refuse_changing(value.values() if isinstance(value, dict) else value, depth - 1)


def _is_object(value: Any) -> bool:
    """Whether it is an object or its metadata: as our class, a dict, or another library's model."""
    if isinstance(value, Mapping):
        return {"kind", "metadata"} <= value.keys() or {"resourceVersion", "uid"} <= value.keys()
    metadata = getattr(value, "metadata", value)
    return isinstance(value, Resource) or isinstance(getattr(metadata, "resource_version", 0), str)


def _snapshot(value: Any, depth: int) -> Any:
    """Copy plain data. Anything else, such as a connection, is kept as it is."""
    if not depth:
        return value
    if type(value) in (list, tuple):
        return type(value)(_snapshot(each, depth - 1) for each in value)
    if type(value) is dict:
        return {key: _snapshot(each, depth - 1) for key, each in value.items()}
    if isinstance(value, msgspec.Struct) and value.__struct_config__.eq:
        fields = {n: _snapshot(getattr(value, n), depth - 1) for n in value.__struct_fields__}
        return msgspec.structs.replace(value, **fields)
    return copy.copy(value) if type(value) in (set, bytearray) else value
