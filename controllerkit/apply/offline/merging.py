"""Applies and patches on JSON, with their effect on `managedFields`.

No schema is at hand, but sets of fields show which maps are atomic and how each list is keyed.
Where they do not, that is guessed. No function changes its arguments, and results may share parts
with them.
"""

from typing import Any

import msgspec

from controllerkit._json import Json
from controllerkit.apply.field_sets import (
    ABSENT,
    FieldSet,
    Steps,
    all_fields,
    copied,
    field_set,
    identity,
    is_item,
    is_own_apply,
    item_step,
    members,
    paths_of,
    records_of,
    remove_value,
    step_of,
    subset_at,
    value_at,
)
from controllerkit.apply.offline.storing import only, without
from controllerkit.objects import MERGE_KEYS

_OWNED_METADATA = ("labels", "annotations", "finalizers", "ownerReferences")


def merge_patched(value: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    result = dict(value) if isinstance(value, dict) else {}
    for name, inner in patch.items():
        if inner is None:
            result.pop(name, None)
        else:
            result[name] = merge_patched(result.get(name), inner)
    return result


def strategically_patched(live: Json, patch: Json, like: Json | None) -> Json:
    """`like` is another object that has had this patch, and so shows how its lists are keyed."""
    known = field_set(_paths_in([*records_of(live), *records_of(like or live)]))
    patched: Json = _strategic(live, patch, known)
    return patched


def _strategic(live: Any, patch: Any, known: FieldSet) -> Any:
    if isinstance(patch, dict):
        result = dict(live) if isinstance(live, dict) and patch.get("$patch") != "replace" else {}
        for name, value in patch.items():
            directive, _, field = name.partition("/")
            if directive == "$deleteFromPrimitiveList":
                result[field] = [item for item in result.get(field, ()) if item not in value]
            elif value is None or (isinstance(value, dict) and value.get("$patch") == "delete"):
                result.pop(name, None)
            elif not name.startswith("$"):
                result[name] = _strategic(result.get(name), value, known.get(f"f:{name}", {}))
        return {k: v for k, v in result.items() if k in patch.get("$retainKeys", result)}
    if not (isinstance(patch, list) and isinstance(live, list) and known.keys() - {"."}):
        return patch
    items, added = list(live), []
    for item in patch:
        step = step_of(item, known)
        at = next((i for i, each in enumerate(items) if step and is_item(step, each)), None)
        if isinstance(item, dict) and item.get("$patch") == "delete":
            items = [each for i, each in enumerate(items) if i != at]
        elif at is None:
            added.append(item)
        else:
            items[at] = _strategic(items[at], item, known[step or ""])
    return [*added, *items]


def applied(live: Json, body: Json, manager: str, fields: FieldSet | None = None) -> Json:
    """`live` after a forced apply of `body`, without the defaults that the server would add.

    `fields` is what the server says that `body` owns. Without it, that is guessed.
    """
    fields = fields or _fields_of(body, live)
    ours = [each for each in records_of(live) if is_own_apply(each, manager)]
    others = [each for each in records_of(live) if each not in ours]
    kept, wanted = copied(live), field_set({*members(fields), *_paths_in(others)})
    for steps in sorted(_paths_in(ours)):
        if subset_at(wanted, steps) is None and not _is_key_field(steps):
            _remove(kept, steps, wanted)
    new: Json = _merged(kept, body, wanted)
    records = _after_losses(others, live, new)
    if fields:  # It keeps its place, so that an apply which changes nothing gives an equal object.
        place = records_of(live).index(ours[0]) if ours else len(records)
        records.insert(place, _record(manager, "Apply", new, fields))
    return _with_records(new, records)


def conflicts(old: Json, new: Json, manager: str) -> list[Json]:
    """The causes for which a server refuses an apply without force that makes `new` of `old`."""
    return [
        {
            "reason": "FieldManagerConflict",
            "message": f'conflict with "{record.get("manager")}" using {record.get("apiVersion")}',
            "field": "".join(f".{s[2:]}" if s[0] == "f" else f"[{s[2:]}]" for s in steps),
        }
        for record in records_of(old)
        if not is_own_apply(record, manager)
        for steps in members(record.get("fieldsV1") or {})
        for was, now in [(_leaf_at(old, steps), _leaf_at(new, steps))]
        if None not in (was, now) and was not in (now, [])
    ]


def updated(old: Json, new: Json, manager: str) -> Json:
    """`new` with the owners of `old`, and with `manager` as the owner of what differs."""
    if records_of(new) and records_of(new) != records_of(old):
        return new  # The write sets them itself.
    records = _after_losses(records_of(old), old, new)
    paths = {
        steps
        for steps in members(_fields_of(new, old))
        if _leaf_at(old, steps) != _leaf_at(new, steps)
    }
    if paths:
        name = (manager, "Update", None)
        ours = [
            each
            for each in records
            if (each.get("manager"), each.get("operation"), each.get("subresource")) == name
        ]
        records = [each for each in records if each not in ours]
        records.append(_record(manager, "Update", new, field_set(paths | _paths_in(ours))))
    return _with_records(new, records)


def _merged(live: Any, sent: Any, fields: FieldSet) -> Any:
    if isinstance(live, dict) and isinstance(sent, dict):
        result = dict(live)
        for name, value in sent.items():
            inner = fields.get(f"f:{name}")
            if value is None:
                result.pop(name, None)
            elif inner == {} and value != {}:
                result[name] = value  # It is owned as a whole.
            else:
                result[name] = _merged(live.get(name), value, inner or {})
        return result
    if not (isinstance(live, list) and isinstance(sent, list) and fields.keys() - {"."}):
        return sent
    # As on the server: others' items keep their places, and ours come in the order of the body.
    ours = {step_of(item, fields) or repr(item): item for item in sent}
    stored = {step: item for item in live if (step := step_of(item, fields)) in ours}
    items: list[Any] = []

    def take_up_to(last: str | None) -> None:
        for step in list(ours):
            items.append(_merged(stored.get(step), ours.pop(step), fields.get(step, {})))
            if step == last:
                break

    for item in live:
        if (step := step_of(item, fields)) not in stored:
            items.append(item)
        elif step == next((each for each in ours if each in stored), None):
            take_up_to(step)
    take_up_to(None)
    return items


def _remove(obj: Json, steps: Steps, wanted: FieldSet) -> None:
    """Remove a field, and each map or list above it that is then empty and nobody's."""
    remove_value(obj, steps)
    above = steps[:-1]
    if len(above) > 1 and value_at(obj, above) in ({}, []) and subset_at(wanted, above) is None:
        _remove(obj, above, wanted)


def _fields_of(body: Json, live: Json) -> FieldSet:
    content = without(body, "apiVersion", "kind", "metadata")
    if metadata := only(body.get("metadata", {}), *_OWNED_METADATA):
        content["metadata"] = metadata
    return _fields(content, live, all_fields(live) or None, "")


def _fields(value: Any, live: Any, known: FieldSet | None, name: str) -> FieldSet:
    """`known` is what anybody owns of `live`. What has content and is owned whole is atomic."""
    if known == {} and live and live is not ABSENT and name not in ("spec", "finalizers"):
        return {}
    known = known or {}
    if isinstance(value, dict):
        live = live if isinstance(live, dict) else {}
        return {
            f"f:{k}": _fields(v, live.get(k), known.get(f"f:{k}"), k)
            for k, v in value.items()
            if v != [] or not known.get(f"f:{k}")  # To send no items is to own none.
        }
    if not isinstance(value, list):
        return {}
    example = next((step for step in known if step != "."), "")
    if name == "finalizers" or example.startswith("v:"):
        return {f"v:{msgspec.json.encode(item).decode()}": {} for item in value}
    return {
        step: {".": {}} | _fields(item, value_at(live, (step,)), known.get(step) or None, "")
        for step, item in _keyed(value, example).items()
    }


def _keyed(items: list[Any], example: str) -> dict[str, Json]:
    """The items by their steps, which are like `example` if possible. An atomic list has none."""
    if not all(isinstance(item, dict) for item in items):
        return {}
    guesses = [[key] for key in MERGE_KEYS if all(isinstance(i.get(key), str) for i in items)]
    for names in [identity(example), *guesses] if example.startswith("k:") else guesses:
        steps = {item_step(item, names): item for item in items}
        if len(steps) == len(items) and "k:{}" not in steps:
            return steps
    return {}


def _after_losses(records: list[Json], old: Json, new: Json) -> list[Json]:
    """These records without the fields that the write has changed."""
    left = []
    for record in records:
        paths = paths_of(record)
        if (kept := {at for at in paths if _leaf_at(old, at) == _leaf_at(new, at)}) == paths:
            left.append(record)
        elif kept:
            left.append(record | {"fieldsV1": field_set(kept)})
    return left


def _leaf_at(obj: Json, steps: Steps) -> Any:
    """To own a map is to own none of its content, so all maps are equal here."""
    value = value_at(obj, steps)
    return {} if isinstance(value, dict) else value if value is not ABSENT else None


def _paths_in(records: list[Json]) -> set[Steps]:
    return {steps for record in records for steps in paths_of(record)}


def _is_key_field(steps: Steps) -> bool:
    return len(steps) > 1 and steps[-2][0] == "k" and steps[-1][2:] in identity(steps[-2])


def _record(manager: str, operation: str, obj: Json, fields: FieldSet) -> Json:
    record = {"manager": manager, "operation": operation, "apiVersion": obj.get("apiVersion")}
    return record | {"fieldsType": "FieldsV1", "fieldsV1": fields}


def _with_records(obj: Json, records: list[Json]) -> Json:
    metadata = without(obj["metadata"], "managedFields")
    return obj | {"metadata": metadata | ({"managedFields": records} if records else {})}
