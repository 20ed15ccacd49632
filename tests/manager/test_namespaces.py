"""Namespaces that come and go, each with a state of its own."""

import asyncio
import itertools
import secrets

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Namespace, Secret
from controllerkit.testing import settle
from tests.support import eventually
from tests.support.operators import caches_of, config_map, runner_of

OURS = ck.ListOptions(labels="test")


class Tenants:
    """Namespaces that a selector of this test's own can match."""

    def __init__(self, client):
        self.client = client
        self.label = f"tenant-{secrets.token_hex(4)}"
        self.selector = ck.ListOptions(labels=self.label)

    async def add(self, name, *maps, labelled=True):
        labels = {self.label: "yes"} if labelled else {}
        name = f"{self.label}-{name}"
        await self.client.create(Namespace(metadata=ck.ObjectMeta(name=name, labels=labels)))
        for each in maps:
            await self.put(name, each)
        return name

    async def put(self, namespace, name, value=""):
        obj = config_map(name, {"v": value}, namespace=namespace, labels={"test": ""})
        return await self.client.apply(obj)

    async def relabel(self, name, value):
        await self.client.patch(Namespace, name, {"metadata": {"labels": {self.label: value}}})


@pytest.fixture
def tenants(kube_client):
    return Tenants(kube_client)


class Seen(list):
    """A reconcile that notes each key with the value that it read."""

    async def __call__(self, key, ctx):
        found = await ctx.get(ConfigMap, key)
        self.append((key, found and found.data["v"]))

    def controller(self, **options):
        return ck.Controller(ConfigMap, self.__call__, options=OURS, **options)


async def test_a_selector_follows_labels_and_leaving_is_not_deletion(tenants, proxy):
    first, seen = await tenants.add("a", "x"), Seen()
    await tenants.add("unlabelled", "x", labelled=False)
    manager = ck.Manager(seen.controller(), namespaces=tenants.selector)
    async with proxy.client_for(manager), manager:
        await settle(manager)
        assert seen == [((first, "x"), "")]
        proxy.requests.clear()
        second = await tenants.add("b", "y")
        await eventually(lambda: ((second, "y"), "") in seen)
        assert {r.namespace for r in proxy.sent(verb="list")} == {second}

        await tenants.relabel(first, None)
        await eventually(lambda: manager.namespaces == (second,))
        await tenants.put(first, "x", "changed")
        await settle(manager)
        assert [value for key, value in seen if key.namespace == first] == [""]
        assert list(manager.health().namespaces) == [second]
        assert not proxy.open_watches(namespace=first)

        await tenants.relabel(first, "again")
        await eventually(lambda: ((first, "x"), "changed") in seen)


async def test_with_no_namespace_a_manager_is_ready_and_sees_cluster_scoped_kinds(tenants, running):
    names, seen = [], Seen()
    namespaces = ck.Controller(Namespace, lambda key: names.append(key.name))
    async with running(seen.controller(), namespaces, namespaces=tenants.selector) as manager:
        await settle(manager)
        assert manager.health().ready and "default" in names and seen == []
        assert await manager.list(ConfigMap) == []


async def test_a_run_whose_namespace_leaves_still_reads_the_truth(tenants, running):
    home, other = await tenants.add("a", "x"), await tenants.add("b")
    begun, proceed, read = asyncio.Event(), asyncio.Event(), []

    async def reconcile(key, ctx):
        begun.set()
        await proceed.wait()
        read.append((await ctx.get(ConfigMap, key)).metadata.name)
        for where, live in itertools.product((ck.ALL_NAMESPACES, key.namespace), (False, True)):
            found = await ctx.list(ConfigMap, OURS.replace(namespace=where), live=live)
            read.append([each.metadata.name for each in found])

    controller = ck.Controller(ConfigMap, reconcile, options=OURS)
    async with running(controller, namespaces=[home]) as manager:
        await begun.wait()
        change = asyncio.create_task(manager.set_namespaces([other]))
        await eventually(lambda: manager.namespaces == (other,))
        assert not change.done()
        proceed.set()
        assert await change is True
        assert read == ["x", *[["x"]] * 4]
        assert await manager.set_namespaces([other]) is False


