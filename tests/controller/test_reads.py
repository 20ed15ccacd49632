import asyncio
import math

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.controller.loop.subscriptions import Readers
from controllerkit.testing import install
from controllerkit.watch import Cache, Entry
from tests.support import eventually
from tests.support.operators import Gadget, Runs, config_map, gadget, new_kinds, quiet, runner_of

pytestmark = pytest.mark.usefixtures("gadgets")

MAP = "v1/ConfigMap"


def reading(read, runs, **options):
    async def reconcile(key, ctx):
        runs[key.name] += 1
        await read(key, ctx)

    return ck.Controller(Gadget, reconcile, reads=[MAP], **options)


async def test_miss_wakes_its_reader_and_no_other(kube_client, running):
    runs = Runs()
    for name in "ab":
        await kube_client.create(gadget(name))
    async with running(reading(lambda key, ctx: ctx.get(MAP, key.name), runs)) as manager:
        await quiet(manager)
        await kube_client.create(config_map("a"))
        await quiet(manager)
    assert runs == {"a": 2, "b": 1}


@pytest.mark.parametrize("by", ["label", "set", "index", "field"])
async def test_list_wakes_when_an_object_enters_or_leaves_it(kube_client, running, by):
    runs, found = Runs(), {}

    async def read(key, ctx):
        query = {
            "label": {"options": ck.ListOptions(labels={"for": key.name})},
            "set": {"options": ck.ListOptions(labels=f"for in ({key.name}, nobody),!other")},
            "field": {"options": ck.ListOptions(fields={"data.for": key.name})},
            "index": {"index": ("for", key.name)},
        }[by]
        found[key.name] = len(await ctx.list(MAP, **query))

    for name in "abc":
        await kube_client.create(gadget(name))
    caches = [ck.CacheOptions(MAP, indexes={"for": lambda obj: obj["data"]["for"]})]
    async with running(reading(read, runs), caches=caches) as manager:
        await quiet(manager)
        for target in "ab":
            await kube_client.apply(config_map("x", {"for": target}, labels={"for": target}))
            await quiet(manager)
    assert runs == {"a": 3, "b": 2, "c": 1}
    assert found == {"a": 0, "b": 1, "c": 0}


@pytest.mark.parametrize(("fails", "woken"), [(False, 0), (True, 1)])
async def test_success_replaces_subscriptions_and_failure_adds_to_them(
    kube_client, running, fails, woken
):
    runs = Runs()

    async def read(key, ctx):
        size = (await ctx.get(Gadget, key)).spec.size
        await ctx.get(MAP, f"map-{size}")
        if size and fails:
            raise ck.PermanentError("no")

    await kube_client.create(gadget("a"))
    async with running(reading(read, runs)) as manager:
        await quiet(manager)
        await kube_client.patch(Gadget, "a", {"spec": {"size": 1}})
        await quiet(manager)
        await kube_client.create(config_map("map-0"))
        await quiet(manager)
    assert runs["a"] == 2 + woken


async def test_change_between_a_read_and_the_end_of_its_run_wakes_the_key(kube_client, running):
    seen = []

    async def read(key, ctx):
        seen.append(await ctx.get(MAP, "x") is not None)
        if not seen[-1]:
            await kube_client.create(config_map("x"))
            await eventually(lambda: ctx.manager.get(MAP, "x"))

    await kube_client.create(gadget("a"))
    async with running(reading(read, Runs())):
        await eventually(lambda: seen == [False, True])


async def test_deleted_key_leaves_nothing_behind(kube_client, running):
    async def read(key, ctx):
        if await ctx.get(Gadget, key):
            await ctx.get(MAP, "x")
            await ctx.list(MAP, ck.ListOptions(labels="a=b"))

    await kube_client.create(gadget("a"))
    controller = reading(read, Runs())
    async with running(controller) as manager:
        await quiet(manager)
        runner = runner_of(manager, controller)
        assert sum(bool(state.reads) for _, state in runner.keys.states()) == 1
        await kube_client.delete(Gadget, "a")
        await quiet(manager)
        assert not (list(runner.keys.states()) or any(runner.view.readers.values()))


