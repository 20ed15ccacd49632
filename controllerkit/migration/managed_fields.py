"""Moving an object's `managedFields` to the storage version.

Each entry names the version through which its manager wrote, and the server converts the object to
all of those for every apply. Once such a version is dropped, applies fail with a 500.
"""

from typing import Any

from controllerkit._json import Json


def moved_entries(obj: Json) -> list[Json] | None:
    """The object's `managedFields`, rewritten to its `apiVersion`; `None` if none is older.

    A field that has the same path in both versions keeps its managers. A field that has moved or
    gone loses them, since only the converter knows where it went.
    """
    version, entries = obj["apiVersion"], obj["metadata"].get("managedFields") or []
    if all(entry.get("apiVersion") == version for entry in entries):
        return None
    moved: dict[tuple[Any, ...], Json] = {}
    for entry in sorted(entries, key=lambda entry: entry.get("time") or ""):
        fields = entry.get("fieldsV1") or {}
        if entry.get("apiVersion") != version:
            fields = _existing(fields, obj)
        # A manager that updated through two versions has two entries, which now become one.
        identity = tuple(entry.get(name) for name in ("manager", "operation", "subresource"))
        earlier = moved.get(identity, {}).get("fieldsV1")
        if earlier:
            fields = _union(earlier, fields) if fields else earlier
        moved[identity] = entry | {"apiVersion": version, "fieldsV1": fields}
    return list(moved.values())


def _existing(fields: Json, value: Any) -> Json:
    """The part of a `fieldsV1` set that names fields which `value` has.

    An empty set means that the manager owns the whole value.
    """
    result = {}
    for step, inner in fields.items():
        if not step.startswith("f:"):
            if step == "." or isinstance(value, list):
                result[step] = inner
        elif isinstance(value, dict) and step[2:] in value:
            kept = _existing(inner, value[step[2:]])
            if kept or not inner:
                result[step] = {} if list(kept) == ["."] else kept
    return result


def _union(one: Json, other: Json) -> Json:
    if not one or not other:
        # An empty set owns the field itself. Next to child fields, `fieldsV1` writes that as ".".
        children = one or other
        return {".": {}, **children} if children else {}
    return one | {
        step: _union(one[step], inner) if step in one else inner for step, inner in other.items()
    }
