"""Random writes, sent straight to the server. Names come from a small set, so that they collide."""

import base64
import random
from contextlib import suppress
from typing import Any

import controllerkit as ck
from tests.chaos.world import CONFIG_MAP, FOREIGN_FINALIZER, SECRET, SELECTED, Report, World

_NAMES = [f"object-{number}" for number in range(4)]
_ACTIONS = {
    "update": 8,
    "burst": 2,
    "delete": 3,
    "recreate": 2,
    "flip": 3,
    "finalizer": 2,
    "tamper": 2,
}


async def delete_as_read(client: ck.Client, kind: ck.GVK, key: ck.Key) -> None:
    """Without a version, the API server may overlook a finalizer that is added meanwhile."""
    while (obj := await client.get(kind, key)) is not None:
        with suppress(ck.Conflict):
            await client.delete(kind, key, resource_version=obj["metadata"]["resourceVersion"])
            return


class Writer:
    def __init__(self, world: World, client: ck.Client, report: Report) -> None:
        self._world, self._client, self._report = world, client, report

    async def write_something(self, rng: random.Random) -> None:
        """Every choice is made first, so the server's answers never shift the seed's sequence."""
        world = self._world
        kind = rng.choice([*world.kinds, world.widget, world.widget, CONFIG_MAP])
        namespace = rng.choice(world.namespaces)
        key = ck.Key("" if kind == world.gadget else namespace, rng.choice(_NAMES))
        [action] = rng.choices(list(_ACTIONS), list(_ACTIONS.values()))
        own = random.Random(rng.random())
        # The server may be down, the kind gone, or a controller quicker.
        with suppress(ck.ApiError, ck.Unreachable, ck.KindNotServed):
            if action == "tamper":
                await self._tamper(namespace, own)
            else:
                await self._act(action, kind, key, own)

    async def put(self, kind: ck.GVK, key: ck.Key, rng: random.Random) -> dict[str, Any]:
        """Give a selected object new content, whether or not it exists."""
        return await self._client.apply(self._new(kind, key, rng), force=True)

    async def release(self, kind: ck.GVK) -> None:
        """Take the foreign finalizer off every object of a kind."""
        for key, obj in (await self._world.read(self._client, kind)).items():
            if FOREIGN_FINALIZER in obj["metadata"].get("finalizers", ()):
                await self._toggle_finalizer(kind, key, obj)

    async def collect_garbage(self) -> None:
        """Delete the children of widgets that are gone, as kube-controller-manager would."""
        world, client = self._world, self._client
        children = await world.read(client, CONFIG_MAP)
        alive = {w["metadata"]["uid"] for w in (await world.read(client, world.widget)).values()}
        for key, child in children.items():
            if any(r["uid"] not in alive for r in child["metadata"].get("ownerReferences", ())):
                await client.delete(CONFIG_MAP, key)

    async def _act(self, action: str, kind: ck.GVK, key: ck.Key, rng: random.Random) -> None:
        client, writes = self._client, self._report.writes
        obj = await client.get(kind, key)
        if obj is None:
            action = "create"
            await client.create(self._new(kind, key, rng))
        elif action == "finalizer" or ("deletionTimestamp" in obj["metadata"] and action != "flip"):
            action = "finalizer"
            await self._toggle_finalizer(kind, key, obj)
        elif action == "flip":
            labels = {"chaos": "off"} if obj["metadata"]["labels"] == SELECTED else SELECTED
            await client.patch(kind, key, {"metadata": {"labels": labels}})
        elif action in ("delete", "recreate"):
            await delete_as_read(client, kind, key)
            if action == "recreate":
                writes["delete"] += 1
                await client.create(self._new(kind, key, rng))
        else:
            for _ in range(3 if action == "burst" else 1):
                await client.patch(kind, key, self._content(kind, rng))
                writes["update"] += 1
            return
        writes[action] += 1

    async def _toggle_finalizer(self, kind: ck.GVK, key: ck.Key, obj: dict[str, Any]) -> None:
        metadata = obj["metadata"]
        finalizers = sorted(
            {FOREIGN_FINALIZER}.symmetric_difference(metadata.get("finalizers", ()))
        )
        guarded = {"resourceVersion": metadata["resourceVersion"], "finalizers": finalizers}
        await self._client.patch(kind, key, {"metadata": guarded})

    async def _tamper(self, namespace: str, rng: random.Random) -> None:
        """Spoil a widget's child, which its controller must then repair."""
        options = ck.ListOptions(namespace=namespace, labels="child")
        if children := await self._client.list(CONFIG_MAP, options):
            key = ck.Key.of(rng.choice(children))
            if rng.random() < 0.5:
                await self._client.delete(CONFIG_MAP, key)
            else:
                await self._client.patch(CONFIG_MAP, key, {"data": {"value": "spoilt"}})
            self._report.writes["tamper"] += 1

    def _new(self, kind: ck.GVK, key: ck.Key, rng: random.Random) -> dict[str, Any]:
        metadata = {"name": key.name, "labels": SELECTED}
        if key.namespace:
            metadata["namespace"] = key.namespace
        typed = {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata}
        return typed | self._content(kind, rng)

    def _content(self, kind: ck.GVK, rng: random.Random) -> dict[str, Any]:
        value = f"{rng.getrandbits(40):x}"
        if kind == CONFIG_MAP:
            # Long enough, at times, that a cut falls inside the event.
            return {"data": {"value": value, "filler": "é<\n" * rng.choice([0, 10, 3000])}}
        if kind == SECRET:
            return {"data": {"value": base64.b64encode(value.encode()).decode()}}
        if kind == self._world.widget:
            spec = {"value": value, "children": rng.randrange(3), "secret": rng.choice(_NAMES)}
            return {"spec": spec}
        if kind == self._world.gadget:
            return {"spec": {"value": value}}
        return {"imagePullSecrets": [{"name": value}]}
