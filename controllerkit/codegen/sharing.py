"""Names the classes. Equal schemas become one class, which is named after its property.

Each property that holds an object gets a name for that object's class. Where equal schemas have
several names, the shortest is the class and the others are aliases, so no name depends on which
schemas happen to be equal. A comment in the module records the path of each name. When the module
is regenerated, those comments keep each name on its path.
"""

import builtins
import dataclasses
import itertools
import re
from collections import deque
from collections.abc import Iterator

from controllerkit.codegen.kind_source import KindSource, SharedName, Source
from controllerkit.codegen.shapes import Shape, Shapes
from controllerkit.codegen.spelling import (
    USED_NAMES,
    class_name,
    pascal_case,
    recorded_places,
    unique,
)
from controllerkit.errors import DecodeError

_Path = tuple[str, ...]

_LONGEST_NAME = 40
# These words are too vague as class names, so they always take their parent's name too.
_VAGUE = ("Spec", "Status", "Metadata")
_PLURALS = (
    (r"(alias|status|ss|x|ch|sh)es$", r"\1"),
    (r"(?<=[^aeiou])(?<!ser)(?<!cook)ies$", "y"),
    (r"(?<![sui])(?<!serie)s$", ""),
)


def shared(source: Source, earlier: str = "") -> Source:
    """The same kinds, with a definition for each class. `earlier` is the module to be replaced."""
    kinds = _with_distinct_names(source.kinds)
    shapes = Shapes(source)
    roots: dict[str, Shape] = {}
    shapes.references += (kind.definition for kind in kinds)
    for definition in shapes.references:  # It grows as references are found.
        if definition in source.definitions and definition not in roots:
            try:
                roots[definition] = shapes.root(source.definitions[definition], definition)
            except RecursionError:
                raise DecodeError(f"{definition}: the schema is nested too deeply") from None

    names = {kind.definition: kind.name or "" for kind in kinds}
    for definition in sorted(roots.keys() - names.keys()):
        names[definition] = unique(class_name(definition.rpartition(".")[2]), names.values())
    result = Source(kinds, {definition: shape.schema for definition, shape in roots.items()})
    _Namer(result, {names[definition]: shape for definition, shape in roots.items()}).run(earlier)
    return result


def _with_distinct_names(kinds: list[KindSource]) -> list[KindSource]:
    """Give each kind a class name of its own.

    The last version of a kind gets the plain name, and the others add their version. Kinds of one
    name in different groups start with the group.
    """
    named: list[KindSource] = []
    for kind in reversed(kinds):
        group, version, title = kind.gvk
        name = kind.name or title
        if any(other.gvk.kind == title and other.gvk.group != group for other in kinds):
            name = pascal_case(group.partition(".")[0] or "core") + pascal_case(name)
        taken = {*USED_NAMES, *(each.name or "" for each in named)}
        if class_name(name) in taken:
            name += pascal_case(version)
        named.append(dataclasses.replace(kind, name=unique(class_name(name), taken)))
    return sorted(named, key=lambda kind: kind.name or "")


class _Namer:
    """Adds a definition or an alias to `result` for each name."""

    def __init__(self, result: Source, roots: dict[str, Shape]) -> None:
        self._result = result
        self._roots = roots
        self._reserved = {*USED_NAMES, *vars(builtins), *roots}
        self._named: dict[str, tuple[Shape, _Path]] = {}
        self._defined: dict[Shape, str] = {}

    def run(self, earlier: str) -> None:
        kept = {}
        for name, path in recorded_places(earlier):
            if name not in self._reserved and (shape := self._shape_at(path)) is not None:
                self._named[name] = shape, path
                kept[path] = name

        # Breadth first, so the places nearest to a kind get the shortest names.
        order = sorted(self._roots, key=lambda name: (len(name), name))
        pending: deque[tuple[Shape, _Path, _Path]] = deque(
            (self._roots[name], (name,), (name,)) for name in order
        )
        seen = set()
        while pending:
            parent, path, words = pending.popleft()
            for wire, member in sorted(parent.schema["properties"].items()):
                if (place := parent.place(wire)) is None:
                    continue
                schema, shape = place
                if shape.is_built_in:
                    schema["$ref"] = self._built_in(shape)
                    continue
                word = class_name(wire if schema is member else _singular(wire))
                at, called = (*path, wire), (*words, word)
                schema["$ref"] = _definition(kept.get(at) or self._choose(shape, at, called))
                if shape not in seen:
                    seen.add(shape)
                    pending.append((shape, at, called))
        for name in sorted(self._named, key=lambda name: (len(name), name)):
            self._define(name)

    def _shape_at(self, path: _Path) -> Shape | None:
        shape = self._roots.get(path[0]) if len(path) > 1 else None
        for wire in path[1:]:
            place = shape.place(wire) if shape else None
            shape = place[1] if place else None
        return shape

    def _choose(self, shape: Shape, path: _Path, words: _Path) -> str:
        rival = self._named.get(words[-1])
        candidates = _candidates(words, rival is not None and rival[1][0] != path[0])
        names = (name for name in candidates if name not in self._reserved)
        return next(n for n in names if self._named.setdefault(n, (shape, path))[0] is shape)

    def _built_in(self, shape: Shape) -> str:
        assert shape.base is not None
        definition = f"{shape.base.__module__}.{shape.base.__name__}"
        self._result.provided[definition] = shape.base
        return definition

    def _define(self, name: str) -> None:
        shape, path = self._named[name]
        definition = _definition(name)
        same_as = self._built_in(shape) if shape.is_built_in else self._defined.get(shape)
        self._defined.setdefault(shape, definition)
        self._result.shared[definition] = SharedName(name, path, same_as, shape.base)
        self._result.definitions[definition] = shape.schema
        if same_as:
            shape.schema.pop("description", None)  # It would describe only one of the places.


def _definition(name: str) -> str:
    return f"<shared>.{name}"


def _singular(wire: str) -> str:
    for plural, singular in _PLURALS:
        if re.search(plural, wire, re.IGNORECASE) and len(wire) > 3:
            return re.sub(plural, singular, wire, flags=re.IGNORECASE)
    return wire


def _candidates(words: _Path, kind_first: bool) -> Iterator[str]:
    """Yield class names for a property, best first.

    `words` are the names on its path, from the kind down. With `kind_first`, another kind already
    uses the shortest name, so a name that starts with our kind is tried next.
    """
    kind, *_, own = words
    endings = [words[-count:] for count in range(2 if own in _VAGUE else 1, 4)]
    with_kind = [(kind, *each) for each in endings if len(each) < len(words)]
    for parts in (endings[0], *with_kind[: int(kind_first)], *endings[1:], *with_kind):
        if len(name := "".join(parts)) <= _LONGEST_NAME or len(parts) == len(words) == 2:
            yield name
    stem = "".join(endings[0])[:_LONGEST_NAME]
    yield stem
    yield from (f"{stem}{number}" for number in itertools.count(2))
