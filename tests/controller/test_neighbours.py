"""Nothing is lost and nothing forgotten, at random, among other operators, people and policies."""

import contextlib
import json
import random
import secrets

import pytest

import controllerkit as ck
from controllerkit.admission import Mutator
from controllerkit.apply import engine, recreate
from controllerkit.controller.context import pruning
from controllerkit.controller.finalizers import installation
from controllerkit.testing import install
from tests.controller.test_ownership import claim, secret
from tests.controller.test_recreation import frozen, job, mirror_images
from tests.support import eventually
from tests.support.operators import Gadget, config_map, gadget, new_kinds, quiet, thing

MAP, SECRET, CLAIM, JOB = "v1/ConfigMap", "v1/Secret", "v1/PersistentVolumeClaim", "batch/v1/Job"
QUOTA, CRD = "v1/ResourceQuota", "apiextensions.k8s.io/v1/CustomResourceDefinition"
OWNERS = {"a": "eu", "b": "us"}
PARTS = ["config", "password", "claim", "shared", "label", "thing"]


def named(obj, name):
    return obj | {"metadata": obj["metadata"] | {"name": name}}


def is_overdrawn(quota):
    return (quota["status"].get("used") or {}).get("count/configmaps", "0") != "0"


class World:
    """Two installations of "shop" split the owners by region, and "audit" reconciles them all."""

    def __init__(self, seed, client, running):
        self.chance, self.client, self.running = random.Random(seed), client, running
        ((self.kind, self.crd),) = new_kinds(1).items()
        self.stacks = {name: contextlib.AsyncExitStack() for name in ("eu", "us", "audit")}
        self.managers = {}
        self.regions = dict(OWNERS)
        self.wanted = {name: {"parts": list(PARTS), "version": 1} for name in OWNERS}
        self.precious = {}  # By kind and name: the UID, and the data that it must keep.
        self.jobs = {}  # The UIDs that each owner's Job has had, by image.
        self.cleaned = []
        self.limited, self.served = False, True

    async def shop(self, key, ctx):
        if (owner := await ctx.get(Gadget, key)) is None:
            return
        name, wanted = key.name, json.loads(owner.metadata.annotations["wanted"])
        version, parts = str(wanted["version"]), wanted["parts"]

        async def password():
            if await ctx.get(SECRET, f"{name}-password") is None:
                await ctx.create_if_missing(
                    secret(f"{name}-password", p=secrets.token_hex()), owner
                )

        async def label():
            theirs = await ctx.require(SECRET, f"{name}-theirs")
            theirs["metadata"]["labels"] = {"version": version}
            await ctx.apply(theirs)

        members = [config_map(f"{name}-member")]
        members += [thing(self.kind, f"{name}-thing")] if "thing" in parts else []
        optional = {
            "config": lambda: ctx.apply(config_map(f"{name}-config", {"v": version}), owner),
            "password": password,
            "claim": lambda: ctx.apply(claim(f"{name}-claim"), owner),
            "shared": lambda: ctx.apply(config_map(f"{name}-shared", {"v": version})),
            "label": label,
        }
        always = [
            lambda: ctx.apply(named(job(f"m:{version}"), name), owner, recreate="Background"),
            lambda: ctx.apply(frozen(version, f"{name}-frozen"), owner, recreate="Background"),
            lambda: ctx.apply_set("extras", members),
            lambda: ctx.prune(owner),
        ]
        for step in [*(optional[part] for part in parts if part in optional), *always]:
            try:
                await step()
            except ck.Error as error:
                ctx.log.info("a step failed, and the others go on", error=str(error))

    async def audit(self, key, ctx):
        if (owner := await ctx.get(Gadget, key)) is not None:
            await ctx.apply(config_map(f"{key.name}-audit", {"log": "1"}), owner)
            await ctx.prune(owner)

    async def restart(self, which=None):
        which = which or self.chance.choice(sorted(self.stacks))

        async def cleanup(obj, ctx):
            await ctx.delete_set("extras")
            self.cleaned.append((which, obj.metadata.name))

        await self.stacks[which].aclose()
        if which == "audit":
            manager = self.running(ck.Controller(Gadget, self.audit, owns=[MAP]), name="audit")
        else:
            controller = ck.Controller(
                Gadget,
                self.shop,
                options=ck.ListOptions(labels={"region": which}),
                owns=[MAP, SECRET, CLAIM, JOB],
                finalizer=ck.Finalizer("example.com/shop", cleanup),
            )
            caches = [ck.CacheOptions(SECRET, metadata_only=self.chance.random() < 0.5)]
            manager = self.running(controller, name="shop", caches=caches)
        self.managers[which] = await self.stacks[which].enter_async_context(manager)

    async def publish(self, name):
        metadata = {"annotations": {"wanted": json.dumps(self.wanted[name])}}
        metadata["labels"] = {"region": self.regions[name]}
        await self.client.patch(Gadget, name, {"metadata": metadata})

    async def edit_owner(self):
        wanted = self.wanted[name := self.chance.choice(sorted(OWNERS))]
        wanted["parts"] = [part for part in PARTS if self.chance.random() < 0.6]
        wanted["version"] += self.chance.random() < 0.4
        await self.publish(name)

    async def move_owner(self):
        name = self.chance.choice(sorted(OWNERS))
        self.regions[name] = "eu" if self.regions[name] == "us" else "us"
        await self.publish(name)

    async def rotate(self):
        name, value = f"{self.chance.choice(sorted(OWNERS))}-theirs", str(self.chance.random())
        stored = await self.client.patch(SECRET, name, {"stringData": {"p": value}})
        self.keep(SECRET, stored)

    async def meddle(self):
        name = self.chance.choice(sorted(OWNERS))
        await self.client.patch(JOB, name, {"metadata": {"labels": {"n": secrets.token_hex(2)}}})
        await self.client.delete(MAP, f"{name}-{self.chance.choice(['config', 'member'])}")

    async def toggle_quota(self):
        self.limited = not self.limited
        if self.limited:
            quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}}
            await self.client.create(quota | {"spec": {"hard": {"count/configmaps": "0"}}})
            await ck.until(self.client, QUOTA, "q", is_overdrawn, 30)
        else:
            await self.client.delete(QUOTA, "q")

        async def took_effect():
            with contextlib.suppress(ck.Forbidden):
                await self.client.create(config_map("probe"), dry_run=True)
                return not self.limited
            return self.limited

        await eventually(took_effect)
        self.wanted["a"]["version"] += 1
        await self.publish("a")

    async def toggle_kind(self):
        self.served = not self.served
        patch = [{"op": "replace", "path": "/spec/versions/0/served", "value": self.served}]
        await self.client.patch(CRD, self.crd["metadata"]["name"], patch, "json")

        async def took_effect():
            return self.served == bool(await self.client.kinds(self.kind.group))

        await eventually(took_effect)

    def keep(self, kind, obj):
        self.precious[kind, obj["metadata"]["name"]] = (obj["metadata"]["uid"], obj.get("data"))

    async def objects(self, *kinds):
        here = ck.ListOptions(self.client.namespace)
        return {
            (kind, obj["metadata"]["name"]): obj
            for kind in kinds
            for obj in await self.client.list(kind, here)
            if "deletionTimestamp" not in obj["metadata"]
        }

    async def check_nothing_is_lost(self):
        for manager in self.managers.values():
            await quiet(manager)
        found = await self.objects(MAP, SECRET, CLAIM, JOB)
        for place, kept in self.precious.items():
            now = found.get(place)
            assert now and (now["metadata"]["uid"], now.get("data")) == kept, f"lost: {place}"
        for (kind, name), obj in found.items():
            if name.endswith(("-password", "-claim", "-audit")):
                self.keep(kind, obj)
            elif kind == JOB:
                image = obj["spec"]["template"]["spec"]["containers"][0]["image"]
                uid = self.jobs.setdefault((name, image), obj["metadata"]["uid"])
                assert uid == obj["metadata"]["uid"], f"lost: the Job {name} was made again"
        for name in OWNERS:
            assert (MAP, f"{name}-frozen") in found, f"lost: {name}-frozen"

    async def check_nothing_is_forgotten(self):
        """Whether there is exactly what is wanted, beside what may not be deleted."""
        wanted = {*self.precious, (MAP, "b-shared")}
        for name, spec in self.wanted.items():
            wanted |= {(JOB, name), (MAP, f"{name}-frozen"), (MAP, f"{name}-member")}
            optional = {"config": MAP, "thing": self.kind}
            wanted |= {(optional[p], f"{name}-{p}") for p in spec["parts"] if p in optional}
        found = await self.objects(MAP, SECRET, CLAIM, JOB, self.kind)
        others = ("kube-root-ca.crt", "controllerkit-set-")
        assert {place for place in found if not place[1].startswith(others)} == wanted
        for name, spec in self.wanted.items():
            assert found[MAP, f"{name}-frozen"]["data"] == {"a": str(spec["version"])}

    async def live(self):
        await install(self.client, Gadget, self.crd)
        self.keep(MAP, await self.client.create(config_map("a-shared", {"v": "theirs"})))
        for name in OWNERS:
            self.keep(SECRET, await self.client.create(secret(f"{name}-theirs", p="first")))
            await self.client.create(gadget(name))
            await self.publish(name)
        for which in self.stacks:
            await self.restart(which)
        steps = [self.edit_owner] * 6 + [self.restart] * 3 + [self.move_owner]
        steps += [self.meddle, self.rotate, self.toggle_quota, self.toggle_kind] * 2
        self.chance.shuffle(steps)
        await self.check_nothing_is_lost()
        for step in steps:
            await step()
            await self.check_nothing_is_lost()
        for which in self.stacks:
            await self.restart(which)
        await self.check_nothing_is_lost()
        await self.check_nothing_is_forgotten()

    async def die(self):
        """The owners are deleted while the installation of one of them is away."""
        away = self.regions["a"]
        await self.stacks[away].aclose()
        del self.managers[away]
        for name in OWNERS:
            await self.client.delete(Gadget, name)
        for manager in self.managers.values():
            await quiet(manager)
        await self.restart(away)
        for name in OWNERS:
            await ck.until_deleted(self.client, await self.client.get(Gadget, name) or gadget(name))
        wanted = sorted((region, name) for name, region in self.regions.items())
        assert sorted(self.cleaned) == wanted, "lost: another installation cleaned up"
        left = await self.objects(MAP, self.kind)
        assert not [name for _, name in left if name.endswith(("-member", "-thing"))]


