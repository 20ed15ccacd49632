"""Finds where kinds are served. Answers are cached, and a miss asks the server again.

A GVK costs one small request for its group version, so a broken group affects no other. Only
kubectl-style names need the whole catalogue. Callers that miss together share their requests.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Hashable, Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from controllerkit._bounded import BoundedDict
from controllerkit._log import log
from controllerkit._text import printable, suggestion
from controllerkit.client.api_resource import ApiResource, group_path
from controllerkit.client.http import Connection, Request
from controllerkit.client.refusals import refusal
from controllerkit.client.singleflight import SingleFlight
from controllerkit.errors import ApiError, DecodeError, Error, KindNotServed, NotFound
from controllerkit.objects import GVK

_T = TypeVar("_T")
_AGGREGATED = (
    "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json"
)


class _Named(msgspec.Struct):
    name: str = ""
    kind: str = ""
    subresource: str = ""


class _Resource(msgspec.Struct, rename="camel"):
    """A resource in plain discovery (the first six fields) or aggregated discovery (the rest)."""

    name: str = ""
    kind: str = ""
    singular_name: str = ""
    namespaced: bool = False
    verbs: list[str] | None = None
    short_names: list[str] | None = None
    resource: str = ""
    response_kind: _Named | None = None
    singular_resource: str = ""
    scope: str = ""
    subresources: list[_Named] | None = None


class _Version(msgspec.Struct):
    version: str = ""
    resources: list[_Resource] | None = None
    freshness: str = ""


class _Group(msgspec.Struct, rename="camel"):
    name: str = ""
    metadata: _Named | None = None
    versions: list[_Version] | None = None
    preferred_version: _Version | None = None


class _Root(msgspec.Struct):
    items: list[_Group] | None = None
    groups: list[_Group] | None = None
    versions: list[str] | None = None


class _Entry(NamedTuple):
    resource: ApiResource
    names: tuple[str, ...]
    short_names: tuple[str, ...]


class _Served(NamedTuple):
    """The resources of one group version."""

    by_kind: dict[str, ApiResource]
    by_plural: dict[str, ApiResource]


class _Catalogue(msgspec.Struct):
    """All kinds, in the server's order of preference, and the group versions that are broken."""

    entries: list[_Entry] = []
    stale: list[tuple[str, str]] = []
    hints: dict[GVK | str, str] = msgspec.field(default_factory=lambda: BoundedDict(1000))

    def find(self, text: str) -> ApiResource | None:
        name, _, qualifier = text.lower().partition(".")
        for short in (False, True):
            for entry in self.entries:
                gvk = entry.resource.gvk
                if name in (entry.short_names if short else entry.names) and (
                    qualifier in ("", gvk.group, f"{gvk.version}.{gvk.group}")
                    or gvk.group.startswith(f"{qualifier}.")
                ):
                    return entry.resource
        return None

    def hint(self, wanted: GVK | str) -> str:
        if wanted not in self.hints:
            self.hints[wanted] = self._nearest(wanted)
        return self.hints[wanted]

    def _nearest(self, wanted: GVK | str) -> str:
        if isinstance(wanted, str):
            if "." in wanted:
                return suggestion(wanted, [str(entry.resource) for entry in self.entries])
            return suggestion(wanted, [name for entry in self.entries for name in entry.names])
        served = [entry.resource.gvk for entry in self.entries if entry.resource.gvk != wanted]
        near = [gvk for gvk in served if gvk.kind.lower() == wanted.kind.lower()] or [
            gvk for gvk in served if gvk.group == wanted.group
        ]
        return suggestion(str(wanted), map(str, near))


