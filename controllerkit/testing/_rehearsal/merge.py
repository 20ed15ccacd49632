"""What patches and applies make of an object, as far as that can be told without its schema.

No function changes its arguments, and results may share parts with them.
"""

from typing import Any

import msgspec

from controllerkit._json import Json
from controllerkit.apply import step_of
from controllerkit.objects import MERGE_KEYS

# Without a schema, a list is merged by the first of these that tells all its items apart.
_UNOWNED_METADATA = ("name", "namespace", "uid", "resourceVersion", "managedFields")


def needs_schema(patch: Any) -> bool:
    """Whether a strategic merge patch may differ from a plain one."""
    if isinstance(patch, dict):
        return any(name.startswith("$") or needs_schema(inner) for name, inner in patch.items())
    return isinstance(patch, list)


def fields_of(body: Json) -> Json:
    """The fields that a write of `body` owns, in the form of `managedFields`."""
    metadata = {k: v for k, v in body.get("metadata", {}).items() if k not in _UNOWNED_METADATA}
    rest = {k: v for k, v in body.items() if k not in ("apiVersion", "kind", "metadata")}
    return _fields(rest | ({"metadata": metadata} if metadata else {}), "")


def applied(live: Any, body: Any, owned: Json, name: str = "") -> Any:
    """`live` with the fields of `body`, and without those in `owned` that `body` lacks."""
    if isinstance(body, dict) and isinstance(live, dict):
        result = dict(live)
        for field in live.keys() - body.keys():
            if (inner := owned.get(f"f:{field}")) is not None:
                result[field] = _rest(live[field], inner)
        for field, value in body.items():
            result[field] = applied(live.get(field), value, owned.get(f"f:{field}", {}), field)
        return {field: value for field, value in result.items() if value is not None}
    if isinstance(body, list) and isinstance(live, list) and (steps := _steps(body, name)):
        ours = dict(zip(steps, body, strict=True))
        found, foreign = {}, []
        for item in live:
            if (step := step_of(item, ours)) is not None:
                found[step] = applied(item, ours[step], owned.get(step_of(item, owned) or "", {}))
            elif step_of(item, owned) is None:
                foreign.append(item)
        return [*(ours | found).values(), *foreign]
    return body


def _rest(value: Any, owned: Json) -> Any:
    """The part of a value that others own and that stays when we stop sending it, or `None`."""
    if isinstance(value, dict) and owned:
        return applied(value, {}, owned) or None
    if isinstance(value, list) and owned:
        return [item for item in value if step_of(item, owned) is None] or None
    return None


def _fields(value: Any, name: str) -> Json:
    if isinstance(value, dict):
        return {f"f:{field}": _fields(inner, field) for field, inner in value.items()}
    if isinstance(value, list) and (steps := _steps(value, name)):
        return {
            step: {".": {}, **_fields(item, "")} if step[0] == "k" else {}
            for step, item in zip(steps, value, strict=True)
        }
    return {}


def _steps(items: list[Any], name: str) -> list[str]:
    """The name of each item, or none if the list is replaced as a whole."""
    if name == "finalizers":
        return [f"v:{msgspec.json.encode(item).decode()}" for item in dict.fromkeys(items)]
    for key in MERGE_KEYS:
        values = [item.get(key) if isinstance(item, dict) else None for item in items]
        if all(isinstance(each, str) for each in values) and len(set(values)) == len(values):
            return [f"k:{msgspec.json.encode({key: each}).decode()}" for each in values]
    return []
