"""What the generator reads: kinds and their schemas, wherever they came from."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import msgspec

from controllerkit.codegen.spelling import can_be_field
from controllerkit.errors import DecodeError
from controllerkit.objects import GVK, Column, Scale

T = TypeVar("T")

_BUILT_IN = (
    "io.k8s.api.",
    "io.k8s.apimachinery.",
    "io.k8s.apiextensions-apiserver.",
    "io.k8s.kube-aggregator.",
)
_TIMES = tuple(f"io.k8s.apimachinery.pkg.apis.meta.v1.{name}" for name in ("Time", "MicroTime"))
# A pattern that is made only of digits, signs and the suffixes of quantities.
_QUANTITY_PATTERN = re.compile(r"\^(?:\\[d.+-]|[-0-9()\[\]{},|?*+.:numkKMGTPEie])*\$")


@dataclass(frozen=True)
class KindSource:
    """One version of a kind. `definition` names its schema; a subresource's kind has no plural.

    `name` is its class's, where that is not the kind's.
    """

    gvk: GVK
    definition: str
    plural: str | None
    namespaced: bool
    short_names: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()
    scale: Scale | None = None
    name: str | None = None


class SharedName(NamedTuple):
    """A name in a generated module, with the path that it stands for: a kind, then properties.

    It is an alias of the definition `same_as`, or else a class, which may extend a built-in `base`.
    """

    name: str
    path: tuple[str, ...]
    same_as: str | None
    base: type | None


@dataclass
class Source:
    """The kinds to generate, and the schemas that they use.

    `definitions`, `shared` and `provided` (the built-in classes in use) are keyed by the
    definition's name. `notes` are printed for the user.
    """

    kinds: list[KindSource] = field(default_factory=list)
    definitions: dict[str, Any] = field(default_factory=dict)
    shared: dict[str, SharedName] = field(default_factory=dict)
    provided: dict[str, type] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _extension(name: str) -> Any:
    return msgspec.field(default=None, name=f"x-kubernetes-{name}")


class Node(msgspec.Struct, rename="camel"):
    """One level of an OpenAPI schema. Its constraints are named as `Schema` names them."""

    ref: str | None = msgspec.field(default=None, name="$ref")
    all_of: list[dict[str, Any]] | None = None
    any_of: list[dict[str, Any]] | None = None
    type: str | None = None
    nullable: bool | None = None
    properties: dict[str, Any] | None = None
    additional_properties: dict[str, Any] | bool | None = None
    items: Any = None
    required: list[str] | None = None
    int_or_string: bool | None = _extension("int-or-string")

    description: str | None = None
    default: Any = None
    minimum: int | float | None = None
    maximum: int | float | None = None
    exclusive_minimum: bool | None = None
    exclusive_maximum: bool | None = None
    multiple_of: int | float | None = None
    min_length: int | None = None
    max_length: int | None = None
    pattern: str | None = None
    format: str | None = None
    enum: list[Any] | None = None
    min_items: int | None = None
    max_items: int | None = None
    min_properties: int | None = None
    max_properties: int | None = None
    list_type: str | None = _extension("list-type")
    list_map_keys: list[str] | None = _extension("list-map-keys")
    map_type: str | None = _extension("map-type")
    preserve_unknown_fields: bool | None = _extension("preserve-unknown-fields")
    embedded_resource: bool | None = _extension("embedded-resource")
    rules: list[dict[str, Any]] | None = _extension("validations")

    @property
    def target(self) -> str | None:
        """The name of the definition that this node refers to, if it does."""
        ref = self.ref or (self.all_of[0].get("$ref") if self.all_of else None)
        return None if ref is None else str(ref).rpartition("/")[2]

    @property
    def may_be_null(self) -> bool:
        """Go writes its zero time as null, whatever the schema says."""
        return bool(self.nullable) or self.target in _TIMES

    @property
    def text_format(self) -> str | None:
        """`ck.crd` puts the format of bytes below `anyOf`, beside the empty string."""
        is_bytes = self.any_of == [{"format": "byte"}, {"maxLength": 0}]
        return "byte" if is_bytes else self.format

    @property
    def has_valid_field_names(self) -> bool:
        return all(map(can_be_field, self.properties or ()))

    @property
    def is_struct(self) -> bool:
        return (
            bool(self.properties)
            and self.has_valid_field_names
            and self.type in ("object", "", None)
        )

    @property
    def is_int_or_string(self) -> bool:
        return bool(self.int_or_string) or self.format == "int-or-string"

    @property
    def is_quantity(self) -> bool:
        """Whether only quantities pass. A pattern that also takes `50%` or `auto` is not one."""
        pattern = self.pattern or ""
        has_suffixes = self.is_int_or_string and "[KMGTPE]i" in pattern
        return has_suffixes and bool(_QUANTITY_PATTERN.fullmatch(pattern))

    @property
    def element(self) -> Any:
        """The schema of a list's items or a map's values, if there is one."""
        schema: Any = self.items if self.type == "array" else self.additional_properties
        is_nested = isinstance(schema, dict) and schema.get("type") in ("object", "array")
        if self.type == "array" and self.preserve_unknown_fields and is_nested:
            # On a list, the server takes the keyword to mean its items.
            return {**schema, "x-kubernetes-preserve-unknown-fields": True}
        return None if isinstance(schema, bool) else schema


def checked(data: Any, cls: type[T], where: str) -> T:
    """Convert parsed JSON to a struct, or say where it has the wrong shape."""
    try:
        return msgspec.convert(data, cls)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise DecodeError(f"{where}: {error}") from None


def is_built_in(definition: str) -> bool:
    """Whether this is the schema of one of Kubernetes' own Go types."""
    return definition.startswith(_BUILT_IN)