@pytest.fixture
def whole_life(kube_client, running, serving):
    async def run(seed):
        world = World(seed, kube_client, running)
        async with serving(Mutator(JOB, mirror_images)), contextlib.AsyncExitStack() as stack:
            for each in world.stacks.values():
                stack.push_async_callback(each.aclose)
            await world.live()
            await world.die()

    return run


@pytest.mark.parametrize("seed", range(3))
async def test_nothing_is_lost_and_nothing_is_forgotten(whole_life, seed):
    await whole_life(seed)


async def always_changed(client, desired, body, live):
    return recreate.Revision(True, body)


async def any_quota_will_do(client, desired, error):
    pass


@pytest.mark.parametrize(
    ("target", "name", "without_the_rule"),
    [
        (pruning, "why_child_stays", lambda *_, **__: None),
        (engine, "conflicts_with_others", lambda *_: []),
        (engine, "revision", always_changed),
        (recreate, "_check_quotas", any_quota_will_do),
        (installation.Installation, "may_own", lambda *_: True),
    ],
    ids=["prune", "strangers", "digests", "quotas", "claims"],
)
async def test_something_is_lost_without_each_rule(
    whole_life, monkeypatch, target, name, without_the_rule
):
    monkeypatch.setattr(target, name, without_the_rule)
    with pytest.raises(AssertionError, match="lost: "):
        await whole_life(0)
