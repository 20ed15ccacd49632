"""Change streams."""

import asyncio
import gc
import random
import sys

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
from tests.support import eventually, virtual_time
from tests.watch.support import (
    MAPS,
    Script,
    config_map,
    create_all,
    new_namespace,
    ours,
    set_data,
    summary,
)


async def take_all(stream):
    return [summary(await anext(stream)) for _ in range(len(stream))]


async def test_changes_are_typed_and_the_first_list_is_marked(kube_client):
    await kube_client.create(config_map("a", n="1"))
    async with ck.changes(kube_client, ConfigMap, ours(kube_client)) as stream:
        added = await anext(stream)
        await set_data(kube_client, "a", n="2")
        updated = await anext(stream)
        await kube_client.delete(MAPS, "a")
        deleted = await anext(stream)
    assert [(c.type, c.initial, c.object.data["n"]) for c in (added, updated, deleted)] == [
        (ck.ChangeType.ADD, True, "1"),
        (ck.ChangeType.UPDATE, False, "2"),
        (ck.ChangeType.DELETE, False, "2"),
    ]
    assert (deleted.key, str(deleted.gvk)) == (ck.Key(kube_client.namespace, "a"), MAPS)


@pytest.mark.parametrize(
    ("kind", "gvk", "fields"),
    [
        ("pods", "v1/Pod", {"spec": {"containers": [{"name": "web", "image": "web"}]}}),
        ("nodes", "v1/Node", {}),
        ("services", "v1/Service", {"spec": {"clusterIP": "None"}}),
        ("endpoints", "v1/Endpoints", {}),
    ],
)
async def test_kinds_go_by_the_names_that_kubectl_takes(kube_client, kind, gvk, fields):
    name = kube_client.namespace
    await ck.until(kube_client, "serviceaccounts", "default", bool, timeout=30)
    options = ck.ListOptions(name, fields={"metadata.name": name})
    async with ck.changes(kube_client, kind, options) as stream:
        await stream.initial_done()
        obj = {"apiVersion": "v1", "kind": gvk[3:], "metadata": {"name": name}, **fields}
        await kube_client.create(obj)
        change = await anext(stream)
        await kube_client.delete(kind, name)
    assert (change.type, str(change.gvk), change.object["kind"]) == ("ADD", gvk, gvk[3:])


async def test_changes_that_wait_are_merged(kube_client):
    await create_all(kube_client, [config_map(name, n="1") for name in "abcd"])
    async with ck.changes(kube_client, MAPS, ours(kube_client)) as stream:
        await take_all(stream)
        await set_data(kube_client, "a", n="2")
        await set_data(kube_client, "a", n="3")
        await set_data(kube_client, "b", n="2")
        await kube_client.delete(MAPS, "b")
        await kube_client.delete(MAPS, "c")
        await kube_client.create(config_map("c", n="new"))
        await set_data(kube_client, "c", n="newer")
        await kube_client.create(config_map("brief"))
        await kube_client.delete(MAPS, "brief")
        await kube_client.delete(MAPS, "d")
        await eventually(lambda: (kube_client.namespace, "d") not in stream.cache.store.entries)
        assert await take_all(stream) == [
            ("UPDATE", "a", "3"),
            ("DELETE", "b", "2"),
            ("DELETE", "c", "1"),
            ("ADD", "c", "newer"),
            ("DELETE", "d", "1"),
        ]


