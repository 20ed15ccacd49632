"""An owner's whole life, at random: edits, drift, foreign fields, restarts, lag, and a delete."""

import asyncio
import contextlib
import json
import math
import random

import pytest

import controllerkit as ck
from controllerkit.controller.context import owners
from controllerkit.testing import settle
from tests.apply.support import service, workload
from tests.support import eventually
from tests.support.operators import collector_has_seen

OWNER, DEPLOYMENT, SERVICE, SECRET = "v1/ConfigMap", "apps/v1/Deployment", "v1/Service", "v1/Secret"
PLURALS = {OWNER: "configmaps", DEPLOYMENT: "deployments", SERVICE: "services", SECRET: "secrets"}
STEPS = 25
CHOICES = {
    "image": ["web:1", "web:2", "web:3"],
    "strategy": ["Recreate", None],
    "port": [80, 8080, None],
    "secrets": [[], ["a"], ["a", "b"], ["b", "c"]],
    "token": ["YQ==", "Yg=="],
}
CONTAINER = {"name": "web", "image": "edited:1"}
EMPTY_SECRET = {"apiVersion": "v1", "kind": "Secret"}
SIDECAR = {"name": "sidecar", "image": "sidecar:1"}


def children_of(spec):
    strategy = {"strategy": {"type": spec["strategy"]}} if spec["strategy"] else {}
    web = workload(container={"image": spec["image"]}, paused=True, replicas=1, **strategy)
    yield web, {"initial": ["spec.replicas"]}
    if spec["port"]:
        yield service([{"name": "http", "port": spec["port"]}]), {}
    for name in spec["secrets"]:
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
        yield secret | {"immutable": True, "data": {"t": spec["token"]}}, {"recreate": "Background"}


