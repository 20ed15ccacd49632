import asyncio
import gc
import itertools
import random
import tracemalloc
import weakref
from functools import partial

import psutil
import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import Secret
from controllerkit.queue import ExponentialBackoff
from controllerkit.testing import install
from tests.support import eventually, virtual_time
from tests.support.operators import Runs, config_map, new_kinds, quiet, thing

MAP, SECRET, SERVICE = (ck.GVK("", "v1", kind) for kind in ("ConfigMap", "Secret", "Service"))
CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"


def counting(runs):
    return ck.per_kind(lambda gvk: ck.Controller(gvk, runs))


def states(manager):
    return {name: status.state for name, status in manager.health().controllers.items()}


async def test_adding_a_kind_to_ten_sends_one_list_and_one_watch_and_reconciles_nothing_again(
    kube_client, running, proxy
):
    crds, runs = new_kinds(11), Runs()
    await install(kube_client, *crds.values())
    for gvk in crds:
        await kube_client.create(thing(gvk, gvk.kind.lower()))
    *ten, new = crds
    async with running(builder=counting(runs)) as manager:
        started = manager.started_at
        assert await manager.restart(ten) is True
        assert await manager.restart(reversed(ten)) is False
        await eventually(lambda: len(runs) == 10)
        before = len(proxy.requests)
        assert await manager.restart([*ten, new]) is True
        sent = [(r.verb, r.resource) for r in proxy.requests[before:]]
        assert sent == [("list", "thing10s"), ("watch", "thing10s")]
        await quiet(manager)
        assert list(runs.values()) == [1] * 11
        assert (manager.kinds, manager.started_at) == (set(crds), started)
        await manager.restart([new])
        await eventually(lambda: len(proxy.open_watches()) == 1)


async def test_rebuilt_controller_keeps_its_informer_and_force_relists(kube_client, running, proxy):
    runs, static, made = Runs(), Runs(), []

    def factory(gvk):
        made.append(gvk)
        return ck.Controller(gvk, runs)

    await kube_client.create(config_map("a"))
    fixed = ck.Controller(MAP, static, name="static")
    async with running(fixed, builder=ck.per_kind(factory)) as manager:
        await manager.restart(["configmaps"])
        await eventually(lambda: runs["a"] == 1)
        assert len(proxy.sent(verb="list")) == 1
        assert await manager.restart([MAP], force=True) is True
        await eventually(lambda: runs["a"] == 2)
        assert (len(proxy.sent(verb="list")), made, static["a"]) == (2, [MAP, MAP], 1)


async def test_a_kind_that_can_never_be_watched_says_so_and_the_rest_is_ready(kube_client, running):
    await kube_client.create(config_map("a"))
    runs = Runs()
    async with running(builder=counting(runs)) as manager:
        await manager.restart([MAP, "authentication.k8s.io/v1/TokenReview", "v1/ComponentStatus"])
        await eventually(lambda: runs["a"])
        health = manager.health()
        assert states(manager) == {
            "configmap": "running",
            "tokenreview": "unwatchable",
            "componentstatus": "unwatchable",
        }
        assert "has no list and no watch" in health.controllers["tokenreview"].reason
        assert health.ready


async def test_kinds_of_one_name_in_two_groups_both_run(running):
    async with running(builder=counting(Runs())) as manager:
        await manager.restart(["v1/Event", "events.k8s.io/v1/Event"])
        assert states(manager) == {"event": "running", "event.v1.events.k8s.io": "running"}


async def test_kind_waits_for_its_crd_and_resumes_after_it_is_deleted_and_installed_again(
    kube_client, running
):
    [(gvk, crd)], runs = new_kinds(1).items(), Runs()
    async with running(builder=counting(runs)) as manager:
        await manager.restart([gvk, MAP])
        for round_ in ("first", "second"):
            waiting = {"configmap": "running", "thing0": "waiting-for-kind"}
            await eventually(lambda waiting=waiting: states(manager) == waiting)
            assert gvk.group in manager.health().controllers["thing0"].reason
            assert not manager.health().ready
            await kube_client.create(config_map(f"map-{round_}"))
            await install(kube_client, crd)
            await kube_client.create(thing(gvk, round_))
            await eventually(lambda r=round_: runs[r] and runs[f"map-{r}"], timeout=15)
            await eventually(lambda: manager.health().ready)
            await ck.delete_and_wait(kube_client, crd, timeout=30)
    assert runs["map-first"] == 1


