"""The structs that all kinds share: metadata and label selectors."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from controllerkit._masking import may_hold_a_copy
from controllerkit.objects.model.struct import HIDDEN, Struct


class OwnerReference(Struct):
    """Names an object whose deletion also deletes this one."""

    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool | None = None
    block_owner_deletion: bool | None = None


class ManagedFieldsEntry(Struct):
    """The fields that one field manager owns."""

    manager: str | None = None
    operation: str | None = None
    api_version: str | None = None
    time: datetime | None = None
    fields_type: str | None = None
    fields_v1: dict[str, Any] | None = None
    subresource: str | None = None


class ObjectMeta(Struct):
    """An object's `metadata`. An empty `name` or `namespace` is left out when writing."""

    name: str = ""
    namespace: str = ""
    generate_name: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    uid: str | None = None
    resource_version: str | None = None
    generation: int | None = None
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
    owner_references: list[OwnerReference] | None = None
    finalizers: list[str] | None = None
    managed_fields: list[ManagedFieldsEntry] | None = None
    self_link: str | None = None

    def __rich_repr__(self) -> Iterator[tuple[str, Any]]:
        for name, value in Struct.__rich_repr__(self):
            if name == "annotations" and isinstance(value, dict):
                # A copy would show a Secret's data, and fields that have `repr=False`.
                yield name, {k: HIDDEN if may_hold_a_copy(k, v) else v for k, v in value.items()}
            elif value != "":
                yield name, value


class LabelSelectorRequirement(Struct):
    """One expression of a `LabelSelector`: `In`, `NotIn`, `Exists` or `DoesNotExist`."""

    key: str
    operator: str
    values: list[str] | None = None


class LabelSelector(Struct):
    """A label selector as objects hold it. All of its parts must match."""

    match_labels: dict[str, str] | None = None
    match_expressions: list[LabelSelectorRequirement] | None = None