class Discovery:
    """The kinds of one server."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._flights = SingleFlight()
        self._versions: dict[tuple[str, str], _Served] = {}
        self._warned: set[tuple[str, str]] = set()
        self._catalogue: _Catalogue | None = None
        self._names: dict[str, ApiResource] = {}

    async def close(self) -> None:
        await self._flights.close()

    def cached(self, wanted: GVK | str) -> ApiResource | None:
        if isinstance(wanted, str):
            found = self._names.get(wanted)
            if found is None and self._catalogue and (found := self._catalogue.find(wanted)):
                self._names[wanted] = found
            return found
        served = self._versions.get(wanted[:2])
        return served.by_kind.get(wanted.kind) if served else None

    def forget(self, resource: ApiResource) -> None:
        """Drop what is known of a resource that has answered 404."""
        self._versions.pop(resource.gvk[:2], None)
        self._names.clear()
        if catalogue := self._catalogue:
            catalogue.entries = [e for e in catalogue.entries if e.resource.gvk != resource.gvk]

    async def fetch(self, wanted: GVK | str) -> ApiResource:
        """Ask the server, and raise `KindNotServed` if it does not have the kind."""
        if isinstance(wanted, str):
            await self._reload("catalogue", self._load_catalogue)
        else:
            await self._reload(wanted[:2], partial(self._load_version, *wanted[:2]))
        if found := self.cached(wanted):
            return found
        if self._catalogue is None:
            with contextlib.suppress(Error):
                await self._flights.join("catalogue", self._load_catalogue)
        catalogue = self._catalogue or _Catalogue()
        message = f'the server does not serve "{wanted}"{catalogue.hint(wanted)}'
        if isinstance(wanted, GVK) and "." in wanted.group and not catalogue.hint(wanted):
            message += "; is its CRD installed?"
        if isinstance(wanted, str) and catalogue.stale:
            broken = ", ".join("/".join(version) for version in catalogue.stale)
            message += f" (these APIs are unavailable: {broken})"
        raise KindNotServed(printable(message))

    async def kinds(self, group: str, verbs: Iterable[str]) -> list[GVK]:
        """The matching kinds that are served now. Those of an unavailable API are left out."""
        if not isinstance(group, str):
            raise TypeError(f'group must be text such as "*.example.com", not {group!r}')
        if isinstance(verbs, str):
            raise TypeError(f"verbs must be a list, such as [{verbs!r}]")
        needed = frozenset(verbs)
        await self._reload("catalogue", self._load_catalogue)
        catalogue = self._catalogue or _Catalogue()
        self._warned &= set(catalogue.stale)
        for stale in catalogue.stale:
            if stale not in self._warned and fnmatchcase(stale[0], group):
                self._warned.add(stale)
                api = printable("/".join(stale))
                log.warning("an API is unavailable, so its kinds are left out", api=api)
        by_version = {entry.resource.gvk: entry.resource for entry in catalogue.entries}
        preferred: dict[tuple[str, str], ApiResource] = {}
        for gvk, resource in by_version.items():
            preferred.setdefault((gvk.group, gvk.kind), resource)
        return [
            resource.gvk
            for resource in preferred.values()
            if fnmatchcase(resource.gvk.group, group) and needed <= resource.verbs
        ]

    async def by_plural(self, group: str, version: str, plural: str) -> ApiResource | None:
        def known() -> ApiResource | None:
            served = self._versions.get((group, version))
            return served.by_plural.get(plural) if served else None

        if known() is None:
            await self._reload((group, version), partial(self._load_version, group, version))
        return known()

    async def _reload(self, key: Hashable, load: Callable[[], Coroutine[Any, Any, None]]) -> None:
        # A request that is already under way may predate the kind, so wait for it and ask again.
        if key in self._flights:
            await self._flights.join(key, load)
        await self._flights.join(key, load)

    async def _get(self, path: str, shape: type[_T], accept: str = "application/json") -> _T:
        request = Request("GET", path, (("Accept", accept),), repeatable=True, queued=False)
        reply = await self._connection.send(request)
        if reply.status != 200:
            raise refusal(f"discover the kinds at {path}", reply)
        try:
            return msgspec.json.decode(reply.body, type=shape)
        except (msgspec.DecodeError, ValueError, RecursionError):
            server = self._connection.config.server
            raise DecodeError(f"{server}{path} does not answer as Kubernetes does") from None

    async def _load_version(self, group: str, version: str) -> None:
        try:
            listed = await self._get(group_path(group, version), _Version)
        except NotFound:
            self._versions.pop((group, version), None)
            return
        except ApiError as error:
            if error.status == 503 and await self._is_stale(group, version):
                raise KindNotServed(
                    f"the API {group}/{version} is unavailable; check its APIService"
                ) from None
            raise
        resources = [entry.resource for entry in _entries(group, version, listed.resources)]
        self._versions[group, version] = _Served(
            {one.gvk.kind: one for one in resources}, {one.plural: one for one in resources}
        )

    async def _is_stale(self, group: str, version: str) -> bool:
        if not group:
            return False
        await self._flights.join("catalogue", self._load_catalogue)
        return self._catalogue is not None and (group, version) in self._catalogue.stale

    async def _load_catalogue(self) -> None:
        catalogue = _Catalogue()
        for path in ("/api", "/apis"):
            root = await self._get(path, _Root, _AGGREGATED)
            for group in root.items or await self._plain_groups(root):
                name = group.metadata.name if group.metadata else group.name
                for version in group.versions or []:
                    if version.freshness == "Stale":
                        catalogue.stale.append((name, version.version))
                    else:
                        catalogue.entries += _entries(name, version.version, version.resources)
        self._catalogue = catalogue
        self._names.clear()

    async def _plain_groups(self, root: _Root) -> list[_Group]:
        """Fill in the resources that a server without aggregated discovery leaves out."""
        groups = root.groups or [_Group(versions=[_Version(name) for name in root.versions or []])]
        at_once = asyncio.Semaphore(8)

        async def fill(group: str, version: _Version) -> None:
            async with at_once:
                try:
                    listed = await self._get(group_path(group, version.version), _Version)
                    version.resources = listed.resources
                except (Error, ValueError):
                    version.freshness = "Stale"

        async with asyncio.TaskGroup() as tasks:
            for group in groups:
                if group.versions and (preferred := group.preferred_version):
                    group.versions.sort(key=lambda one: one.version != preferred.version)
                for version in group.versions or []:
                    tasks.create_task(fill(group.name, version))
        return groups


def _entries(group: str, version: str, resources: list[_Resource] | None) -> list[_Entry]:
    """Where two resources have one kind, the kind means the last of them, as it does to kubectl.

    OpenShift lists `processedtemplates`, which stores nothing, before `templates`.
    """
    nested: dict[str, set[str]] = {}
    for one in resources or []:
        parent, _, subresource = one.name.partition("/")
        if subresource:
            nested.setdefault(parent, set()).add(subresource)
    entries = []
    for one in resources or []:
        plural = one.resource or one.name
        kind = one.response_kind.kind if one.response_kind else one.kind
        if kind and plural and "/" not in plural:
            resource = ApiResource(
                GVK(group, version, kind),
                plural,
                one.namespaced or one.scope == "Namespaced",
                frozenset(one.verbs or ()),
                frozenset(nested.get(plural) or (s.subresource for s in one.subresources or ())),
            )
            singular = one.singular_resource or one.singular_name or kind.lower()
            names = (plural, singular, kind.lower())
            entries.append(_Entry(resource, names, tuple(one.short_names or ())))
    last = {entry.resource.gvk: entry for entry in entries}
    return [
        entry if entry is last[entry.resource.gvk] else entry._replace(names=entry.names[:1])
        for entry in entries
    ]
