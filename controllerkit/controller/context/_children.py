"""Applying, creating and pruning objects, without ever taking one that is another's."""

import base64
from typing import Any

import msgspec

from controllerkit.client import ApiResource, Write
from controllerkit.cluster import scoped_key
from controllerkit.controller.context._applied import already_applied, digest, live_digest
from controllerkit.controller.context._view import RunView
from controllerkit.errors import AlreadyExists, Conflict, Invalid, PermanentError
from controllerkit.objects import GVK, Key, Kind, kind_of, metadata_of, to_dict
from controllerkit.watch import Cache, Entry

_SERVER_SET = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")
_SECRET = GVK("", "v1", "Secret")
_ATTEMPTS = 4


class _Child:
    """An object as it should be, and the cache of its kind."""

    def __init__(
        self, kind: Kind, cache: Cache, key: Key, body: dict[str, Any], owner_uid: str | None
    ) -> None:
        assert cache.resource is not None
        self.kind = kind
        self.cache = cache
        self.resource: ApiResource = cache.resource
        self.key = key
        self.body = body
        self.owner_uid = owner_uid

    def check_owner(self, entry: Entry, *, adopt: bool) -> None:
        if self.owner_uid is None or (entry.owner and entry.owner.uid == self.owner_uid):
            return
        if entry.owner is not None:
            cause = f'belongs to {entry.owner.kind} "{entry.owner.name}" (UID {entry.owner.uid})'
        elif not adopt:
            cause = "has no owner; pass adopt=True to take it over"
        else:
            return
        message = f'{self.cache.name} "{self.key}" already exists and {cause}'
        raise AlreadyExists(message, 409, "AlreadyExists")

    def guarded(self, entry: Entry | None) -> dict[str, Any]:
        """The body, with preconditions that fail if the cache was wrong about the owner."""
        if self.owner_uid is None:
            return self.body
        if entry is None:
            guard = {"resourceVersion": "1"}  # No object has it, so this can only create.
        elif entry.owner is None:
            guard = {"uid": entry.uid, "resourceVersion": entry.version}
        else:
            guard = {"uid": entry.uid}
        return {**self.body, "metadata": {**self.body["metadata"], **guard}}


