"""Waits, and the faults that they and streams outlast."""

import asyncio
import math

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.watch import State, reflector
from controllerkit.watch import waits as waits_module
from tests.apply.support import workload
from tests.support import eventually
from tests.watch.support import HOLD, MAPS, config_map, ours, release, set_data, summary


def is_two(obj):
    return obj["data"]["n"] == "2"


async def started(proxy, wait, watches=1):
    task = asyncio.create_task(wait)
    await eventually(lambda: len(proxy.open_watches()) == watches)
    return task


async def test_until_watches_only_its_object_from_before_it_exists(client, kube_client, proxy):
    async def is_ready(obj):
        return obj.data["n"] == "2"

    waiting = await started(proxy, ck.until(client, ConfigMap, "a", is_ready, timeout=30))
    await kube_client.create(config_map("other", n="2"))
    await kube_client.create(config_map("a", n="1"))
    await set_data(kube_client, "a", n="2")
    await set_data(kube_client, "a", n="3")
    assert ((await waiting).metadata.name, (await waiting).data) == ("a", {"n": "2"})
    sent = proxy.sent(resource="configmaps")
    assert [request.query["fieldSelector"] for request in sent] == ["metadata.name=a"] * 2


async def test_until_returns_at_once_what_already_holds(kube_client):
    found = await ck.until(kube_client, "namespaces", "default", bool, timeout=30)
    assert found["status"]["phase"] == "Active"


async def timed_out(wait, when, monkeypatch):
    """The error of a wait of 600 s, whose time runs out as soon as `when()` is true."""
    deadlines, timeout = [], asyncio.timeout

    def noted(seconds):
        scope = timeout(seconds)
        if seconds == 600:
            deadlines.append(scope)
        return scope

    with monkeypatch.context() as patch:
        patch.setattr(asyncio, "timeout", noted)
        task = asyncio.create_task(wait)
        await eventually(when)
        (await eventually(lambda: deadlines))[0].reschedule(0)
    with pytest.raises(ck.WaitTimeout, match="timed out after 600 s") as raised:
        await task
    return raised.value


async def test_a_timeout_names_the_finalizers_that_hold_the_object(kube_client, monkeypatch):
    obj, states = await kube_client.create(config_map("a", finalizers=[HOLD, f"{HOLD}-2"])), []
    wait = ck.delete_and_wait(kube_client, obj, states.append, timeout=600)
    error = await timed_out(wait, lambda: states, monkeypatch)
    assert f'/a" to be deleted; its finalizers are {HOLD}, {HOLD}-2' in str(error)
    assert error.last["metadata"]["deletionTimestamp"]


async def test_a_timeout_says_that_the_object_is_missing_and_cannot_be_watched(
    client, proxy, monkeypatch
):
    monkeypatch.setitem(reflector._LONGEST_PAUSE, State.DISCONNECTED, 0.05)
    proxy.fail_watches(500, "etcd is ill")
    wait = ck.until(client, "nodes", "missing", bool, timeout=600)
    error = await timed_out(wait, lambda: len(proxy.sent(verb="watch")) > 5, monkeypatch)
    assert 'v1/Node "missing" to meet the condition; it does not exist; it cannot be' in str(error)
    assert ("etcd is ill" in str(error), error.last) == (True, None)


@pytest.mark.parametrize("as_bool", [False, True])
async def test_a_timeout_says_why_the_object_is_not_ready(kube_client, monkeypatch, as_bool):
    await kube_client.create(workload(paused=True))
    reasons = []

    def is_ready(obj):
        found = ck.readiness(obj)
        reasons.append(found.reason)
        return found.ready if as_bool else found

    wait = ck.until(kube_client, "deploy", "web", is_ready, timeout=600)
    error = await timed_out(wait, lambda: "Paused" in reasons, monkeypatch)
    assert str(error).endswith("not ready (Paused): it is paused, with 0 of 1 replicas updated")


async def test_a_timeout_says_that_nobody_has_deleted_the_object(kube_client, monkeypatch):
    obj, states = await kube_client.create(config_map("a")), []
    wait = ck.until_deleted(kube_client, obj, states.append, timeout=600)
    assert "it is not being deleted" in str(await timed_out(wait, lambda: states, monkeypatch))


async def test_a_predicate_s_own_error_passes_unchanged(kube_client):
    def predicate(obj):
        raise TimeoutError("mine")

    with pytest.raises(TimeoutError, match=r"^mine$"):
        await ck.until(kube_client, "namespaces", "default", predicate, timeout=30)


async def test_until_deleted_reports_each_state_and_returns_the_last(kube_client):
    obj, states = await kube_client.create(config_map("a", finalizers=[HOLD], n="1")), []

    async def on_sync(current):
        states.append(current)
        await set_data(kube_client, "a", n="2")
        await kube_client.delete(MAPS, "a")
        await release(kube_client, "a")

    last = await ck.until_deleted(kube_client, obj, on_sync, states.append, timeout=30)
    assert [(s["data"]["n"], "deletionTimestamp" in s["metadata"]) for s in states] == [
        ("1", False),
        ("2", False),
        ("2", True),
    ]
    assert last == states[-1]


