"""Lays the objects of `-f` over the cluster, before the operator starts."""

from pathlib import Path

from msgspec.structs import replace

from controllerkit._json import Json
from controllerkit._masking import masking
from controllerkit.client import Client, Write
from controllerkit.errors import ConfigError, Error
from controllerkit.objects import Key, kind_of, load_yaml, merge_patch, origins_of
from controllerkit.plan.calls import WRITABLE_METADATA, decode
from controllerkit.plan.overlay import Overlay, Record

_FIRST = ("Namespace", "CustomResourceDefinition")


def read_edits(files: list[Path]) -> list[tuple[Json, str]]:
    """Each object with its file and line."""
    found = []
    for file in files:
        objects = load_yaml(file, recursive=True)
        origins = origins_of(objects)
        found += [(obj, origins[id(obj)]) for obj in objects]
    return sorted(found, key=lambda each: each[0]["kind"] not in _FIRST)


async def lay_over(client: Client, edits: list[tuple[Json, str]], namespace: str) -> None:
    """Each section that a file states, such as `spec`, replaces the stored one."""
    for obj, origin in edits:
        try:
            with masking():
                await _lay_one(client.view(field_manager="kubectl"), obj, namespace)
        except (Error, ValueError) as error:
            raise ConfigError(f"{origin}: {error}") from None


async def _lay_one(client: Client, obj: Json, namespace: str) -> None:
    resource, stated = await client.resolve(kind_of(obj)), obj["metadata"]
    where = (stated.get("namespace") or namespace) if resource.namespaced else ""
    key = Key(where, stated.get("name") or "")
    # The file may come from `kubectl get`, with a version and a status that are out of date.
    metadata = {name: stated[name] for name in WRITABLE_METADATA if name in stated}
    body = {name: value for name, value in obj.items() if name not in ("metadata", "status")}
    if not key.name or (data := await client.raw.get(resource, key)) is None:
        names = {name: stated[name] for name in ("name", "generateName") if name in stated}
        body["metadata"] = metadata | names
        await client.raw.write(Write("create", resource, key, body, source=body))
        return
    stored = decode(data)
    patch = merge_patch(stored, {name: stored[name] for name in body if name in stored}, body)
    patch["metadata"] = metadata
    await client.raw.write(Write("patch", resource, key, patch, patch_type="merge", source=patch))


def as_baseline(overlay: Overlay, record: Record) -> None:
    """From now on, changes count from the object as it was laid."""
    if record.now is not None:
        overlay.swap(
            record, replace(record, before=record.now, on_the_way=(), writes=0), decode(record.now)
        )
