"""Turns schemas into the source of one module.

Classes come before their users, so annotations are real types and the module imports quickly;
only a recursive annotation is quoted. The same input always gives the same text.
"""

import dataclasses
import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from controllerkit.codegen.kind_source import (
    KindSource,
    Node,
    SharedName,
    Source,
    checked,
    is_built_in,
)
from controllerkit.codegen.sharing import shared
from controllerkit.codegen.spelling import (
    HEADER,
    USED_NAMES,
    call,
    can_be_field,
    class_name,
    default_wire_name,
    docstring,
    literal,
    place_comment,
    snake_case,
    unique,
)
from controllerkit.errors import DecodeError
from controllerkit.objects import Schema

_META = "io.k8s.apimachinery.pkg.apis.meta.v1."
_PROVIDED = {
    f"{_META}Condition": "ck.Condition",
    f"{_META}LabelSelector": "ck.LabelSelector",
    f"{_META}LabelSelectorRequirement": "ck.LabelSelectorRequirement",
    f"{_META}MicroTime": "ck.MicroTime",
    f"{_META}ObjectMeta": "ck.ObjectMeta",
    f"{_META}OwnerReference": "ck.OwnerReference",
    "io.k8s.apimachinery.pkg.api.resource.Quantity": "ck.Quantity",
    # Declared an object, but holds any JSON.
    "io.k8s.apimachinery.pkg.runtime.RawExtension": "Any",
}
_CREDENTIALS = {
    ("io.k8s.api.authentication.v1.TokenRequestStatus", "token"),
    ("io.k8s.api.authentication.v1.TokenReviewSpec", "token"),
}
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}
_FORMATS = {"date-time": "datetime", "byte": "bytes"}
_ROOT_FIELDS = ("apiVersion", "kind", "metadata")
_CONSTRAINTS = [each.name for each in dataclasses.fields(Schema) if each.name != "description"]
_CHOICES = {"list_type": ("atomic", "set", "map"), "map_type": ("atomic", "granular")}
# The server keeps these in an embedded object, whether or not its schema lists them.
_EMBEDDED_FIELDS = {
    "apiVersion": {"type": "string"},
    "kind": {"type": "string"},
    "metadata": {"type": "object"},
}


@dataclasses.dataclass
class _Place:
    """A schema's path, for errors, and the name of the class that it is in."""

    path: str
    class_name: str
    built_in: bool

    def child(self, step: str) -> "_Place":
        return _Place(self.path + step, self.class_name, self.built_in)


