"""Rewrites every object of a kind in its storage version, so that an old version can be dropped.

A migration keeps no state. Rewriting an object that is already migrated stores nothing, so a run
that was killed is simply run again. The server never checks `storedVersions` against etcd, and
dropping a version with one object left in it breaks every list. So that field is trimmed last, and
only if no object failed.
"""

import asyncio
import base64
import hashlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec

from controllerkit._json import Json
from controllerkit._tasks import deadline, together
from controllerkit._text import printable
from controllerkit.client import ApiResource, Client
from controllerkit.errors import (
    ApiError,
    ConfigError,
    Conflict,
    Error,
    KindNotServed,
    NotFound,
    WaitTimeout,
)
from controllerkit.migration.managed_fields import moved_entries
from controllerkit.objects import GVK, Key, Kind, ListOptions, kind_info

T = TypeVar("T")

_CRD = GVK("apiextensions.k8s.io", "v1", "CustomResourceDefinition")
_WORKERS = 8
_ATTEMPTS = 20
_PAGE_SIZE = 500
_MOST_FAILURES = 20
_STORAGE_VERSION_SECONDS = 60


class _Names(msgspec.Struct):
    name: str
    namespace: str = ""


async def migrate_storage(
    client: Client, kind: Kind, *, progress: Callable[[int, int], object] | None = None
) -> int:
    """Store every object of a custom kind in its CRD's storage version, and return their number.

    Only then are the other versions taken out of the CRD's `storedVersions`, after which they can
    be dropped. `progress(done, total)` is called at the start and after each object. If objects
    cannot be rewritten, this raises an `Error` that names them. It is safe to run again.

    It stops after 20 such objects. No object's content or generation changes, but admission hooks
    see an update. `managedFields` move to the storage version: a field keeps its managers if its
    path is the same in both versions, and otherwise has none until it is applied again.

    It needs `list`, `get` and `patch` on the kind in all namespaces, `get` on its CRD, and `patch`
    on the CRD's `status`.
    """
    definition = await _definition(client, kind)
    name, spec = definition["metadata"]["name"], definition["spec"]
    [storage] = [version for version in spec["versions"] if version["storage"]]
    if not storage["served"]:
        raise ConfigError(
            f"{name} does not serve {storage['name']}, its storage version; "
            "set served: true on that version"
        )
    resource = await _wait_for_storage_version(
        client, GVK(spec["group"], storage["name"], spec["names"]["kind"])
    )
    keys = await _keys(client, resource)
    await _rewrite_all(client, resource, keys, progress or (lambda done, total: None))
    trim = partial(_trim_stored_versions, client, definition, storage["name"])
    if not await _retry_conflicts(trim):
        raise Conflict(f"the CRD {name} changed meanwhile; migrate again", 409, "Conflict")
    return len(keys)


async def _definition(client: Client, kind: Kind) -> Json:
    # A class gives its CRD's name without discovery, so its own version need not be served.
    found = kind_info(kind) or await client.resolve(kind)
    name = f"{found.plural}.{found.gvk.group}".rstrip(".")
    if (definition := await client.get(_CRD, name)) is None:
        raise ConfigError(f"the cluster has no CRD {name}; only custom kinds can be migrated")
    return definition


async def _wait_for_storage_version(client: Client, gvk: GVK) -> ApiResource:
    """Wait until the server writes this version, which `storageVersionHash` in discovery shows."""
    wanted = base64.b64encode(hashlib.sha256(str(gvk).encode()).digest()[:8]).decode()
    overdue = WaitTimeout(f"the API server does not yet store {gvk.kind} as {gvk.version}")
    async with deadline(_STORAGE_VERSION_SECONDS, lambda: overdue):
        while True:
            try:
                resource = await client.resolve(gvk, refresh=True)
                listing = await client.raw.request("GET", f"/apis/{gvk.api_version}")
            except (KindNotServed, NotFound):
                pass
            else:
                for each in msgspec.json.decode(listing)["resources"]:
                    stored_as = each.get("storageVersionHash", wanted)
                    if each["name"] == resource.plural and stored_as == wanted:
                        return resource
            await asyncio.sleep(0.1)


async def _keys(client: Client, resource: ApiResource) -> list[Key]:
    """List all keys up front, since a continue token would expire during a long migration."""
    keys: list[Key] = []
    options = ListOptions(limit=_PAGE_SIZE)
    while True:
        items, _, token = await client.raw.list(resource, options, metadata_only=True)
        for item in items:
            names = msgspec.json.decode(item["metadata"], type=_Names)
            keys.append(Key(names.namespace, names.name))
        if not token:
            return keys
        options = options.replace(continue_token=token)


async def _rewrite_all(
    client: Client, resource: ApiResource, keys: list[Key], progress: Callable[[int, int], object]
) -> None:
    failures: list[str] = []
    done = 0

    async def work(waiting: Iterator[Key]) -> None:
        nonlocal done
        for key in waiting:
            if len(failures) >= _MOST_FAILURES:
                return
            try:
                await _retry_conflicts(partial(_rewrite, client, resource.gvk, key))
            except ApiError as error:
                failures.append(printable(f"{key}: {error}"))
            else:
                done += 1
                progress(done, len(keys))

    progress(0, len(keys))
    waiting = iter(keys)
    await together(work(waiting) for _ in range(_WORKERS))
    if failures:
        raise Error(
            f"{len(keys) - done} of {len(keys)} {resource} are not migrated, so the old versions "
            "must stay; mend these and migrate again:\n  " + "\n  ".join(sorted(failures))
        )


async def _rewrite(client: Client, gvk: GVK, key: Key) -> None:
    """The server stores even a patch that changes nothing, if the object is in an old version."""
    if (obj := await client.get(gvk, key)) is None:
        return
    metadata = {"resourceVersion": obj["metadata"]["resourceVersion"]}
    if (entries := moved_entries(obj)) is not None:
        metadata["managedFields"] = entries
    with suppress(NotFound):
        await client.patch(gvk, key, {"metadata": metadata})


async def _trim_stored_versions(client: Client, began: Json, version: str) -> bool:
    """Leave only `version` in `storedVersions`. Return false if the CRD is no longer `began`."""
    name = began["metadata"]["name"]
    now = await client.get(_CRD, name)
    # Someone may have changed the storage version and changed it back. Only the generation
    # shows that.
    if now is None or any(
        now["metadata"][field] != began["metadata"][field] for field in ("uid", "generation")
    ):
        return False
    if now["status"]["storedVersions"] != [version]:
        guard = {"resourceVersion": now["metadata"]["resourceVersion"]}
        patch = {"metadata": guard, "status": {"storedVersions": [version]}}
        await client.patch(_CRD, name, patch, subresource="status")
    return True


async def _retry_conflicts(step: Callable[[], Awaitable[T]]) -> T:
    for _ in range(_ATTEMPTS - 1):
        with suppress(Conflict):
            return await step()
    return await step()
