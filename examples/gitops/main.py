"""Keeps the manifests in the folder that each `Bundle` names, under `BUNDLE_DIR`, applied."""

import asyncio
import os
from pathlib import Path
from typing import Annotated, Any

import controllerkit as ck


class BundleSpec(ck.Struct):
    # No part starts with a dot, so the path stays under BUNDLE_DIR.
    folder: Annotated[str, ck.Schema(pattern=r"^\w[-.\w]*(/\w[-.\w]*)*$", max_length=200)]
    adopt: bool = False


class BundleStatus(ck.Struct):
    unready: list[str] = []
    conditions: list[ck.Condition] = []


class Bundle(ck.Resource, api_version="gitops.example.com/v1"):
    spec: BundleSpec
    status: BundleStatus | None = None


def manager(root: Path | None = None, **overrides: Any) -> ck.Manager:
    folders = root or Path(os.environ.get("BUNDLE_DIR", "/var/lib/bundles"))

    async def reconcile(key: ck.Key, ctx: ck.Context) -> None:
        if (bundle := await ctx.get(Bundle, key)) is None:
            return
        async with ctx.status(bundle, condition="Ready") as status:
            folder = folders / bundle.spec.folder
            manifests = await asyncio.to_thread(ck.load_yaml, folder, recursive=True)
            objects = (await ctx.apply_set("bundle", manifests, adopt=bundle.spec.adopt)).objects
            states = {f"{obj['kind']} {ck.Key.of(obj)}": ck.readiness(obj) for obj in objects}
            status.unready = [f"{name}: {state}" for name, state in states.items() if not state]
            ctx.require_ready(*objects)

    async def remove(bundle: Bundle, ctx: ck.Context) -> None:
        await ctx.delete_set("bundle")

    finalizer = ck.Finalizer("gitops.example.com/objects", remove)
    anything = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}
    # A change to an object wakes its Bundle at once. The files are read again every 30 s.
    bundles = ck.Controller(
        Bundle, reconcile, finalizer=finalizer, resync=30, rbac=[anything], side_effects=False
    )
    settings: dict[str, Any] = {"name": "gitops", "lease": ck.Lease("gitops")}
    settings["http"] = os.environ.get("HTTP_ADDRESS", ":8080")
    settings["metrics"] = os.environ.get("METRICS_ADDRESS", ":8443")
    return ck.Manager(bundles, crds=[Bundle], **settings | overrides)