class ModuleWriter:
    """Writes one module. `home` names the module of a definition that is to be imported."""

    def __init__(
        self,
        source: Source,
        kinds: Iterable[KindSource],
        *,
        all_optional: bool = False,
        home: Callable[[str], str | None] = lambda _: None,
    ) -> None:
        self._definitions = source.definitions
        self._shared = source.shared
        self._provided = source.provided
        self._kinds = {kind.definition: kind for kind in kinds}
        self._all_optional = all_optional
        self._home = home
        self._list_keys = _list_keys(source)
        self._taken = set(USED_NAMES)
        self._types: dict[str, str] = {}
        self._unfinished: set[str] = set()
        self._aliasing: set[str] = set()
        self._modules: set[str] = set()
        self.imported: set[str] = set()
        self._words: set[str] = set()
        self._classes: list[str] = []
        # Kinds choose their names first, so a nested class never takes one.
        self._kind_names = {
            key: self._claim(kind.name or kind.gvk.kind) for key, kind in self._kinds.items()
        }

    def source(self, also: Iterable[str] = ()) -> str:
        """The module's text, with its kinds, what they use, and the definitions in `also`."""
        for definition in (*self._kinds, *self._shared, *also):
            try:
                self._reference(definition, definition)
            except RecursionError:
                raise DecodeError(f"{definition}: the schema is nested too deeply") from None
        standard = ["from datetime import datetime"] if "datetime" in self._words else []
        if typing := sorted(self._words & {"TYPE_CHECKING", "Annotated", "Any"}):
            standard.append(f"from typing import {', '.join(typing)}")
        own = ["import controllerkit.objects as ck"]
        own += [f"import {module} as {_alias(module)}" for module in sorted(self._modules)]
        imports = "\n\n".join("\n".join(block) for block in (standard, own) if block)
        names = " ".join(f"{literal(name)}," for name in sorted(self._taken - USED_NAMES))
        listed = textwrap.indent(textwrap.fill(names, 96, break_long_words=False), "    ")
        parts = [f"{HEADER}\n{imports}", *self._classes, f"__all__ = [\n{listed}\n]"]
        return "\n\n\n".join(parts) + "\n"

    def _claim(self, wanted: str) -> str:
        name = unique(class_name(wanted), self._taken)
        self._taken.add(name)
        return name

    def _built_in(self, cls: type) -> str:
        if not cls.__module__.startswith("controllerkit.kinds."):
            return f"ck.{cls.__name__}"
        self._modules.add(cls.__module__)
        return f"{_alias(cls.__module__)}.{cls.__name__}"

    def _shared_reference(self, definition: str, named: SharedName) -> str:
        target = self._reference(named.same_as, definition) if named.same_as else None
        if target in self._unfinished:  # An alias cannot stand before its class.
            return str(target)
        self._types[definition] = self._claim(named.name)
        if target is None:
            root, *steps = named.path  # A kind's definition names its file.
            root = next((key for key, name in self._kind_names.items() if name == root), root)
            place = _Place(".".join([root, *steps]), named.name, built_in=False)
            node = checked(self._definitions[definition], Node, place.path)
            self._write_class(node, place, None, named.base)
        else:
            self._classes.append(f"{named.name} = {target}")
        self._classes[-1] = f"{place_comment(named.name, named.path)}\n{self._classes[-1]}"
        return named.name

    def _reference(self, definition: str, user: str) -> str:
        if definition in _PROVIDED:
            return _PROVIDED[definition]
        if definition in self._provided:
            return self._built_in(self._provided[definition])
        if definition in self._types:
            return self._types[definition]
        if definition in self._shared:
            return self._shared_reference(definition, self._shared[definition])
        if definition not in self._definitions:
            raise DecodeError(f"{user}: refers to {definition!r}, which is not defined")
        node = checked(self._definitions[definition], Node, definition)
        place = _Place(definition, definition.rpartition(".")[2], is_built_in(definition))
        kind = self._kinds.get(definition)
        if kind is None and not node.is_struct:
            if definition in self._aliasing:  # A list or map of itself has no name to recurse by.
                return "Any"
            self._aliasing.add(definition)
            annotation = self._annotation(node, place)
            self._aliasing.remove(definition)
            return annotation
        if module := self._home(definition):
            self._modules.add(module)
            self.imported.add(definition)
            return f"{_alias(module)}.{place.class_name}"
        place.class_name = self._kind_names.get(definition) or self._claim(place.class_name)
        self._types[definition] = place.class_name
        self._write_class(node, place, kind)
        return place.class_name

    def _annotation(self, node: Node, place: _Place) -> str:
        annotation = self._bare_annotation(node, place)
        if place.built_in or not (constraints := _constraints(node, annotation, place.path)):
            return annotation
        self._words.add("Annotated")
        return f"Annotated[{annotation}, {constraints}]"

    def _bare_annotation(self, node: Node, place: _Place) -> str:
        if node.target is not None:
            annotation = self._reference(node.target, place.path)
            return self._word("Any") if annotation == "Any" else annotation
        if node.is_int_or_string:
            return "ck.Quantity" if node.is_quantity else "int | str"
        if node.type == "string" and (known := _FORMATS.get(node.text_format or "")):
            return self._word(known)
        if node.type in _SCALARS:
            return _SCALARS[node.type]
        if node.type == "array":
            return f"list[{self._element(node.element, place)}]"
        if node.type not in ("object", "", None):
            known = ", ".join([*_SCALARS, "array", "object"])
            raise DecodeError(f"{place.path}: the type {node.type!r} is not one of {known}")
        if node.type or node.additional_properties:
            return f"dict[str, {self._element(node.element, place)}]"
        return self._word("Any")

    def _word(self, name: str) -> str:
        self._words.add(name)
        return name

    def _element(self, schema: Any, place: _Place) -> str:
        if schema is None:
            return self._word("Any")
        place = place.child("[]")
        node = checked(schema, Node, place.path)
        annotation = self._annotation(node, place)
        return _optional(annotation) if node.may_be_null else annotation

    def _write_class(
        self, node: Node, place: _Place, kind: KindSource | None, base: type | None = None
    ) -> None:
        properties = _properties(node, kind)
        inherited = {f.encode_name: f.name for f in msgspec.structs.fields(base)} if base else {}
        taken = {*USED_NAMES, *inherited.values()}
        if kind is not None:
            taken |= {"api_version", "kind", "metadata"}
        # Fields that need no `name=` pick their Python names first, so `a_b` goes to `aB` rather
        # than to `a-b`.
        names = {}
        for wire in sorted(properties, key=lambda w: (default_wire_name(snake_case(w)) != w, w)):
            names[wire] = inherited.get(wire) or unique(snake_case(wire), taken)
            taken.add(names[wire])
        adds_fields = not properties.keys() <= inherited.keys()

        self._unfinished.add(place.class_name)
        body = [] if place.built_in else docstring(node.description)
        body += [""] if body and properties else []
        for wire in sorted(properties):
            at = place.child(f".{wire}")
            member = checked(properties[wire], Node, at.path)
            if place.built_in:
                # A partial object for an apply needs only the keys of its lists' items.
                required = (place.path, wire) in self._list_keys and member.type in _SCALARS
            else:
                required = not (self._all_optional or member.may_be_null) and member.default is None
            required &= wire in (node.required or ()) and not (kind and wire == "status")
            hidden = (place.path, wire) in _CREDENTIALS
            annotation = self._annotation(member, at)
            body.append(self._field(names[wire], wire, annotation, required, hidden))
            if wire in inherited and adds_fields:
                body[-1] += "  # type: ignore[assignment, unused-ignore]"
            body += [] if place.built_in else docstring(member.description)
        if node.preserve_unknown_fields and not place.built_in:
            free = f"dict[str, {self._word('Any')}] = ck.field(default_factory=dict, inline=True)"
            body.append(f"    {unique('extra', taken)}: {free}")
        self._unfinished.remove(place.class_name)

        parent = self._built_in(base) if base else "ck.Struct"
        head = _resource_head(kind, node, place) if kind else f"class {place.class_name}({parent}):"
        text = "\n".join([head, *(body or ["    pass"])])
        if base and not adds_fields:
            # The subclass adds no field, so type checkers are told that it is its base. Built-in
            # objects can then be passed for it, and lists of it to built-in classes.
            check = f"if {self._word('TYPE_CHECKING')}:\n    {place.class_name} = {parent}\nelse:\n"
            text = check + textwrap.indent(text, "    ")
        self._classes.append(text)

    def _field(self, name: str, wire: str, annotation: str, required: bool, hidden: bool) -> str:
        annotation = annotation if required else _optional(annotation)
        if self._unfinished & set(re.findall(r"(?<![.\w])\w+", _without_text(annotation))):
            annotation = literal(annotation)
        options = [] if required else ["default=None"]
        if name.endswith("_") or default_wire_name(name) != wire:
            options.append(f"name={literal(wire)}")
        if hidden:
            options.append("repr=False")
        if options == ["default=None"]:
            return f"    {name}: {annotation} = None"
        return f"    {name}: {annotation}" + (f" = ck.field({', '.join(options)})" * bool(options))


