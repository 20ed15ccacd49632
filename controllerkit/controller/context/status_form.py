"""An object's status in the object's own form, and the patch that stores a block's edits to it."""

from collections.abc import Iterator
from typing import Any

import msgspec

from controllerkit._json import field_at
from controllerkit.controller.context.guarded_patch import Stored
from controllerkit.errors import Conflict, DecodeError, PermanentError
from controllerkit.objects import (
    FieldPath,
    Key,
    Resource,
    Shape,
    are_conditions,
    decoder,
    keep_unknown,
    kind_of,
    layout_of,
    merge_patch,
    shape_of,
    status_class,
    to_dict,
)


class StatusForm:
    """Converts between a status as JSON and as a struct, a model or a dict, as `obj` holds it.

    `read` has the object's metadata and status, as JSON.
    """

    __slots__ = ("_cls", "kind", "read")

    def __init__(self, obj: Any) -> None:
        self.kind = kind_of(obj)
        if not isinstance(obj, dict) and not hasattr(obj, "status"):
            raise PermanentError(f"{type(obj).__name__} has no `status` field")
        self._cls = status_class(type(obj)) if isinstance(obj, Resource) else None
        if self._cls is None:
            self.read: Stored = to_dict(obj)
            return
        # Most runs change nothing, and should not pay for converting the rest of the object.
        meta, status = obj.metadata, obj.status
        metadata = {
            "namespace": meta.namespace,
            "name": meta.name,
            "uid": meta.uid,
            "resourceVersion": meta.resource_version,
            "generation": meta.generation,
        }
        self.read = {"metadata": metadata, "status": status and to_dict(status)}

    def make(self, fields: Stored) -> Any:
        """A status of its own for a block to edit."""
        if self._cls is None:
            if not fields and isinstance(self.kind, type):
                status = layout_of(self.kind).members["status"].shape
                if status.form == "union" and status.parts[0].form == "object":
                    return _empty(status.parts[0])
            copy = decoder(self.kind)(msgspec.json.encode({**self.read, "status": fields}))
            return copy["status"] if isinstance(copy, dict) else copy.status
        try:
            return decoder(self._cls)(msgspec.json.encode(fields))
        except DecodeError:
            if fields:
                raise
        return _empty(shape_of(self._cls))

    def patch(self, stored: Stored, before: Stored, after: Stored) -> Stored:
        """The merge patch that makes in the object `stored` the edits from `before` to `after`.

        A merge patch replaces whole lists. Conditions are merged by type, but nothing tells the
        items of other lists apart, so this raises `Conflict` if such a list has changed meanwhile.
        """
        current = stored.get("status") or {}
        if current and not before:
            # The block began with defaults. They fill gaps, and replace nobody's value.
            before = _where_stored(to_dict(self.make({})), current)
        patch = merge_patch(current, before, after)
        if not current or not (lists := list(_lists(patch, current, before))):
            return patch
        known = to_dict(self.make(current))
        # Other writers' items keep the fields that our class does not know.
        whole = after
        if self._cls is not None:
            whole = keep_unknown(self._cls, current, after)
        elif isinstance(self.kind, type):
            whole = keep_unknown(self.kind, stored, {**stored, "status": after})["status"]
        for path in lists:
            if (field_at(known, path) or []) not in (
                field_at(before, path) or [],
                field_at(after, path) or [],
            ):
                where = f'status.{".".join(path)} of "{Key.of(stored)}"'
                raise Conflict(f"{where} was changed by another writer meanwhile", 409, "Conflict")
            if (parent := field_at(patch, path[:-1])) is not None:
                parent[path[-1]] = field_at(whole, path)
        return patch

    @staticmethod
    def replaces_list(before: Stored, after: Stored) -> bool:
        return any(_lists(merge_patch(before, before, after), before, before))


def _where_stored(defaults: Stored, stored: Stored) -> Stored:
    return {
        name: _where_stored(value, stored[name])
        if isinstance(value, dict) and isinstance(stored[name], dict)
        else value
        for name, value in defaults.items()
        if name in stored
    }


def _lists(patch: Stored, current: Stored, before: Any) -> Iterator[FieldPath]:
    """The paths of the stored lists that a patch replaces or removes, bar merged conditions."""
    for name, value in patch.items():
        stored, old = current.get(name), field_at(before, (name,))
        if isinstance(stored, dict):
            inner = value if isinstance(value, dict) else dict.fromkeys(stored)
            yield from ((name, *path) for path in _lists(inner, stored, old))
        elif (isinstance(stored, list) or isinstance(old, list)) and not (
            name == "conditions" and are_conditions(value) and are_conditions(stored)
        ):
            yield (name,)


def count_generations(status: Any) -> int:
    """How many of the conditions in a status, as JSON, say which generation they are of."""
    count, todo = 0, [status]
    for value in todo:
        if type(value) is dict:
            count += _has_generation(value)
            todo += value.values()
        elif type(value) is list:
            todo += value
    return count


def _has_generation(condition: Stored) -> bool:
    return "observedGeneration" in condition and "type" in condition and "status" in condition


def for_next_generation(before: Stored, after: Stored, generation: int) -> Stored:
    """What to store of `after` in a kind without the status subresource.

    There each write raises the generation, so storing the one that was read would never end.
    Conditions get none, and the status as a whole gets the one that its write will make.
    """
    wanted: Stored = _unstamped(after, generation)
    if wanted.get("observedGeneration") != generation:
        return wanted
    stored = before.get("observedGeneration")
    # An earlier block of the run may have stored the next one.
    if stored in (generation, generation + 1) and wanted | {"observedGeneration": stored} == before:
        return before
    return wanted | {"observedGeneration": generation + 1}


def _unstamped(value: Any, generation: int) -> Any:
    if isinstance(value, list):
        return [_unstamped(each, generation) for each in value]
    if not isinstance(value, dict):
        return value
    copy = {name: _unstamped(each, generation) for name, each in value.items()}
    if _has_generation(copy) and copy["observedGeneration"] == generation:
        del copy["observedGeneration"]
    return copy


def _empty(shape: Shape) -> Any:
    """A first value for a required field, as Go has. It is `None` where there is no such value."""
    if shape.nullable:
        return None
    if shape.form == "object" and isinstance(shape.cls, msgspec.StructMeta):
        members = layout_of(shape.type).members.values()
        return shape.cls(**{each.name: _empty(each.shape) for each in members if each.required})
    if shape.form == "map":
        return {}
    if shape.form == "list":
        return shape.cls() if shape.cls in (set, frozenset, tuple) else []
    return shape.cls() if shape.cls in (str, int, float, bool) else None
