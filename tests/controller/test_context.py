import asyncio
import math

import pytest
from kubernetes_asyncio import client as models

import controllerkit as ck
from controllerkit.kinds.core.v1 import Secret
from tests.support import eventually
from tests.support.operators import Gadget, Runs, config_map, gadget, quiet

pytestmark = pytest.mark.usefixtures("gadgets")

MAP = "v1/ConfigMap"


@pytest.fixture
def once(kube_client, running):
    """`await once(fn)` returns or raises what `fn(obj, ctx)` does in the first run of a Gadget."""

    async def run(function, *, client=None, **options):
        outcome = asyncio.get_running_loop().create_future()

        async def reconcile(key, ctx):
            if not outcome.done():
                try:
                    outcome.set_result(await function(await ctx.get(Gadget, key), ctx))
                except Exception as error:
                    outcome.set_exception(error)

        await kube_client.create(gadget("a"))
        async with running(ck.Controller(Gadget, reconcile, **options), client=client):
            return await outcome

    return run


async def test_string_is_a_name_in_the_namespace_of_the_key(kube_client, control_plane, once):
    async def read(obj, ctx):
        assert ctx.client.namespace != obj.metadata.namespace
        return [await ctx.get(Secret, "password", live=live) for live in (False, True)]

    await kube_client.create(Secret(metadata=ck.ObjectMeta(name="password"), data={"a": b"\xff"}))
    found = await once(read, client=control_plane.client(), reads=[Secret])
    assert [secret.data for secret in found] == [{"a": b"\xff"}] * 2


async def test_text_from_an_object_reaches_no_other_namespace_or_path(once, proxy):
    async def misuse(obj, ctx):
        for name in ("kube-system/token", ".", ".."):
            for call in (
                ctx.get(MAP, name),
                ctx.get(MAP, name, live=True),
                ctx.apply(config_map(name)),
                ctx.create_if_missing(config_map(name)),
            ):
                with pytest.raises(ValueError, match="name"):
                    await call

    await once(misuse, owns=[MAP])
    assert {request.verb for request in proxy.sent(resource="configmaps")} <= {"list", "watch"}


async def test_live_reads_see_what_the_cache_has_not(kube_client, kube_namespace, once, proxy):
    async def read(obj, ctx):
        proxy.delay_events(math.inf)
        await kube_client.create(config_map("new", labels={"new": "yes"}))
        options = ck.ListOptions(kube_namespace, labels="new")
        return [
            (
                bool(await ctx.get(MAP, "new", live=live)),
                len(await ctx.list(MAP, options, live=live)),
            )
            for live in (False, True)
        ]

    assert await once(read, reads=[MAP]) == [(False, 0), (True, 1)]


async def test_reads_include_writes_through_the_managers_client(once, proxy):
    async def write_and_read(obj, ctx):
        proxy.delay_events(math.inf)
        await ctx.manager.client.create(config_map("new"))
        return await ctx.get(MAP, "new")

    assert await once(write_and_read, reads=[MAP])
    assert not proxy.sent(verb="get", resource="configmaps")


async def test_models_go_in_and_come_out(kube_client, once):
    async def use_models(obj, ctx):
        service = models.V1Service(
            metadata=models.V1ObjectMeta(name="web"),
            spec=models.V1ServiceSpec(type="ExternalName", external_name="example.com"),
        )
        applied = await ctx.apply(service, owner=obj)
        child = models.V1ConfigMap(metadata=models.V1ObjectMeta(name="child"))
        created = await ctx.create_if_missing(child, owner=applied)
        async with ctx.status(applied) as status:
            ck.set_condition(status, "Seen", True, "Reconciled")
        return applied, created, await ctx.get(models.V1Service, "web")

    applied, created, read = await once(use_models, owns=[models.V1Service], reads=[MAP])
    assert isinstance(applied, models.V1Service)
    assert created.metadata.owner_references[0].uid == applied.metadata.uid
    assert [condition.type for condition in read.status.conditions] == ["Seen"]


async def test_apply_takes_a_field_back_from_another_manager(kube_client, once):
    async def apply(obj, ctx):
        return await ctx.apply(config_map("shared", {"a": "ours"}), adopt=True)

    await kube_client.apply(config_map("shared", {"a": "theirs", "b": "theirs"}))
    assert (await once(apply, reads=[MAP]))["data"] == {"a": "ours", "b": "theirs"}


async def test_status_is_written_when_its_block_raises(kube_client, once):
    async def fail(obj, ctx):
        async with ctx.status(obj) as status:
            status.note = "broken"
            raise OSError("no")

    with pytest.raises(OSError, match="no"):
        await once(fail)
    assert (await kube_client.get(Gadget, "a")).status.note == "broken"


async def test_reading_its_own_object_does_not_get_past_when(kube_client, running):
    runs = Runs()

    async def reconcile(key, ctx):
        await runs(key)
        await ctx.get(Gadget, key)

    await kube_client.create(gadget("a"))
    async with running(ck.Controller(Gadget, reconcile, when=ck.generation_changed)) as manager:
        await quiet(manager)
        await kube_client.patch(Gadget, "a", {"metadata": {"labels": {"a": "b"}}})
        await quiet(manager)
    assert runs == {"a": 1}


async def test_undeclared_kind_is_watched_until_its_controller_stops(kube_client, running, proxy):
    async def reconcile(key, ctx):
        await ctx.get(MAP, "settings")

    await kube_client.create(gadget("a"))
    controller = ck.Controller(Gadget, reconcile)
    async with running(controller) as manager:
        await eventually(lambda: proxy.open_watches(resource="configmaps"))
        await kube_client.delete(Gadget, "a")
        await quiet(manager)
        await eventually(lambda: len(proxy.open_watches(resource="configmaps")) == 1)
        await manager.stop(controller)
        await eventually(lambda: not proxy.open_watches(resource="configmaps"))


async def test_the_clients_apply_does_not_revive_what_the_cache_still_has(
    kube_client, in_run, owner, proxy
):
    await quiet(in_run.manager)
    proxy.delay_events(float("inf"))
    await kube_client.delete(Gadget, "owner")
    with pytest.raises(ck.PermanentError, match="no apply creates the reconciled object"):
        await in_run(lambda ctx: ctx.client.apply(gadget("owner")), "owner")
    assert await kube_client.get(Gadget, "owner") is None


async def test_the_clients_apply_does_not_create_the_reconciled_object(kube_client, in_run):
    with pytest.raises(ck.PermanentError, match="no apply creates the reconciled object"):
        await in_run(lambda ctx: ctx.client.apply(gadget("job")))
    assert await kube_client.get(Gadget, "job") is None
    await in_run(lambda ctx: ctx.client.apply(gadget("another")))
    await in_run(lambda ctx: ctx.client.create(gadget("job")))
    applied = await in_run(lambda ctx: ctx.client.apply(gadget("job", 2), force=True))
    assert applied.spec.size == 2
