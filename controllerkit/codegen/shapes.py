"""Reduces schemas to shapes: one for each distinct class. Descriptions make no difference."""

from dataclasses import dataclass
from typing import Any

import msgspec

from controllerkit._json import Json, canonical
from controllerkit.codegen.fitting import BASE, BuiltIns
from controllerkit.codegen.kind_source import Node, Source, checked

_SHAPE = "x-controllerkit-shape"
_ELEMENTS = ("items", "additionalProperties")


@dataclass(eq=False)
class Shape:
    """One class. In its `properties`, a schema that is a class stands as a reference to a shape."""

    schema: Json
    base: type | None = None

    @property
    def is_built_in(self) -> bool:
        return self.base is not None and not self.schema["properties"]

    def place(self, wire: str) -> "tuple[Json, Shape] | None":
        """The schema of the class in a property, inside any lists and maps, and its shape."""
        schema = self.schema["properties"].get(wire)
        while isinstance(schema, dict):
            if isinstance(schema.get(_SHAPE), Shape):
                return schema, schema[_SHAPE]
            schema = schema.get("items") or schema.get("additionalProperties")
        return None


class Shapes:
    """Gives equal schemas the same `Shape`."""

    def __init__(self, source: Source) -> None:
        self._built_ins = BuiltIns(source)
        self._shapes: dict[bytes, Shape] = {}
        self.references: list[str] = []

    def root(self, schema: Json, path: str) -> Shape:
        """The shape of a schema that has a name of its own, as a kind's does."""
        node = checked(schema, Node, path)
        properties = {
            wire: self._reduced(each, wire, f"{path}.{wire}")
            for wire, each in (node.properties or {}).items()
        }
        return Shape({**schema, "properties": properties})

    def _reduced(self, schema: Any, wire: str, path: str) -> Json:
        node = checked(schema, Node, path)
        if (node.target or node.is_struct) and not isinstance(schema.get(BASE), type):
            schema = self._built_ins.fitted(schema, wire, path) or schema
            node = checked(schema, Node, path)
        base = schema.get(BASE) if isinstance(schema.get(BASE), type) else None
        reduced = {key: each for key, each in schema.items() if key not in (BASE, _SHAPE)}
        if node.target:
            self.references.append(node.target)
        elif base or node.is_struct:
            shape = Shape(self.root(reduced, path).schema, base)
            reduced.pop("properties")
            reduced.pop("required", None)
            reduced[_SHAPE] = self._shapes.setdefault(_identity(shape, node), shape)
        elif node.element is not None:
            keyword = _ELEMENTS[node.type != "array"]
            reduced[keyword] = element = self._reduced(node.element, wire, f"{path}[]")
            if _SHAPE in element and not _has_keys(element[_SHAPE], node.list_map_keys):
                del reduced["x-kubernetes-list-map-keys"]
                reduced.pop("x-kubernetes-list-type", None)
        return reduced


def _has_keys(item: Shape, keys: list[str] | None) -> bool:
    """Whether the item's class can keep the list's map keys.

    A map key must be required or have a default, and built-in classes declare no defaults.
    """
    if item.base is None or not keys:
        return True
    required = {each.encode_name for each in msgspec.structs.fields(item.base) if each.required}
    return set(keys) <= required - set(item.schema["properties"])


def _identity(shape: Shape, node: Node) -> bytes:
    """Everything that decides a class's source, except its docstrings."""
    fields = {wire: _comparable(each) for wire, each in shape.schema["properties"].items()}
    flags = bool(node.preserve_unknown_fields), bool(node.embedded_resource)
    whole = id(shape.base), fields, sorted(node.required or ()), flags
    return canonical(whole)


def _comparable(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    node = checked(schema, Node, "")
    own = msgspec.structs.replace(
        node, description=None, any_of=None, items=None, additional_properties=None
    )
    return (
        own,
        node.text_format,
        id(schema.get(_SHAPE)),
        [_comparable(schema.get(each)) for each in _ELEMENTS],
    )
