"""Sets of fields, in the form in which `metadata.managedFields` holds them.

A set is a tree of steps: `f:NAME` for a field, `k:{...}` for a list's item by its key fields, and
`v:VALUE` for a member of a set. The step `.` stands for the node itself.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from controllerkit._json import Json

FieldSet = dict[str, Any]
Steps = tuple[str, ...]

ABSENT: Any = object()


@functools.lru_cache(maxsize=1024)
def identity(step: str) -> Any:
    """The key fields of a `k:` step, or the value of a `v:` step. Do not change the result."""
    return msgspec.json.decode(step[2:])


def item_step(item: Json, key_names: Iterable[str]) -> str:
    key = {name: item.get(name, _default(name)) for name in sorted(key_names)}
    return "k:" + msgspec.json.encode({k: v for k, v in key.items() if v is not None}).decode()


def _default(key_name: str) -> Any:
    """The server defaults key fields before it merges. In built-in kinds only `protocol` is."""
    return "TCP" if key_name == "protocol" else None


def is_item(step: str, item: Any) -> bool:
    """Whether a `k:` or `v:` step names this item of a list."""
    if step[0] == "v":
        return bool(item == identity(step))
    if step[0] != "k" or not isinstance(item, dict):
        return False
    for name, value in identity(step).items():
        if value != (item[name] if name in item else _default(name)):
            return False
    return True


def step_of(item: Any, fields: FieldSet) -> str | None:
    """The step under which a list's set holds this item."""
    for step in fields:
        if is_item(step, item):
            return step
    return None


def value_at(value: Any, steps: Steps) -> Any:
    for step in steps:
        if step[0] == "f":
            value = value.get(step[2:], ABSENT) if isinstance(value, dict) else ABSENT
        elif isinstance(value, list):
            value = next((item for item in value if is_item(step, item)), ABSENT)
        else:
            return ABSENT
    return value


def remove_value(value: Any, steps: Steps) -> None:
    parent, last = value_at(value, steps[:-1]), steps[-1]
    if isinstance(parent, dict):
        parent.pop(last[2:], None)
    elif isinstance(parent, list):
        parent[:] = [item for item in parent if not is_item(last, item)]


def set_value(value: Any, steps: Steps, new: Any) -> None:
    """Replace a field or an item that `value` has. With `ABSENT`, remove it."""
    parent, last = value_at(value, steps[:-1]), steps[-1]
    if new is ABSENT:
        remove_value(value, steps)
    elif isinstance(parent, dict):
        parent[last[2:]] = new
    elif isinstance(parent, list):
        parent[:] = [new if is_item(last, item) else item for item in parent]


def annotation_steps(name: str) -> Steps:
    return ("f:metadata", "f:annotations", f"f:{name}")


def subset_at(fields: FieldSet, steps: Steps) -> FieldSet | None:
    for step in steps:
        if step not in fields:
            return None
        fields = fields[step]
    return fields


def members(fields: FieldSet, at: Steps = ()) -> Iterator[Steps]:
    """Every path in the set, parents first."""
    for step, inner in fields.items():
        if step != ".":
            if not inner or "." in inner:
                yield (*at, step)
            yield from members(inner, (*at, step))


def field_set(paths: Iterable[Steps]) -> FieldSet:
    """The inverse of `members`."""
    root: FieldSet = {}
    for steps in paths:
        node = root
        for step in steps:
            node = node.setdefault(step, {})
        node["."] = {}
    return _without_lone_dots(root)


def _without_lone_dots(fields: FieldSet) -> FieldSet:
    if fields.keys() <= {"."}:
        return {}
    return {step: _without_lone_dots(inner) for step, inner in fields.items()}


def is_within(steps: Steps, roots: Iterable[Steps]) -> bool:
    return any(steps[: len(root)] == root for root in roots)


def path_text(steps: Steps) -> str:
    """A path for people: `spec.ports[port=81,protocol=TCP]`."""
    text = ""
    for step in steps:
        if step[0] == "k":
            text += f"[{','.join(f'{name}={value}' for name, value in identity(step).items())}]"
        elif step[0] != "f":
            text += f"[{step[2:]}]"
        else:
            text += f'["{step[2:]}"]' if "." in step else f".{step[2:]}"
    return text.removeprefix(".")


def records_of(obj: Json) -> list[Json]:
    """The entries of an object's `managedFields`."""
    return obj["metadata"].get("managedFields") or []


def paths_of(record: Json) -> set[Steps]:
    return set(members(record.get("fieldsV1") or {}))


def is_own_apply(record: Json, manager: str) -> bool:
    found = (record.get("manager"), record.get("operation"), record.get("subresource"))
    return found == (manager, "Apply", None)


def copied(value: Any) -> Any:
    """A deep copy of JSON."""
    return msgspec.json.decode(msgspec.json.encode(value))


def all_fields(obj: Json) -> FieldSet:
    """What anybody owns. No schema is at hand, but this shows how finely each part is merged."""
    return field_set(steps for record in records_of(obj) for steps in paths_of(record))


def differences(body: Json, live: Json) -> dict[Steps, set[str]]:
    """The paths of `body` that have another value in `live`, each with the managers that own it."""
    owners = [(each.get("manager", ""), paths_of(each)) for each in records_of(live)]
    return {
        steps: {name for name, paths in owners if steps in paths}
        for steps in _differences(body, live, all_fields(live), ())
    }


def _differences(wanted: Any, live: Any, known: FieldSet, at: Steps) -> Iterator[Steps]:
    if isinstance(wanted, dict) and isinstance(live, dict) and (known or len(at) < 2):
        for name, value in wanted.items():
            step = f"f:{name}"
            yield from _differences(value, live.get(name), known.get(step, {}), (*at, step))
    elif isinstance(wanted, list) and isinstance(live, list) and known:
        for item in wanted:
            if (found := step_of(item, known)) is None:
                yield at
            else:
                yield from _differences(item, value_at(live, (found,)), known[found], (*at, found))
    elif wanted != live:
        yield at
