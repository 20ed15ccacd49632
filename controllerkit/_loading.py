"""Finding the manager that `FILE_OR_MODULE[:NAME]` names."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from controllerkit._stacks import PACKAGE
from controllerkit._text import describe, suggestion
from controllerkit.controller import Reconciler
from controllerkit.errors import ConfigError
from controllerkit.manager import Manager


def load_target(target: str) -> AbstractAsyncContextManager[Manager]:
    """Return the manager, not yet entered, or the user's context manager that yields one."""
    where, _, name = target.partition(":")
    with _blamed_on(where):
        names = vars(_import(where))
        if name and name not in names:
            raise ConfigError(f'{where} has no "{name}"{suggestion(name, names)}')
        found = names[name] if name else _default(where, names)
        if inspect.isfunction(found) and not inspect.iscoroutinefunction(found):
            found = found()
        if isinstance(found, Reconciler):
            found = [found]
        if isinstance(found, list | tuple):
            found = Manager(*found)
    if not isinstance(found, AbstractAsyncContextManager):
        raise _no_manager(target, found)
    return found if isinstance(found, Manager) else _yielding_a_manager(target, found)


def load_manager(target: str) -> Manager:
    """Return the manager, for a command that must look at it before it runs."""
    if not isinstance(found := load_target(target), Manager):
        raise ConfigError(
            f"{target} is a context manager, and entering it would start the operator; "
            "name the Manager, or a plain function that returns it"
        )
    return found


def check_file(target: str) -> None:
    """Refuse a target that names a file which does not exist, without running any code."""
    where = target.partition(":")[0]
    if _names_file(where) and not Path(where).exists():
        raise ConfigError(f"{where} does not exist")


def _names_file(where: str) -> bool:
    return where.endswith(".py") or "/" in where


@asynccontextmanager
async def _yielding_a_manager(
    target: str, context: AbstractAsyncContextManager[object]
) -> AsyncIterator[Manager]:
    async with context as found:
        if not isinstance(found, Manager):
            raise _no_manager(target, found)
        yield found


def _no_manager(target: str, found: object) -> ConfigError:
    if inspect.isclass(found):
        what = "a class"
    elif inspect.iscoroutinefunction(found):
        what = "an async function"
    else:
        what = "None" if found is None else f"a value of type {type(found).__name__}"
    return ConfigError(
        f"{target} gives {what}; name a Manager, a Controller, or a plain function that returns one"
    )


def _import(where: str) -> ModuleType:
    if not _names_file(where):
        if not all(where.split(".")):
            raise ConfigError(f'"{where}" is neither a Python file nor the name of a module')
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(where)
    path = Path(where).resolve()
    check_file(where)
    # A file called operator.py must not take the place of the standard library's module.
    name = (
        f"{path.stem}_main" if path.stem in (*sys.modules, *sys.stdlib_module_names) else path.stem
    )
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"{where} is not a Python file")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _default(where: str, names: dict[str, Any]) -> Any:
    managers = {id(value): name for name, value in names.items() if isinstance(value, Manager)}
    if len(managers) > 1:
        choices = ", ".join(f"{where}:{name}" for name in managers.values())
        raise ConfigError(f"{where} has several managers; name one of {choices}")
    if managers:
        return names[managers.popitem()[1]]
    if inspect.isfunction(names.get("manager")):
        return names["manager"]
    if controllers := [value for value in names.values() if isinstance(value, Reconciler)]:
        return list(dict.fromkeys(controllers))
    raise ConfigError(f"{where} has no Manager or Controller at its top level; use {where}:NAME")


@contextmanager
def _blamed_on(where: str) -> Iterator[None]:
    """Report an error in the user's code with its place, and without a traceback."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith((PACKAGE, "<", sys.prefix, sys.base_prefix))
        ]
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else where
        if isinstance(error, SyntaxError) and error.filename:
            place = f"{error.filename}:{error.lineno}"
            raise ConfigError(f"{place}: {type(error).__name__}: {error.msg}") from None
        raise ConfigError(f"{place}: {describe(error)}") from None
