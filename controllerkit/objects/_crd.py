"""From a `Resource` class to its CustomResourceDefinition, with a structural schema."""

import re
from typing import Any

from controllerkit._text import suggestion
from controllerkit.objects._openapi import Json, SchemaBuilder, Unfit
from controllerkit.objects._resource import Declaration, Resource, declaration_of
from controllerkit.objects._schema import Column, Scale

_DNS_LABEL = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")
_SIMPLE_PATH = re.compile(r"(\.[\w-]+)+")
_METADATA_TYPES = {
    ".metadata.creationTimestamp": "date",
    ".metadata.deletionTimestamp": "date",
    ".metadata.generation": "integer",
}


def crd(cls: type[Resource]) -> dict[str, Any]:
    """The CustomResourceDefinition for a class, as a dict that `Client.apply` takes.

    A `status` field turns on the status subresource. Raises `TypeError`, naming the field and the
    reason, for a class that cannot become a valid CRD.
    """
    if not (isinstance(cls, type) and issubclass(cls, Resource)):
        what = cls.__name__ if isinstance(cls, type) else f"an instance of {type(cls).__name__}"
        raise TypeError(f"crd() takes a Resource class, not {what}")
    declared = declaration_of(cls)
    try:
        names = _names(declared)
        version = _version(declared, SchemaBuilder().root(cls, declared.schema))
    except Unfit as error:
        raise TypeError(f"{cls.__name__} cannot become a CRD: {error}") from None
    group = declared.gvk.group
    metadata: Json = {"name": f"{declared.plural}.{group}"}
    if f".{group}".endswith((".k8s.io", ".kubernetes.io")):
        # The server refuses a CRD in these groups unless it says whether it passed API review.
        metadata["annotations"] = {"api-approved.kubernetes.io": "unapproved"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": metadata,
        "spec": {"group": group, "scope": declared.scope, "names": names, "versions": [version]},
    }


def _names(declared: Declaration) -> Json:
    group, version, kind = declared.gvk
    if "." not in group:
        raise Unfit(f'its group {group!r} needs a dot, as in api_version="example.com/v1"')
    for name in (
        version,
        kind.lower(),
        declared.plural,
        *declared.short_names,
        *declared.categories,
    ):
        if not _DNS_LABEL.fullmatch(name):
            raise Unfit(
                f"the name {name!r} must be up to 63 lower-case letters, digits and hyphens"
            )
    names: Json = {
        "kind": kind,
        "listKind": f"{kind}List",
        "plural": declared.plural,
        "singular": kind.lower(),
    }
    if declared.short_names:
        names["shortNames"] = list(declared.short_names)
    if declared.categories:
        names["categories"] = list(declared.categories)
    return names


def _version(declared: Declaration, schema: Json) -> Json:
    version: Json = {
        "name": declared.gvk.version,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": schema},
    }
    subresources: Json = {"status": {}} if "status" in schema["properties"] else {}
    if declared.scale is not None:
        subresources["scale"] = _scale(declared.scale, schema)
    if subresources:
        version["subresources"] = subresources
    if declared.columns:
        version["additionalPrinterColumns"] = [_column(each, schema) for each in declared.columns]
    return version


def _schema_at(schema: Json, path: str, user: str) -> Json:
    """The schema of a plain path; empty where the schema allows anything."""
    for step in path.split(".")[1:]:
        properties = schema.get("properties", {})
        if step in properties:
            schema = properties[step]
        elif "additionalProperties" in schema:
            schema = schema["additionalProperties"]
        elif schema.get("x-kubernetes-preserve-unknown-fields"):
            return {}
        else:
            hint = suggestion(step, properties)
            raise Unfit(f"{user} has the path {path}, but there is no field {step!r}{hint}")
    return schema


def _column(column: Column, schema: Json) -> Json:
    if not column.path.startswith("."):
        raise Unfit(f'the path of column {column.name!r} must start with ".", as in .spec.image')
    inferred = _METADATA_TYPES.get(column.path, "string")
    if _SIMPLE_PATH.fullmatch(column.path) and not column.path.startswith(".metadata."):
        target = _schema_at(schema, column.path, f"column {column.name!r}")
        if target.get("format") == "date-time":
            inferred = "date"
        elif target.get("type") in ("integer", "number", "boolean"):
            inferred = target["type"]
    result: Json = {"name": column.name, "jsonPath": column.path, "type": column.type or inferred}
    if column.description:
        result["description"] = column.description
    if column.priority:
        result["priority"] = column.priority
    return result


def _scale(scale: Scale, schema: Json) -> Json:
    result = {}
    for key, path, roots, expected in (
        ("specReplicasPath", scale.spec_replicas, (".spec.",), "integer"),
        ("statusReplicasPath", scale.status_replicas, (".status.",), "integer"),
        ("labelSelectorPath", scale.label_selector, (".spec.", ".status."), "string"),
    ):
        if path is None:
            continue
        if not path.startswith(roots):
            raise Unfit(f"scale's path {path} must start with {' or '.join(roots)}")
        if _schema_at(schema, path, "scale").get("type", expected) != expected:
            raise Unfit(f"scale's path {path} must lead to a field of type {expected}")
        result[key] = path
    return result