async def test_events_2_s_late_make_no_duplicate_children(
    kube_client, kube_namespace, running, proxy
):
    mine = ck.ListOptions(namespace=kube_namespace, labels="mine")

    async def reconcile(key, ctx):
        if len(await ctx.list(MAP, mine)) < 15:
            await ctx.client.create(config_map(None, generateName="c-", labels={"mine": "yes"}))
            return ck.Requeue()
        return None

    await kube_client.create(gadget("a"))
    proxy.delay_events(2)
    async with running(ck.Controller(Gadget, reconcile, reads=[MAP])) as manager:
        await kube_client.create(config_map("first"))
        await eventually(lambda: manager.get(MAP, "first"))
        await quiet(manager)
    assert len(await kube_client.list(MAP, mine)) == 15


async def test_object_that_loses_the_selected_label_is_not_created_again_in_a_loop(
    kube_client, running, proxy
):
    async def reconcile(key, ctx):
        await ctx.create_if_missing(config_map("x", labels={"mine": "yes"}))

    await kube_client.create(gadget("a"))
    narrowed = [ck.CacheOptions(MAP, options=ck.ListOptions(labels="mine"))]
    async with running(ck.Controller(Gadget, reconcile, reads=[MAP]), caches=narrowed) as manager:
        await quiet(manager)
        with proxy.no_writes():
            await kube_client.patch(MAP, "x", {"metadata": {"labels": None}})
            await quiet(manager)
    assert len(proxy.sent(verb="create", resource="configmaps")) == 1


async def test_read_that_no_watch_covers_goes_to_the_server_and_is_repeated(running, timings):
    timings(unwatched=0.05)
    seen = []

    async def reconcile(key, ctx):
        seen.append(await ctx.get("v1/Service", ck.Key("default", "kubernetes")))

    reconciler = ck.Reconciler("outside", reconcile)
    reconciler.enqueue(1)
    narrowed = [ck.CacheOptions("v1/Service", options=ck.ListOptions(labels="ours"))]
    async with running(reconciler, namespaces=["default"], caches=narrowed):
        await eventually(lambda: len(seen) >= 3)
    assert all(seen)


async def test_own_object_outside_the_options_reads_as_none_and_others_do_not(kube_client, running):
    seen = []

    async def reconcile(key, ctx):
        seen.append([await ctx.get(Gadget, name) is not None for name in "ab"])

    await kube_client.create(gadget("a", labels={"mine": "yes"}))
    await kube_client.create(gadget("b"))
    async with running(ck.Controller(Gadget, reconcile, options=ck.ListOptions(labels="mine"))):
        await eventually(lambda: seen)
        await kube_client.patch(Gadget, "a", {"metadata": {"labels": None}})
        await eventually(lambda: seen == [[True, True], [False, True]])


async def test_undeclared_kind_gets_one_informer_and_one_log_line(kube_client, running, proxy):
    async def reconcile(key, ctx):
        await asyncio.gather(ctx.get("secrets", "x"), ctx.list("v1/Secret"))

    for name in "abcd":
        await kube_client.create(gadget(name))
    controller = ck.Controller(Gadget, reconcile)
    with capture_logs() as logs:
        async with running(controller) as manager:
            await eventually(
                lambda: sum(runner_of(manager, controller).workers.durations.counts) == 4
            )
            assert len(proxy.sent(resource="secrets", verb="list")) == 1
            await manager.stop(controller)
            await eventually(lambda: not proxy.open_watches())
    assert [line["kind"] for line in logs if "kind" in line] == ["v1/Secret"]


@pytest.mark.parametrize(
    ("kind", "key", "error", "message"),
    [
        ("secrets", "x", ck.Forbidden, "secrets"),
        ("secretz", "x", ck.KindNotServed, 'did you mean "secrets?"'),
        (MAP, "kube-system/x", ValueError, "contains"),
        (MAP, "..", ValueError, "not a name"),
    ],
)
async def test_read_that_cannot_be_answered_raises(running, proxy, kind, key, error, message):
    raised = []

    async def reconcile(_, ctx):
        with pytest.raises(error, match=message) as caught:
            await ctx.get(kind, key)
        raised.append(caught)

    proxy.answer(403, resource="secrets")
    reconciler = ck.Reconciler("reader", reconcile)
    reconciler.enqueue(1)
    async with running(reconciler) as manager:
        await eventually(lambda: raised)
        assert manager.health().ready


async def test_reads_include_a_delete_although_no_event_comes(kube_client, running, proxy):
    await kube_client.create(config_map("x"))
    async with running() as manager:
        assert await manager.get(MAP, "x")
        proxy.delay_events(math.inf)
        with proxy.answer(400, verb="list"):
            await manager.client.delete(MAP, "x")
            with pytest.raises(ck.ApiError):
                await manager.get(MAP, "x")
        assert await manager.get(MAP, "x") is None


