import math

import pytest

import controllerkit as ck
from tests.support import eventually
from tests.support.operators import Gadget, Runs, config_map, gadget, quiet

pytestmark = pytest.mark.usefixtures("gadgets")

MAP = "v1/ConfigMap"
OURS = "example.com/cleanup"


class Story(list):
    """Records reconciles and clean-ups. `results` are what the clean-ups raise or return."""

    def controller(self, results=(), replaces=(), **options):
        results = list(results)

        async def reconcile(key, ctx):
            obj = await ctx.get(Gadget, key)
            self.append(("reconcile", obj and obj.metadata.finalizers))

        async def cleanup(obj, ctx):
            self.append(("cleanup", obj.spec.size))
            result = results.pop(0) if results else None
            if isinstance(result, Exception):
                raise result
            return result

        finalizer = ck.Finalizer(OURS, cleanup, replaces=replaces)
        return ck.Controller(Gadget, reconcile, finalizer=finalizer, **options)

    def cleanups(self):
        return [size for what, size in self if what == "cleanup"]


async def finalizers(client):
    obj = await client.get(Gadget, "a")
    return obj and obj.metadata.finalizers


async def test_finalizer_is_added_first_and_removed_only_by_a_successful_cleanup(
    kube_client, running
):
    story = Story()
    results = [OSError("busy"), ck.Requeue(after=0.01)]
    obj = await kube_client.create(gadget("a", 3))
    async with running(story.controller(results, when=lambda old, new: old is None)) as manager:
        await quiet(manager)
        await kube_client.delete(Gadget, "a")
        await ck.until_deleted(kube_client, obj, timeout=30)
        await quiet(manager)
    assert story == [("reconcile", [OURS]), *[("cleanup", 3)] * 3, ("reconcile", None)]


@pytest.mark.parametrize("while_stopped", [False, True])
async def test_object_that_left_the_selector_is_still_cleaned_up(
    kube_client, running, while_stopped
):
    story = Story()
    controller = story.controller(options=ck.ListOptions(labels="mine"))
    obj = await kube_client.create(gadget("a", 3, labels={"mine": "yes"}))
    async with running(controller) as manager:
        await eventually(lambda: story)
        await kube_client.patch(Gadget, "a", {"metadata": {"labels": None}})
        await quiet(manager)
        if while_stopped:
            await manager.stop(controller)
        await kube_client.delete(Gadget, "a")
        if while_stopped:
            await manager.start(controller)
        await ck.until_deleted(kube_client, obj, timeout=30)
    assert story.cleanups() == [3]


async def test_lagging_watch_brings_no_reconcile_after_the_cleanup_began(
    kube_client, running, proxy
):
    story = Story()
    selected = {"verb": "watch", "where": lambda request: "labelSelector" in request.query}
    await kube_client.create(gadget("a", 3, finalizers=[OURS]))
    controller = story.controller(
        [ck.Requeue(after=3600)] * 9, options=ck.ListOptions(labels="mine")
    )
    async with running(controller):
        with proxy.delay_events(math.inf, **selected) as lag:
            await kube_client.patch(Gadget, "a", {"metadata": {"labels": {"mine": "yes"}}})
            await eventually(lambda: lag.hits)
            with proxy.drop_events(**selected) as later:
                await kube_client.delete(Gadget, "a")
                await eventually(lambda: later.hits and story.cleanups())
        marker = ["example.com/marker"]
        await kube_client.create(gadget("b", 1, labels={"mine": "yes"}, finalizers=marker))
        await eventually(lambda: ("reconcile", [*marker, OURS]) in story)
    assert ("reconcile", [OURS]) not in story


@pytest.mark.parametrize("terminating", [False, True])
async def test_finalizer_of_an_earlier_operator_is_taken_over(kube_client, running, terminating):
    story, old = Story(), "kopf.zalando.org/KopfFinalizerMarker"
    await kube_client.create(gadget("a", 3, finalizers=["example.com/other", old]))
    if terminating:
        await kube_client.delete(Gadget, "a")
    async with running(story.controller(replaces=[old])) as manager:
        await quiet(manager)
    assert await finalizers(kube_client) == ["example.com/other", *([] if terminating else [OURS])]
    assert story.cleanups() == ([3] if terminating else [])


async def test_concurrent_edits_of_the_list_lose_and_revive_nothing(kube_client, running, proxy):
    story = Story()

    async def set_to(*names):
        await kube_client.patch(Gadget, "a", {"metadata": {"finalizers": names}})

    async def meddle(manager):
        proxy.delay_events(math.inf)
        await set_to("example.com/new", "example.com/last")

    async def cleanup(obj, ctx):
        await set_to(OURS, "example.com/last")

    await kube_client.create(gadget("a", finalizers=["example.com/old"]))
    controller = story.controller()
    controller.finalizer.cleanup = cleanup
    async with running(controller, initial_sync=meddle) as manager:
        await eventually(lambda: story)
        assert await finalizers(kube_client) == ["example.com/new", "example.com/last", OURS]
        await manager.client.delete(Gadget, "a")
        await quiet(manager)
    assert await finalizers(kube_client) == ["example.com/last"]


async def test_object_deleted_before_the_finalizer_lands_is_not_reconciled(
    kube_client, running, proxy
):
    story = Story()

    async def delete_unseen(manager):
        proxy.delay_events(math.inf)
        await kube_client.delete(Gadget, "a")

    await kube_client.create(gadget("a", finalizers=["example.com/other"]))
    async with running(story.controller(), initial_sync=delete_unseen) as manager:
        await quiet(manager)
    assert (story, await finalizers(kube_client)) == ([], ["example.com/other"])


async def test_replaced_finalizer_of_an_object_that_never_was_ours_stays(kube_client, running):
    cleaned = []

    async def cleanup(obj, ctx):
        cleaned.append(obj["metadata"]["name"])

    controller = ck.Controller(
        MAP,
        Runs(),
        options=ck.ListOptions(labels="migrated=yes"),
        finalizer=ck.Finalizer("example.com/new", cleanup, replaces=["example.com/old"]),
    )
    await kube_client.create(config_map("theirs", finalizers=["example.com/old"]))
    async with running(controller) as manager:
        await kube_client.delete(MAP, "theirs")
        await quiet(manager)
    assert (cleaned, await kube_client.get(MAP, "theirs") is not None) == ([], True)


async def test_transform_that_drops_finalizers_erases_nobodys(kube_client, running):
    def slim(obj):
        obj.metadata = ck.ObjectMeta(name=obj.metadata.name, namespace=obj.metadata.namespace)
        return obj

    async def cleanup(obj, ctx):
        pass

    runs = Runs()
    controller = ck.Controller(Gadget, runs, finalizer=ck.Finalizer("example.com/ours", cleanup))
    await kube_client.create(gadget("a", finalizers=["example.com/theirs"]))
    async with running(controller, caches=[ck.CacheOptions(Gadget, transform=slim)]):
        await eventually(lambda: runs["a"])
    stored = await kube_client.get(Gadget, "a")
    assert stored.metadata.finalizers == ["example.com/theirs", "example.com/ours"]
