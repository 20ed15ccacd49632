"""Keeps a JSON file under `SYNC_DIR` for each object of the kinds that `Sync` objects name.

No kind is known in advance. The `Sync` controller calls `restart` with the kinds that are wanted
now, and the manager runs one more controller for each of them. Kinds that stay are not disturbed.
"""

import asyncio
import json
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import controllerkit as ck

KIND = r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[a-z][-a-z0-9]*/[A-Za-z][-A-Za-z0-9]*$"

# RBAC cannot be generated for kinds that are chosen later. Any other kind shows as "forbidden",
# and starts by itself once someone grants it. Secrets are left out on purpose.
READABLE = [
    {"apiGroups": [""], "resources": ["configmaps", "services"], "verbs": ["list", "watch"]},
    {"apiGroups": ["apps"], "resources": ["deployments"], "verbs": ["list", "watch"]},
]


class SyncSpec(ck.Struct):
    kinds: list[Annotated[str, ck.Schema(pattern=KIND, max_length=200)]]


class SyncStatus(ck.Struct):
    kinds: dict[str, str] = {}
    observed_generation: int | None = None


class Sync(ck.Resource, api_version="sync.example.com/v1", scope="Cluster"):
    spec: SyncSpec
    status: SyncStatus | None = None


def name_of(gvk: ck.GVK) -> str:
    return f"{gvk.kind}.{gvk.version}.{gvk.group}".rstrip(".")


@dataclass(frozen=True)
class Files:
    """`KIND.VERSION.GROUP/NAMESPACE/NAME.json`, with no namespace for cluster-scoped objects."""

    root: Path

    def keys(self, gvk: ck.GVK) -> list[ck.Key]:
        folder = self.root / name_of(gvk)
        names = (path.relative_to(folder).as_posix() for path in folder.rglob("*.json"))
        return [ck.Key.parse(name.removesuffix(".json")) for name in names]

    def store(self, gvk: ck.GVK, key: ck.Key, obj: dict[str, Any] | None) -> None:
        path = self.root / name_of(gvk) / f"{key}.json"
        if obj is None:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".part")
        partial.write_text(json.dumps(obj, indent=2))
        partial.replace(path)  # A reader never sees half a file.

    def keep_only(self, gvks: Iterable[ck.GVK]) -> None:
        kept = {name_of(gvk) for gvk in gvks}
        for folder in list(self.root.glob("*/")):
            if folder.name not in kept:
                shutil.rmtree(folder)


@dataclass(frozen=True)
class Engine:
    files: Files

    def controller_for(self, gvk: ck.GVK) -> ck.Controller:
        async def copy(key: ck.Key, ctx: ck.Context) -> None:
            await asyncio.to_thread(self.files.store, gvk, key, await ctx.get(gvk, key))

        controller = ck.Controller(gvk, copy, name=name_of(gvk))
        for key in self.files.keys(gvk):  # Their objects may have gone while nothing watched.
            controller.enqueue(key)
        return controller

    async def reconcile(self, key: ck.Key, ctx: ck.Context) -> ck.Requeue | None:
        wanted = {kind for sync in await ctx.list(Sync) for kind in sync.spec.kinds}
        await ctx.manager.restart(wanted)  # Does nothing if this set already runs.
        await asyncio.to_thread(self.files.keep_only, ctx.manager.kinds)
        sync = await ctx.get(Sync, key)
        if sync is None:
            return None
        running = ctx.manager.health().controllers
        async with ctx.status(sync) as status:
            found = {kind: running.get(name_of(ck.GVK.parse(kind))) for kind in sync.spec.kinds}
            status.kinds = {kind: str(each.state) for kind, each in found.items() if each}
        return ck.Requeue(after=10)  # Health is no tracked read.


def manager(**overrides: Any) -> ck.Manager:
    engine = Engine(Files(Path(os.environ.get("SYNC_DIR", "/var/lib/sync")) / "objects"))
    # One worker, so that no run removes the folder of a kind that another has just started.
    syncs = ck.Controller(Sync, engine.reconcile, workers=1, rbac=READABLE)
    syncs.enqueue("start")  # Clears the folder even if the last Sync went while nothing ran.
    settings: dict[str, Any] = {
        "name": "sync-engine",
        "builder": ck.per_kind(engine.controller_for),
        "lease": ck.Lease("sync-engine"),
        "http": os.environ.get("HTTP_ADDRESS", ":8080"),
        "metrics": os.environ.get("METRICS_ADDRESS", ":8443"),
    }
    return ck.Manager(syncs, crds=[Sync], **settings | overrides)
