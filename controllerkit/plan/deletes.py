"""Deletes, and what the garbage collector would do after them."""

from typing import Any

import msgspec
from msgspec.structs import replace

from controllerkit._json import Json, timestamp
from controllerkit._text import printable
from controllerkit.client.http import Reply
from controllerkit.plan.calls import (
    Address,
    Call,
    decode,
    encode,
    key_of,
    refusal,
    reply,
)
from controllerkit.plan.definitions import is_planned_kind
from controllerkit.plan.overlay import Record
from controllerkit.plan.reads import Selection
from controllerkit.plan.server import Server, Unchecked, message_of

_METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
# Kubernetes removes these by itself.
_PASSING = ("orphan", "foregroundDeletion", "kubernetes.io/", "batch.kubernetes.io/")
WITH_ITS_OWNER = "Owner"


def is_held(obj: Json) -> bool:
    """Whether a finalizer keeps a terminating object."""
    return any(not name.startswith(_PASSING) for name in obj["metadata"].get("finalizers") or ())


async def delete(server: Server, call: Call) -> Reply:
    """Delete or evict one object."""
    options = call.body if call.method == "DELETE" else call.body.get("deleteOptions") or {}
    while (answer := await _attempt(server, call, call.address.whole, options)) is None:
        pass
    if call.method == "POST":
        return reply(201, encode({"kind": "Status", "apiVersion": "v1", "status": "Success"}))
    return reply(200, answer)


async def delete_all(server: Server, call: Call) -> Reply:
    page = await Selection(server, call).page(whole=True)
    for item in page.items or ():
        namespace, name = key_of(item)
        while await _attempt(server, call, call.address.named(name, namespace), call.body) is None:
            pass
    return reply(200, encode(page))


async def _attempt(server: Server, call: Call, address: Address, options: Json) -> bytes | None:
    """Return the object's last state, or `None` if another write has overtaken this one."""
    seen, record = await _record_of(server, address)
    if (data := record.now) is None:
        raise refusal(404, "NotFound", address, "not found")
    old = decode(data)
    if any(
        v and old["metadata"].get(k) != v for k, v in (options.get("preconditions") or {}).items()
    ):
        if seen is None:
            server.overlay.swap(None, record, old)
        raise refusal(409, "Conflict", address, "does not meet the preconditions")
    policy = options.get("propagationPolicy") or call.query.get("propagationPolicy") or "Background"
    if record.live is not None and not record.deleted:
        try:
            if call.method == "POST":
                body = {
                    "apiVersion": "policy/v1",
                    "kind": "Eviction",
                    "metadata": address.key._asdict(),
                }
                body["deleteOptions"] = {"dryRun": ["All"]}
                await server.dry_run("POST", call.address, {}, body)
            else:
                await server.dry_run("DELETE", address, {}, {"propagationPolicy": policy})
        except Unchecked as why:
            server.doubt(record, why)
    if call.is_dry_run or options.get("dryRun") or "deletionTimestamp" in old["metadata"]:
        return data
    return data if await _remove(server, seen, record, policy) else None


async def _record_of(server: Server, address: Address) -> tuple[Record | None, Record]:
    """The object's record in the overlay, if any, and a copy to change."""
    if (seen := server.overlay.get(address)) is not None:
        return seen, replace(seen)
    live = None if is_planned_kind(server.overlay, address) else await server.live(address)
    return None, Record(address, live, live, live)


async def _remove(server: Server, seen: Record | None, record: Record, how: str) -> bool:
    assert record.now is not None
    old, new = decode(record.now), None
    record.propagation = how
    record.writers |= {None}
    if is_held(old):
        new = old | {"metadata": old["metadata"] | {"deletionTimestamp": timestamp()}}
        if "generation" in old["metadata"]:
            new["metadata"]["generation"] += 1
    if not server.keep(seen, record, new):
        return False
    if new is None:
        await collect(server, record)
    return True


async def collect(server: Server, gone: Record) -> None:
    """Delete the dependents of an object that has gone, among the kinds that are watched."""
    assert gone.last is not None
    overlay, uid = server.overlay, decode(gone.last)["metadata"]["uid"]
    if gone.propagation == "Orphan":
        return
    overlay.gone.add(uid)
    found = set(overlay.dependents.get(uid, ()))
    for scope in list(overlay.watched) if gone.live is not None else ():
        found.update((await _dependents_in(server, scope)).get(uid, ()))
    for address in sorted(found, key=str):
        while True:
            seen, record = await _record_of(server, address)
            metadata = {} if record.now is None else decode(record.now)["metadata"]
            owners = {each["uid"] for each in metadata.get("ownerReferences", ())}
            if not owners or owners - overlay.gone or "deletionTimestamp" in metadata:
                break
            if await _remove(server, seen, record, WITH_ITS_OWNER):
                break


class _Owned(msgspec.Struct, rename="camel"):
    name: str
    namespace: str = ""
    owner_references: list[dict[str, Any]] = []


class _Item(msgspec.Struct):
    metadata: _Owned


class _Page(msgspec.Struct):
    metadata: Json
    items: list[_Item] | None = None


async def _dependents_in(server: Server, scope: Address) -> dict[str, list[Address]]:
    """The server's objects in one watched scope, by the UIDs of their owners. It is read once."""
    if (known := server.known.dependents.get(scope)) is not None:
        return known
    found: dict[str, list[Address]] = {}
    query = {"limit": "2000"}
    while (answer := await server.get(scope.path, query, _METADATA_LIST)).status == 200:
        page = decode(answer.body, type=_Page)
        for metadata in (item.metadata for item in page.items or ()):
            for owner in metadata.owner_references:
                found.setdefault(owner["uid"], []).append(
                    scope.named(metadata.name, metadata.namespace)
                )
        if not (token := page.metadata.get("continue")):
            break
        query["continue"] = token
    if answer.status not in (200, 404):
        cause = printable(message_of(answer.body))
        server.journal.add(
            "unknown", f"which {scope.collection} would go with their owners: {cause}"
        )
    return server.known.dependents.setdefault(scope, found)
