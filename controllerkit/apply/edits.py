"""Applies an object that was read and then edited, so that only the edits have any effect.

Sent as it is, such an object would undo what others changed since the read, come back after its
deletion, and make all of its fields ours. So the edits are laid over the object as it is now, and
the body holds just them and what we already own.
"""

from contextlib import suppress
from typing import Any

import msgspec

from controllerkit._json import Json
from controllerkit.apply.desired import Desired
from controllerkit.apply.engine import Check
from controllerkit.apply.field_sets import ABSENT, FieldSet, all_fields, identity, step_of, value_at
from controllerkit.apply.memory import Memory
from controllerkit.apply.ownership import PRUNE, check_annotations
from controllerkit.apply.takeover import own_fields
from controllerkit.apply.target import ATTEMPTS, Target, guard_of
from controllerkit.client import Client, whole_object
from controllerkit.errors import Conflict, NotFound, PermanentError
from controllerkit.objects import FieldPath, apply_body, changed_paths, metadata_of
from controllerkit.watch import Entry

_decode = msgspec.json.decode


async def apply_edits(
    client: Client,
    desired: Desired,
    as_read: Entry | None,
    live: Entry | None,
    check: Check | None,
    memory: Memory,
) -> Entry:
    """`as_read` is the object as the code got it, if that is known. `live` may be stale.

    Raises `Conflict` if someone else has changed an edited field, or may have.
    """
    if live is not None and memory.is_settled(desired, live):
        return live
    with suppress(Conflict, NotFound):
        if live is not None and _edited(desired, as_read, live, _decode(live.data)) is None:
            return live
    target, manager, attempts = Target(client, desired), client.raw.field_manager, 0
    while True:
        live, whole = await target.read()
        if live is None or whole is None:
            raise _gone(desired)
        if (edited := _edited(desired, as_read, live, whole)) is None:
            return live
        if check is not None:
            await check(live)
        # Whatever else is owned, the object and its metadata are merged field by field.
        known = all_fields(whole)
        known["f:metadata"] = known.get("f:metadata", {}) | {"f:name": {}}
        body = _ours_or_edited(edited, whole, known, own_fields(whole, manager) or {})
        body |= {name: whole[name] for name in ("apiVersion", "kind")}
        body["metadata"] = body.get("metadata", {}) | {"name": live.key.name}
        try:
            result = await target.patch_fields(body, guard_of(live))
        except Conflict:
            if (attempts := attempts + 1) == ATTEMPTS:
                raise
            continue
        if result.version == live.version:
            # An apply cannot remove another writer's field, so that edit never looks done.
            memory.note_applied(desired, result)
        return result


def _gone(desired: Desired) -> NotFound:
    return NotFound(
        f"cannot apply {desired}: the object that was read no longer exists under that name; "
        "to apply a copy of it, clear metadata.uid",
        404,
        "NotFound",
    )


def _edited(desired: Desired, as_read: Entry | None, live: Entry, stored: Json) -> Json | None:
    """`stored`, the JSON of `live`, with the code's edits. `None` if it has them already."""
    if live.uid != desired.uid_as_read(live):
        raise _gone(desired)
    is_current = live.version == metadata_of(desired.obj).resource_version
    base = stored if is_current or as_read is None else _decode(as_read.data)
    before, after, now = (
        _content(desired, each) for each in (base, whole_object(base, desired.obj), stored)
    )
    paths = [at for at in changed_paths(before, after) if not _same_at(at, after, now)]
    for path in paths:
        if not _same_at(path, before, now):
            where = f"{'.'.join(path)} of {desired}"
            raise Conflict(f"{where} was changed by another writer meanwhile", 409, "Conflict")
        _put(now, path, value_at(after, _steps(path)))
        if path[:2] == ("metadata", "annotations") and path[2:]:
            _check_annotation(desired, path[2], now)
    references = now["metadata"].get("ownerReferences") or []
    if (owner := desired.owner) is not None and owner not in references:
        others = [each for each in references if each.get("uid") != owner["uid"]]
        now["metadata"]["ownerReferences"] = [*others, owner]
        if live.owner is None:
            # The code has no body from which it could make this child again.
            annotations = now["metadata"].get("annotations") or {}
            now["metadata"]["annotations"] = {PRUNE: "disabled"} | annotations
    elif not paths:
        return None
    return now


def _check_annotation(desired: Desired, name: str, body: Json) -> None:
    try:
        annotations = body["metadata"].get("annotations") or {}
        check_annotations({name: annotations[name]} if name in annotations else {})
    except ValueError as error:
        raise PermanentError(f"cannot write {desired}: {error}") from None


def _content(desired: Desired, obj: Json) -> Json:
    body = apply_body(obj, desired.resource.gvk)
    if "status" in desired.resource.subresources:
        body.pop("status", None)
    return body


def _steps(path: FieldPath) -> tuple[str, ...]:
    return tuple(f"f:{name}" for name in path)


def _same_at(path: FieldPath, one: Json, other: Json) -> bool:
    return bool(value_at(one, _steps(path)) == value_at(other, _steps(path)))


def _put(body: Json, path: FieldPath, value: Any) -> None:
    for name in path[:-1]:
        if not isinstance(body.get(name), dict):
            body[name] = {}
        body = body[name]
    if value is ABSENT:
        body.pop(path[-1], None)
    else:
        body[path[-1]] = value


def _ours_or_edited(new: Any, old: Any, known: FieldSet, owned: FieldSet) -> Any:
    """The parts of `new` that we own or that differ from `old`. What is not merged stays whole."""
    if not known.keys() - {"."}:
        return new
    if isinstance(new, dict) and isinstance(old, dict):
        return {
            name: _ours_or_edited(value, old.get(name), known.get(step, {}), owned.get(step, {}))
            for name, value in new.items()
            if (step := f"f:{name}") in owned or not _same_at((name,), new, old)
        }
    if not (isinstance(new, list) and isinstance(old, list)):
        return new
    steps, old_steps = ([step_of(item, known) for item in side] for side in (new, old))
    if None in old_steps or steps[: len(old)] != old_steps:
        return new  # Items were moved, inserted or removed, which only the whole list can say.
    kept = []
    for step, item, was in zip(filter(None, steps), new, old, strict=False):
        if step in owned or item != was:
            part = _ours_or_edited(item, was, known[step], owned.get(step, {}))
            kept.append(identity(step) | part if step[0] == "k" else part)
    return [*kept, *new[len(old) :]]
