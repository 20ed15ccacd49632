"""Which installation of an operator cleans up an object, and that one of them does."""

import asyncio
import hashlib
import math

import pytest

import controllerkit as ck
from controllerkit.admission import Validator
from tests.support import eventually
from tests.support.operators import Gadget, Runs, gadget, quiet

pytestmark = pytest.mark.usefixtures("gadgets")

OURS = "example.com/cleanup"


@pytest.fixture
def cleaned():
    return []


@pytest.fixture
def installation(running, cleaned):
    def start(region=None, finalizer=OURS, **options):
        async def cleanup(obj, ctx):
            cleaned.append((region, obj.metadata.name, obj.spec.size))

        selector = ck.ListOptions(labels=region) if region else None
        finalizer = ck.Finalizer(finalizer, cleanup)
        controller = ck.Controller(Gadget, Runs(), options=selector, finalizer=finalizer)
        return running(controller, **{"name": "op", **options})

    return start


async def test_the_claim_never_changes(kube_client, installation):
    await kube_client.create(gadget("a", labels={"region": "eu"}))
    async with installation("region=eu") as manager:
        await quiet(manager)
    text = f"example.com/cleanup of op/gadget in {kube_client.namespace}; labels region=eu"
    name, value = (hashlib.sha256(each.encode()).hexdigest()[:16] for each in (OURS, text))
    annotations = (await kube_client.get(Gadget, "a")).metadata.annotations
    assert annotations == {f"controllerkit.dev/finalizer-{name}": f"{value} {text}"}


@pytest.mark.parametrize("made_by_an_older_release", [False, True])
async def test_only_the_installation_that_claimed_an_object_cleans_it_up(
    kube_client, installation, cleaned, made_by_an_older_release
):
    finalizers = [OURS] if made_by_an_older_release else None
    for name in ("stays", "moves", "leaves"):
        await kube_client.create(gadget(name, labels={"region": "eu"}, finalizers=finalizers))
    async with installation("region=us") as us:
        async with installation("region=eu") as eu:
            await quiet(eu)
            await kube_client.patch(Gadget, "moves", {"metadata": {"labels": {"region": "us"}}})
            await quiet(us)
        for name in ("moves", "leaves"):
            await kube_client.patch(Gadget, name, {"metadata": {"labels": None}})
        for name in ("stays", "moves", "leaves"):
            await kube_client.delete(Gadget, name)
        await quiet(us)
        assert cleaned == [("region=us", "moves", 0)]
        async with installation("region=eu") as eu:
            await quiet(eu)
    assert sorted(cleaned[1:]) == [("region=eu", "leaves", 0), ("region=eu", "stays", 0)]
    assert await kube_client.list(Gadget, ck.ListOptions(kube_client.namespace)) == []


async def test_an_unselected_object_of_an_older_release_is_cleaned_up(
    kube_client, installation, cleaned
):
    obj = await kube_client.create(gadget("a", finalizers=[OURS]))
    await kube_client.delete(Gadget, "a")
    async with installation("region=eu"):
        await ck.until_deleted(kube_client, obj, timeout=30)
    assert cleaned == [("region=eu", "a", 0)]


async def test_installations_that_both_select_an_object_do_not_fight(
    kube_client, installation, proxy
):
    await kube_client.create(gadget("a", labels={"region": "eu"}))
    async with installation("region=eu") as one, installation("region") as other:
        for manager in (one, other, one, other):
            await quiet(manager)
    assert len(proxy.sent(verb="patch")) <= 4


async def test_a_claim_that_a_transform_hides_is_written_once(kube_client, installation, proxy):
    def bare(obj):
        obj.metadata.annotations = None
        return obj

    await kube_client.create(gadget("a"))
    async with installation(caches=[ck.CacheOptions(Gadget, transform=bare)]) as manager:
        for size in (1, 2):
            await kube_client.patch(Gadget, "a", {"spec": {"size": size}})
            await quiet(manager)
    assert len(proxy.sent(verb="patch")) <= 2


async def test_a_namespace_that_a_restart_dropped_is_still_cleaned_up(
    kube_client, installation, cleaned
):
    home = kube_client.namespace
    await kube_client.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": f"{home}-2"}}
    )
    ours = await kube_client.create(gadget("ours", 3, namespace=f"{home}-2"))
    async with installation(namespaces=[home, f"{home}-2"]) as manager:
        await quiet(manager)
    theirs = await kube_client.create(gadget("theirs", namespace=f"{home}-2", finalizers=[OURS]))
    async with installation(namespaces=[home]) as manager:
        for obj in (theirs, ours):
            await kube_client.delete(Gadget, ck.Key.of(obj))
        await ck.until_deleted(kube_client, ours, timeout=30)
        await quiet(manager)
    await kube_client.patch(Gadget, ck.Key.of(theirs), {"metadata": {"finalizers": None}})
    assert cleaned == [(None, "ours", 3)]


@pytest.mark.parametrize("region", [None, "region=eu"])
async def test_an_object_whose_delete_overlooked_the_finalizer_is_cleaned_up(
    kube_client, installation, cleaned, serving, region
):
    asked, may_go = asyncio.Event(), asyncio.Event()

    async def slow(old, new, request):
        asked.set()
        await may_go.wait()

    await kube_client.create(gadget("a", 3, labels={"region": "eu"}))
    async with serving(Validator(Gadget, slow, operations=["DELETE"])):
        deleting = asyncio.create_task(kube_client.delete(Gadget, "a"))
        await asked.wait()
        async with installation(region) as manager:
            await ck.until(kube_client, Gadget, "a", lambda obj: obj.metadata.finalizers, 30)
            may_go.set()
            await deleting
            assert await kube_client.get(Gadget, "a") is None
            await eventually(lambda: cleaned)
            await quiet(manager)
    assert cleaned == [(region, "a", 3)]


@pytest.mark.parametrize("region", [None, "region=eu"])
@pytest.mark.parametrize("seen", ["late", "by a list"])
async def test_an_object_whose_finalizer_a_person_removed_is_not_cleaned_up(
    kube_client, installation, cleaned, proxy, region, seen
):
    await kube_client.create(gadget("a", labels={"region": "eu"}))
    async with installation(region) as manager:
        await quiet(manager)
        with proxy.delay_events(math.inf) if seen == "late" else proxy.drop_events():
            await kube_client.patch(Gadget, "a", {"metadata": {"finalizers": None, "labels": None}})
            await kube_client.delete(Gadget, "a")
            if seen == "by a list":
                await quiet(manager)
        await quiet(manager)
    assert cleaned == []


async def test_a_finalizer_may_have_no_domain(kube_client, installation, cleaned):
    obj = await kube_client.create(gadget("a", finalizers=["redisFinalizer"]))
    async with installation(finalizer="redisFinalizer"):
        await kube_client.delete(Gadget, "a")
        await ck.until_deleted(kube_client, obj, timeout=30)
    assert cleaned == [(None, "a", 0)]


def test_a_bad_finalizer_is_refused_with_the_step():
    for name in ("orphan", "a b", "a/b/c", ""):
        with pytest.raises(ValueError, match="is named like"):
            ck.Finalizer(name, lambda obj, ctx: None)
    with pytest.raises(TypeError, match="no blocking=, so leave that out"):
        ck.Finalizer(OURS, lambda obj, ctx: None, blocking=True)