async def test_the_scope_can_go_from_all_to_some_to_none_and_back(tenants, running):
    a, b = await tenants.add("a", "x"), await tenants.add("b", "x")
    for name in (a, b):
        await tenants.client.patch(ConfigMap, ck.Key(name, "x"), {"metadata": {"labels": {a: ""}}})
    seen = Seen()
    controller = ck.Controller(ConfigMap, seen.__call__, options=ck.ListOptions(labels=a))
    async with running(controller, namespaces=None) as manager:
        (cache,) = caches_of(manager)
        for names, cached in (([a], {a}), ([], set()), ([b], {b}), (None, {a, b})):
            assert await manager.set_namespaces(names)
            assert {entry.key.namespace for entry in cache.entries()} == cached
            await settle(manager)
            assert manager.health().ready
    assert None not in dict(seen).values()


@pytest.mark.parametrize("by_selector", [False, True])
async def test_a_forbidden_namespace_pauses_only_its_own_keys(tenants, proxy, running, by_selector):
    good, bad = await tenants.add("good", "x"), await tenants.add("bad", "x")
    seen, counts = Seen(), []

    async def count(key, ctx):
        counts.append(len(await ctx.list(Secret)))

    controller, counter = seen.controller(reads=[Secret]), ck.Reconciler("counter", count)
    scope = tenants.selector if by_selector else [good, bad]
    async with running(controller, counter, namespaces=scope) as manager:
        await settle(manager)
        with proxy.answer(403, namespace=bad, resource="secrets"):
            proxy.cut_connections(namespace=bad, resource="secrets")
            await eventually(lambda: manager.health().namespaces[bad].state == "forbidden")
            for name in (bad, good):
                await tenants.put(name, "x", "new")
            await eventually(lambda: ((good, "x"), "new") in seen)
            await eventually(lambda: manager.explain(controller, f"{bad}/x").state == "queued")
            assert "forbidden" in manager.explain(controller, f"{bad}/x").blocked_by
            assert manager.explain(controller, f"{good}/x").blocked_by == ""
            health = manager.health()
            assert health.namespaces[good].state == "running"
            # Only a fixed list makes the manager unready. A new Pod would not start with it either.
            assert health.ready is by_selector
            assert by_selector or bad in " ".join(health.problems)

            counter.enqueue("all")
            await eventually(lambda: manager.explain(counter, "all").last_error)
            assert counts == [] and ((bad, "x"), "new") not in seen
            assert await manager.list(Secret, ck.ListOptions(good)) == []
        await eventually(lambda: ((bad, "x"), "new") in seen and counts)
        assert manager.health().ready


@pytest.mark.parametrize("read", ["get", "list"])
async def test_a_run_that_catches_a_paused_namespaces_error_is_woken_when_it_resumes(
    tenants, proxy, running, read
):
    good, bad, outcomes = await tenants.add("good", "x", "y"), await tenants.add("bad"), []

    async def reconcile(key, ctx):
        namespace = bad if key.name == "x" else good
        try:
            if read == "get":
                await ctx.get(Secret, ck.Key(namespace, "absent"))
            else:
                await ctx.list(Secret, ck.ListOptions(namespace))
            outcomes.append((key.name, "read"))
        except ck.Forbidden:
            outcomes.append((key.name, "forbidden"))

    controller = ck.Controller(ConfigMap, reconcile, options=OURS, reads=[Secret])
    with proxy.answer(403, namespace=bad, resource="secrets") as refusal:
        async with running(controller, namespaces=tenants.selector) as manager:
            await settle(manager)
            assert sorted(outcomes) == [("x", "forbidden"), ("y", "read")]
            refusal.clear()
            await eventually(lambda: outcomes[2:], 15)
            await settle(manager)
    assert outcomes[2:] == [("x", "read")]