async def test_version_that_is_no_longer_served_is_not_taken_for_deletions(kube_client, running):
    [(gvk, crd)], seen = new_kinds(1).items(), []

    async def reconcile(key, ctx):
        seen.append(await ctx.get(gvk, key) is not None)

    async def serve(value):
        patch = [{"op": "replace", "path": "/spec/versions/0/served", "value": value}]
        await kube_client.patch(CRD, crd["metadata"]["name"], patch, "json")

    await install(kube_client, crd)
    await kube_client.create(thing(gvk, "a"))
    controller = ck.Controller(gvk, reconcile)
    async with running(controller) as manager:
        await eventually(lambda: seen)
        await serve(False)
        await eventually(lambda: states(manager) == {"thing0": "waiting-for-kind"})
        controller.enqueue_all()
        await serve(True)
        await eventually(lambda: seen == [True, True] and manager.health().ready)


async def test_permission_that_is_withdrawn_and_granted_affects_only_its_kind(
    kube_client, kube_namespace, running, proxy
):
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "reader"}}

    async def grant(*resources):
        rule = {"apiGroups": [""], "resources": resources, "verbs": ["list", "watch"]}
        await kube_client.apply(rbac | {"kind": "Role", "rules": [rule]})

    binding = {"roleRef": {"kind": "Role", "name": "reader"}, "kind": "RoleBinding"}
    await kube_client.create(rbac | binding | {"subjects": [{"kind": "User", "name": "reader"}]})
    await grant("configmaps", "secrets")
    runs, client = Runs(), proxy.client(user="reader", watch_silence=3)
    async with running(builder=counting(runs), client=client) as manager:
        await manager.restart([MAP, SECRET])
        await eventually(lambda: manager.health().ready)
        await grant("configmaps")
        await eventually(lambda: states(manager) == {"configmap": "running", "secret": "forbidden"})
        assert kube_namespace in manager.health().kinds["v1/Secret"].reason
        await kube_client.create(thing(SECRET, "meanwhile"))
        await grant("configmaps", "secrets")
        await eventually(lambda: runs["meanwhile"] and manager.health().ready)


async def test_200_restarts_under_churn_reconcile_every_last_state_and_stay_level(
    kube_client, running
):
    last, held, overlaps, chance = {}, set(), [], random.Random(1)

    async def reconcile(key, ctx):
        overlaps.extend(held & {key})
        held.add(key)
        await asyncio.sleep(chance.random() / 500)
        last[key.name] = (await ctx.get(MAP, key))["data"]["n"]
        held.remove(key)

    def builder(manager, gvks):
        return [ck.Controller(gvk, reconcile if gvk == MAP else Runs()) for gvk in gvks]

    async def churn():
        for n in itertools.count():
            written[f"m{n % 10}"] = str(n)
            await kube_client.apply(config_map(f"m{n % 10}", {"n": str(n)}))
            if done:
                return

    async def restarts(count):
        for n in range(count):
            await manager.restart([MAP, (SECRET, SERVICE)[n % 2]], force=n % 20 == 0)

    def level():
        gc.collect()
        # Each open connection has a TLS buffer of 256 kB, and sockets are counted on their own.
        traces = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(False, "*sslproto*")]
        )
        memory = sum(trace.size for trace in traces.traces)
        return len(asyncio.all_tasks()), psutil.Process().num_fds(), memory

    written, done = {}, False
    async with running(builder=builder, client=kube_client) as manager:
        writer = asyncio.create_task(churn())
        await restarts(140)
        tracemalloc.start()
        try:
            await restarts(10)
            tasks, sockets, memory = level()
            await restarts(50)
            done = True
            await writer
            await eventually(lambda: last == written)
            after = level()
        finally:
            tracemalloc.stop()
    assert not overlaps
    assert after[0] <= tasks and after[1] <= sockets + 2 and after[2] < memory + 300_000


# The rules of order need no cluster: these builders return reconcilers, on virtual time.


