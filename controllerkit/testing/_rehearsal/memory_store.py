"""The objects of a rehearsal, and what each write makes of them.

It maintains only what the context's own code depends on: UIDs, versions, generations, field
ownership, finalizers and the split between status and the rest. It has no defaults, validation,
admission, conversion or garbage collection.
"""

import itertools
import secrets
import uuid
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

import jsonpatch
from jsonpointer import JsonPointerException

from controllerkit._json import Json, timestamp
from controllerkit.apply.offline import (
    applied,
    completed,
    conflicts,
    merge_patched,
    updated,
    without,
)
from controllerkit.client import ApiResource
from controllerkit.errors import ApiError
from controllerkit.objects import Key, ListOptions, without_string_data
from controllerkit.testing._rehearsal.known_kinds import CRD, Kinds


class Place(NamedTuple):
    """Where an object is stored, whatever its version."""

    group: str
    plural: str
    key: Key


class Change(NamedTuple):
    """A write to make. `how` is "create", "update", "apply", "merge" or "json"."""

    how: str
    body: Any
    manager: str
    to_status: bool
    dry_run: bool
    force: bool


def place_of(resource: ApiResource, key: Key) -> Place:
    return Place(resource.gvk.group, resource.plural, key)


class Store:
    """`removed` has the last state of each object that is gone. Stored objects never change."""

    def __init__(self, kinds: Kinds, now: Callable[[], datetime]) -> None:
        self.objects: dict[Place, Json] = {}
        self.removed: dict[Place, Json] = {}
        self.version = "1"
        self._versions = itertools.count(2)  # An apply with the version 1 can only create.
        self._kinds = kinds
        self._now = now

    def give(self, resource: ApiResource, key: Key, obj: Json) -> None:
        """Store an input. Its UID depends only on its name, so children fit it in a later call."""
        place = place_of(resource, key)
        first = self._first_metadata(resource, key, uuid.uuid5(uuid.NAMESPACE_URL, str(place)))
        self._keep(resource, key, obj | {"metadata": first | obj["metadata"] | _names(key)})

    def get(self, resource: ApiResource, key: Key) -> Json:
        if (obj := self.objects.get(place_of(resource, key))) is None:
            raise _refusal(404, "NotFound", resource, key, "not found")
        return obj

    def select(self, resource: ApiResource, options: ListOptions) -> list[Json]:
        namespace = options.namespace if resource.namespaced else None
        found = {
            place.key: obj
            for place, obj in self.objects.items()
            if place == place_of(resource, place.key)
            and namespace in (None, place.key.namespace)
            and options.label_selector.matches(obj["metadata"].get("labels"))
            and options.field_selector.matches(obj)
        }
        return [found[key] for key in sorted(found)]

    def write(self, resource: ApiResource, key: Key, change: Change) -> Json:
        if not key.name:
            stem = change.body.get("metadata", {}).get("generateName")
            if not stem:
                raise _refusal(422, "Invalid", resource, key, "needs a name or a generateName")
            key = Key(key.namespace, stem + secrets.token_hex(3)[:5])
        old = self.objects.get(place_of(resource, key))
        if old is not None and change.how == "create":
            raise _refusal(409, "AlreadyExists", resource, key, "already exists")
        if old is None and (change.to_status or change.how not in ("create", "apply")):
            self.get(resource, key)
        new = _edited(resource, key, old or {"metadata": {}}, change)
        _check_preconditions(resource, key, old, new["metadata"])
        new = self._completed(resource, key, old, new, change)
        if change.dry_run or new == old:
            return new
        if "deletionTimestamp" in new["metadata"] and not new["metadata"].get("finalizers"):
            return self._remove(resource, key, new)
        return self._keep(resource, key, new)

    def delete(self, resource: ApiResource, key: Key, options: Json, dry_run: bool) -> Json:
        old = self.get(resource, key)
        _check_preconditions(resource, key, old, options.get("preconditions") or {})
        if dry_run or "deletionTimestamp" in old["metadata"]:
            return old
        if not old["metadata"].get("finalizers"):
            return self._remove(resource, key, old)
        metadata = old["metadata"] | {"deletionTimestamp": self._time()}
        return self._keep(resource, key, old | {"metadata": metadata})

    def _completed(
        self, resource: ApiResource, key: Key, old: Json | None, new: Json, change: Change
    ) -> Json:
        old = old or {"metadata": self._first_metadata(resource, key, uuid.uuid4())}
        has_status = "status" in resource.subresources
        new = completed(old, new, has_status=has_status, to_status=change.to_status)
        if resource.gvk == CRD:  # The rehearsal does serve it from now on.
            accepted = [{"type": t, "status": "True"} for t in ("NamesAccepted", "Established")]
            new = {"status": {"conditions": accepted}} | new
        return new

    def _keep(self, resource: ApiResource, key: Key, obj: Json) -> Json:
        self.version = str(next(self._versions))
        obj = without_string_data(obj, resource.gvk)
        obj = obj | {"metadata": obj["metadata"] | {"resourceVersion": self.version}}
        self.objects[place_of(resource, key)] = obj
        if resource.gvk == CRD:
            self._kinds.define(obj)
        return obj

    def _remove(self, resource: ApiResource, key: Key, last: Json) -> Json:
        self.version = str(next(self._versions))
        del self.objects[place_of(resource, key)]
        self.removed[place_of(resource, key)] = last
        return last

    def _first_metadata(self, resource: ApiResource, key: Key, uid: uuid.UUID) -> Json:
        metadata = _names(key) | {"uid": str(uid), "creationTimestamp": self._time()}
        # Kinds of the core group, such as Secrets and Services, count no generations.
        return metadata | ({"generation": 1} if resource.gvk.group else {})

    def _time(self) -> str:
        return timestamp(self._now())


