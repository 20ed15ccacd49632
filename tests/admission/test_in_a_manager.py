"""What webhooks get from their manager: caches, metrics, and a way past its own rules."""

import asyncio
import contextlib

import anyio.from_thread
import pytest

import controllerkit as ck
from controllerkit.admission import Deny, Mutator, Validator, Webhooks
from controllerkit.kinds.coordination.v1 import Lease, LeaseSpec
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.testing import register_webhooks
from tests.support import eventually

OURS, THEIRS = "example.com/ours", "example.com/theirs"


def config_map(name="a", **metadata):
    return ConfigMap(metadata=ck.ObjectMeta(name=name, labels={"try": ""}, **metadata))


async def needs_secret(old, new, request):
    if await request.get(Secret, request.key.name) is None:
        raise Deny(f"no Secret among {len(await request.list(Secret))}")


def needs_secret_in_a_thread(old, new, request):
    anyio.from_thread.run(needs_secret, old, new, request)


@pytest.mark.parametrize("hook", [needs_secret, needs_secret_in_a_thread])
async def test_a_standby_reads_declared_kinds_from_its_cache(proxy, kube_client, hook):
    held = LeaseSpec(holder_identity="other", lease_duration_seconds=3600)
    await kube_client.create(Lease(metadata=ck.ObjectMeta(name="op"), spec=held))
    await kube_client.create(Secret(metadata=ck.ObjectMeta(name="a")))
    webhooks = Webhooks(Validator(ConfigMap, hook, labels="try", reads=[Secret]))
    manager = ck.Manager(webhooks, namespaces=[kube_client.namespace], lease=ck.Lease("op"))
    async with proxy.client_for(manager), register_webhooks(kube_client, manager), manager:
        assert manager.health().kinds["v1/Secret"].state == "running"
        await eventually(
            lambda: any(x.verb == "watch" and "secrets" in x.path for x in proxy.requests)
        )
        proxy.requests.clear()
        await kube_client.create(config_map("a"))
        with pytest.raises(ck.Forbidden, match="no Secret among 1"):
            await kube_client.create(config_map("b"))
        assert not manager.is_leader
        assert [each for each in proxy.requests if "secrets" in each.path] == []


async def test_calls_are_counted_as_controller_runtime_counts_them(kube_client, visitor):
    release = asyncio.Event()

    async def wait(old, new, request):
        await release.wait()

    webhooks = Webhooks(Validator(ConfigMap, wait, labels="try"))
    settings = {"namespaces": [kube_client.namespace], "http": "127.0.0.1:0"}
    manager = ck.Manager(webhooks, client=kube_client, **settings)

    async def value(name, *code):
        series = f"controller_runtime_webhook_{name}", *code, "/validate/configmap"
        return (await visitor.scrape(manager))[series]

    async with register_webhooks(kube_client, manager), manager:
        assert await value("requests_total", "200") == 0
        call = asyncio.create_task(kube_client.create(config_map()))
        await eventually(lambda: value("requests_in_flight"))
        release.set()
        await call
        assert await value("requests_in_flight") == 0
        assert await value("requests_total", "200") == 1
        assert await value("requests_total", "500") == 0
        assert await value("latency_seconds_count") == 1


@pytest.mark.parametrize("sort", [Validator, Mutator])
async def test_only_a_managers_own_removal_of_its_finalizer_passes(
    control_plane, kube_client, sort
):
    may_finish = asyncio.Event()

    async def frozen(old, new, request):
        raise Deny("frozen")

    async def cleanup(obj, ctx):
        await may_finish.wait()

    await kube_client.create(config_map(finalizers=[OURS, THEIRS]))
    await kube_client.delete(ConfigMap, "a")
    finalizer = ck.Finalizer(OURS, cleanup)
    controller = ck.Controller(ConfigMap, lambda key: None, name="maps", finalizer=finalizer)
    webhooks = Webhooks(sort(ConfigMap, frozen, labels="try"))
    manager = ck.Manager(controller, webhooks, name="op", namespaces=[kube_client.namespace])
    removal = {"metadata": {"finalizers": [THEIRS]}}
    async with (
        control_plane.client_for(manager) as own,
        register_webhooks(kube_client, manager),
        manager,
    ):
        for client, field_manager, patch in (
            (kube_client, "op/maps", removal),
            (own, "kubectl", removal),
            (own, "op/maps", removal | {"data": {"more": ""}}),
            (own, "op/maps", {"metadata": {"finalizers": []}}),
        ):
            with pytest.raises(ck.Forbidden, match="frozen"):
                await client.patch(ConfigMap, "a", patch, field_manager=field_manager)
        may_finish.set()
        await ck.until(kube_client, ConfigMap, "a", lambda x: x.metadata.finalizers == [THEIRS])


async def test_hooks_answer_until_the_controllers_have_drained(kube_client):
    running, stored = asyncio.Event(), []

    async def stamp(old, new, request):
        new.data = {"by": "hook"}

    async def reconcile(key, ctx):
        running.set()
        await eventually(lambda: not manager.health().ready and leaving)
        stored.append(await ctx.client.create(config_map("late")))

    await kube_client.create(Secret(metadata=ck.ObjectMeta(name="a")))
    runnables = ck.Controller(Secret, reconcile), Webhooks(Mutator(ConfigMap, stamp, labels="try"))
    manager = ck.Manager(*runnables, client=kube_client, namespaces=[kube_client.namespace])
    leaving = False
    async with register_webhooks(kube_client, manager), manager:
        await running.wait()
        leaving = True
    assert [each.data for each in stored] == [{"by": "hook"}]


async def test_admission_hooks_start_after_the_services_that_come_before_them(kube_client):
    webhooks, seen = Webhooks(Validator(ConfigMap, needs_secret, labels="try")), []

    @contextlib.asynccontextmanager
    async def database():
        seen.append(webhooks.serving)
        yield

    manager = ck.Manager(database(), webhooks, client=kube_client)
    async with register_webhooks(kube_client, manager), manager:
        assert (seen, webhooks.serving) == ([False], True)