async def test_a_stalled_consumer_holds_memory_for_the_objects_and_not_for_the_changes(
    own_control_plane,
):
    async def update_all(client, rounds):
        async def update(first):
            for n in rounds:
                for name in objects[first::25]:
                    obj = config_map(name, n=str(n))
                    # With these cleared, the server spends far less on each write.
                    obj["metadata"]["managedFields"] = [{}]
                    await client.update(obj)

        await asyncio.gather(*map(update, range(25)))
        last = f'"n":"{rounds[-1]}"'.encode()
        await eventually(lambda: all(last in e.data for e in stream.cache.store.entries.values()))
        gc.collect()
        return sys.getallocatedblocks()

    objects = [f"o{n:02}" for n in range(100)]
    async with own_control_plane.client() as admin:
        namespace = await new_namespace(admin)
    async with own_control_plane.client(namespace=namespace) as client:
        await create_all(client, [config_map(name) for name in objects])
        async with ck.changes(client, MAPS, ours(client)) as stream:
            await take_all(stream)
            after_1_000 = await update_all(client, range(10))
            after_10_000 = await update_all(client, range(10, 100))
            # Each change that was kept would hold at least four blocks.
            assert after_10_000 - after_1_000 < 4500
            assert sorted(await take_all(stream)) == [("UPDATE", name, "99") for name in objects]


@pytest.mark.parametrize("seed", range(10))
@virtual_time
async def test_a_consumer_of_any_speed_is_told_a_story_that_ends_at_the_truth(seed):
    rng, script, known = random.Random(seed), Script(), {}

    async def consume():
        async for change in stream:
            name = change.key.name
            assert (name in known) == (change.type != "ADD")
            assert change.old == (known[name] if change.type == "UPDATE" else None)
            known[name] = change.object
            if change.type == "DELETE":
                del known[name]
            await asyncio.sleep(rng.choice([0, 1, 10]))

    script.put("a")
    async with asyncio.TaskGroup() as tasks, ck.changes(script, MAPS) as stream:
        tasks.create_task(consume())
        for _ in range(300):
            name = rng.choice("abcd")
            script.delete(name) if name in script.objects and rng.random() < 0.4 else script.put(
                name
            )
            await asyncio.sleep(rng.random())
            assert len(stream) <= 4
        await eventually(lambda: known == script.objects, timeout=60)


@virtual_time
async def test_several_consumers_share_the_changes_and_the_rate():
    script, taken = Script(), []
    for n in range(50):
        script.put(f"o{n}")

    async def consume(number):
        async for change in stream:
            taken.append((asyncio.get_running_loop().time(), number, change.key.name))

    async with asyncio.TaskGroup() as tasks, ck.changes(script, MAPS, rate=10) as stream:
        for number in range(3):
            tasks.create_task(consume(number))
        await stream.initial_done()
    times, consumers, found = zip(*taken, strict=True)
    assert (list(found), len(set(consumers)) > 1) == (list(script.objects), True)
    assert 4.8 <= times[-1] - times[0] <= 5


@virtual_time
async def test_the_first_list_is_done_when_its_last_object_is_taken_or_gone():
    script = Script()
    script.put("a")
    script.put("b")
    async with ck.changes(script, MAPS) as stream:
        done = asyncio.create_task(stream.initial_done())
        await anext(stream)
        assert not (await asyncio.wait([done], timeout=5))[0]
        script.delete("b")
        await asyncio.wait_for(done, 5)


@virtual_time
async def test_a_consumer_that_is_cancelled_takes_no_change_with_it():
    script = Script()
    async with ck.changes(script, MAPS) as stream:
        for turns in range(6):
            consumer = asyncio.create_task(anext(stream))
            script.put(f"o{turns}")
            for _ in range(turns):
                await asyncio.sleep(0)
            change = await anext(stream) if consumer.cancel() else consumer.result()
            assert change.key.name == f"o{turns}"


async def test_leaving_the_block_ends_the_watch_and_every_consumer(client, proxy):
    async with ck.changes(client, MAPS, ours(client)) as stream:
        consumers = [asyncio.ensure_future(anext(stream, "ended")) for _ in range(3)]
        assert len(proxy.open_watches()) == 1
    assert await asyncio.gather(*consumers) == ["ended"] * 3
    await eventually(lambda: not proxy.open_watches())


def test_a_rate_must_be_positive():
    with pytest.raises(ValueError, match="rate must be a positive number"):
        ck.changes(ck.Client(), MAPS, rate=0)