def _properties(node: Node, kind: KindSource | None) -> dict[str, Any]:
    """The properties that become fields."""
    properties = node.properties or {}
    if kind is None:
        return _EMBEDDED_FIELDS | properties if node.embedded_resource else properties
    own = {k: v for k, v in properties.items() if k not in _ROOT_FIELDS and can_be_field(k)}
    return {"spec": {}, "status": {}} if not own and node.preserve_unknown_fields else own


def _without_text(expression: str) -> str:
    return re.sub(r'"(?:\\.|[^"\\])*"', "", expression)


def _optional(annotation: str) -> str:
    return annotation if annotation == "Any" else f"{annotation} | None"


def _alias(module: str) -> str:
    return "_" + "_".join(module.split(".")[-2:])


def _list_keys(source: Source) -> set[tuple[str, str]]:
    """Each built-in definition's fields that identify it as the item of a list."""
    keys = set()
    for definition, schema in source.definitions.items():
        if not is_built_in(definition):
            continue
        for member in (checked(schema, Node, definition).properties or {}).values():
            if "x-kubernetes-list-map-keys" in member:
                node = checked(member, Node, definition)
                if item := checked(node.items or {}, Node, definition).target:
                    keys |= {(item, key) for key in node.list_map_keys or ()}
    return keys


def _constraints(node: Node, annotation: str, path: str) -> str | None:
    """The `Schema` that says what the annotation does not."""
    given = {name: getattr(node, name) for name in _CONSTRAINTS}
    for name, choices in _CHOICES.items():
        if given[name] not in (None, *choices):
            raise DecodeError(f"{path}: the {name} {given[name]!r} is not one of {choices}")
    if annotation == "datetime":
        del given["format"]
    if annotation == "ck.Quantity":
        del given["pattern"]
    if annotation in ("Any", "dict[str, Any]") or node.type == "array":
        del given["preserve_unknown_fields"]
    return call("ck.Schema", **given) if any(each is not None for each in given.values()) else None


def _resource_head(kind: KindSource, node: Node, place: _Place) -> str:
    keywords = {
        "api_version": kind.gvk.api_version,
        "kind": None if place.class_name == kind.gvk.kind else kind.gvk.kind,
        "plural": kind.plural,
        "scope": "Namespaced" if kind.namespaced else "Cluster",
        "short_names": kind.short_names,
        "categories": kind.categories,
    }
    parts = [
        "ck.Resource",
        *(f"{key}={literal(value)}" for key, value in keywords.items() if value),
    ]
    if kind.columns:
        columns = (
            call("ck.Column", name, path, type, description=description, priority=priority or None)
            for name, path, type, description, priority in map(dataclasses.astuple, kind.columns)
        )
        parts.append("columns=[\n" + "".join(f"        {each},\n" for each in columns) + "    ]")
    if kind.scale:
        parts.append(f"scale={call('ck.Scale', **dataclasses.asdict(kind.scale))}")
    if not place.built_in and (constraints := _constraints(node, "", place.path)):
        parts.append(f"schema={constraints}")
    head = f"class {place.class_name}({', '.join(parts)}):"
    if len(head) <= 100 and "\n" not in head:
        return head
    return f"class {place.class_name}(\n" + "".join(f"    {part},\n" for part in parts) + "):"


def module_source(source: Source, earlier: str = "", *, all_optional: bool = False) -> str:
    """One module with a class for each kind. Raises `DecodeError`.

    `earlier` is the module to be replaced, whose names keep their places.
    """
    named = shared(source, earlier)
    return ModuleWriter(named, named.kinds, all_optional=all_optional).source()