class Life:
    def __init__(self, seed, client, proxy, running):
        self.chance = random.Random(seed)
        self.client, self.proxy, self.running = client, proxy, running
        self.spec = {name: values[0] for name, values in CHOICES.items()}
        self.operator = contextlib.AsyncExitStack()
        self.lag = None
        self.runs = 0
        # What others did to the Deployment, which is never deleted.
        self.replicas, self.labels, self.has_sidecar = 1, {}, False

    async def reconcile(self, key, ctx):
        try:
            if (owner := await ctx.get(OWNER, key)) is not None:
                for child, terms in children_of(json.loads(owner["data"]["spec"])):
                    await ctx.apply(child, owner, adopt=True, **terms)
                await ctx.prune(owner)
        finally:
            self.runs += 1

    async def run_once(self):
        before = self.runs
        self.controller.enqueue("owner")
        await eventually(lambda: self.runs > before)

    async def restart(self):
        await self.operator.aclose()
        self.controller = ck.Controller(OWNER, self.reconcile, owns=[DEPLOYMENT, SERVICE, SECRET])
        self.manager = await self.operator.enter_async_context(self.running(self.controller))

    async def edit_spec(self):
        name = self.chance.choice(list(CHOICES))
        self.spec[name] = self.chance.choice(CHOICES[name])
        owner = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "owner"}}
        self.owner = await self.client.apply(owner | {"data": {"spec": json.dumps(self.spec)}})

    async def edit_child(self):
        with contextlib.suppress(ck.NotFound):
            match self.chance.randrange(4):
                case 0:
                    await self.patch_web(
                        {"spec": {"template": {"spec": {"containers": [CONTAINER]}}}}
                    )
                case 1:
                    port = [{"op": "replace", "path": "/spec/ports/0/port", "value": 81}]
                    await self.client.patch(SERVICE, "web", port, "json", field_manager="hand")
                case 2:
                    await self.client.delete(SERVICE, "web")
                case 3:
                    await self.client.delete(SECRET, self.chance.choice("abc"))

    async def add_foreign_field(self):
        self.replicas = self.chance.randrange(2, 9)
        self.labels[f"foreign-{self.chance.randrange(3)}"] = "yes"
        self.has_sidecar = True
        spec = {"replicas": self.replicas, "template": {"spec": {"containers": [SIDECAR]}}}
        await self.patch_web({"metadata": {"labels": self.labels}, "spec": spec})

    async def patch_web(self, patch):
        await self.client.patch(DEPLOYMENT, "web", patch, "strategic", field_manager="hand")

    async def change_lag(self, plurals=None):
        self.end_lag()
        plural = self.chance.choice(plurals or list(PLURALS.values()))
        self.lag = self.proxy.delay_events(math.inf, resource=plural)

    def end_lag(self):
        if self.lag is not None:
            self.lag.clear()

    async def children(self):
        options = ck.ListOptions(namespace=self.client.namespace)
        kinds = (DEPLOYMENT, SERVICE, SECRET)
        lists = await asyncio.gather(*(self.client.list(kind, options) for kind in kinds))
        return {(obj["kind"], obj["metadata"]["name"]): obj for each in lists for obj in each}

    async def check_children(self):
        found, spec = await self.children(), self.spec
        assert found.keys() == {(c["kind"], c["metadata"]["name"]) for c, _ in children_of(spec)}
        for (kind, _), obj in found.items():
            [reference] = obj["metadata"]["ownerReferences"]
            assert reference["uid"] == self.owner["metadata"]["uid"]
            if kind == "Secret":
                assert obj["data"] == {"t": spec["token"]}
            elif kind == "Service":
                assert [port["port"] for port in obj["spec"]["ports"]] == [spec["port"]]
        web = found["Deployment", "web"]
        images = {each["image"] for each in web["spec"]["template"]["spec"]["containers"]}
        assert images == {spec["image"], *[SIDECAR["image"]] * self.has_sidecar}
        assert web["spec"]["strategy"]["type"] == (spec["strategy"] or "RollingUpdate")
        assert web["spec"]["replicas"] == self.replicas
        assert web["metadata"].get("labels", {}) == self.labels
        return found

    def writes(self):
        return [r for verb in ("create", "patch", "delete") for r in self.proxy.sent(verb=verb)]

    async def live(self):
        await self.edit_spec()
        await self.restart()
        await settle(self.manager)
        steps = [self.edit_spec] * 4 + [self.edit_child] * 3
        steps += [self.add_foreign_field, self.change_lag, self.change_lag, self.restart]
        for _ in range(STEPS):
            await self.chance.choice(steps)()
            if self.chance.random() < 0.5:
                await self.run_once()
        self.end_lag()
        await settle(self.manager)
        before = await self.check_children()
        assert len(self.writes()) < 8 * STEPS
        return before

    async def die(self, policy, late, before):
        await collector_has_seen(self.client, workload(replicas=0), service(), EMPTY_SECRET)
        await self.change_lag(late)
        writes = len(self.writes())
        await self.client.delete(OWNER, "owner", propagation=policy)
        await ck.until_deleted(self.client, self.owner, timeout=30)
        await self.run_once()

        async def collected():
            return policy == "Orphan" or len(self.writes()) > writes or not await self.children()

        await eventually(collected)
        await self.run_once()
        self.end_lag()
        await settle(self.manager)
        assert len(self.writes()) == writes, "the operator wrote for an owner that was going"
        after = await self.children()
        assert after.keys() == (before.keys() if policy == "Orphan" else set())
        for name, obj in after.items():
            assert obj["metadata"]["uid"] == before[name]["metadata"]["uid"]
            assert "ownerReferences" not in obj["metadata"]


POLICIES = ["Orphan", "Foreground", "Background"]


@pytest.mark.parametrize("seed", range(6))
async def test_children_are_right_through_a_random_life(kube_client, proxy, running, seed):
    life = Life(seed, kube_client, proxy, running)
    async with life.operator:
        before = await life.live()
        await life.die(life.chance.choice(POLICIES), None, before)


@pytest.mark.parametrize("policy", ["Orphan", "Background"])
async def test_that_life_fails_without_the_check_of_the_owner(
    kube_client, proxy, running, monkeypatch, policy
):
    async def unchecked(*arguments, **keywords):
        return None

    monkeypatch.setattr(owners.Owners, "check", unchecked)
    life = Life(0, kube_client, proxy, running)
    async with life.operator:
        before = await life.live()
        with pytest.raises(AssertionError, match="an owner that was going"):
            await life.die(policy, ["configmaps"], before)