def _edited(resource: ApiResource, key: Key, old: Json, change: Change) -> Json:
    """A status that is written apart from the rest has no owners."""
    new = _merged(resource, key, old, change)
    if change.to_status:
        return applied(old, new, change.manager) if change.how == "apply" else new
    if "status" in resource.subresources:
        old, new = without(old, "status"), without(new, "status")
    if change.how != "apply":
        return updated(old, new, change.manager)
    if not old["metadata"].get("managedFields"):
        old = updated({"metadata": {}}, old, "before-first-apply")
    new = applied(old, new, change.manager)
    if not change.force and (causes := conflicts(old, new, change.manager)):
        found = ", ".join(f"{each['message']}: {each['field']}" for each in causes)
        raise ApiError(f"Apply failed: {found}", 409, "Conflict", {"causes": causes})
    return new


def _merged(resource: ApiResource, key: Key, old: Json, change: Change) -> Json:
    """The object after a patch, or else the body."""
    new: Json = change.body
    if change.how == "merge":
        new = merge_patched(old, change.body)
    elif change.how == "json":
        try:
            new = {"metadata": {}} | jsonpatch.JsonPatch(change.body).apply(old)
        except (jsonpatch.JsonPatchException, JsonPointerException, TypeError) as error:
            raise _refusal(422, "Invalid", resource, key, f"cannot be patched: {error}") from None
    return {"metadata": {}} | without_string_data(new, resource.gvk)


def _check_preconditions(resource: ApiResource, key: Key, old: Json | None, sent: Json) -> None:
    for name in ("uid", "resourceVersion"):
        if old is not None and sent.get(name) not in (None, "", old["metadata"][name]):
            raise _refusal(409, "Conflict", resource, key, f"has another {name} by now")


def _refusal(status: int, reason: str, resource: ApiResource, key: Key, cause: str) -> ApiError:
    details = {"name": key.name, "kind": resource.plural}
    return ApiError(f'{resource} "{key.name}" {cause}', status, reason, details)


def _names(key: Key) -> Json:
    return {"name": key.name} | ({"namespace": key.namespace} if key.namespace else {})
