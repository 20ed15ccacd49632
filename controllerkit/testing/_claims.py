"""The stand-in's storage: it gives each claim a volume, and releases it when the claim goes."""

from contextlib import suppress
from typing import Any

from controllerkit.controller import Context, Controller
from controllerkit.errors import AlreadyExists, Conflict, NotFound
from controllerkit.objects import ALL_NAMESPACES, Key, ListOptions, Quantity
from controllerkit.testing import _succeeding

_CLAIM, _VOLUME = "v1/PersistentVolumeClaim", "v1/PersistentVolume"


def volume_controllers(namespace: str | None) -> list[Controller]:
    async def release(key: Key, ctx: Context) -> None:
        volume = await ctx.get(_VOLUME, key)
        held_by = volume["spec"].get("claimRef", {}) if volume else {}
        if volume and "uid" in held_by and namespace in (None, held_by["namespace"]):
            with suppress(Conflict, NotFound):
                await _follow_claim(volume, ctx)

    async def bind(key: Key, ctx: Context) -> None:
        claim = await ctx.get(_CLAIM, key)
        if claim and not claim["metadata"].get("deletionTimestamp"):
            # Somebody else changed an object first, and that change wakes this key again.
            with suppress(AlreadyExists, Conflict, NotFound):
                await _bind(claim, ctx)

    return [
        Controller(_CLAIM, bind, name="claims", options=ListOptions(namespace or ALL_NAMESPACES)),
        Controller(_VOLUME, release, name="volumes"),
    ]


async def _bind(claim: dict[str, Any], ctx: Context) -> None:
    spec, own = claim["spec"], _succeeding.reference_to(claim)
    volume = await ctx.get(_VOLUME, spec.get("volumeName") or _succeeding.volume_name(claim))
    if volume is None:
        if not spec.get("volumeName"):
            name = spec.get("storageClassName")
            found = await ctx.get("storage.k8s.io/v1/StorageClass", name) if name else None
            policy = found["reclaimPolicy"] if found else "Delete"
            await ctx.client.create(_succeeding.volume_for(claim, policy))
        return
    if any(volume["spec"].get("claimRef", {}).get(name, own[name]) != own[name] for name in own):
        return  # It is another claim's.
    wanted = volume["spec"] | {"claimRef": volume["spec"].get("claimRef", {}) | own}
    size = spec["resources"]["requests"]["storage"]
    if Quantity(size) > Quantity(wanted["capacity"]["storage"]):
        if not spec.get("volumeName") or claim["status"].get("phase") != "Bound":
            return  # It is too small. Only the volume of a bound claim grows.
        wanted["capacity"] = {"storage": size}
    if wanted != volume["spec"]:
        await ctx.client.update(volume | {"spec": wanted})
    elif not spec.get("volumeName"):
        await ctx.client.update(claim | {"spec": spec | {"volumeName": volume["metadata"]["name"]}})
    elif (status := claim["status"] | _succeeding.bound(volume)) != claim["status"]:
        await ctx.client.update(claim | {"status": status}, subresource="status")


async def _follow_claim(volume: dict[str, Any], ctx: Context) -> None:
    held_by = volume["spec"]["claimRef"]
    key = Key(held_by["namespace"], held_by["name"])
    claim = await ctx.get(_CLAIM, key) or await ctx.get(_CLAIM, key, live=True)
    phase = "Bound" if claim and claim["metadata"]["uid"] == held_by["uid"] else "Released"
    if volume["status"].get("phase") != phase:
        await ctx.client.update(volume | {"status": {"phase": phase}}, subresource="status")
    elif phase == "Released" and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete":
        await ctx.client.delete(_VOLUME, Key.of(volume), uid=volume["metadata"]["uid"])
