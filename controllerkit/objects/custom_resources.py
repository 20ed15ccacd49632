"""From a kind's `Resource` classes to its CustomResourceDefinition, with structural schemas."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from controllerkit._json import Json
from controllerkit._names import DNS_SUBDOMAIN, SERVICE_NAME
from controllerkit._text import suggestion
from controllerkit.objects.model.annotations import Column, Scale, Unfit
from controllerkit.objects.model.encode import to_json
from controllerkit.objects.model.resource import Declaration, Resource, declaration_of

CONVERSION_PATH = "/convert"

_MAX_BYTES = 1_500_000
_MAX_SELECTABLE = 8
_MAX_WARNING = 256
_SIMPLE_PATH = re.compile(r"(\.[\w-]+)+")
_METADATA_TYPES = {
    ".metadata.creationTimestamp": "date",
    ".metadata.deletionTimestamp": "date",
    ".metadata.generation": "integer",
}


def crd(
    cls: type[Resource], *others: type[Resource], conversion: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The CustomResourceDefinition for a kind's classes, as a dict that `Client.apply` takes.

    Each class is a version, and the first is the one that is stored. Versions whose schemas differ
    need `conversion`: the `url` or `service`, and the `caBundle`, of a `Webhooks` that has their
    converters. A `status` field turns on the status subresource. Raises `TypeError`, naming the
    field and the reason, for classes that cannot become a valid CRD.

    Empty collections and the results of a `default_factory` do not become defaults on the server. A
    `list[Condition]` is keyed by `type`. Only the server compiles CEL rules and judges their cost,
    when the CRD is installed.

    It refuses a pattern that the server's RE2 lacks, such as a lookahead, and a bound on a
    `Decimal` or a time, which are stored as text. A CRD that would pass etcd's 1.5 MiB loses its
    descriptions.
    """
    classes = list(dict.fromkeys(map(_checked, (cls, *others))))
    check_versions(classes)
    declared = declaration_of(cls)
    names: Json = {}
    versions = []
    for each in classes:
        try:
            names = _merged_names(names, _names(declaration_of(each)))
            versions.append(_version(each, storage=each is cls))
        except Unfit as error:
            raise TypeError(f"{each.__name__} cannot become a CRD: {error}") from None
    _check_size(cls, versions)
    group = declared.gvk.group
    spec: Json = {"group": group, "scope": declared.scope, "names": names, "versions": versions}
    if conversion is not None:
        webhook = {
            "conversionReviewVersions": ["v1"],
            "clientConfig": webhook_address(conversion, CONVERSION_PATH),
        }
        spec["conversion"] = {"strategy": "Webhook", "webhook": webhook}
    else:
        _check_same_schemas(classes, versions)
    metadata: Json = {"name": crd_name(cls)}
    if f".{group}".endswith((".k8s.io", ".kubernetes.io")):
        # The server refuses a CRD in these groups unless it says whether it passed API review.
        metadata["annotations"] = {"api-approved.kubernetes.io": "unapproved"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": metadata,
        "spec": spec,
    }


def crd_name(cls: type[Resource]) -> str:
    declared = declaration_of(cls)
    return f"{declared.plural}.{declared.gvk.group}"


def check_versions(classes: Sequence[type[Resource]]) -> None:
    """Raise `TypeError` unless these classes are different versions of one kind."""
    first, by_version = declaration_of(classes[0]), dict[str, type[Resource]]()
    for cls in classes:
        declared, both = declaration_of(cls), f"{classes[0].__name__} and {cls.__name__}"
        if (declared.gvk.group, declared.gvk.kind) != (first.gvk.group, first.gvk.kind):
            raise TypeError(
                f"{both} are different kinds, {first.gvk} and {declared.gvk}; versions of one kind "
                "share their group, and a class of another name needs kind="
            )
        for keyword in ("plural", "scope"):
            if getattr(declared, keyword) != getattr(first, keyword):
                raise TypeError(f"{both} are versions of one kind, and need the same {keyword}=")
        if (other := by_version.setdefault(declared.gvk.version, cls)) is not cls:
            raise TypeError(f"{other.__name__} and {cls.__name__} are both {declared.gvk}")


def webhook_address(client_config: Mapping[str, Any], path: str) -> dict[str, Any]:
    """A copy of a webhook's client configuration, with `path` after its `url` or `service`."""
    config: Json = to_json(client_config)
    if not isinstance(config, dict) or ("url" in config) == ("service" in config):
        raise ValueError('a webhook\'s client configuration needs either "url" or "service"')
    holder, key = (config, "url") if "url" in config else (config["service"], "path")
    if not (isinstance(holder, dict) and isinstance(holder.get(key, ""), str)):
        raise ValueError(
            'in a webhook\'s client configuration, "url" is text, and "service" is a mapping '
            'such as {"namespace": ..., "name": ..., "port": ...}'
        )
    base = holder.get(key, "").rstrip("/")
    holder[key] = base if base.endswith(path) else base + path
    return config