def test_event_is_matched_against_few_of_3000_selectors(monkeypatch):
    cache = Cache(None, ck.CacheOptions(MAP))
    readers, matched = Readers(cache), []
    for n in range(3000):
        options = ck.ListOptions(namespace="shop", labels={"app": "web", "instance": f"i{n}"})
        readers.add(cache.query(options, None), n)
    matches = cache.store.matches
    monkeypatch.setattr(cache.store, "matches", lambda *a: matched.append(a) or matches(*a))
    labels = {"app": "web", "instance": "i77"}
    entry = Entry(ck.Key("shop", "x"), "uid", "1", 0, False, labels, None, {}, b"{}")
    assert readers.affected(None, entry) == {77}
    assert len(matched) <= 3


@pytest.mark.parametrize("narrowed", ["controller", "watch"])
async def test_list_of_a_watched_kind_is_not_narrowed(kube_client, running, narrowed):
    found, only = [], ck.ListOptions(labels="role=source")

    async def reconcile(key, ctx):
        found.append(len(await ctx.list(MAP)))

    await kube_client.create(config_map("source", labels={"role": "source"}))
    await kube_client.create(config_map("copy"))
    watch = ck.Watch(MAP, lambda obj: "source", only if narrowed == "watch" else None)
    kind, options = (MAP, only) if narrowed == "controller" else (Gadget, None)
    async with running(ck.Controller(kind, reconcile, options=options, watches=[watch])):
        await eventually(lambda: found)
    assert set(found) == {2}


async def test_given_up_key_whose_read_no_watch_covers_runs_again(kube_client, running):
    runs = Runs()

    async def reconcile(key, ctx):
        found = await ctx.get(MAP, "no-such-settings")
        runs[key.name] += 1
        if found is None:
            raise ck.PermanentError("the settings are missing")

    controller = ck.Controller(Gadget, reconcile, reads=[MAP])
    obj = await kube_client.create(gadget("a"))
    narrowed = [ck.CacheOptions(MAP, options=ck.ListOptions(labels="ours"))]
    async with running(controller, caches=narrowed) as manager:
        await eventually(lambda: runs["a"])
        await quiet(manager)
        assert runner_of(manager, controller).queue.pending(ck.Key.of(obj)) is not None


@pytest.mark.parametrize("working", [True, False])
async def test_deleted_keys_do_not_pile_up(kube_client, running, timings, working):
    timings(queued_deletes=3, remembered_absent=3)
    controller = reading(lambda key, ctx: ctx.get(MAP, "settings"), Runs())

    async def churn(manager):
        for number in range(20):
            await manager.client.create(gadget(f"g{number}"))
            await manager.client.delete(Gadget, f"g{number}")
        sizes.append(len(runner_of(manager, controller).queue))

    sizes = []
    async with running(controller, initial_sync=None if working else churn) as manager:
        if working:
            await churn(manager)
        await quiet(manager)
        assert 3 <= len(list(runner_of(manager, controller).keys.states())) < 6
    assert sizes[0] < 6


async def test_names_that_never_exist_do_not_pile_up_as_readers(kube_client, running, timings):
    timings(remembered_absent=5)
    runs = Runs()
    to_nowhere = ck.Watch(
        "v1/Secret", lambda s: [f"{s['metadata']['name']}-{n}" for n in range(40)]
    )
    controller = reading(lambda key, ctx: ctx.get(MAP, "settings"), runs, watches=[to_nowhere])
    async with running(controller) as manager:
        for name in "abc":
            await kube_client.create({**config_map(name), "kind": "Secret"})
        await eventually(lambda: len(runs) == 120)
        await quiet(manager)
        runs.clear()
        await kube_client.create(config_map("settings"))
        await quiet(manager)
        assert len(runs) == 5


async def test_an_undeclared_kind_that_nobody_reads_is_released_with_its_crd(kube_client, running):
    ((gvk, crd),) = new_kinds(1).items()
    await install(kube_client, crd)
    runs = Runs()

    async def read_once(key, ctx):
        if runs[key.name] == 1:
            await ctx.get(gvk, "missing")

    await kube_client.create(gadget("a"))
    async with running(reading(read_once, runs)) as manager:
        await eventually(lambda: runs)
        await quiet(manager)
        assert manager.health().kinds[str(gvk)].state == "running"
        await kube_client.delete("customresourcedefinitions", crd["metadata"]["name"])
        await eventually(lambda: str(gvk) not in manager.health().kinds)
        assert manager.health().ready
