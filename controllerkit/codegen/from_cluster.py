"""Reads kinds from a cluster: their names from discovery, their schemas from OpenAPI v3."""

import asyncio
import re
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from controllerkit._text import suggestion
from controllerkit.client import Client
from controllerkit.codegen.kind_source import KindSource, Source, checked, is_built_in
from controllerkit.errors import DecodeError, KindNotServed, NotFound
from controllerkit.objects import GVK

T = TypeVar("T")

# A new CRD reaches the OpenAPI documents a moment after it reaches discovery.
_PUBLISHING_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.5, 2, None)


class _Version(msgspec.Struct):
    version: str


class _Group(msgspec.Struct, rename="camel"):
    name: str
    versions: list[_Version]


class _Groups(msgspec.Struct):
    groups: list[_Group]


class _Resource(msgspec.Struct, rename="camel"):
    name: str
    kind: str
    namespaced: bool
    group: str | None = None
    version: str | None = None
    short_names: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()


class _Resources(msgspec.Struct):
    resources: list[_Resource]


class _Components(msgspec.Struct):
    schemas: dict[str, dict[str, Any]] = {}


class _OpenApi(msgspec.Struct):
    components: _Components = msgspec.field(default_factory=_Components)


async def _get(client: Client, path: str, cls: type[T]) -> T:
    try:
        return msgspec.json.decode(await client.raw.request("GET", path), type=cls)
    except msgspec.DecodeError as error:
        raise DecodeError(f"the cluster's answer to {path} is malformed: {error}") from None


async def _served_versions(client: Client) -> dict[str, list[str]]:
    """Each group's versions, the preferred one first."""
    groups = (await _get(client, "/apis", _Groups)).groups
    return {"": ["v1"]} | {each.name: [v.version for v in each.versions] for each in groups}


def _definitions_by_gvk(schemas: dict[str, dict[str, Any]]) -> dict[GVK, str]:
    found = {}
    for name, schema in schemas.items():
        listed = schema.get("x-kubernetes-group-version-kind", [])
        for each in checked(listed, list[dict[str, Any]], name):
            found[GVK(each.get("group", ""), each.get("version", ""), each.get("kind", ""))] = name
    return found


async def _read_version(
    client: Client, group: str, version: str, *, subresources: bool = False
) -> Source:
    path = f"/apis/{group}/{version}" if group else f"/api/{version}"
    resources = {
        each.name: (GVK(each.group or group, each.version or version, each.kind), each)
        for each in (await _get(client, path, _Resources)).resources
        if subresources or "/" not in each.name
    }
    for pause in _PUBLISHING_PAUSES:
        try:
            schemas = (await _get(client, f"/openapi/v3{path}", _OpenApi)).components.schemas
        except NotFound:
            schemas = {}
        definitions = _definitions_by_gvk(schemas)
        missing = [
            g for name, (g, _) in resources.items() if "/" not in name and g not in definitions
        ]
        if not missing:
            break
        if pause is None:
            raise KindNotServed(f"the cluster publishes no OpenAPI schema for {missing[0]}")
        await asyncio.sleep(pause)
    kinds = [
        KindSource(
            gvk,
            definitions[gvk],
            None if "/" in name else name,
            each.namespaced,
            each.short_names,
            each.categories,
        )
        for name, (gvk, each) in sorted(resources.items())
        if gvk in definitions
    ]
    return Source(kinds, schemas)


def _joined(sources: Iterable[Source]) -> Source:
    kinds: dict[GVK, KindSource] = {}
    definitions: dict[str, Any] = {}
    for source in sources:
        definitions |= source.definitions
        for kind in source.kinds:
            if kind.gvk not in kinds or kinds[kind.gvk].plural is None:
                kinds[kind.gvk] = kind
    return Source(list(kinds.values()), definitions)


async def read_cluster(
    client: Client, *, groups: Iterable[str] = (), kinds: Iterable[str] = ()
) -> Source:
    """The named kinds, and all kinds of each `group` or `group/version`.

    `core` names the core group. Without a version, each kind comes in its preferred one.
    """
    sources = []
    served = await _served_versions(client)
    for text in groups:
        name, _, version = text.partition("/")
        group = "" if name == "core" else name
        if group not in served:
            hint = suggestion(name, [each or "core" for each in served])
            raise KindNotServed(f"the cluster serves no API group {name!r}{hint}")
        if version and version not in served[group]:
            versions = ", ".join(served[group])
            raise KindNotServed(f"the cluster serves {name} in {versions}, not in {version!r}")
        seen: set[str] = set()
        for each in [version] if version else served[group]:
            source = await _read_version(client, group, each)
            source.kinds = [kind for kind in source.kinds if kind.gvk.kind not in seen]
            seen |= {kind.gvk.kind for kind in source.kinds}
            sources.append(source)
    for text in kinds:
        gvk = (await client.resolve(text)).gvk
        source = await _read_version(client, gvk.group, gvk.version)
        sources.append(Source([k for k in source.kinds if k.gvk == gvk], source.definitions))
    return _joined(sources)


async def read_built_in(client: Client) -> Source:
    """Every kind of Kubernetes' own stable groups, with those of subresources such as `Scale`."""
    sources = []
    for group, versions in (await _served_versions(client)).items():
        if "." not in group or group.endswith(".k8s.io"):
            for version in versions:
                if re.fullmatch(r"v[0-9]+", version):
                    sources.append(await _read_version(client, group, version, subresources=True))
    source = _joined(sources)
    source.kinds = [kind for kind in source.kinds if is_built_in(kind.definition)]
    return source
