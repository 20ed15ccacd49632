"""A request as the plan understands it, and the replies that the plan makes up."""

from functools import cached_property
from typing import Any, NamedTuple, Protocol
from urllib.parse import parse_qsl, quote, unquote

import msgspec

from controllerkit.client import ApiResource
from controllerkit.client.http import RESOURCE_PATH, Reply, Request, Stream
from controllerkit.objects import Key, first_document

JSON = "application/json"
APPLY = "application/apply-patch+yaml"
MERGE = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
WRITABLE_METADATA = ("labels", "annotations", "finalizers", "ownerReferences")

decode = msgspec.json.decode
encode = msgspec.json.encode


class Collection(NamedTuple):
    """The objects of one resource, whatever their version."""

    group: str
    plural: str

    @classmethod
    def of(cls, resource: ApiResource) -> "Collection":
        return cls(resource.gvk.group, resource.plural)

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


class Address(NamedTuple):
    """What a path names. `key.name` is empty for a collection."""

    collection: Collection
    version: str
    key: Key
    subresource: str | None = None

    @classmethod
    def of(cls, path: str) -> "Address | None":
        if (found := RESOURCE_PATH.fullmatch(path)) is None:
            return None
        key = Key(unquote(found["namespace"] or ""), unquote(found["name"] or ""))
        collection = Collection(found["group"] or "", found["plural"])
        return cls(collection, found["version"], key, found["subresource"])

    @property
    def api_version(self) -> str:
        return f"{self.collection.group}/{self.version}".lstrip("/")

    @property
    def root(self) -> str:
        """The path of its group and version."""
        return f"/{'apis' if self.collection.group else 'api'}/{self.api_version}"

    @property
    def path(self) -> str:
        namespace, name = (quote(part, safe="") for part in self.key)
        where = namespace and f"namespaces/{namespace}"
        parts = (self.root, where, self.collection.plural, name, self.subresource)
        return "/".join(filter(None, parts))

    @property
    def whole(self) -> "Address":
        return self._replace(subresource=None)

    def named(self, name: str, namespace: str | None = None) -> "Address":
        return self._replace(key=Key(self.key.namespace if namespace is None else namespace, name))


class Call:
    """A request for a resource."""

    def __init__(self, request: Request, address: Address) -> None:
        self.request = request
        self.address = address
        self.method = request.method
        self.query = dict(parse_qsl(request.target.partition("?")[2]))
        headers = {name.lower(): value for name, value in request.headers}
        self.content_type = headers.get("content-type", JSON).partition(";")[0]
        self.accept = headers.get("accept", JSON)

    @cached_property
    def body(self) -> Any:
        data = self.request.body or b"{}"
        try:
            return decode(data)
        except msgspec.DecodeError:
            return first_document(data.decode(errors="replace"))  # An apply may be YAML.

    @property
    def manager(self) -> str:
        return self.query.get("fieldManager", "controllerkit")

    @property
    def is_apply(self) -> bool:
        return self.content_type == APPLY

    @property
    def is_dry_run(self) -> bool:
        """Whether the code itself asks for one, so that later reads must not see it."""
        if self.method == "DELETE" and self.request.body:
            return bool(self.body.get("dryRun"))
        return bool(self.query.get("dryRun"))

    @property
    def metadata_only(self) -> bool:
        return "as=PartialObjectMetadata" in self.accept


class _Names(msgspec.Struct):
    namespace: str = ""
    name: str = ""


class _Named(msgspec.Struct):
    metadata: _Names


def key_of(data: bytes | msgspec.Raw) -> Key:
    names = decode(data, type=_Named).metadata
    return Key(names.namespace, names.name)


class Refused(Exception):
    """Ends a request with a reply that is no success: the server's, or one like it."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status, self.body = status, body


def refusal(status: int, reason: str, address: Address, cause: str) -> Refused:
    details = {"name": address.key.name, "kind": address.collection.plural}
    message = f'{address.collection} "{address.key.name}" {cause}'
    body = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": status}
    return Refused(
        status, encode(body | {"reason": reason, "message": message, "details": details})
    )


class Pieces(Protocol):
    async def read(self) -> bytes: ...

    def close(self) -> None: ...


class _Response:
    """It also stands in for aiohttp's, as far as the generated APIs and their `Watch` use that."""

    reason = ""

    def __init__(self, status: int, data: bytes, pieces: Pieces | None) -> None:
        self.status = status
        self.headers = {"content-type": JSON, "Content-Type": JSON}
        self.native = self.content = self
        self._data = data
        self._pieces = pieces

    async def read(self) -> bytes:
        data, self._data = self._data, b""
        return data or (await self._pieces.read() if self._pieces else b"")

    async def readline(self) -> bytes:
        line, end, self._data = (await self.read()).partition(b"\n")
        return line + end

    async def json(self) -> Any:
        return decode(await self.read())

    def gather(self) -> None:
        pass

    def close(self) -> None:
        if self._pieces is not None:
            self._pieces.close()

    release = close


def reply(status: int, body: bytes, pieces: Pieces | None = None) -> Reply:
    """A reply that serves a request of any form. `pieces` follow its `body`."""
    response = _Response(status, body, pieces)
    return Reply(status, response.headers, body, Stream(response), response)
