import asyncio

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.queue import ExponentialBackoff
from controllerkit.testing import install, settle, skip_ahead


def config_map(name):
    return ConfigMap(metadata=ck.ObjectMeta(name=name))


async def test_settle_sees_a_change_that_the_watch_has_not_brought(
    proxy, kube_client, kube_namespace
):
    async def reconcile(key, ctx):
        owner = await ctx.get(ConfigMap, key)
        await ctx.apply(Secret(metadata=ck.ObjectMeta(name=key.name)), owner=owner)
        ctx.event(owner, "Copied", "made the Secret")

    copier = ck.Controller(ConfigMap, reconcile, owns=[Secret])
    async with ck.Manager(copier, client=proxy.client(), namespaces=[kube_namespace]) as manager:
        with proxy.drop_events():
            await kube_client.create(config_map("a"))
            await settle(manager)
        assert await kube_client.get(Secret, "a") is not None
        here = ck.ListOptions(namespace=kube_namespace)
        events = await kube_client.list("events.k8s.io/v1/Event", here)
        assert [event["reason"] for event in events] == ["Copied"]
        with proxy.no_writes():
            await settle(manager)


async def test_settle_follows_a_chain_of_writes_through_another_client(
    proxy, kube_client, kube_namespace
):
    async def reconcile(key):
        if len(key.name) < 4:
            await kube_client.apply(config_map(key.name + "a"))

    chain = ck.Controller(ConfigMap, reconcile)
    async with ck.Manager(chain, client=proxy.client(), namespaces=[kube_namespace]) as manager:
        with proxy.drop_events():
            await kube_client.create(config_map("a"))
            await settle(manager)
        assert await kube_client.get(ConfigMap, "aaaa") is not None


async def test_settle_returns_while_a_key_polls_quickly(kube_client, kube_namespace):
    runs = []

    async def reconcile(key):
        runs.append(key.name)
        return ck.Requeue(after=0.003)

    await kube_client.create(config_map("a"))
    poller = ck.Controller(ConfigMap, reconcile)
    async with ck.Manager(poller, client=kube_client, namespaces=[kube_namespace]) as manager:
        await settle(manager)
        assert "a" in runs


async def test_settle_waits_for_a_kind_that_was_just_installed(kube_client, kube_namespace):
    class Latecomer(ck.Resource, api_version="settle.example.com/v1"):
        pass

    seen = []
    builder = ck.per_kind(lambda gvk: ck.Controller(gvk, seen.append))
    manager = ck.Manager(client=kube_client, namespaces=[kube_namespace], builder=builder)
    async with manager:
        await manager.restart([Latecomer])
        await settle(manager)
        await install(kube_client, Latecomer)
        await kube_client.create(Latecomer(metadata=ck.ObjectMeta(name="a")))
        await settle(manager, timeout=30)
        assert seen == [ck.Key(kube_namespace, "a")]


async def test_settle_sits_out_a_passing_failure():
    runs = []

    async def reconcile(key):
        runs.append(key)
        if len(runs) < 4:
            raise OSError("not yet")

    flaky = ck.Reconciler("flaky", reconcile)
    async with ck.Manager(flaky) as manager:
        flaky.enqueue("a")
        await settle(manager)
        assert len(runs) == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"rate_limiter": ExponentialBackoff(60, 60)},
        {"rate_limiter": ExponentialBackoff(1e-6, 1e-6)},
        {"max_retries": 1},
    ],
)
async def test_settle_raises_the_error_of_a_key_that_still_fails(settings):
    async def reconcile(key):
        raise LookupError("no such disk")

    broken = ck.Reconciler("broken", reconcile, **settings)
    async with ck.Manager(broken) as manager:
        broken.enqueue("a")
        with pytest.raises(LookupError, match="no such disk") as caught:
            await settle(manager, timeout=60)
        assert caught.value.__notes__ == ['controller "broken" still fails for a']


async def test_settle_says_what_keeps_the_manager_busy():
    async def hang(key):
        await asyncio.Event().wait()

    slow = ck.Reconciler("slow", hang)
    async with ck.Manager(slow, drain_timeout=0) as manager:
        slow.enqueue("a")
        with pytest.raises(ck.WaitTimeout, match=r"slow runs a at .*test_settle.py:\d+ in .*hang"):
            await settle(manager, timeout=0.1)


async def test_settle_raises_what_killed_the_manager():
    async def service(manager):
        await asyncio.sleep(0)
        raise OSError("the disk is gone")

    async def hang(key):
        await asyncio.Event().wait()

    slow = ck.Reconciler("slow", hang)
    slow.enqueue("a")
    with pytest.raises(OSError, match="the disk is gone"):
        async with ck.Manager(slow, service, drain_timeout=0) as manager:
            await settle(manager)


async def test_skip_ahead_runs_what_falls_due_in_order_and_no_more():
    runs = []

    async def reconcile(seconds):
        runs.append(seconds)
        return ck.Requeue(after=seconds)

    timer = ck.Reconciler("timer", reconcile, workers=1)
    timer.enqueue(1000)
    timer.enqueue(2500)
    async with ck.Manager(timer) as manager:
        await skip_ahead(manager, 900)
        assert runs == [1000, 2500]
        await skip_ahead(manager, 2100)
        assert runs[2:] == [1000, 1000, 2500, 1000]


async def test_skip_ahead_keeps_the_count_of_retries():
    runs, given_up = [], []

    async def reconcile(key):
        runs.append(key)
        raise OSError("down")

    broken = ck.Reconciler(
        "broken",
        reconcile,
        rate_limiter=ExponentialBackoff(60, 600),
        max_retries=5,
        on_give_up=lambda key, error: given_up.append(key),
    )
    broken.enqueue("a")
    async with ck.Manager(broken) as manager:
        await skip_ahead(manager, 86400)
    assert (len(runs), given_up) == (6, ["a"])


async def test_wrong_arguments_are_named():
    manager = ck.Manager()
    with pytest.raises(RuntimeError, match="the manager is not started"):
        await settle(manager)
    with pytest.raises(TypeError, match="expected a Manager, not Reconciler"):
        await settle(ck.Reconciler("a", print))
    with pytest.raises(ValueError, match="timeout must be a positive"):
        await settle(manager, timeout=0)
    with pytest.raises(ValueError, match="seconds must be a finite number"):
        await skip_ahead(manager, float("inf"))
