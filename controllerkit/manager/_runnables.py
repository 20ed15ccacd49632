"""What counts as a runnable, what it is called, and when two are the same one."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from types import MethodType
from typing import Any

from controllerkit.controller import Reconciler, check_arguments


def identity(runnable: object) -> Hashable:
    """A runnable need not be hashable, and each mention of a method makes a new object."""
    if isinstance(runnable, MethodType):
        return id(runnable.__self__), id(runnable.__func__)
    return id(runnable)


def name_of(runnable: Any) -> str:
    """Raise `TypeError` for what is no runnable."""
    if isinstance(runnable, Reconciler):
        return runnable.name
    is_context = isinstance(runnable, AbstractAsyncContextManager)
    function = getattr(runnable, "run", runnable)
    if isinstance(runnable, type) or not (is_context or callable(function)):
        raise TypeError(
            "a runnable is a Controller, a Reconciler, an async context manager or an "
            f"`async def service(manager)`, not {type(runnable).__name__}"
        )
    if not is_context:
        check_arguments(function, "service", "manager")
    name = getattr(runnable, "name", None) or getattr(runnable, "__name__", None)
    return str(name or type(runnable).__name__.lower())


def check_names(runnables: Sequence[Any], taken: Iterable[str] = ()) -> list[str]:
    """Name each runnable. Only services that have no `name` of their own may be numbered."""
    used, names = set(taken), dict[Hashable, str]()
    for runnable in runnables:
        name = stem = name_of(runnable)
        if identity(runnable) in names:
            raise ValueError(f'"{name}" is given twice')
        number = 1
        while name in used:
            if hasattr(runnable, "name"):
                raise ValueError(f'two runnables are named "{name}"; give one of them `name=`')
            number += 1
            name = f"{stem}-{number}"
        used.add(name)
        names[identity(runnable)] = name
    return list(names.values())
