import asyncio
from contextlib import AsyncExitStack, suppress

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from tests.support import eventually
from tests.support.operators import Gadget, Runs, config_map, gadget, quiet

pytestmark = pytest.mark.usefixtures("gadgets")


async def test_reconcile_sees_create_update_and_delete(kube_client, running):
    seen = []

    async def reconcile(key, ctx):
        obj = await ctx.get(Gadget, key)
        seen.append(obj and obj.spec.size)

    await kube_client.create(gadget("a", 1))
    async with running(ck.Controller(Gadget, reconcile)):
        await eventually(lambda: seen == [1])
        await kube_client.patch(Gadget, "a", {"spec": {"size": 2}})
        await eventually(lambda: seen == [1, 2])
        await kube_client.delete(Gadget, "a")
        await eventually(lambda: seen == [1, 2, None])


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        (ck.generation_changed, ["add", "spec", "delete"]),
        (ck.labels_changed, ["add", "labels", "delete"]),
        (ck.annotations_changed, ["add", "annotations", "delete"]),
        (ck.any_of(ck.labels_changed, ck.generation_changed), ["add", "spec", "labels", "delete"]),
        (lambda old, new: old and old.spec.size < new.spec.size, ["spec", "delete"]),
    ],
)
async def test_when_filters_all_but_deletes(kube_client, running, when, expected):
    runs, woken = Runs(), []
    steps = {
        "add": lambda: kube_client.create(gadget("a")),
        "spec": lambda: kube_client.patch(Gadget, "a", {"spec": {"size": 2}}),
        "labels": lambda: kube_client.patch(Gadget, "a", {"metadata": {"labels": {"a": "b"}}}),
        "annotations": lambda: kube_client.patch(
            Gadget, "a", {"metadata": {"annotations": {"a": "b"}}}
        ),
        "delete": lambda: kube_client.delete(Gadget, "a"),
    }
    async with running(ck.Controller(Gadget, runs, when=when)) as manager:
        for name, step in steps.items():
            await step()
            await quiet(manager)
            woken += [name] * runs.pop("a", 0)
    assert woken == expected


async def test_enqueue_all_and_resync_ignore_when(kube_client, running):
    await kube_client.create(gadget("a"))
    by_hand, by_clock = Runs(), Runs()
    never = {"when": lambda old, new: False}
    first = ck.Controller(Gadget, by_hand, **never)
    second = ck.Controller(Gadget, by_clock, name="clock", resync=0.05, **never)
    async with running(first, second):
        await eventually(lambda: by_clock["a"] >= 3)
        assert not by_hand
        await asyncio.to_thread(first.enqueue_all)
        first.enqueue("other/b")
        await eventually(lambda: by_hand == {"a": 1, "b": 1})


async def test_key_of_the_wrong_scope_does_not_read_as_deleted(
    kube_client, kube_namespace, running
):
    await kube_client.create(gadget("a"))
    seen = []

    def controller(kind):
        async def reconcile(key, ctx):
            seen.append((key, await ctx.get(kind, key) is not None))

        return ck.Controller(kind, reconcile, when=lambda old, new: False)

    namespaced, cluster_scoped = controller(Gadget), controller("v1/Namespace")
    namespaced.enqueue("a")
    async with running(namespaced, cluster_scoped) as manager:
        await quiet(manager)
        namespaced.enqueue("a")
        await quiet(manager)
        await asyncio.to_thread(cluster_scoped.enqueue, "shop/default")
        await eventually(lambda: (ck.Key("", "default"), True) in seen)
    assert [each for each in seen if each[0].name == "a"] == [((kube_namespace, "a"), True)] * 2


async def test_when_decides_for_the_own_object_in_a_list_too(kube_client, running):
    runs = Runs()

    async def reconcile(key, ctx):
        await runs(key)
        await ctx.list(Gadget)

    for name in "ab":
        await kube_client.create(gadget(name))
    async with running(ck.Controller(Gadget, reconcile, when=ck.generation_changed)) as manager:
        await quiet(manager)
        await kube_client.patch(Gadget, "a", {"metadata": {"labels": {"a": "b"}}})
        await quiet(manager)
    assert runs == {"a": 1, "b": 2}


async def test_enqueue_all_before_the_start_is_kept(kube_client, running):
    await kube_client.create(gadget("a"))
    runs = Runs()
    controller = ck.Controller(Gadget, runs, when=lambda old, new: False)
    controller.enqueue_all()
    async with running(controller):
        await eventually(lambda: runs["a"] == 1)


async def test_child_wakes_its_controller_only(kube_client, running):
    runs = Runs()
    owner, _ = [await kube_client.create(gadget(name)) for name in "ab"]
    reference = {"apiVersion": Gadget.api_version, "kind": "Gadget", "name": "a"}
    reference |= {"uid": owner.metadata.uid}
    async with running(ck.Controller(Gadget, runs, owns=["v1/ConfigMap"])) as manager:
        await kube_client.create(config_map("loose", ownerReferences=[reference]))
        await quiet(manager)
        assert runs == {"a": 1, "b": 1}
        controlled = [reference | {"controller": True}]
        await kube_client.create(config_map("child", ownerReferences=controlled))
        await quiet(manager)
        await kube_client.delete("v1/ConfigMap", "child")
        await quiet(manager)
    assert runs == {"a": 3, "b": 1}


