"""Who owns each field of a rehearsal's object, kept in `managedFields` as a server keeps it."""

from collections.abc import Iterable, Iterator
from typing import Any

from controllerkit._json import Json
from controllerkit.apply import step_of
from controllerkit.testing._rehearsal.merge import fields_of

Path = tuple[str, ...]

_ABSENT: Any = object()


def ownership(manager: str, operation: str, api_version: str, fields: Json) -> Json:
    """An entry of `managedFields`."""
    record = {"manager": manager, "operation": operation, "apiVersion": api_version}
    return record | {"fieldsType": "FieldsV1", "fieldsV1": fields}


def changed_fields(old: Json, new: Json, earlier: Json) -> Json:
    """What a write other than an apply owns: what it changed, and what is left of `earlier`."""
    changed = (path for path in _paths(fields_of(new)) if _at(old, path) != _at(new, path))
    kept = (path for path in _paths(earlier) if _at(new, path) is not _ABSENT)
    return _tree([*kept, *changed])


def unshared(fields: Json, others: Iterable[Json]) -> Json:
    """The fields that go when their manager stops applying them, as no other record has them."""
    theirs = {path for record in others for path in _paths(record.get("fieldsV1", {}))}
    items = {path[:end] for path in theirs for end in range(1, len(path) + 1)}
    return _tree(path for path in _paths(fields) if path not in items)


def conflicts(old: Json, new: Json, others: Iterable[Json]) -> list[Json]:
    """The causes for which a server refuses an apply without force that makes `new` of `old`."""
    return [
        {
            "reason": "FieldManagerConflict",
            "message": f'conflict with "{record.get("manager")}" using {record.get("apiVersion")}',
            "field": "".join(f".{s[2:]}" if s[0] == "f" else f"[{s[2:]}]" for s in path),
        }
        for record in others
        for path in _paths(record.get("fieldsV1", {}))
        if _ABSENT not in (values := (_at(old, path), _at(new, path))) and values[0] != values[1]
    ]


def after_losses(old: Json, new: Json, record: Json) -> Json | None:
    """Another manager's record without the fields that this write changed, if any are left."""
    paths = list(_paths(record.get("fieldsV1", {})))
    kept = [path for path in paths if _at(old, path) == _at(new, path)]
    if len(kept) == len(paths):
        return record
    return record | {"fieldsV1": _tree(kept)} if kept else None


def _paths(fields: Json, above: Path = ()) -> Iterator[Path]:
    for step, inner in fields.items():
        yield from _paths(inner, (*above, step)) if inner else [(*above, step)]


def _tree(paths: Iterable[Path]) -> Json:
    root: Json = {}
    for path in paths:
        node = root
        for step in path:
            node = node.setdefault(step, {})
    return root


def _at(value: Any, path: Path) -> Any:
    """The value at a path. To own a map itself is to own none of its content, so all are equal."""
    for step in path:
        if step[0] == "f":
            value = value.get(step[2:], _ABSENT) if isinstance(value, dict) else _ABSENT
        elif step != ".":
            items = value if isinstance(value, list) else ()
            value = next((item for item in items if step_of(item, {step: {}})), _ABSENT)
    is_node = isinstance(value, dict) or (path[-1] == "." and value is not _ABSENT)
    return {} if is_node else value
