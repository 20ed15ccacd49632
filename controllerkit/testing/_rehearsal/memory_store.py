"""The objects of a rehearsal, and what each write makes of them.

It maintains only what the context's own code depends on: UIDs, versions, generations, field
ownership, finalizers and the split between status and the rest. It has no defaults, validation,
admission, conversion or garbage collection.
"""

import base64
import itertools
import secrets
import uuid
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

import jsonpatch
from jsonpointer import JsonPointerException

from controllerkit._json import Json
from controllerkit.apply.offline import merge_patched
from controllerkit.client import ApiResource
from controllerkit.errors import ApiError
from controllerkit.objects import GVK, Key, ListOptions
from controllerkit.testing._rehearsal.field_owners import (
    after_losses,
    changed_fields,
    conflicts,
    ownership,
    unshared,
)
from controllerkit.testing._rehearsal.known_kinds import CRD, Kinds
from controllerkit.testing._rehearsal.merge import applied, fields_of

_SECRET = GVK("", "v1", "Secret")
_KEPT = ("name", "namespace", "uid", "creationTimestamp", "deletionTimestamp", "generation")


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
        """Put back what this write may not change, and count a generation."""
        if change.to_status:
            assert old is not None
            return _without(old, "status") | _part(new, "status")
        if "status" in resource.subresources:
            new = _without(new, "status") | _part(old or {}, "status")
        before = old["metadata"] if old else self._first_metadata(resource, key, uuid.uuid4())
        metadata = _without(new["metadata"], *_KEPT) | _part(before, *_KEPT, "resourceVersion")
        if old is not None and "generation" in metadata:
            metadata["generation"] += _without(old, "metadata") != _without(new, "metadata")
        if resource.gvk == CRD:  # The rehearsal does serve it from now on.
            accepted = [{"type": t, "status": "True"} for t in ("NamesAccepted", "Established")]
            new = {"status": {"conditions": accepted}} | new
        return new | {"metadata": metadata}

    def _keep(self, resource: ApiResource, key: Key, obj: Json) -> Json:
        self.version = str(next(self._versions))
        obj = _without_string_data(resource, obj)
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
        return self._now().strftime("%Y-%m-%dT%H:%M:%SZ")


def _edited(resource: ApiResource, key: Key, old: Json, change: Change) -> Json:
    def ownable(obj: Json) -> Json:
        return _without(obj, "status") if "status" in resource.subresources else obj

    is_apply, version = change.how == "apply", resource.gvk.api_version
    records = stored = old["metadata"].get("managedFields") or []
    if is_apply and not records and (given := fields_of(ownable(old))):
        records = [ownership("before-first-apply", "Update", version, given)]
    identity = (change.manager, "Apply" if is_apply else "Update", None)
    others = [
        r
        for r in records
        if (r.get("manager"), r.get("operation"), r.get("subresource")) != identity
    ]
    owned: Json = next((r.get("fieldsV1", {}) for r in records if r not in others), {})
    new = _merged(resource, key, old, change, unshared(owned, others))
    if not is_apply and (new == old or new["metadata"].get("managedFields", []) != stored):
        return new
    before, after = ownable(old), ownable(new)
    if is_apply and not change.force and (causes := conflicts(before, after, others)):
        found = ", ".join(f"{each['message']}: {each['field']}" for each in causes)
        raise ApiError(f"Apply failed: {found}", 409, "Conflict", {"causes": causes})
    if is_apply:
        fields = fields_of(ownable(_without_string_data(resource, change.body)))
    else:
        fields = changed_fields(before, after, owned)
    ours = ownership(*identity[:2], version, fields) if fields else None
    kept = [after_losses(before, after, r) if r in others else ours for r in records]
    records = [r for r in (*kept, ours if others == records else None) if r is not None]
    metadata = _without(new["metadata"], "managedFields")
    return new | {"metadata": metadata | ({"managedFields": records} if records else {})}


def _merged(resource: ApiResource, key: Key, old: Json, change: Change, owned: Json) -> Json:
    if change.how == "json":
        try:
            patched: Json = jsonpatch.JsonPatch(change.body).apply(old)
            return {"metadata": {}} | patched
        except (jsonpatch.JsonPatchException, JsonPointerException, TypeError) as error:
            raise _refusal(422, "Invalid", resource, key, f"cannot be patched: {error}") from None
    body = _without_string_data(resource, change.body)
    if change.how == "update":
        return {**body, "metadata": _part(old["metadata"], "managedFields") | body["metadata"]}
    new: Json = applied(old, body, owned) if change.how == "apply" else merge_patched(old, body)
    return {"metadata": {}} | new


def _check_preconditions(resource: ApiResource, key: Key, old: Json | None, sent: Json) -> None:
    for name in ("uid", "resourceVersion"):
        if old is not None and sent.get(name) not in (None, "", old["metadata"][name]):
            raise _refusal(409, "Conflict", resource, key, f"has another {name} by now")


def _without_string_data(resource: ApiResource, obj: Json) -> Json:
    if resource.gvk != _SECRET or not (texts := obj.get("stringData")):
        return obj
    data = {name: base64.b64encode(text.encode()).decode() for name, text in texts.items()}
    return _without(obj, "stringData") | {"data": (obj.get("data") or {}) | data}


def _refusal(status: int, reason: str, resource: ApiResource, key: Key, cause: str) -> ApiError:
    details = {"name": key.name, "kind": resource.plural}
    return ApiError(f'{resource} "{key.name}" {cause}', status, reason, details)


def _names(key: Key) -> Json:
    return {"name": key.name} | ({"namespace": key.namespace} if key.namespace else {})


def _part(obj: Json, *names: str) -> Json:
    return {name: obj[name] for name in names if name in obj}


def _without(obj: Json, *names: str) -> Json:
    return {name: value for name, value in obj.items() if name not in names}
