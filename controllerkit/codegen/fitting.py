"""Recognizes the schemas that a CRD took from Kubernetes: a Pod template, its parts, a condition.

A CRD holds copies of these schemas without their names, so they are known by their fields. A
built-in class is used only if it reads whatever the schema lets the server store. Where the schema
has more fields or requires fewer, the result is a subclass that holds just the difference.
"""

import re
from collections import defaultdict
from datetime import datetime
from typing import Any, NamedTuple

from controllerkit._json import Json
from controllerkit.codegen.kind_source import Node, Source, checked
from controllerkit.kinds.core import v1 as core
from controllerkit.objects import Condition, ObjectMeta, Quantity, Shape, layout_of, shape_of

# The key under which a fitted schema holds its built-in class. The schema's `properties` are then
# only those that differ from that class.
BASE = "x-controllerkit-base"

# The share of a class's fields that a schema must have: CRDs from older releases lack some.
_MIN_SHARE = 0.6
_MIN_SHARE_IF_NESTED = 0.4
# How many fields, at any depth, must agree where the property's name gives no hint.
_MIN_MATCHES_IF_EXACT = 3
_MIN_MATCHES = 8

_SCALARS = {str: "string", int: "integer", bool: "boolean"}


class _Misfit(Exception):
    """The schema allows values that the built-in class cannot read, or describes another type."""


class _Fit(NamedTuple):
    schema: Json
    differs: bool
    matches: int


class BuiltIns:
    """Finds the built-in class of a schema."""

    def __init__(self, source: Source) -> None:
        self._definitions = source.definitions
        self._fields: dict[type, set[str]] = {}
        self._property_names: dict[type, set[str]] = defaultdict(set)
        self._collect(shape_of(core.PodTemplateSpec), "template")
        self._collect(shape_of(Condition), "conditions")
        # This class has the fields of `ResourceRequirements`. Outside a PersistentVolumeClaim,
        # `limits` and `requests` are a container's.
        del self._fields[core.VolumeResourceRequirements]

    def _collect(self, expected: Shape, wire: str) -> None:
        if expected.form == "list":
            self._collect(expected.parts[0], wire)
        elif expected.form == "object" and (cls := expected.cls) is not ObjectMeta:
            self._property_names[cls].add(wire)
            if cls not in self._fields:
                members = layout_of(cls).members
                self._fields[cls] = set(members)
                for name, member in members.items():
                    self._collect(member.shape, name)

    def fitted(self, schema: Json, wire: str, path: str) -> Json | None:
        """The schema of the property `wire` in terms of a built-in class, if one clearly fits."""
        names = set(self._resolved(schema, path).properties or ())
        ranked = []
        for cls, fields in self._fields.items():
            common = len(names & fields)
            if common < _MIN_SHARE * len(fields) or len(names - fields) > common / 2 or not common:
                continue
            try:
                fit = self._fit(schema, shape_of(cls), path)
            except _Misfit:
                continue
            # The property's name counts as a hint, except for a small schema with extra fields: a
            # common name such as `options` would match by chance.
            hinted = wire in self._property_names[cls] and (
                names <= fields or common > _MIN_MATCHES_IF_EXACT
            )
            if hinted or fit.matches >= (
                _MIN_MATCHES_IF_EXACT if names == fields else _MIN_MATCHES
            ):
                rank = -len(names ^ fields), fit.matches, hinted, _mentions(cls, wire, schema)
                ranked.append((rank, fit.schema))
        ranked.sort(key=lambda each: each[0], reverse=True)
        if not ranked or (len(ranked) > 1 and ranked[0][0] == ranked[1][0]):
            return None
        return ranked[0][1]

    def _resolved(self, schema: Any, path: str) -> Node:
        node = checked(schema, Node, path)
        if node.target in self._definitions:
            return checked(self._definitions[node.target], Node, path)
        return node

    def _fit(self, schema: Any, expected: Shape, path: str) -> _Fit:
        node = self._resolved(schema, path)
        if expected.form == "union":
            fits = node.is_int_or_string or node.type in ("integer", "string")
        elif expected.form == "object":
            return self._fit_struct(schema, node, expected.cls, path)
        elif expected.form == "list" and node.type == "array":
            return self._fit_elements(schema, "items", expected.parts[0], path)
        elif expected.form == "map" and node.type == "object":
            if (values := expected.parts[1]).form != "any":
                return self._fit_elements(schema, "additionalProperties", values, path)
            fits = True
        elif expected.cls is Quantity:
            target = checked(schema, Node, path).target or ""
            fits = node.is_quantity or target.endswith(".api.resource.Quantity")
        elif expected.cls is datetime:
            fits = (node.type, node.format) == ("string", "date-time")
        else:
            fits = node.type == _SCALARS.get(expected.cls, "none") and not node.is_int_or_string
        if not fits:
            raise _Misfit
        return _Fit(schema, differs=False, matches=0)

    def _fit_elements(self, schema: Json, keyword: str, expected: Shape, path: str) -> _Fit:
        element = schema.get(keyword)
        is_open = checked(schema, Node, path).preserve_unknown_fields
        if not isinstance(element, dict) or element.get("nullable") or is_open:
            raise _Misfit
        fit = self._fit(element, expected, f"{path}[]")
        return fit._replace(schema={**schema, keyword: fit.schema})

    def _fit_struct(self, schema: Json, node: Node, cls: type, path: str) -> _Fit:
        if node.type != "object" or node.preserve_unknown_fields or node.embedded_resource:
            raise _Misfit
        properties = node.properties or {}
        fields = layout_of(cls).members
        added = {wire: each for wire, each in properties.items() if wire not in fields}
        common = len(properties) - len(added)
        # CRDs list few of a template's metadata fields, or none.
        too_few = common < _MIN_SHARE_IF_NESTED * len(fields) and cls is not ObjectMeta
        if (
            too_few
            or len(added) > common
            or node.additional_properties
            or not node.has_valid_field_names
        ):
            raise _Misfit

        changed, matches = {}, common
        for wire, field in fields.items():
            always_written = field.required or (field.default == "" and cls is Condition)
            if wire not in properties:
                if always_written:
                    raise _Misfit
                continue
            fit = self._fit(properties[wire], field.shape, f"{path}.{wire}")
            matches += fit.matches
            member = self._resolved(properties[wire], path)
            may_lack = member.nullable or wire not in (node.required or ())
            refuses_empty = member.min_length or member.pattern or member.enum
            if fit.differs or (always_written and may_lack and (field.required or refuses_empty)):
                changed[wire] = fit.schema
        fitted = {
            **{key: each for key, each in schema.items() if key not in ("$ref", "allOf")},
            BASE: cls,
            "type": "object",
            "properties": changed | added,
            "required": [wire for wire in node.required or () if wire in added],
        }
        return _Fit(fitted, bool(changed or added), matches)


def _mentions(cls: type, wire: str, schema: Json) -> tuple[bool, bool]:
    """Whether the property's name, and its fields' descriptions, mention the class's subject.

    This breaks ties: a `SecretKeySelector` and a `ConfigMapKeySelector` have the same fields.
    """
    subject = re.findall(r"ConfigMap|[A-Z][a-z]*", cls.__name__)[0].lower()
    return subject in wire.lower(), subject in str(schema.get("properties")).lower()