async def test_a_true_result_of_on_sync_ends_the_wait(kube_client):
    obj = await kube_client.create(config_map("a", n="1"))
    await set_data(kube_client, "a", n="2")
    assert is_two(await ck.until_deleted(kube_client, obj, on_sync=bool, timeout=30))


@pytest.mark.parametrize("recreated", [False, True])
async def test_what_is_already_gone_ends_a_wait_and_its_successor_is_left_alone(
    client, proxy, recreated
):
    obj, synced = await client.create(config_map("a", n="1")), []
    await client.delete(MAPS, "a")
    if recreated:
        await client.create(config_map("a", n="2"))
    with proxy.no_writes():
        assert await ck.until_deleted(client, obj, on_sync=synced.append, timeout=30) == obj
        assert await ck.delete_and_wait(client, obj, timeout=30) == obj
    assert synced == [None]


async def test_a_successor_that_appears_just_before_the_delete_is_left_alone(
    client, kube_client, proxy
):
    obj = await kube_client.create(config_map("a", n="1"))
    with proxy.delay_events(math.inf):
        with proxy.delay_requests(math.inf, verb="delete") as held:
            waiting = asyncio.create_task(ck.delete_and_wait(client, obj, timeout=30))
            await eventually(lambda: held.hits)
            await kube_client.delete(MAPS, "a")
            await kube_client.create(config_map("a", n="2"))
        await eventually(lambda: proxy.sent(verb="delete")[0].status == 409)
    assert not is_two(await waiting)
    assert is_two(await kube_client.get(MAPS, "a"))


async def test_delete_and_wait_returns_after_the_dependents_are_gone(kube_client):
    owner = await kube_client.create(ConfigMap(metadata=ck.ObjectMeta(name="owner")))
    child = config_map("child", finalizers=[HOLD])
    reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner"}
    reference |= {"uid": owner.metadata.uid, "blockOwnerDeletion": True}
    child["metadata"]["ownerReferences"] = [reference]
    await kube_client.create(child)
    waiting = asyncio.create_task(ck.delete_and_wait(kube_client, owner, timeout=60))
    await ck.until(kube_client, ConfigMap, "child", lambda o: o.metadata.deletion_timestamp, 60)
    assert not waiting.done()
    await release(kube_client, "child")
    assert (await waiting).metadata.finalizers == ["foregroundDeletion"]


async def test_the_timeout_of_delete_and_wait_starts_after_the_delete(client, proxy):
    obj = await client.create(config_map("a", finalizers=[HOLD]))
    proxy.delay_requests(0.3, verb="delete")
    with pytest.raises(ck.WaitTimeout):
        await ck.delete_and_wait(client, obj, timeout=0.1)
    assert proxy.sent(verb="delete")[0].status == 200


async def test_a_slow_callback_keeps_a_bounded_backlog_and_sees_the_end(
    client, kube_client, monkeypatch, timings
):
    timings(most_states=4)
    obj, states, heard = await kube_client.create(config_map("a")), [], []
    add = waits_module._Following._add
    monkeypatch.setattr(waits_module._Following, "_add", lambda *args: heard.append(add(*args)))

    async def stall(_):
        for n in range(10):
            await set_data(kube_client, "a", n=str(n))
        await kube_client.delete(MAPS, "a")
        await eventually(lambda: len(heard) == 12)

    await ck.until_deleted(client, obj, stall, states.append, timeout=30)
    assert [state["data"]["n"] for state in states] == ["7", "8", "9"]


FAULTS = {
    "down": lambda proxy: proxy.refuse_connections(),
    "expired": lambda proxy: proxy.fail_watches(410),
    "ended": lambda proxy: proxy.end_watches(),
    "error event": lambda proxy: proxy.fail_watches(500),
    "silent": lambda proxy: proxy.go_silent(verb="watch"),
    "busy": lambda proxy: proxy.answer(429, "Too busy."),
    "forbidden": lambda proxy: proxy.answer(403),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_waits_and_streams_outlast_a_fault(kube_client, proxy, fault):
    await kube_client.create(config_map("a", n="1"))
    doomed = await kube_client.create(config_map("b", n="1"))
    async with (
        proxy.client(watch_silence=1.5 if fault == "silent" else 90) as client,
        ck.changes(client, MAPS, ours(client)) as stream,
    ):
        assert [(await anext(stream)).initial for _ in "ab"] == [True, True]
        synced = []
        changed = ck.until(client, MAPS, "a", lambda o: synced.append(o) or is_two(o), 30)
        deleted = ck.until_deleted(client, doomed, synced.append, timeout=30)
        waits = asyncio.gather(changed, deleted)
        await eventually(lambda: len(synced) == 2)
        with FAULTS[fault](proxy) as broken:
            if fault in ("busy", "forbidden"):
                proxy.cut_connections()
                await eventually(lambda: broken.hits >= 3)
            await set_data(kube_client, "a", n="2")
            await kube_client.delete(MAPS, "b")
            await kube_client.create(config_map("b", n="new"))
        assert [obj["data"]["n"] for obj in await waits] == ["2", "1"]
        assert [summary(await anext(stream)) for _ in range(3)] == [
            ("UPDATE", "a", "2"),
            ("DELETE", "b", "1"),
            ("ADD", "b", "new"),
        ]