class Generations:
    """Builds one reconciler named "only" for each restart, and records who runs which key."""

    def __init__(self, work=None):
        self.log, self.made, self.work = [], [], work

    async def __call__(self, manager, gvks):
        generation = len(self.made)
        await asyncio.sleep(1)
        if SERVICE in gvks:
            raise OSError("cannot build")

        async def reconcile(key):
            self.log.append((generation, key, "begin"))
            if self.work:
                await self.work(manager, generation, key)
            self.log.append((generation, key, "end"))

        backoff = ExponentialBackoff(100, 1000, jitter=0)
        self.made.append(ck.Reconciler("only", reconcile, workers=2, rate_limiter=backoff))
        return self.made[-1:]


@virtual_time
async def test_concurrent_restarts_run_in_call_order():
    async with ck.Manager(builder=Generations()) as manager:
        calls = [manager.restart([gvk]) for gvk in (MAP, MAP, SERVICE, SECRET)]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert [str(result) for result in results] == ["True", "False", "cannot build", "True"]
        assert manager.kinds == {SECRET}


@pytest.mark.parametrize("fault", ["raises", "duplicate", "restart", "stop", "nonsense"])
@virtual_time
async def test_failed_build_leaves_the_old_set_running(fault):
    good = Generations()

    async def builder(manager, gvks):
        if gvks == {MAP} or fault == "raises":
            return await good(manager, gvks)
        if fault in ("restart", "stop"):
            await (manager.restart([MAP]) if fault == "restart" else manager.stop())
        return [ck.Reconciler("same", Runs()) for _ in "ab"] if fault == "duplicate" else None

    async with ck.Manager(builder=builder) as manager:
        await manager.restart([MAP])
        with pytest.raises(Exception, match=r"cannot build|a builder|two runnables"):
            await manager.restart([SERVICE])
        good.made[0].enqueue("a")
        await asyncio.sleep(1)
        assert (manager.kinds, good.log[-1]) == ({MAP}, (0, "a", "end"))


@virtual_time
async def test_cancelling_the_caller_does_not_cancel_the_restart():
    async with ck.Manager(builder=Generations()) as manager:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(manager.restart([MAP]), 0.5)
        await asyncio.sleep(1)
        assert (manager.kinds, states(manager)) == ({MAP}, {"only": "running"})


@virtual_time
async def test_waiting_and_backing_off_keys_pass_to_the_successor():
    async def work(manager, generation, key):
        if key == "failing" and not generation:
            raise OSError
        await asyncio.sleep(10)

    builder = Generations(work)
    async with ck.Manager(builder=builder) as manager:
        await manager.restart([MAP])
        for key in ("failing", "a", "b", "waiting"):
            builder.made[0].enqueue(key)
        await manager.restart([SECRET])
        builder.made[0].enqueue("late")
        await asyncio.sleep(50)
        assert (1, "failing", "begin") not in builder.log
        await asyncio.sleep(100)
    ended = [(generation, key) for generation, key, what in builder.log if what == "end"]
    assert ended == [(0, "a"), (0, "b"), (1, "waiting"), (1, "late"), (1, "failing")]


@virtual_time
async def test_restarts_from_the_replaced_controller_do_not_wait_and_its_successor_does():
    async def work(manager, generation, key):
        if not generation:
            await manager.restart([SECRET])
            returned.append(asyncio.get_running_loop().time() - start)
            for each in (key, "free"):
                builder.made[1].enqueue(each)
            await asyncio.sleep(60)

    builder, returned, start = Generations(work), [], asyncio.get_running_loop().time()
    async with ck.Manager(builder=builder) as manager:
        await manager.restart([MAP])
        for key in "ab":
            builder.made[0].enqueue(key)
        await asyncio.sleep(100)
    log = builder.log
    assert len(returned) == 2 and max(returned) < 3
    for key in "ab":
        assert (
            log.index((1, "free", "end"))
            < log.index((0, key, "end"))
            < log.index((1, key, "begin"))
        )


