"""Waiting, `condition=`, and what a status shares with other writers."""

import asyncio
import math

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.queue import ExponentialBackoff
from controllerkit.testing import install, settle
from tests.apply.support import workload
from tests.support import eventually
from tests.support.operators import Gadget, config_map, gadget, new_kinds, quiet, thing

pytestmark = pytest.mark.usefixtures("gadgets")


def with_block(block, kind=Gadget, condition="Ready", **options):
    async def reconcile(key, ctx):
        if obj := await ctx.get(kind, key):
            async with ctx.status(obj, condition=condition) as status:
                await block(obj, status, ctx)

    return ck.Controller(kind, reconcile, rate_limiter=ExponentialBackoff(1000, 1000), **options)


async def ready(client):
    [found] = [c for c in (await client.get(Gadget, "a")).status.conditions if c.type == "Ready"]
    return found


async def events(client):
    return await client.list("events.k8s.io/v1/Event", ck.ListOptions(namespace=client.namespace))


async def test_a_required_object_is_waited_for_quietly(kube_client, running):
    async def block(obj, status, ctx):
        status.note = (await ctx.require("v1/ConfigMap", "settings"))["data"]["note"]

    await kube_client.create(gadget("a"))
    with capture_logs() as logs:
        async with running(with_block(block, reads=["v1/ConfigMap"])) as manager:
            await settle(manager)
            waiting = await ready(kube_client)
            await kube_client.create(config_map("settings", {"note": "here"}))
            await settle(manager)
    assert (waiting.status, waiting.reason) == ("False", "ConfigMapMissing")
    assert 'settings" does not exist' in waiting.message
    done = await ready(kube_client)
    assert (done.status, done.reason, done.observed_generation) == ("True", "Reconciled", 1)
    assert [line for line in logs if line["log_level"] in ("warning", "error")] == []
    [event] = await events(kube_client)
    assert (event["type"], event["reason"]) == ("Normal", "ConfigMapMissing")


@pytest.mark.parametrize(
    ("status", "reason", "fails"),
    [
        ({"observedGeneration": 1}, "RollingOut", False),
        (
            {
                "observedGeneration": 1,
                "conditions": [{"type": "Progressing", "reason": "ProgressDeadlineExceeded"}],
            },
            "ProgressDeadlineExceeded",
            True,
        ),
    ],
)
async def test_require_ready_reports_a_failure_or_else_the_first_that_waits(
    kube_client, running, status, reason, fails
):
    async def block(obj, _, ctx):
        waits = workload(name="first") | {"status": {"observedGeneration": 1}}
        ctx.require_ready(config_map("fine"), waits, workload(name="second") | {"status": status})

    given_up = []
    await kube_client.create(gadget("a"))
    controller = with_block(block, on_give_up=lambda key, error: given_up.append(error))
    async with running(controller) as manager:
        await quiet(manager)
    found = await ready(kube_client)
    assert (found.reason, bool(given_up)) == (reason, fails)
    assert found.message.startswith('Deployment "second"' if fails else 'Deployment "first"')


@pytest.mark.parametrize(
    ("error", "reason", "message"),
    [
        (ck.PermanentError("the size is odd"), "PermanentError", "the size is odd"),
        (OSError("password=hunter2"), "OSError", "OSError"),
    ],
)
async def test_a_failure_shows_on_the_object_and_in_an_event(
    kube_client, running, error, reason, message
):
    async def block(obj, status, ctx):
        ck.set_condition(status, "Ready", True, "TooEarly")
        raise error

    await kube_client.create(gadget("a"))
    async with running(with_block(block)) as manager:
        await quiet(manager)
    found = await ready(kube_client)
    assert (found.status, found.reason, found.message) == ("False", reason, message)
    [event] = await events(kube_client)
    assert (event["type"], event["reason"], event["note"]) == ("Warning", reason, message)


