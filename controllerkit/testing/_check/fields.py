"""An object as a flat table of its fields, so that each can be compared or masked by its path."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from controllerkit.objects import MERGE_KEYS, NAMING_KEYS

# A step is a field's name, or an item of a list in brackets: by its name if it has one.
Path = tuple[str, ...]
Fields = dict[Path, Any]

COUNT, ORDER = "(number of entries)", "(order)"
_ITEM_KEYS = tuple(dict.fromkeys((*NAMING_KEYS, *MERGE_KEYS, "id")))


def flatten(
    value: Any, rewrite: Callable[[Any], Any], at: Path = (), *, counts: bool = False
) -> Iterator[tuple[Path, Any]]:
    """Yield each plain value, after `rewrite`. A list of plain values is one, as a tuple.

    With `counts` it is a set instead, and each list and map also gives its size.
    """
    if isinstance(value, dict):
        inner = {str(rewrite(name)): each for name, each in value.items()}
    elif not isinstance(value, list):
        yield at, rewrite(value)
        return
    elif any(isinstance(each, dict | list) for each in value):
        if names := _names_of(value, rewrite):
            yield (*at, ORDER), tuple(names)
        inner = {f"[{n}]": each for n, each in zip(names or range(len(value)), value, strict=True)}
    elif counts:
        inner = {f"[{rewrite(each)}]": each for each in value}
    else:
        if value:
            yield at, tuple(map(rewrite, value))
        return
    if counts and value:
        yield (*at, COUNT), len(value)
    for step, each in inner.items():
        yield from flatten(each, rewrite, (*at, step), counts=counts)


def _names_of(items: list[Any], rewrite: Callable[[Any], Any]) -> list[str]:
    for key in _ITEM_KEYS:
        names = [str(rewrite(each[key])) for each in items if type(each) is dict and key in each]
        if len(set(names)) == len(items):
            return names
    return []


def path_text(path: Path) -> str:
    """Like `spec.containers[web].env[MODE].value`."""
    text = ""
    for step in path:
        if step in (COUNT, ORDER):
            text += f" {step}"
        elif step.startswith("["):
            text += step
        else:
            text += f".{step}" if re.fullmatch(r"[-\w]+", step) else f'["{step}"]'
    return text.removeprefix(".").strip()


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def strings_in(value: Any) -> Iterator[str]:
    """Every text value, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from strings_in(each)


def word(text: str) -> re.Pattern[str]:
    """Finds `text` where it is not a part of a longer word."""
    return re.compile(rf"(?<![a-zA-Z0-9]){re.escape(text)}(?![a-zA-Z0-9])")
