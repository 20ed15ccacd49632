import asyncio
import contextlib

import pytest

from controllerkit import Client, ConfigError, Key
from controllerkit.inventory import Container, InventoryError, KubernetesCollector, PollingCollector
from tests.inventory.support import Manual, config_map, converges, ids, ours, vm
from tests.support import eventually


def owner(name, uid=None, api_version="example.com/v1", kind="Provider"):
    metadata = {"namespace": "fleet", "name": name, **({"uid": uid} if uid else {})}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


class Gated(Manual):
    """Starts and shuts down only while its gate is open, and says where it is."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gate, self.phase = asyncio.Event(), "new"

    async def start(self):
        self.phase = "starting"
        await self.gate.wait()
        await super().start()
        self.phase = "running"

    async def shutdown(self):
        self.phase = "stopping"
        await self.gate.wait()
        await super().shutdown()
        self.phase = "stopped"


@pytest.fixture
async def container():
    async with Container() as entered:
        yield entered


async def test_an_owner_is_its_kind_and_uid_or_else_its_key(container, tmp_path):
    owners = [owner("a", "1"), owner("a", "2"), owner("a"), owner("a", "1", kind="Other"), "a"]
    collectors = [Manual(each, tmp_path / f"{n}.db") for n, each in enumerate(owners)]
    await asyncio.gather(*map(container.add, collectors))
    assert [container.get(each) for each in owners] == collectors
    assert container.get(owner("renamed", "1", "example.com/v2")) is collectors[0]
    assert container.get(owner("b")) is None
    with pytest.raises(ValueError, match="fleet/a already has a collector"):
        await container.add(Manual(owners[0], tmp_path / "again.db"))
    assert await container.delete(owners[0]) is collectors[0]
    assert await container.delete(owners[0]) is None
    assert set(container.list()) == set(collectors[1:])
    assert [each.has_parity for each in collectors] == [False, True, True, True, True]


async def test_a_failed_start_registers_nothing(container, path):
    path.write_text("notes")
    with pytest.raises(InventoryError):
        await container.add(Manual("a", path))
    assert container.list() == []
    path.unlink()
    assert await container.replace(Manual("a", path)) is None


async def test_replace_waits_for_its_predecessor(container, path):
    old, new = Gated("a", path), Gated("a", path)
    old.gate.set(), new.gate.set()
    await container.add(old)
    old.gate.clear()
    replacing = asyncio.create_task(container.replace(new))
    await eventually(lambda: old.phase == "stopping")
    assert (new.phase, container.get("a")) == ("new", None)
    old.gate.set()
    assert await replacing is old
    assert container.get("a") is new


@pytest.mark.parametrize("same_file", [True, False])
@pytest.mark.parametrize("fails", ["before", "after", "cancelled"])
async def test_the_working_collector_runs_on_if_its_replacement_cannot_start(
    container, path, same_file, fails
):
    class Broken(Manual):
        async def start(self):
            if fails == "after":
                await super().start()
            if fails == "cancelled":
                replacing.cancel()
                await asyncio.Event().wait()
            raise OSError("no credentials")

    await container.add(old := Manual("a", path))
    new = Broken("a", path if same_file else path.with_name("other.db"))
    replacing = asyncio.create_task(container.replace(new))
    with pytest.raises(asyncio.CancelledError if fails == "cancelled" else OSError):
        await replacing
    assert container.get("a") is old and old.has_parity
    await old.writer.replace([vm("x")])
    assert await ids(old.db) == ["x"]


async def test_a_clusters_collector_runs_on_if_its_replacement_has_no_kubeconfig(
    container, control_plane, kube_client, path
):
    def collector(kubeconfig):
        return KubernetesCollector("a", Client(kubeconfig), ["cm"], path, ours(kube_client))

    await container.add(old := collector(control_plane.kubeconfig))
    with pytest.raises(ConfigError):
        await container.replace(collector(path.with_name("missing")))
    await kube_client.create(config_map("later"))
    await converges(old, kube_client)


async def test_a_key_stands_for_the_owner_that_has_it(container, tmp_path):
    for name, each in {"one": owner("a", "1"), "two": owner("b", "2"), "three": "c"}.items():
        await container.add(Manual(each, tmp_path / name))
    keys = Key("fleet", "a"), Key("", "c"), Key("fleet", "c")
    assert list(map(container.get, keys)) == [*map(container.get, (owner("a", "1"), "c")), None]
    assert (await container.delete(Key("fleet", "b"))).name == "fleet/b"
    assert await container.delete(Key("fleet", "b")) is None
    await container.add(Manual(owner("a", "3"), tmp_path / "four"))
    with pytest.raises(ValueError, match='several owners have the key "fleet/a"'):
        container.get(keys[0])


async def test_calls_for_one_owner_take_turns(container, path):
    collectors = [Manual("a", path) for _ in range(5)]
    replaced = await asyncio.gather(*map(container.replace, collectors), container.delete("a"))
    assert replaced == [None, *collectors]
    assert not container._locks


async def test_a_slow_or_dead_source_delays_no_other(container, tmp_path):
    async def answers():
        return [vm("x")]

    stuck = Gated("stuck", tmp_path / "stuck.db")
    adding = asyncio.create_task(container.add(stuck))
    await container.add(PollingCollector("dead", asyncio.Event().wait, tmp_path / "dead.db"))
    await container.add(well := PollingCollector("well", answers, tmp_path / "well.db"))
    await well.wait_for_parity(30)
    assert await ids(well.db) == ["x"]
    assert (await container.delete("dead")).name == "dead"
    assert stuck.phase == "starting"
    stuck.gate.set()
    await adding


async def test_an_add_cancelled_at_any_moment_leaves_the_file_free(container, path):
    async def nothing():
        return []

    for step in range(30):
        adding = asyncio.create_task(container.add(PollingCollector("a", nothing, path)))
        await asyncio.wait([adding], timeout=step * 0.0005)
        adding.cancel()
        await asyncio.wait([adding])
        assert adding.cancelled() == (await container.delete("a") is None)
        assert adding.cancelled() or adding.result() is None
    await container.add(Manual("a", path))


async def test_a_cancelled_delete_still_finishes_the_shutdown(container, path):
    collector = Gated("a", path)
    collector.gate.set()
    await container.add(collector)
    collector.gate.clear()
    deleting = asyncio.create_task(container.delete("a"))
    await eventually(lambda: collector.phase == "stopping")
    deleting.cancel()
    collector.gate.set()
    with contextlib.suppress(asyncio.CancelledError):
        await deleting
    assert (deleting.cancelled(), collector.phase) == (True, "stopped")


async def test_leaving_shuts_all_down_and_fails_a_start_in_progress(tmp_path):
    class Clumsy(Manual):
        async def shutdown(self):
            await super().shutdown()
            raise OSError("could not log out")

    running = [Clumsy("a", tmp_path / "a.db"), Manual("b", tmp_path / "b.db")]
    stuck = Gated("c", tmp_path / "c.db")
    async with Container() as container:
        await asyncio.gather(*map(container.add, running))
        adding = asyncio.create_task(container.add(stuck))
        await eventually(lambda: stuck.phase == "starting")
    with pytest.raises(RuntimeError, match="stopped while it was starting"):
        await adding
    assert container.list() == []
    assert all("shut down" in each.reason for each in running)
    with pytest.raises(RuntimeError, match="not open"):
        await container.add(running[1])


@pytest.mark.parametrize("in_a_task", [False, True])
@pytest.mark.parametrize("call", ["reset", "shutdown", "delete", "replace"])
async def test_a_collect_that_would_wait_for_its_own_end_is_told_so(
    container, path, call, in_a_task
):
    go = asyncio.Event()

    class Restless(Manual):
        async def collect(self, writer):
            self._ready.set()
            await go.wait()
            await (asyncio.create_task(calls[call]()) if in_a_task else calls[call]())

    collector = Restless("a", path)
    calls = {
        "reset": collector.reset,
        "shutdown": collector.shutdown,
        "delete": lambda: container.delete("a"),
        "replace": lambda: container.replace(Manual("a", path)),
    }
    await container.add(collector)
    go.set()
    await eventually(lambda: "cannot stop its own collector" in collector.reason, timeout=10)
    assert await container.delete("a") is collector


async def test_a_parity_handler_may_start_a_task_that_stops_the_collector(path):
    collector, stops = Manual("a", path), []

    def stop_at_parity(_):
        if collector.has_parity:
            stops.append(asyncio.create_task(collector.shutdown()))

    collector.subscribe(stop_at_parity)
    await collector.start()
    await eventually(lambda: stops)
    await stops[0]
    assert "shut down" in collector.reason


async def test_only_a_collector_can_be_added(container):
    for call in (container.add, container.replace):
        with pytest.raises(TypeError, match="takes a Collector, not dict"):
            await call(owner("a"))