async def test_a_block_that_sets_the_condition_itself_and_ends_is_believed(kube_client, running):
    async def block(obj, status, ctx):
        ck.set_condition(status, "Ready", False, "Paused")

    await kube_client.create(gadget("a"))
    async with running(with_block(block)) as manager:
        await settle(manager)
    assert (await ready(kube_client)).reason == "Paused"


class Bare(ck.Struct):
    note: str | None = None


class BareGadget(ck.Resource, api_version=Gadget.api_version, kind="Gadget"):
    status: Bare | None = None


async def test_condition_on_a_status_without_conditions_is_refused(kube_client, running):
    async def block(obj, status, ctx):
        raise AssertionError("the block must not start")

    await kube_client.create(gadget("a"))
    async with running(with_block(block, BareGadget)) as manager:
        with pytest.raises(ck.PermanentError, match="Bare has no conditions"):
            await settle(manager, timeout=1)


async def test_kubectl_wait_is_not_satisfied_by_an_older_generation(
    kube_client, kube_namespace, running, control_plane
):
    async def block(obj, status, ctx):
        ck.set_condition(status, "Seen", True, f"Size{obj.spec.size}")
        if obj.spec.size == 1:
            raise OSError
        ck.set_condition(status, "Ready", True, "Fine")

    async def kubectl_waits_in_vain():
        process = await asyncio.create_subprocess_exec(
            control_plane.kubectl,
            *("--kubeconfig", control_plane.kubeconfig, "-n", kube_namespace, "wait"),
            *("gadgets.controller.tests.example.com/a", "--for=condition=Ready", "--timeout=0"),
            stderr=asyncio.subprocess.PIPE,
        )
        _, said = await process.communicate()
        assert not said or b"not met" in said or b"timed out" in said
        return process.returncode != 0

    await kube_client.create(gadget("a"))
    async with running(with_block(block, condition=None)) as manager:
        for size in range(3):
            await kube_client.patch(Gadget, "a", {"spec": {"size": size}})
            await quiet(manager)
            assert await kubectl_waits_in_vain() == (size == 1)
    assert (await ready(kube_client)).observed_generation == 3


async def test_only_the_conditions_that_a_block_sets_get_its_generation(kube_client, running):
    async def block(obj, status, ctx):
        status["conditions"] = [dict(each) for each in status["conditions"]]

    await kube_client.create(gadget("a"))
    theirs = {"type": "Theirs", "status": "True", "reason": "Set", "message": ""}
    theirs["lastTransitionTime"] = "2026-01-01T00:00:00Z"
    await kube_client.patch(Gadget, "a", {"status": {"conditions": [theirs]}}, subresource="status")
    async with running(with_block(block, f"{Gadget.api_version}/Gadget")) as manager:
        await settle(manager)
    conditions = (await kube_client.get(Gadget, "a")).status.conditions
    assert {c.type: c.observed_generation for c in conditions} == {"Theirs": None, "Ready": 1}


async def test_a_schema_without_generations_on_conditions_causes_no_idle_writes(
    kube_client, running, proxy
):
    [(kind, crd)] = new_kinds(1).items()
    names = ("type", "status", "reason", "message", "lastTransitionTime")
    item = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    status = {"type": "object", "properties": {"conditions": {"type": "array", "items": item}}}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"status": status}}}
    crd["spec"]["versions"][0] |= {"schema": schema, "subresources": {"status": {}}}
    await install(kube_client, crd)
    await kube_client.create(thing(kind, "a"))

    async def block(obj, status, ctx):
        pass

    async with running(controller := with_block(block, kind)) as manager:
        for _ in range(3):
            controller.enqueue_all()
            await settle(manager)
    assert len(proxy.sent(verb="patch")) == 1


class Parent(ck.Struct):
    controller_name: str
    conditions: list[ck.Condition] = []


class RouteStatus(ck.Struct):
    parents: list[Parent]