class Children:
    """The objects that one run has named."""

    def __init__(self, view: RunView) -> None:
        self._view = view
        self._shared = view.shared
        self._named: set[tuple[str, str, Key]] = set()

    async def apply(self, obj: Any, owner: Any, adopt: bool) -> Any:
        child, entry = await self._prepare(obj, owner)
        attempts = 0
        while True:
            if entry is not None:
                child.check_owner(entry, adopt=adopt)
                if self._is_current(child, entry):
                    return child.cache.decode(child.kind, entry)
            try:
                stored = await self._write("apply", child, child.guarded(entry))
            except (Conflict, Invalid):
                attempts += 1
                seen, entry = entry, await self._shared.cluster.fetch(child.cache, child.key)
                unmoved = (seen and seen.version) == (entry and entry.version)
                if unmoved or attempts == _ATTEMPTS:
                    raise
            else:
                self._remember(child, stored)
                return child.cache.decode(child.kind, stored)

    async def create_if_missing(self, obj: Any, owner: Any) -> Any:
        child, entry = await self._prepare(obj, owner)
        if entry is None:
            try:
                entry = await self._write("create", child, child.body)
            except AlreadyExists:
                if (entry := await self._shared.cluster.fetch(child.cache, child.key)) is None:
                    raise
        child.check_owner(entry, adopt=True)
        return child.cache.decode(child.kind, entry)

    async def prune(self, owner: Any) -> None:
        shared, uid = self._shared, _uid_of(owner)
        if not shared.owned:
            raise PermanentError("prune looks among the controller's `owns`, which is empty")
        for cache in shared.owned:
            await shared.cluster.make_current(cache)
            assert cache.resource is not None
            gvk = cache.resource.gvk
            for entry in cache.owned_by(uid):
                if (gvk.group, gvk.kind, entry.key) not in self._named:
                    await self._delete_if_ours(cache, gvk, entry, uid)

    async def _delete_if_ours(self, cache: Cache, gvk: GVK, entry: Entry, owner_uid: str) -> None:
        """The version guards against a child that was orphaned while the cache lagged."""
        shared, uid = self._shared, entry.uid
        for attempt in range(1, _ATTEMPTS + 1):
            made_here = any(
                manager == shared.field_manager and owner_uid.encode() in fields
                for (manager, _), fields in entry.managed.items()
            )
            owned = entry.owner is not None and entry.owner.uid == owner_uid
            if entry.uid != uid or entry.terminating or not (made_here and owned):
                return
            try:
                await shared.client.delete(
                    gvk,
                    entry.key,
                    uid=uid,
                    resource_version=entry.version,
                    propagation="Background",
                )
            except Conflict:
                if attempt == _ATTEMPTS:
                    raise
                if (live := await self._shared.cluster.fetch(cache, entry.key)) is not None:
                    entry = live
                    continue
            return

    async def _prepare(self, obj: Any, owner: Any) -> tuple[_Child, Entry | None]:
        kind, body = kind_of(obj), to_dict(obj)
        cache = await self._shared.cache_for(kind)
        if (resource := cache.resource) is None:
            raise PermanentError(f"{cache.name} is fed by a custom source; use ctx.client")
        metadata = body.setdefault("metadata", {})
        if not metadata.get("name"):
            raise PermanentError(f"the {cache.name} has no name; for generateName use ctx.client")
        for name in _SERVER_SET:
            metadata.pop(name, None)
        if "status" in resource.subresources:
            body.pop("status", None)
        if resource.gvk == _SECRET:
            _fold_string_data(body)
        home = (owner is not None and Key.of(owner).namespace) or self._view.namespace
        key = scoped_key(cache, metadata["name"], metadata.pop("namespace", None) or home)
        if key.namespace:
            metadata["namespace"] = key.namespace
        child = _Child(kind, cache, key, body, None if owner is None else _uid_of(owner))
        if owner is not None:
            await self._set_owner(child, owner)
        self._named.add((resource.gvk.group, resource.gvk.kind, key))
        source, entry = await self._view.get(kind, key)
        if entry is not None and not source.whole:
            entry = await self._shared.cluster.fetch(cache, key)
        return child, entry

    async def _set_owner(self, child: _Child, owner: Any) -> None:
        gvk = (await self._shared.client.resolve(kind_of(owner))).gvk
        key = Key.of(owner)
        if key.namespace and key.namespace != child.key.namespace:
            where = "in another namespace" if child.key.namespace else "that is cluster-scoped"
            raise PermanentError(
                f'{gvk.kind} "{key}" cannot own {child.resource.gvk.kind} "{child.key}": '
                f"Kubernetes does not honour a namespaced owner of an object {where}; "
                "use a finalizer instead"
            )
        metadata = child.body["metadata"]
        others = [r for r in metadata.get("ownerReferences", ()) if r.get("uid") != child.owner_uid]
        reference = {
            "apiVersion": gvk.api_version,
            "kind": gvk.kind,
            "name": key.name,
            "uid": child.owner_uid,
            "controller": True,
            "blockOwnerDeletion": True,
        }
        metadata["ownerReferences"] = [*others, reference]

    def _is_current(self, child: _Child, entry: Entry) -> bool:
        live = msgspec.json.decode(entry.data)
        if already_applied(
            entry.managed.get((self._shared.field_manager, "Apply")), child.body, live
        ):
            return True
        # The server may store our fields in a form of its own. One apply shows which.
        remembered = self._shared.applied[child.cache].get(child.key)
        return remembered is not None and remembered == self._digests(child, entry, live)

    def _remember(self, child: _Child, stored: Entry) -> None:
        applied = self._shared.applied[child.cache]
        applied.pop(child.key, None)
        if not self._is_current(child, stored):
            applied[child.key] = self._digests(child, stored, msgspec.json.decode(stored.data))

    @staticmethod
    def _digests(child: _Child, entry: Entry, live: dict[str, Any]) -> tuple[bytes, bytes]:
        return digest(child.body), live_digest(entry, live, child.body)

    async def _write(self, verb: Any, child: _Child, body: dict[str, Any]) -> Entry:
        write = Write(verb, child.resource, child.key, body, force=verb == "apply")
        reply = await self._shared.client.raw.write(write)
        return self._shared.cluster.uncached_entry(reply)


def _uid_of(owner: Any) -> str:
    if not (uid := metadata_of(owner).uid):
        raise PermanentError(f'the owner "{Key.of(owner)}" has no UID; pass one that was read')
    return uid


def _fold_string_data(secret: dict[str, Any]) -> None:
    """The server stores `stringData` as `data` that nobody owns, so a dropped key would stay."""
    for name, text in (secret.pop("stringData", None) or {}).items():
        secret.setdefault("data", {})[name] = base64.b64encode(text.encode()).decode()