async def test_a_selected_namespace_without_a_role_does_not_fail_the_start(tenants, proxy, running):
    good, bad, seen = await tenants.add("good", "x"), await tenants.add("bad", "x"), Seen()
    with proxy.answer(403, namespace=bad) as refusal:
        async with running(seen.controller(), namespaces=tenants.selector) as manager:
            await settle(manager)
            assert seen == [((good, "x"), "")] and refusal.hits
            assert manager.health().namespaces[bad].state == "forbidden"


@pytest.mark.parametrize("may_watch_all", [True, False])
async def test_an_object_that_left_the_scope_is_still_cleaned_up(
    tenants, proxy, running, may_watch_all
):
    a, b, cleaned = await tenants.add("a", "x"), await tenants.add("b"), []

    async def cleanup(obj, ctx):
        cleaned.append(ck.Key.of(obj))

    seen = Seen()
    controller = seen.controller(finalizer=ck.Finalizer(f"example.com/{tenants.label}", cleanup))
    with proxy.answer(403, where=lambda r: not may_watch_all and r.path == "/api/v1/configmaps"):
        async with running(controller, namespaces=[a, b]) as manager:
            await settle(manager)
            await manager.set_namespaces([b])
            await settle(manager)
            assert cleaned == [] and manager.health().ready
            obj = await tenants.client.get(ConfigMap, ck.Key(a, "x"))
            await ck.delete_and_wait(tenants.client, obj, timeout=30)
            assert cleaned == [(a, "x")]
            await eventually(lambda: not proxy.open_watches(namespace=a))
    assert None not in dict(seen).values()


async def test_a_namespace_that_is_being_deleted_stays_until_it_is_gone(tenants, running):
    name, seen, release = await tenants.add("a", "x"), Seen(), asyncio.Event()

    async def cleanup(obj, ctx):
        await release.wait()

    controller = seen.controller(finalizer=ck.Finalizer(f"example.com/{tenants.label}", cleanup))
    async with running(controller, namespaces=tenants.selector) as manager:
        await settle(manager)
        await tenants.client.delete(Namespace, name)
        await tenants.relabel(name, None)
        await eventually(lambda: manager.explain(controller, f"{name}/x").state == "running")
        assert manager.namespaces == (name,)
        release.set()
        await eventually(lambda: manager.namespaces == (), timeout=90)
        assert seen[-1] == ((name, "x"), None)


async def test_namespaces_come_and_go_without_a_trace(tenants, proxy, running):
    stays, visits, seen = await tenants.add("stays"), await tenants.add("visits", "x", "y"), Seen()

    async def reconcile(key, ctx):
        await ctx.get(Secret, "settings")
        await seen(key, ctx)

    controller = ck.Controller(ConfigMap, reconcile, options=OURS, reads=[Secret])
    async with running(controller, namespaces=[stays]) as manager:
        runner = runner_of(manager)

        def level():
            kept = (list(runner.keys.states()), *runner.view.readers.values())
            cached = [len(cache.entries()) for cache in caches_of(manager)]
            return len(asyncio.all_tasks()), len(proxy.open_watches()), any(kept), cached

        await settle(manager)
        before = await eventually(lambda: len(proxy.open_watches()) == 2 and level())
        for done in range(1, 201):
            await manager.set_namespaces([stays, visits])
            await eventually(lambda done=done: len(seen) == 2 * done)
            await manager.set_namespaces([stays])
        await eventually(lambda: level()[0] <= before[0] and level()[1:] == before[1:])
    assert not proxy.sent(verb="delete")


async def test_a_scope_that_makes_no_sense_is_refused(tenants, running):
    with pytest.raises(ValueError, match="only labels and fields"):
        ck.Manager(namespaces=ck.ListOptions("shop"))
    async with running(namespaces=tenants.selector) as manager:
        with pytest.raises(RuntimeError, match="follow a selector"):
            await manager.set_namespaces(["a"])
    async with running() as manager:
        with pytest.raises(ValueError, match="namespace"):
            await manager.set_namespaces(["a/b"])
