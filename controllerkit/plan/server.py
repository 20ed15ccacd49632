"""The requests that a plan really sends: reads, and dry runs."""

import re
import secrets
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

import msgspec

from controllerkit._json import Json
from controllerkit._masking import current_secrets, mask
from controllerkit._text import printable
from controllerkit.client import encode_body
from controllerkit.client.http import Connection, Planned, Reply
from controllerkit.kinds import lookup
from controllerkit.plan.calls import APPLY, JSON, Address, Refused, decode, encode
from controllerkit.plan.definitions import is_planned_kind, planned_resources
from controllerkit.plan.journal import Cause, Journal, current_actor
from controllerkit.plan.overlay import NAMESPACES, Overlay, Record, content_of

_LACKS = re.compile(
    r'cannot (\w+) resource "(.*?)" in API group "(.*?)"(?: in the namespace "(.*?)")?'
)
_NO_DRY_RUN = re.compile(r"admission webhook .*dry[-_ ]?run", re.I | re.S)
_MISSING = re.compile(r'"([^"]+)" not found|with name (\S+) was found')
_ONLY_IN_THE_TRIAL = re.compile(r"already allocated|metadata\.name")
_UNKNOWN_FIELD = re.compile(r'unknown field \\"(.*?)\\"')
# We add these to a status ourselves, and do without them if the schema has no place for them.
_OURS = re.compile(r"status\.(?:conditions|observedGeneration)")
_MOST_STATES = 16
_API_SERVICES = "/apis/apiregistration.k8s.io/v1/apiservices"
_OF_CRDS = "Kubernetes CRD Swagger"


class Unchecked(Exception):
    """The server cannot say what a write would do. With a `cause`, that is a gap in the plan."""

    def __init__(self, reason: str, cause: Cause | None = None) -> None:
        self.reason, self.cause = reason, cause


class Known:
    """What has been learnt of a cluster: of its APIs by their paths, and of who owns what."""

    def __init__(self) -> None:
        self.resources: dict[str, set[str]] = {}
        self.honours_dry_runs: dict[str, bool] = {}
        self.dependents: dict[Address, dict[str, list[Address]]] = {}


