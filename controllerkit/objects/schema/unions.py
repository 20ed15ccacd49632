"""The schema of a tagged union.

A structural schema declares all fields of all variants in one object. Below `oneOf` it may only
check values, so each branch there requires its variant's tag and fields, and forbids the others'.
"""

from controllerkit._json import Json
from controllerkit.objects.model.annotations import Unfit
from controllerkit.objects.schema.nodes import (
    INT_OR_STRING,
    MAP_KEYS,
    MAP_TYPE,
    without_descriptions,
)

_BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})
_CHECKS = _BOUNDS | {
    *("enum", "format", "pattern", "multipleOf", "required", "allOf", "anyOf", "oneOf"),
    *(side + unit for side in ("min", "max") for unit in ("Length", "Items", "Properties")),
}


def tagged_union(variants: list[Json], tag: str, path: str) -> Json:
    for variant in variants:
        variant["required"] = list(dict.fromkeys([tag, *variant.get("required", ())]))
        variant["properties"][tag].pop("default", None)
    schema, branches = _merged(variants, path)
    schema.pop("description", None)
    schema["properties"][tag]["enum"] = [
        value for variant in variants for value in variant["properties"][tag]["enum"]
    ]
    schema["required"] = [
        name for name in variants[0]["required"] if all(name in v["required"] for v in variants)
    ]
    # An apply replaces the whole, or the fields that another writer set would stay as a mixture.
    return schema | {"oneOf": branches, MAP_TYPE: "atomic"}


def _merged(schemas: list[Json], path: str) -> tuple[Json, list[Json]]:
    """One schema that stores the values of all, and for each the checks that are its own."""
    checks: list[Json] = [{} for _ in schemas]
    if all(without_descriptions(each) == without_descriptions(schemas[0]) for each in schemas[1:]):
        return dict(schemas[0]), checks
    if len({(each.get("type"), INT_OR_STRING in each) for each in schemas}) > 1:
        raise _conflict(path, "type")
    merged: Json = {}
    for key in dict.fromkeys(key for each in schemas for key in each):
        values = [each.get(key) for each in schemas]
        if key == "properties":
            merged[key] = _merged_properties(schemas, checks, path)
        elif key == "description" or (
            key not in _BOUNDS and values.count(values[0]) == len(values)
        ):
            merged[key] = next(each for each in values if each is not None)
        elif key in _CHECKS:
            for check, value in zip(checks, values, strict=True):
                check |= {} if value is None else {key: value}
        elif key in ("items", "additionalProperties") and None not in values:
            merged[key], inner = _merged([each[key] for each in schemas], f"{path}[]")
            if any(inner) and (key != "items" or MAP_KEYS in schemas[0]):
                raise _conflict(path, "items")
            for check, value in zip(checks, inner, strict=True):
                check |= {key: value} if value else {}
        elif key != "default":  # Where defaults differ, each class fills in its own.
            raise _conflict(path, key)
    return merged, checks


def _merged_properties(schemas: list[Json], checks: list[Json], path: str) -> Json:
    merged = {}
    for name in dict.fromkeys(name for each in schemas for name in each.get("properties", ())):
        holders = [at for at, each in enumerate(schemas) if name in each.get("properties", ())]
        members = [schemas[at]["properties"][name] for at in holders]
        merged[name], inner = _merged(members, f"{path}.{name}")
        if name == "metadata" and any(inner):
            raise _conflict(f"{path}.{name}", "constraints")
        for at, check in zip(holders, inner, strict=True):
            if check:
                checks[at].setdefault("properties", {})[name] = check
        for at in set(range(len(schemas))).difference(holders):
            merged[name].pop("default", None)  # The server would add it to this variant too.
            checks[at].setdefault("not", {"anyOf": []})["anyOf"].append({"required": [name]})
    return merged


def _conflict(path: str, what: str) -> Unfit:
    return Unfit(
        f"{path}: the variants of a union differ here in their {what}, and a CRD has one for all; "
        "make them agree, or give the fields different names"
    )