class Route(ck.Resource, api_version="shared.tests.example.com/v1"):
    status: RouteStatus | None = None


async def test_two_writers_of_a_list_lose_nothing(kube_client, running, proxy):
    crd = ck.crd(Route)
    parents = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]
    parents["properties"]["parents"]["items"]["properties"]["unknown"] = {"type": "string"}
    await install(kube_client, crd)
    both_have_read = asyncio.Barrier(2)

    def writer(name):
        waited = []

        async def reconcile(key, ctx):
            async with ctx.status(await ctx.get(Route, key)) as status:
                if not waited:
                    waited.append(await both_have_read.wait())
                if name not in [each.controller_name for each in status.parents]:
                    status.parents.append(parent := Parent(controller_name=name))
                    ck.set_condition(parent, "Accepted", True, "Fine")

        return ck.Controller(Route, reconcile, name=name)

    async def stored():
        return (await kube_client.get(f"{Route.api_version}/Route", "a"))["status"]["parents"]

    await kube_client.create(Route(metadata=ck.ObjectMeta(name="a")))
    with capture_logs() as logs:
        async with running(writer("one"), writer("two")) as manager:
            await settle(manager)
            first = await stored()
            theirs = {"controllerName": "three", "unknown": "kept"}
            await kube_client.patch(
                Route, "a", {"status": {"parents": [theirs]}}, "merge", "status"
            )
            await settle(manager)
    assert {each["controllerName"] for each in first} == {"one", "two"}
    assert {each["conditions"][0]["observedGeneration"] for each in first} == {1}
    found = {each["controllerName"]: each.get("unknown") for each in await stored()}
    assert found == {"one": None, "two": None, "three": "kept"}
    assert [line for line in logs if line["log_level"] == "error"] == []


async def test_a_list_that_changed_behind_a_stale_cache_is_not_overwritten(
    kube_client, running, proxy
):
    await install(kube_client, Route)
    lag = []

    async def reconcile(key, ctx):
        async with ctx.status(await ctx.get(Route, key)) as status:
            if not lag:
                lag.append(proxy.delay_events(math.inf))
                theirs = {"status": {"parents": [{"controllerName": "theirs"}]}}
                await kube_client.patch(Route, key, theirs, subresource="status")
            if Parent(controller_name="ours") not in status.parents:
                status.parents.append(Parent(controller_name="ours"))

    await kube_client.create(Route(metadata=ck.ObjectMeta(name="a")))
    async with running(ck.Controller(Route, reconcile)) as manager:
        await eventually(lambda: proxy.sent(verb="get", resource="routes"))
        lag[0].clear()
        await settle(manager)
    parents = (await kube_client.get(Route, "a")).status.parents
    assert [each.controller_name for each in parents] == ["theirs", "ours"]


@pytest.mark.parametrize("gains", [True, False])
async def test_status_is_stored_after_a_kind_gains_or_loses_the_subresource(
    kube_client, running, gains
):
    [(kind, crd)] = new_kinds(1).items()
    crd["spec"]["versions"][0]["subresources"] = {} if gains else {"status": {}}
    await install(kube_client, crd)
    await kube_client.create(thing(kind, "a", spec={"size": 1}))

    async def block(obj, status, ctx):
        status["size"] = obj["spec"]["size"]

    async def served():
        return ("status" in (await kube_client.resolve(kind, refresh=True)).subresources) == gains

    async with running(with_block(block, kind, None)) as manager:
        await settle(manager)
        value = {"status": {}} if gains else {}
        change = [{"op": "add", "path": "/spec/versions/0/subresources", "value": value}]
        await kube_client.patch("crd", crd["metadata"]["name"], change, "json")
        await eventually(served)
        await kube_client.patch(kind, "a", {"spec": {"size": 2}})
        await ck.until(kube_client, kind, "a", lambda obj: obj["status"]["size"] == 2, timeout=30)
