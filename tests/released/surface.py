"""The public surface of whichever controllerkit is imported, and what a later one has lost of it.

A surface maps a name to plain facts about it. `losses` allows whatever keeps old programs working:
new names, new optional parameters at the end, wider types, and an attribute that became a property.
"""

import ast
import builtins
import collections.abc
import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap
import types
import typing
from pathlib import Path

import click

import controllerkit
import controllerkit_pytest
from controllerkit import cli, kinds

PACKAGES = ("queue", "kinds", "testing", "inventory", "variants", "admission", "manifests")
_PROTOCOLS = {
    f"__{name}__"
    for name in """
        aenter aexit enter exit aiter anext await iter len contains getitem call bool int float
        and or invert add sub mul neg
    """.split()  # noqa: SIM905
}
_OPEN = "any"


def surface(returned=None):
    """`returned` gives public names to classes that this version returns but does not export."""
    public = dict(returned or {})
    for package in ("controllerkit", *(f"controllerkit.{name}" for name in PACKAGES)):
        module = importlib.import_module(package)
        public |= {f"{package}.{name}": getattr(module, name) for name in module.__all__}
    found = describe(public)
    for module in pkgutil.walk_packages(kinds.__path__, "controllerkit.kinds."):
        if module.name.count(".") == 3:
            for name, cls in vars(importlib.import_module(module.name)).items():
                if inspect.isclass(cls) and cls.__module__ == module.name:
                    found[f"{module.name}.{name}"] = {"has": sorted(cls.__struct_fields__)}
    for name, value in vars(controllerkit_pytest).items():
        if "fixture" in type(value).__name__.lower():
            found[f"fixture {name}"] = {}
    for file in Path(controllerkit.__file__).parent.rglob("*.py"):
        for name in re.findall(r'"(CONTROLLERKIT_[A-Z_]+)"', file.read_text(encoding="utf-8")):
            found[f"variable {name}"] = {}
    return found | commands("controllerkit", cli.main)


def describe(public):
    """The surface of these functions and classes."""
    known = {value for value in public.values() if inspect.isclass(value)}
    found = {}
    for name, value in public.items():
        if not inspect.isclass(value):
            found[name] = _callable(value, known) if inspect.isroutine(value) else {}
            continue
        bases = [base.__name__ for base in value.__mro__[1:-1] if _is_lasting(base, known)]
        found[name] = {"has": [f"the base {base}" for base in bases]}
        if fields := getattr(value, "_fields", None):
            found[name]["is"] = f"a tuple of {', '.join(fields)}"
        found[f"{name}()"] = _callable(value, known)
        for member in _members(value):
            held = getattr(value, member, None)
            is_method = inspect.isroutine(held) and callable(held)
            facts = _callable(held, known) if is_method else {"is": "an attribute"}
            found[f"{name}.{member}"] = facts
    return found


def _members(cls):
    names = set()
    for base in cls.__mro__:
        if base is cls or base.__module__.startswith("controllerkit"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            for method in filter(inspect.isfunction, vars(base).values()):
                names |= _assigned(method)
    return sorted(name for name in names if name in _PROTOCOLS or not name.startswith("_"))


def _assigned(method):
    """The attributes that a method sets on `self`."""
    try:
        source = textwrap.dedent(inspect.getsource(method))
    except OSError:  # It was generated, as a dataclass's `__init__` is.
        return set()
    return {
        node.attr
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def _callable(value, known):
    try:
        parameters = list(inspect.signature(value).parameters.values())
    except ValueError:  # An exception without an `__init__` of its own.
        return {}
    facts = {"is": "async" if inspect.iscoroutinefunction(value) else "plain", "takes": {}}
    for position, each in enumerate(p for p in parameters if p.name != "self"):
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind)
        taken = {"types": sorted(_alternatives(each.annotation, known))}
        if each.kind <= each.VAR_POSITIONAL:
            taken["position"] = position
        if each.default is not each.empty:
            taken["default"] = _plain(each.default)
        elif not stars:
            taken["required"] = True
        by_position = each.kind is each.POSITIONAL_ONLY or getattr(value, "__name__", "")[0] == "_"
        facts["takes"][stars or (f"#{position}" if by_position else each.name)] = taken
    return facts


def _alternatives(annotation, known):
    """The outermost types of a union. One that cannot be named for good counts as open."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return {name for each in arguments for name in _alternatives(each, known)}
    if origin is typing.Literal:
        return set(map(repr, arguments))
    cls = type(None) if annotation is None else origin or annotation
    is_named = inspect.isclass(cls) and cls is not object and _is_lasting(cls, known)
    return {cls.__name__ if is_named else _OPEN}


def _is_lasting(cls, known):
    return cls in known or cls.__module__ in ("builtins", "collections.abc", "os", "datetime")


def _plain(value):
    """A default as text that is the same in every process."""
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    if value is None or isinstance(value, str | bytes | int | float | tuple | list | dict):
        return repr(value)
    return repr(value) if dataclasses.is_dataclass(value) else "an object"


def commands(name, command):
    """The surface of a command and its subcommands."""
    context, takes = click.Context(command), {}
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for each in command.params:
        info = each.to_info_dict()
        taken = {"types": list(map(repr, info["type"].get("choices", ()))) or ["str"]}
        taken |= {"values": 0 if info.get("is_flag") else each.nargs}
        optional = {"required": each.required, "repeats": each.multiple, "variable": each.envvar}
        taken |= {fact: value for fact, value in optional.items() if value}
        if info.get("is_flag"):
            taken["default"] = info["default"] is True
        elif info["default"] is not None:
            taken["default"] = _plain(info["default"])
        spellings = [*each.opts, *each.secondary_opts]
        takes |= dict.fromkeys(
            [f"#{arguments.index(each)}"] if each in arguments else spellings, taken
        )
    found = {f"command {name}": {"takes": takes}}
    if isinstance(command, click.Group):
        for sub in command.list_commands(context):
            found |= commands(f"{name} {sub}", command.get_command(context, sub))
    return found


def losses(old, new):
    """Each way in which a program written for the surface `old` could fail on `new`."""
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
            continue
        if "is" in was and was["is"] != now.get("is"):
            yield f"{name} was {was['is']}"
        for lost in sorted({*was.get("has", ())} - {*now.get("has", ())}):
            yield f"{name} has lost {lost}"
        if "takes" in was:
            yield from (f"{name}: {loss}" for loss in _lost(was["takes"], now.get("takes", {})))


def _lost(old, new):
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
            continue
        for fact in sorted(was.keys() - {"types", "required"}):
            if was[fact] != now.get(fact):
                yield f"the {fact} of {name} was {was[fact]}"
        for each in was["types"]:
            if each != _OPEN and not any(_covers(wider, each) for wider in now["types"]):
                yield f"{name} no longer takes {each}"
    for name, now in new.items():
        if now.get("required") and not old.get(name, {}).get("required"):
            yield f"{name} is now required"


def _covers(wider, name):
    if wider in (_OPEN, name) or (wider, name) == ("float", "int"):
        return True
    classes = vars(builtins) | vars(collections.abc)
    narrow = str if name.startswith("'") else classes.get(name)
    return inspect.isclass(narrow) and wider in classes and issubclass(narrow, classes[wider])
