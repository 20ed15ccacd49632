"""Creates, updates, patches and applies, each worked out by dry runs and kept in the overlay.

A dry run starts from the object on the server, which lacks the plan's earlier writes. Where those
do not matter, the write is sent as it is, and the answer is exact. Otherwise it is made on the
planned object here, and the server is asked to default, admit and validate the result.

An object's content and its status are two parts, each with writers of its own.
"""

import secrets
import uuid
from typing import Any

import jsonpatch
from jsonpointer import JsonPointerException
from msgspec.structs import replace

from controllerkit._json import Json, field_at, timestamp
from controllerkit.apply.offline import (
    applied,
    completed,
    merge_patched,
    only,
    own_fields,
    strategically_patched,
    updated,
    without,
)
from controllerkit.client.http import Reply
from controllerkit.objects import GVK, json_pointer, without_string_data
from controllerkit.plan.calls import (
    APPLY,
    JSON,
    JSON_PATCH,
    MERGE,
    WRITABLE_METADATA,
    Call,
    Refused,
    decode,
    encode,
    refusal,
    reply,
)
from controllerkit.plan.definitions import is_planned_kind
from controllerkit.plan.deletes import collect, is_held
from controllerkit.plan.overlay import Record
from controllerkit.plan.reads import note_other_version, scale_of
from controllerkit.plan.server import Server, Unchecked

_ATTEMPTS = 8
_VERSION = "/metadata/resourceVersion"
_ONLY_CREATE = "1"
_STALE = "has been modified; please apply your changes to the latest version and try again"


async def write(server: Server, call: Call) -> Reply:
    while (answer := await _Write(server, call).attempt()) is None:
        pass  # Another write to the object has overtaken this one.
    return answer