@pytest.mark.parametrize("moment", [0, 0.5, 5])
@virtual_time
async def test_shutdown_in_the_middle_of_a_restart_ends_cleanly(moment):
    builder = Generations(lambda *_: asyncio.sleep(10))
    async with ck.Manager(builder=builder) as manager:
        await manager.restart([MAP])
        builder.made[0].enqueue("a")
        await asyncio.sleep(0.1)
        restarts = asyncio.gather(*map(manager.restart, ([SECRET], [MAP])), return_exceptions=True)
        await asyncio.sleep(moment)
    assert all("manager" in str(error) for error in await restarts)
    assert builder.log == [(0, "a", "begin"), (0, "a", "end")]
    assert asyncio.all_tasks() == {asyncio.current_task()}


@virtual_time
async def test_initial_sync_may_choose_the_first_kinds():
    async def initial_sync(manager):
        await manager.restart([MAP])

    async with ck.Manager(builder=Generations(), initial_sync=initial_sync) as manager:
        assert states(manager) == {"only": "running"}


async def test_restarts_on_a_standby_keep_no_old_controller(running, kube_namespace):
    made = []

    def factory(gvk):
        made.append(weakref.ref(controller := ck.Controller(gvk, Runs())))
        return controller

    lease = ck.Lease("review", kube_namespace)
    async with running(lease=lease) as leader:
        await eventually(lambda: leader.is_leader)
        async with running(lease=lease, builder=ck.per_kind(factory)) as standby:
            for number in range(10):
                await standby.restart([MAP if number % 2 else "v1/Secret"])
            gc.collect()
            assert sum(ref() is not None for ref in made) <= 2


async def test_keys_do_not_pass_to_a_namesake_of_another_kind(kube_client, running):
    (first, crd1), (second, crd2) = (*new_kinds(1).items(), *new_kinds(1).items())
    await install(kube_client, crd1, crd2)
    await kube_client.create(thing(first, "only-in-first"))
    seen = set()

    def factory(gvk):
        async def reconcile(key):
            seen.add((gvk, key.name))
            return ck.Requeue(after=0)

        return ck.Controller(gvk, reconcile)

    async with running(builder=ck.per_kind(factory)) as manager:
        await manager.restart([first])
        await eventually(lambda: seen)
        await manager.restart([second])
        await quiet(manager)
    assert seen == {(first, "only-in-first")}


async def test_a_kind_that_a_fixed_controller_is_named_after_can_be_built_too(running):
    async with running(ck.Controller(MAP, Runs()), builder=counting(Runs())) as manager:
        await manager.restart([MAP])
        assert states(manager) == {"configmap": "running", "configmap.v1": "running"}


@pytest.mark.parametrize("fault", ["failing", "silent"])
async def test_a_new_kind_that_cannot_be_listed_holds_no_other_back(
    kube_client, proxy, running, fault
):
    runs = Runs()
    await kube_client.create(config_map("a", labels={"test": ""}))
    builder = ck.per_kind(
        lambda gvk: ck.Controller(gvk, runs, options=ck.ListOptions(labels="test"))
    )
    async with running(
        builder=builder, sync_timeout=3600, client=proxy.client(timeout=3600)
    ) as manager:
        rule = proxy.go_silent if fault == "silent" else partial(proxy.answer, 500)
        with rule(resource="secrets") as secrets:
            restart = asyncio.create_task(manager.restart(["v1/Secret", "v1/ConfigMap"]))
            await eventually(lambda: runs["a"] and secrets.hits)
            if fault == "failing":
                assert await asyncio.wait_for(restart, 30)
        proxy.cut_connections(resource="secrets")
        await restart


async def test_two_cache_options_for_one_kind_are_merged(kube_client, running):
    by_team = ck.CacheOptions(Secret, indexes={"team": lambda obj: obj.metadata.labels["team"]})
    by_name = ck.CacheOptions("secrets", indexes={"name": lambda obj: obj["metadata"]["name"]})
    caches = [ck.CacheOptions("v1/Secret", metadata_only=True), by_team, by_name]
    metadata = ck.ObjectMeta(name="a", labels={"team": "blue"})
    await kube_client.create(Secret(metadata=metadata, data={"key": b"value"}))
    async with running(caches=caches) as manager:
        for index in (("team", "blue"), ("name", "a")):
            (found,) = await manager.list(Secret, index=index)
            assert not found.data
