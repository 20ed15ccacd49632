"""The warning at the start about a CRD that is older than its class.

The server drops a field that the schema lacks. The schemas come from the server's OpenAPI document,
which every authenticated user may read, so the check needs no role.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import msgspec

from controllerkit._json import Json
from controllerkit._log import log
from controllerkit.client import Client
from controllerkit.errors import Error, NotFound
from controllerkit.objects import Resource, crd, crd_name

_LONGEST_SECONDS = 15
# The server publishes a schema about a second after its CRD changed.
_PAUSES = (0, 0.25, 0.5, 1, 2)
_OPEN = "x-kubernetes-preserve-unknown-fields"
_ALWAYS_KEPT = ("apiVersion", "kind", "metadata")
_FIELDS_SHOWN = 20


class _Components(msgspec.Struct):
    schemas: dict[str, Json] = {}


class _Document(msgspec.Struct):
    components: _Components = msgspec.field(default_factory=_Components)


Report = Callable[[type[Resource], list[str]], None]


def _warn(cls: type[Resource], fields: list[str]) -> None:
    log.warning(
        "the installed CRD drops fields of its class; apply this release's CRDs",
        crd=crd_name(cls),
        version=cls.api_version.partition("/")[2],
        fields=fields[:_FIELDS_SHOWN],
    )


async def check_crds(
    client: Client, classes: Iterable[type[Resource]], report: Report = _warn
) -> None:
    """Report each class with fields that the server would drop. What cannot be read is quiet."""
    by_version: dict[str, list[type[Resource]]] = {}
    for cls in classes:
        by_version.setdefault(cls.api_version, []).append(cls)
    for api_version, group in by_version.items():
        with suppress(Error, TimeoutError, msgspec.DecodeError):
            async with asyncio.timeout(_LONGEST_SECONDS):
                await _check_version(client, api_version, group, report)


async def _check_version(
    client: Client, api_version: str, classes: list[type[Resource]], report: Report
) -> None:
    unchecked = {}
    for cls in classes:
        with suppress(TypeError):  # `manifests` says why such a class cannot become a CRD.
            spec = crd(cls)["spec"]
            if (version := spec["versions"][0])["served"]:
                unchecked[spec["names"]["kind"]] = cls, version["schema"]["openAPIV3Schema"]
    for pause in _PAUSES:
        if not unchecked:
            return
        await asyncio.sleep(pause)
        published = await _published(client, api_version)
        for kind in [kind for kind in unchecked if kind in published]:
            cls, schema = unchecked.pop(kind)
            if fields := list(_dropped(schema, published[kind], "", whole_object=True)):
                report(cls, fields)


async def _published(client: Client, api_version: str) -> dict[str, Json]:
    """The schemas of one group and version, by kind."""
    try:
        reply = await client.raw.request("GET", f"/openapi/v3/apis/{api_version}", retry=False)
    except NotFound:
        return {}
    return {
        gvk["kind"]: schema
        for schema in msgspec.json.decode(reply, type=_Document).components.schemas.values()
        for gvk in schema.get("x-kubernetes-group-version-kind", ())
        if f"{gvk['group']}/{gvk['version']}" == api_version
    }


def _dropped(
    wanted: Json, installed: Json, path: str, *, whole_object: bool = False
) -> Iterator[str]:
    """The paths that `wanted` allows and the server prunes under `installed`."""
    is_open = bool(installed.get(_OPEN))
    if "items" in wanted and "items" in installed:
        # An open list keeps the unknown fields of its items.
        items = installed["items"] | ({_OPEN: True} if is_open else {})
        yield from _dropped(wanted["items"], items, f"{path}[]")
    whole_object = whole_object or bool(installed.get("x-kubernetes-embedded-resource"))
    fields = dict(wanted.get("properties", {}))
    if isinstance(values := wanted.get("additionalProperties"), dict):
        fields["*"] = values
    elif wanted.get(_OPEN) and wanted.get("type") == "object" and not fields:
        fields["*"] = {}
    for name, schema in fields.items():
        if whole_object and name in _ALWAYS_KEPT:
            continue
        found = installed.get("properties", {}).get(name, installed.get("additionalProperties"))
        inner = f"{path}.{name}".removeprefix(".")
        if isinstance(found, dict):
            yield from _dropped(schema, found, inner)
        elif not (found or is_open):
            yield inner
