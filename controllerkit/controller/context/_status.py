"""Writing what a block changed in an object's status, and leaving what others wrote."""

from collections.abc import Callable
from typing import Any

import msgspec

from controllerkit._text import describe
from controllerkit.controller.context._guarded import Stored, patch_guarded
from controllerkit.controller.context._view import RunView
from controllerkit.errors import DecodeError, PermanentError
from controllerkit.objects import (
    Key,
    Kind,
    Resource,
    decoder,
    kind_of,
    merge_patch,
    status_class,
    to_dict,
)


class StatusEdit:
    """One `async with ctx.status(obj)` block."""

    __slots__ = ("_kind", "_obj", "_read", "_read_status", "_status", "_view")

    def __init__(self, view: RunView, obj: Any) -> None:
        self._view, self._obj = view, obj

    async def __aenter__(self) -> Any:
        self._kind = kind_of(self._obj)
        read, self._read_status = _split(self._obj)
        written = self._view.statuses
        if written and (last := written.get(read["metadata"].get("uid"))) is not None:
            read["status"] = last  # A later block goes on from where an earlier one ended.
        self._read = read
        try:
            self._status = self._read_status(read.get("status") or {})
        except DecodeError as error:
            raise PermanentError(f"every field of a status needs a default: {error}") from None
        return self._status

    async def __aexit__(self, _: object, raised: BaseException | None, __: object) -> None:
        view, read, status = self._view, self._read, self._status
        if raised is None:
            await _write(view, self._kind, read, status)
        elif isinstance(raised, Exception):
            if status == self._read_status(read.get("status") or {}):
                return  # A failed block that reports nothing has not seen this generation.
            try:
                await _write(view, self._kind, read, status)
            except Exception as error:
                log = view.shared.schedule.log
                log.warning("cannot write status", key=str(Key.of(read)), error=describe(error))


def _split(obj: Any) -> tuple[Stored, Callable[[Stored], Any]]:
    """The object's metadata and status as JSON, and a function that makes a status of its type."""
    if not isinstance(obj, dict) and not hasattr(obj, "status"):
        raise PermanentError(f"{type(obj).__name__} has no `status` field")
    if isinstance(obj, Resource) and (cls := status_class(type(obj))) is not None:
        # Most runs change nothing, and should not pay for converting the rest of the object.
        meta, status = obj.metadata, obj.status  # type: ignore[attr-defined]
        metadata = {
            "namespace": meta.namespace,
            "name": meta.name,
            "uid": meta.uid,
            "resourceVersion": meta.resource_version,
            "generation": meta.generation,
        }
        read = {"metadata": metadata, "status": status and to_dict(status)}
        return read, lambda fields: decoder(cls)(msgspec.json.encode(fields))
    whole = to_dict(obj)

    def read_status(fields: Stored) -> Any:
        copy = decoder(kind_of(obj))(msgspec.json.encode({**whole, "status": fields}))
        return copy["status"] if isinstance(copy, dict) else copy.status

    return whole, read_status


async def _write(view: RunView, kind: Kind, read: Stored, status: Any) -> None:
    if (generation := read["metadata"].get("generation")) is not None:
        if not isinstance(status, dict):
            if hasattr(status, "observed_generation"):
                status.observed_generation = generation
        elif "observedGeneration" in status:
            status["observedGeneration"] = generation
    before, after = read.get("status") or {}, to_dict(status)
    if after == before:
        return

    def compute(stored: Stored) -> Stored | None:
        patch = merge_patch(stored.get("status") or {}, before, after)
        return {"status": patch} if patch else None

    client = view.shared.client
    resource = await client.resolve(kind)
    subresource = "status" if "status" in resource.subresources else None
    await patch_guarded(client, resource, _latest(view, kind, read), compute, subresource)
    if uid := read["metadata"].get("uid"):
        view.statuses = {**(view.statuses or {}), uid: after}


def _latest(view: RunView, kind: Kind, read: Stored) -> Stored:
    """The cache knows of the run's earlier writes, and of fields that the class does not have."""
    cache = view.shared.caches.get(kind)
    if cache is None or not cache.whole:
        return {"metadata": {**read["metadata"], "resourceVersion": None}} if cache else read
    entry = cache.get(Key.of(read))
    if entry is None or entry.uid != read["metadata"].get("uid"):
        return read
    latest: Stored = msgspec.json.decode(entry.data)
    return latest
