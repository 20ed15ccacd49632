"""What a class can say about its CRD beyond types. Reads enforce none of it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from typing import Annotated, Any, Literal, TypeAlias


class Unfit(Exception):
    """Why a class has no valid CRD."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Schema:
    """Constraints for the CRD, as in `Annotated[int, Schema(minimum=0)]`.

    The API server enforces them on writes. Reads do not, so tightening one strands no stored
    object. Each of `rules` is a CEL expression, or a mapping with `rule`, `message` and the other
    keys of `x-kubernetes-validations`. `default` is for a field that is `None` in Python until the
    server fills it in; any other field's default goes into the CRD by itself.
    """

    description: str | None = None
    default: Any = None
    minimum: float | None = None
    maximum: float | None = None
    exclusive_minimum: bool | None = None
    exclusive_maximum: bool | None = None
    multiple_of: float | None = None
    min_length: int | None = None
    max_length: int | None = None
    pattern: str | None = None
    format: str | None = None
    enum: Sequence[Any] | None = None
    min_items: int | None = None
    max_items: int | None = None
    min_properties: int | None = None
    max_properties: int | None = None
    list_type: Literal["atomic", "set", "map"] | None = None
    list_map_keys: Sequence[str] | None = None
    map_type: Literal["atomic", "granular"] | None = None
    preserve_unknown_fields: bool | None = None
    embedded_resource: bool | None = None
    rules: Sequence[str | Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        for name in ("enum", "list_map_keys", "rules"):
            if isinstance(getattr(self, name), str | Mapping):
                raise TypeError(f"Schema({name}=...) takes a list")
        if self.list_type not in (None, "atomic", "set", "map"):
            raise ValueError('Schema(list_type=...) is "atomic", "set" or "map"')
        if self.map_type not in (None, "atomic", "granular"):
            raise ValueError('Schema(map_type=...) is "atomic" or "granular"')

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"Schema({', '.join(given)})"


@dataclass(frozen=True)
class Column:
    """A column of `kubectl get`: `Column("Ready", ".status.readyReplicas")`.

    `path` is a JSONPath in wire names. Without `type`, it is that of the field at `path`.
    A `priority` above 0 shows the column only with `-o wide`.
    """

    name: str
    path: str
    type: Literal["string", "integer", "number", "boolean", "date"] | None = None
    _: KW_ONLY
    description: str | None = None
    priority: int = 0


@dataclass(frozen=True)
class Scale:
    """The paths behind the `scale` subresource, which `kubectl scale` and autoscalers use."""

    spec_replicas: str = ".spec.replicas"
    status_replicas: str = ".status.replicas"
    label_selector: str | None = None


MICROSECONDS = Schema(format="date-time")

MicroTime: TypeAlias = Annotated[datetime, MICROSECONDS]
"""A time that is always written with six decimals, as Leases and Events demand."""