class _Write:
    def __init__(self, server: Server, call: Call) -> None:
        self._server = server
        self._call = call
        self._body, self._guards = _without_guards(call.body)
        self._address = address = call.address.whole
        if call.method == "POST":
            self._address = address.named((self._body.get("metadata") or {}).get("name") or "")
        self._to_status = call.address.subresource == "status"
        is_plain_apply = call.is_apply and call.address.subresource in (None, "status")
        self._writer = call.manager if is_plain_apply else None
        self._seen = server.overlay.get(self._address)
        self._record = (
            replace(self._seen) if self._seen else Record(self._address, None, None, None)
        )
        self._has_status = False

    async def attempt(self) -> Reply | None:
        call, server, record = self._call, self._server, self._record
        self._has_status = await server.has_status(self._address)
        if record.address.version != self._address.version:
            note_other_version(server, self._address, record)
            raise refusal(400, "BadRequest", self._address, "is planned in another version")
        only_creates = call.method == "POST" or (
            call.is_apply and self._guards.get("resourceVersion") == _ONLY_CREATE
        )
        if self._seen is None and not (
            only_creates or is_planned_kind(server.overlay, self._address)
        ):
            record.live = record.before = record.now = await server.live(self._address)
        old = None if record.now is None else decode(record.now)
        self._check_guards(old)
        new = await self._create() if old is None else await self._change(old)
        if call.is_dry_run or _is_same(old, new):
            return self._reply(old, encode(new) if call.is_dry_run else record.now)
        if self._to_status:
            record.status_writers |= {self._writer}
        else:
            record.writers = (record.writers if old else frozenset()) | {self._writer}
        record.address = self._address.named(new["metadata"]["name"])
        is_gone = "deletionTimestamp" in new["metadata"] and not is_held(new)
        if not server.keep(self._seen, record, None if is_gone else new):
            return None
        if is_gone:
            await collect(server, record)
        return self._reply(old, record.now or encode(new))

    def _reply(self, old: Json | None, data: bytes | None) -> Reply:
        assert data is not None
        if self._call.address.subresource == "scale":
            data = encode(scale_of(decode(data)))
        return reply(201 if old is None else 200, data)

    def _check_guards(self, old: Json | None) -> None:
        call, address = self._call, self._address
        if old is None:
            if call.address.subresource or not (call.method == "POST" or call.is_apply):
                raise refusal(404, "NotFound", address, "not found")
            if self._guards.get("uid") and call.is_apply:
                raise refusal(409, "Conflict", address, "has no object with this UID")
        elif call.method == "POST":
            raise refusal(409, "AlreadyExists", address, "already exists")
        elif any(
            value and old["metadata"].get(name) != value for name, value in self._guards.items()
        ):
            if self._seen is None:
                # It may have changed since it was listed, which no frozen watch would tell.
                self._server.overlay.swap(None, self._record, old)
            raise refusal(409, "Conflict", address, _STALE)

    async def _create(self) -> Json:
        form = APPLY if self._call.is_apply else JSON
        try:
            return await self._create_on_server(self._body, form)
        except Unchecked as why:
            self._server.doubt(self._record, why)
        stated = self._body.get("metadata") or {}
        name = self._address.key.name or stated.get("generateName", "") + secrets.token_hex(3)[:5]
        metadata = {"name": name, "uid": str(uuid.uuid4()), "creationTimestamp": timestamp()}
        if namespace := self._address.key.namespace:
            metadata["namespace"] = namespace
        empty = {"apiVersion": self._address.api_version, "metadata": metadata | {"generation": 1}}
        return self._completed(empty, self._offline(empty, None))

    async def _create_on_server(self, body: Json, form: str) -> Json:
        taken = self._record.live is not None
        return await self._server.create(
            self._address, self._query_for(form), body, form, taken=taken
        )

    def _query_for(self, form: str) -> dict[str, str]:
        """Only an apply may have `force`."""
        return without(self._call.query, "dryRun", *(() if form == APPLY else ("force",)))

    async def _change(self, old: Json) -> Json:
        record, call = self._record, self._call
        earlier = record.status_writers if self._to_status else record.writers
        # An apply replaces the earlier applies of its manager, so those do not matter to it.
        is_exact = not earlier or (self._writer is not None and earlier == {self._writer})
        is_exact &= self._exists_on_server or (call.is_apply and not self._to_status)
        is_exact &= call.address.subresource != "scale"
        answer = None
        try:
            if is_exact:
                return self._completed(old, await self._exactly(old))
            answer = await self._for_guidance(old)
            new = self._offline(old, answer)
            return self._completed(old, await self._validated(new))
        except Unchecked as why:
            self._server.doubt(self._record, why)
            return self._completed(old, self._offline(old, answer))

    @property
    def _exists_on_server(self) -> bool:
        return self._record.live is not None and not self._record.deleted

    async def _exactly(self, old: Json) -> Json:
        record = self._record
        is_as_on_the_server = record.before is record.live
        answer = await self._send(old, self._body)
        if is_as_on_the_server:  # What others have written meanwhile is no planned change.
            record.before = record.live
        return answer

    async def _send(self, old: Json, body: Any) -> Json:
        """The server's answer to this write with `body`, for the state that `live` then has."""
        record, call = self._record, self._call
        if not self._exists_on_server:
            return _with_uid_of(old, await self._create_on_server(body, APPLY))
        for attempt in range(1, _ATTEMPTS + 1):
            assert record.live is not None
            version = decode(record.live)["metadata"]["resourceVersion"]
            if call.method == "PUT":
                body = body | {"metadata": body.get("metadata", {}) | {"resourceVersion": version}}
            try:
                answer = await self._server.dry_run(
                    call.method,
                    call.address,
                    self._query_for(call.content_type),
                    body,
                    call.content_type,
                )
            except Refused as refused:
                if not (refused.status == 409 and call.method == "PUT" and attempt < _ATTEMPTS):
                    raise
            else:
                if self._to_status or answer["metadata"].get("resourceVersion") == version:
                    return answer
            if (live := await self._server.live(self._address)) is None:
                raise refusal(404, "NotFound", self._address, "not found")
            record.live = live
        raise refusal(409, "Conflict", self._address, _STALE)

    async def _for_guidance(self, old: Json) -> Json | None:
        """What the server makes of a write that only it can merge, if it takes that by itself."""
        call = self._call
        is_plain = call.method == "PUT" or call.content_type in (MERGE, JSON_PATCH)
        if is_plain and call.address.subresource != "scale":
            return None
        if not self._exists_on_server and (call.address.subresource or not call.is_apply):
            return None
        try:
            return await self._send(old, self._body)
        except Refused as refused:
            if refused.status != 422 or not call.is_apply:
                raise
            return None  # With the earlier writes it may be valid.

    def _offline(self, old: Json, answer: Json | None) -> Json:
        """What the write makes of `old`. `answer` is what the server makes of its own object."""
        call, address, body = self._call, self._address, self._body
        kind = old.get("kind") or field_at(body, ["kind"])
        gvk = GVK(address.collection.group, address.version, kind)
        if isinstance(body, dict):
            body = without_string_data(body, gvk)
        if call.address.subresource == "scale":
            body = {"spec": {"replicas": self._replicas(old, answer)}}
            return updated(old, merge_patched(old, body), call.manager)
        if call.is_apply and not call.address.subresource:
            return applied(old, body, call.manager, answer and own_fields(answer, call.manager))
        if call.method != "PATCH":
            new = body | {"metadata": body.get("metadata") or {}}
        elif call.content_type == JSON_PATCH:
            new = self._json_patched(old, body)
        elif call.content_type == MERGE:
            new = merge_patched(old, body)
        else:
            new = strategically_patched(old, body, answer)
        new = without_string_data({"kind": old.get("kind")} | new, gvk)
        return new if self._to_status else updated(old, new, call.manager)

    def _replicas(self, old: Json, answer: Json | None) -> int:
        if "replicas" not in old.get("spec", {}):
            self._server.doubt(
                self._record, Unchecked("its scale is not in spec.replicas", "unknown")
            )
        scale = scale_of(old)
        if answer is None and self._call.content_type == JSON_PATCH:
            answer = self._json_patched(scale, self._body)
        return int((answer or merge_patched(scale, self._body))["spec"].get("replicas", 0))

    def _json_patched(self, obj: Json, steps: Any) -> Json:
        try:
            return {"metadata": {}} | jsonpatch.JsonPatch(steps).apply(obj)  # type: ignore[no-any-return]
        except (jsonpatch.JsonPatchException, JsonPointerException, TypeError):
            raise refusal(422, "Invalid", self._address, "does not fit the patch") from None

    async def _validated(self, new: Json) -> Json:
        """`new` with the server's defaults, and with what admission makes of it."""
        records = {k: v for k, v in new["metadata"].items() if k == "managedFields"}
        if self._exists_on_server:
            answer = await self._send_whole(new)
        elif self._call.address.subresource or new["kind"] in ("Job", "Service"):
            return new  # No creation could have these, with their UID's labels or their address.
        else:
            metadata = {k: v for k, v in new["metadata"].items() if k in WRITABLE_METADATA}
            made = await self._create_on_server(new | {"metadata": metadata}, JSON)
            answer = _with_uid_of(new, made)
        return answer | {"metadata": answer["metadata"] | records}

    async def _send_whole(self, new: Json) -> Json:
        """This takes the verb of the write itself, so it needs no other permission."""
        call, address = self._call, self._call.address
        if address.subresource == "scale":
            return new
        if call.method == "PUT":
            return await self._send(
                new, new | {"metadata": without(new["metadata"], "managedFields")}
            )
        assert self._record.live is not None
        live = decode(self._record.live)
        names = ["status"] if self._to_status else [n for n in live | new if n != "metadata"]
        values: dict[tuple[str, ...], Any] = {(name,): new.get(name) for name in names}
        if not self._to_status:
            values |= {("metadata", name): new["metadata"].get(name) for name in WRITABLE_METADATA}
        steps = [{"op": "add", "path": json_pointer(at), "value": v} for at, v in values.items()]
        return await self._server.dry_run(
            "PATCH", address, self._query_for(JSON_PATCH), steps, JSON_PATCH
        )

    def _completed(self, old: Json, new: Json) -> Json:
        """The server may have counted a generation that we cannot see, as for an annotation."""
        done = completed(old, new, has_status=self._has_status, to_status=self._to_status)
        if not self._to_status and "generation" in (metadata := done["metadata"]):
            counted = new["metadata"].get("generation", 0)
            metadata["generation"] = max(metadata["generation"], counted)
        return done


def _without_guards(body: Any) -> tuple[Any, Json]:
    """The body without its version and UID, which are checked against the planned object."""
    if isinstance(body, list):
        version = next((step.get("value") for step in body if step.get("path") == _VERSION), None)
        return [step for step in body if step.get("path") != _VERSION], {"resourceVersion": version}
    if not (metadata := body.get("metadata")):
        return body, {}
    names = ("resourceVersion", "uid")
    return body | {"metadata": without(metadata, *names)}, only(metadata, *names)


def _with_uid_of(old: Json, made: Json) -> Json:
    """Each dry run of a creation draws a new UID, which a Job also has in its labels."""
    uids = (each["metadata"]["uid"].encode() for each in (made, old))
    same: Json = decode(encode(made).replace(*uids))
    return same


def _is_same(old: Json | None, new: Json) -> bool:
    def timeless(obj: Json) -> Json:
        records = obj["metadata"].get("managedFields", ())
        owners = sorted(encode(without(each, "time"), order="sorted") for each in records)
        return obj | {"metadata": obj["metadata"] | {"managedFields": owners}}

    return old is not None and timeless(old) == timeless(new)