async def test_watch_maps_the_old_and_the_new_object(kube_client, running):
    runs = Runs()
    watch = ck.Watch("configmaps", lambda obj: obj["data"]["for"].split())
    await kube_client.create(config_map("pointer", {"for": "a"}))
    await kube_client.create(config_map("breaks-the-mapping"))
    async with running(ck.Controller(Gadget, runs, watches=[watch])) as manager:
        await quiet(manager)
        await kube_client.patch("configmaps", "pointer", {"data": {"for": "b c"}})
        await quiet(manager)
    assert runs == {"a": 2, "b": 1, "c": 1}


@pytest.mark.parametrize("entered", [True, False])
async def test_controller_runs_on_a_given_informer(
    kube_client, kube_namespace, running, proxy, entered
):
    sizes = []

    async def reconcile(key, ctx):
        await ctx.client.patch(Gadget, key, {"spec": {"size": 7}})
        sizes.append((await ctx.get(Gadget, key)).spec.size)

    await kube_client.create(gadget("a"))
    proxy.drop_events()
    async with proxy.client() as client, AsyncExitStack() as stack:
        informer = ck.Informer(client, Gadget, ck.ListOptions(namespace=kube_namespace))
        if entered:
            await stack.enter_async_context(informer)
        async with running(ck.Controller(informer, reconcile)):
            await eventually(lambda: sizes)
        assert set(sizes) == {7}
        if entered:
            assert informer.get("a").spec.size == 7


class Numbers(ck.Struct):
    size: int


async def test_object_that_does_not_fit_fails_only_its_key_with_a_log_line_and_an_event(
    kube_client, kube_namespace, running
):
    class Strict(ck.Resource, api_version="v1", kind="ConfigMap"):
        data: Numbers | None = None

    good = []

    async def reconcile(key, ctx):
        good.append((await ctx.get(Strict, key)).metadata.name)

    await kube_client.create(config_map("bad", {"size": "large"}))
    await kube_client.create(config_map("good"))
    in_namespace = ck.ListOptions(namespace=kube_namespace)
    with capture_logs() as logs:
        async with running(ck.Controller(Strict, reconcile, when=ck.annotations_changed)):
            events = await eventually(
                lambda: kube_client.list("events.k8s.io/v1/Event", in_namespace)
            )
            await eventually(lambda: good == ["good"])
    assert events[0]["regarding"]["name"] == "bad"
    assert "data.size" in events[0]["note"]
    assert any("data.size" in line.get("error", "") for line in logs)


async def test_log_lines_carry_controller_key_attempt_and_cause(
    kube_client, kube_namespace, running
):
    async def reconcile(key, ctx):
        ctx.log.info("mine")
        await ctx.get("v1/ConfigMap", "settings")
        if len(mine()) == 1:
            raise ck.Conflict("again")

    def mine():
        return [line for line in logs if line["event"] == "mine"]

    await kube_client.create(gadget("a"))
    with capture_logs() as logs:
        async with running(ck.Controller(Gadget, reconcile, reads=["v1/ConfigMap"])):
            await eventually(lambda: len(mine()) == 2)
            await kube_client.create(config_map("settings"))
            await eventually(lambda: len(mine()) == 3)
    assert {(line["controller"], line["key"]) for line in mine()} == {
        ("gadget", f"{kube_namespace}/a")
    }
    assert [(line["attempt"], line["woken_by"]) for line in mine()] == [
        (1, "start"),
        (2, "retry"),
        (1, f"add of v1/ConfigMap {kube_namespace}/settings"),
    ]


async def test_repeated_events_are_folded(kube_client, kube_namespace, running, proxy):
    async def reconcile(key, ctx):
        obj = await ctx.get(Gadget, key)
        for _ in range(50):
            ctx.event(obj, "Checked", "é" * 2000, warning=True)
            await asyncio.sleep(0.002)

    await kube_client.create(gadget("a"))
    async with running(ck.Controller(Gadget, reconcile)) as manager:
        await quiet(manager)
    options = ck.ListOptions(namespace=kube_namespace)
    [event] = await kube_client.list("events.k8s.io/v1/Event", options)
    assert (event["reason"], event["type"], event["series"]["count"]) == ("Checked", "Warning", 50)
    assert len(proxy.sent(resource="events")) < 6


async def test_an_event_in_a_terminating_namespace_is_dropped_without_a_warning(
    kube_client, running, proxy
):
    async def reconcile(key, ctx):
        if (obj := await ctx.get(Gadget, key)) is not None:
            ctx.event(obj, "Seen", "hello")

    held = gadget("a")
    held.metadata.finalizers = ["tests.example.com/hold"]
    await kube_client.create(held)
    await kube_client.delete("v1/Namespace", kube_client.namespace)

    async def refuses_new_objects():
        with suppress(ck.Forbidden):
            return not await kube_client.create(gadget("b"), dry_run=True)
        return True

    await eventually(refuses_new_objects)
    with capture_logs() as lines:
        async with running(ck.Controller(Gadget, reconcile)):
            await eventually(lambda: [r for r in proxy.sent(resource="events") if r.status == 403])
    await kube_client.patch(Gadget, "a", {"metadata": {"finalizers": None}})
    assert "cannot record Events" not in [line["event"] for line in lines]


async def test_events_that_cannot_be_written_neither_block_nor_fail(kube_client, running, proxy):
    done = []

    async def reconcile(key, ctx):
        ctx.event(await ctx.get(Gadget, key), "Seen", "hello")
        done.append(key.name)

    proxy.go_silent(resource="events")
    async with running(ck.Controller(Gadget, reconcile, workers=1)):
        for name in "ab":
            await kube_client.create(gadget(name))
        await eventually(lambda: done == ["a", "b"] and proxy.sent(resource="events"))