def _checked(cls: type[Resource]) -> type[Resource]:
    if not (isinstance(cls, type) and issubclass(cls, Resource)):
        what = cls.__name__ if isinstance(cls, type) else f"an instance of {type(cls).__name__}"
        raise TypeError(f"crd() takes a Resource class, not {what}")
    return cls


def _check_same_schemas(classes: list[type[Resource]], versions: list[Json]) -> None:
    """Refuse differing schemas: with no webhook, the server would prune what a version lacks."""
    from controllerkit.objects.schema import without_descriptions

    shapes = [without_descriptions(version["schema"]["openAPIV3Schema"]) for version in versions]
    for cls, shape in zip(classes, shapes, strict=True):
        if shape != shapes[0]:
            raise TypeError(
                f"the schemas of {classes[0].__name__} and {cls.__name__} differ, so their CRD "
                "needs a conversion webhook: serve a Converter for them in Webhooks, and pass "
                "conversion=, as `controllerkit manifests` and testing.register_webhooks do"
            )


def _check_size(cls: type[Resource], versions: list[Json]) -> None:
    """Drop the descriptions if etcd would not take them, since they change no behaviour."""
    from controllerkit.objects.schema import without_descriptions

    if len(msgspec.json.encode(versions)) > _MAX_BYTES:
        for schema in (version["schema"] for version in versions):
            schema["openAPIV3Schema"] = without_descriptions(schema["openAPIV3Schema"])
        if (size := len(msgspec.json.encode(versions))) > _MAX_BYTES:
            raise TypeError(
                f"{cls.__name__} cannot become a CRD: its schemas take {size:,} bytes, and etcd "
                "stores 1.5 MiB; use dict[str, Any] for a large part, such as a Pod template"
            )


def _merged_names(names: Json, more: Json) -> Json:
    """Merge the short names and categories of all versions, since a CRD has one list of each."""
    return more | {
        key: list(dict.fromkeys([*value, *more.get(key, ())]))
        for key, value in names.items()
        if isinstance(value, list)
    }


def _names(declared: Declaration) -> Json:
    group, version, kind = declared.gvk
    if "." not in group:
        raise Unfit(f'its group {group!r} needs a dot, as in api_version="example.com/v1"')
    if not DNS_SUBDOMAIN.fullmatch(group):
        raise Unfit(f"its group {group!r} must be a domain name in lower case")
    for name in (
        version,
        kind.lower(),
        f"{kind.lower()}list",
        declared.plural,
        *declared.short_names,
        *declared.categories,
    ):
        if not SERVICE_NAME.fullmatch(name):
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


def _version(cls: type[Resource], *, storage: bool) -> Json:
    from controllerkit.objects.schema import root_schema

    declared = declaration_of(cls)
    schema = root_schema(cls, declared.schema)
    version: Json = {
        "name": declared.gvk.version,
        "served": declared.served,
        "storage": storage,
        "schema": {"openAPIV3Schema": schema},
    }
    subresources: Json = {"status": {}} if "status" in schema["properties"] else {}
    if declared.scale is not None:
        subresources["scale"] = _scale(declared.scale, schema)
    if subresources:
        version["subresources"] = subresources
    if declared.columns:
        version["additionalPrinterColumns"] = [_column(each, schema) for each in declared.columns]
    if declared.selectable_fields:
        version["selectableFields"] = _selectable(declared.selectable_fields, schema)
    if (warning := declared.deprecated) is not None:
        if not (warning.isprintable() and 0 < len(warning.encode()) <= _MAX_WARNING):
            raise Unfit(f"the text of deprecated= must be one line of 1 to {_MAX_WARNING} bytes")
        version |= {"deprecated": True, "deprecationWarning": warning}
    return version


def _selectable(fields: Sequence[str], schema: Json) -> list[Json]:
    """A version's `selectableFields`. As in a field selector, a path may omit its first dot."""
    paths = list(dict.fromkeys(f".{field.removeprefix('.')}" for field in fields))
    if len(paths) > _MAX_SELECTABLE:
        raise Unfit(f"selectable_fields takes at most {_MAX_SELECTABLE} paths")
    for path in paths:
        if not _SIMPLE_PATH.fullmatch(path) or path.startswith(".metadata."):
            raise Unfit(f"selectable field {path} must be a plain path outside metadata")
        found = _schema_at(schema, path, "selectable_fields").get("type")
        if found not in ("string", "integer", "boolean"):
            raise Unfit(f"selectable field {path} must be a string, an integer or a boolean")
    return [{"jsonPath": path} for path in paths]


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
    if not column.name:
        raise Unfit(f"the column for {column.path} needs a name")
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