class Server:
    """The real server behind `overlay`, as one client reaches it."""

    def __init__(
        self, connection: Connection, overlay: Overlay, known: Known, journal: Journal
    ) -> None:
        self.overlay = overlay
        self.journal = journal
        self._connection = connection
        self.known = known

    def keep(self, seen: Record | None, record: Record, obj: Json | None) -> bool:
        """Store the result of a write with who made it, unless another has overtaken it."""
        old = None if record.now is None else decode(record.now)
        actors = frozenset(filter(None, [current_actor()]))
        if of_content := content_of(old) != content_of(obj):
            if record.writes and record.now is not None:
                record.on_the_way = (*record.on_the_way[:_MOST_STATES], record.now)
            record.writes += 1
            record.actors |= actors
            record.after_rollout |= self.overlay.after_rollout
        if old and obj and old.get("status") != obj.get("status"):
            if self.overlay.foresees:
                record.unforeseen = record.unforeseen or record.now
            else:
                record.status_actors |= actors
        if (known := current_secrets()) is not None:
            record.secrets |= {known}
        self.journal.note_write(of_content=of_content)
        return self.overlay.swap(seen, record, obj)

    def doubt(self, record: Record, why: Unchecked) -> None:
        if why.cause is not None:
            self.journal.add(why.cause, why.reason)
        if not record.is_unknown:
            record.unchecked, record.is_unknown = mask(why.reason), why.cause is not None

    async def get(self, path: str, query: Mapping[str, str] = {}, accept: str = JSON) -> Reply:
        target = f"{path}?{urlencode(query)}" if query else path
        return await self._connection.send(
            Planned("GET", target, (("Accept", accept),), repeatable=True)
        )

    async def live(self, address: Address) -> bytes | None:
        reply = await self.get(address.path)
        if reply.status == 200:
            return reply.body
        if reply.status == 404:
            return None
        raise Refused(reply.status, reply.body)

    async def has_status(self, address: Address) -> bool:
        """Whether the status of this resource is written apart from the rest."""
        name = f"{address.collection.plural}/status"
        if is_planned_kind(self.overlay, address):
            return any(
                each["name"] == name for each in planned_resources(self.overlay, address.root)
            )
        if address.root not in self.known.resources:
            if (reply := await self.get(address.root)).status != 200:
                raise Refused(reply.status, reply.body)
            self.known.resources[address.root] = {
                each["name"] for each in decode(reply.body)["resources"]
            }
        return name in self.known.resources[address.root]

    async def dry_run(
        self, method: str, address: Address, query: Mapping[str, str], body: Any, form: str = JSON
    ) -> Json:
        """Return the server's answer to a write that stores nothing."""
        if is_planned_kind(self.overlay, address):
            raise Unchecked("its CRD is only planned")
        if not await self._honours_dry_runs(address):
            cause = f"{address.api_version} is an aggregated API, which may ignore a dry run"
            raise Unchecked(cause, "unknown")
        if method == "DELETE":
            body = body | {"dryRun": ["All"]}  # With a body, the server ignores the query.
        data = encode_body(body, for_yaml=form == APPLY)
        target = f"{address.path}?{urlencode({**query, 'dryRun': 'All'})}"
        headers = (("Accept", JSON), ("Content-Type", form))
        reply = await self._connection.send(Planned(method, target, headers, data, repeatable=True))
        if reply.status >= 300:
            raise self._refusal(reply, address)
        for field in _UNKNOWN_FIELD.findall(reply.headers.get("warning", "")):
            if not _OURS.match(field):
                self.journal.add("dropped", f"the schema of {address.collection} drops {field}")
        answer: Json = decode(reply.body)
        return answer

    async def create(
        self, address: Address, query: Mapping[str, str], body: Json, form: str, *, taken: bool
    ) -> Json:
        """Return the object as the server would create it, by an apply or else by a POST.

        If its name is still `taken`, it is tried under a spare one. If its namespace is only
        planned, it is tried in the client's own.
        """
        namespace, name = address.key
        elsewhere = self.overlay.is_only_planned(NAMESPACES, namespace)
        if not (elsewhere or taken):
            return await self._create_as(address, query, body, form)
        trial = address.named(name, self._connection.config.namespace if elsewhere else namespace)
        spare = name and f"{name[:-6] or 'x'}{secrets.token_hex(3)}"
        try:
            if taken or (name and await self.live(trial)):
                trial = trial.named(spare)
            made = await self._create_as(trial, query, body, form)
        except Refused as refused:
            # The quotas and policies there are others, and the old object still holds its share.
            if refused.status in (403, 404) or _ONLY_IN_THE_TRIAL.search(message_of(refused.body)):
                what = "its namespace is only planned" if elsewhere else "the old one is in the way"
                raise Unchecked(what) from None
            raise Refused(refused.status, _renamed(refused.body, spare, name)) from None
        obj: Json = decode(_renamed(encode(made), spare, name))
        obj["metadata"] |= {"namespace": namespace} if namespace else {}
        return obj

    async def _create_as(
        self, address: Address, query: Mapping[str, str], body: Json, form: str
    ) -> Json:
        names = {part: text for part, text in address.key._asdict().items() if text}
        metadata = (body.get("metadata") or {}) | names
        if form != APPLY:
            return await self.dry_run(
                "POST", address.named(""), query, body | {"metadata": metadata}
            )
        # No object has the version 1, so this apply can only create.
        body = body | {"metadata": metadata | {"resourceVersion": "1"}}
        return await self.dry_run("PATCH", address, query, body, APPLY)

    def _refusal(self, reply: Reply, address: Address) -> Exception:
        message = message_of(reply.body)
        if reply.status == 403 and (needed := needed_permission(message)):
            return Unchecked(f"{needed}, since a dry run needs the right to write", "forbidden")
        if _NO_DRY_RUN.search(message):
            return Unchecked(printable(message), "unknown")
        if reply.status in (403, 404) and (found := _MISSING.search(message)):
            name = found[1] or found[2]
            if any(each.live is None and each.address.key.name == name for each in self.overlay):
                return Unchecked(f'it needs "{name}", which is only planned')
        if "already allocated" in message and any(
            each.live and each.writes and each.address.key != address.key
            for each in self.overlay.among(address.collection)
        ):
            return Unchecked("another object that the plan changes may be in the way")
        return Refused(reply.status, reply.body)

    async def _honours_dry_runs(self, address: Address) -> bool:
        """Only kube-apiserver itself is known to. An aggregated server might really write."""
        known, name = self.known.honours_dry_runs, f"{address.version}.{address.collection.group}"
        if address.root in known:
            return known[address.root]
        if "." not in address.collection.group or lookup(f"{address.collection.plural}.{name}"):
            return known.setdefault(address.root, True)
        if (reply := await self.get(f"{_API_SERVICES}/{name}")).status == 200:
            return known.setdefault(address.root, not decode(reply.body)["spec"].get("service"))
        # Few roles may read APIServices, and every user may read this.
        reply = await self.get(f"/openapi/v3{address.root}")
        return known.setdefault(
            address.root, reply.status == 200 and _title(reply.body) == _OF_CRDS
        )


def needed_permission(message: str) -> str | None:
    """The permission that a refusal names, if it is one of authorization."""
    if (found := _LACKS.search(message)) is None:
        return None
    verb, resource, group, namespace = found.groups()
    plural, slash, subresource = resource.partition("/")
    what = f"{plural}.{group}{slash}{subresource}" if group else resource
    where = f'in the namespace "{namespace}"' if namespace else "in the whole cluster"
    return printable(f"this user needs permission to {verb} {what} {where}")


def message_of(body: bytes) -> str:
    try:
        return str(decode(body)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return body[:300].decode(errors="replace")


def _renamed(data: bytes, spare: str, name: str) -> bytes:
    return data.replace(spare.encode(), name.encode()) if spare else data


def _title(document: bytes) -> Any:
    return decode(decode(document, type=dict[str, msgspec.Raw]).get("info", b"{}")).get("title")
