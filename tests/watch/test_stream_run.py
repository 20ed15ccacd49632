"""`stream.run`, and streams from a manager's cache."""

import asyncio
import base64
import contextlib
import random

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
from tests.support import eventually, virtual_time
from tests.watch.support import MAPS, Script, config_map, new_namespace, set_data


def now():
    return asyncio.get_running_loop().time()


def brief(change):
    return change.type, change.key.name, change.object["data"]["n"]


@contextlib.asynccontextmanager
async def run(source, handler, kind=MAPS, options=None, rate=None, **workers):
    async with ck.changes(source, kind, options, rate) as stream:
        task = asyncio.create_task(stream.run(handler, **workers))
        yield stream
    await task


def script_with(*names):
    script = Script()
    for name in names:
        script.put(name, n="1")
    return script


@virtual_time
async def test_a_failed_change_is_retried_with_backoff_and_holds_back_no_other(logs):
    calls = []

    async def handler(change):
        calls.append((change.key.name, now()))
        if change.key.name == "a" and len(calls) < 6:
            raise OSError("down")

    async with run(script_with("a", "b"), handler, workers=1) as stream:
        await asyncio.sleep(600)
        assert len(stream) == 0
    assert [name for name, _ in calls] == ["a", "b", "a", "a", "a", "a"]
    assert 0.6 <= calls[-1][1] - calls[0][1] <= 0.76
    assert sum("retrying" in line["event"] for line in logs) == 4


@virtual_time
async def test_a_newer_state_cures_a_failing_change_and_its_delete_is_not_merged_away(logs):
    script, handled = script_with("cured", "deleted"), []

    async def handler(change):
        if change.type != "DELETE" and change.object["data"]["n"] == "1":
            raise ValueError("bad data")
        handled.append(brief(change))

    async with run(script, handler):
        await asyncio.sleep(600)
        script.put("cured", n="2")
        script.delete("deleted")
        await asyncio.sleep(1)
    assert handled == [("ADD", "cured", "2"), ("DELETE", "deleted", "1")]


@pytest.mark.parametrize(
    ("error", "calls"),
    [(ck.PermanentError("never"), 1), (SystemExit(1), 2), (asyncio.CancelledError(), 2)],
)
@virtual_time
async def test_only_a_permanent_error_drops_a_change(error, calls, logs):
    seen = []

    async def handler(change):
        seen.append(change)
        if len(seen) == 1:
            raise error

    async with run(script_with("a"), handler):
        await asyncio.sleep(60)
    assert len(seen) == calls


@pytest.mark.parametrize("seed", range(5))
@virtual_time
async def test_each_object_is_handled_in_order_and_ends_at_its_true_state(seed, logs):
    chance, script = random.Random(seed), Script()
    copy, busy, most = {}, set(), []

    async def handler(change):
        name, n = change.key.name, int(change.object["data"]["n"])
        overlaps.append(name in busy or n < copy.get(name, 0))
        busy.add(name)
        most.append(len(busy))
        if change.type == "DELETE":
            copy.pop(name, None)
        else:
            copy[name] = n
        await asyncio.sleep(chance.random())
        busy.discard(name)
        if chance.random() < 0.3:
            copy[name] = -1  # Half done.
            raise OSError

    overlaps = []
    async with run(script, handler, workers=3):
        for n in range(300):
            name = chance.choice("abcdefgh")
            if name in script.objects and chance.random() < 0.4:
                script.delete(name)
            else:
                script.put(name, n=str(n))
            await asyncio.sleep(chance.random() / 5)
        await asyncio.sleep(600)
    assert copy == {name: int(obj["data"]["n"]) for name, obj in script.objects.items()}
    assert (any(overlaps), max(most)) == (False, 3)


@virtual_time
async def test_the_rate_bounds_retries_too(logs):
    times = []

    async def handler(change):
        times.append(now())
        raise OSError

    async with run(script_with(*"abcdef"), handler, rate=2):
        await asyncio.sleep(10)
    assert 19 <= len(times) <= 22


@virtual_time
async def test_a_cancelled_run_loses_no_change():
    async with ck.changes(script_with("a"), MAPS) as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stream.run(lambda _: asyncio.sleep(60)), 1)
        assert brief(await anext(stream)) == ("ADD", "a", "1")
        with pytest.raises(ValueError, match="workers"):
            await stream.run(print, workers=0)


async def test_a_failing_handler_does_not_log_the_secret_that_it_got(kube_client, logs):
    async def handler(change):
        raise ValueError(base64.b64decode(change.object["data"]["key"]).decode())

    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a"}}
    await kube_client.create({**secret, "stringData": {"key": "correct-horse-battery"}})
    async with run(kube_client, handler, "v1/Secret", ck.ListOptions(kube_client.namespace)):
        await eventually(lambda: logs)
    assert "ValueError" in str(logs)
    assert "correct-horse-battery" not in str(logs)


async def test_streams_of_a_manager_share_its_watch_and_end_with_it(client, kube_client, proxy):
    await kube_client.create(config_map("a", n="1"))
    elsewhere = ck.ListOptions(await new_namespace(kube_client))
    shown = ck.ListOptions(labels="shown")
    async with contextlib.AsyncExitStack() as stack:
        async with ck.Manager(client=client, namespaces=[client.namespace]) as manager:
            await manager.list(ConfigMap)
            proxy.requests.clear()
            stream = await stack.enter_async_context(ck.changes(manager, MAPS, shown))
            assert len(stream) == 0
            await kube_client.patch(MAPS, "a", {"metadata": {"labels": {"shown": "yes"}}})
            assert brief(await anext(stream)) == ("ADD", "a", "1")
            await set_data(kube_client, "a", n="2")
            assert brief(await anext(stream)) == ("UPDATE", "a", "2")
            await kube_client.patch(MAPS, "a", {"metadata": {"labels": {"shown": None}}})
            assert brief(await anext(stream)) == ("DELETE", "a", "2")
            assert proxy.sent(verb="list") + proxy.sent(verb="watch") == []
            with pytest.raises(ck.PermanentError):
                await stack.enter_async_context(ck.changes(manager, MAPS, elsewhere))
        assert [change async for change in stream] == []
