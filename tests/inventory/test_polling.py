import asyncio
import contextlib
import tracemalloc

import pytest

from controllerkit.errors import DecodeError, Unreachable, WaitTimeout
from controllerkit.inventory import PollingCollector
from tests.inventory.support import ids, sql, vm
from tests.support import eventually


class Cloud:
    def __init__(self, *names):
        self.names = names
        self.trouble = None

    async def fetch(self):
        if self.trouble:
            return await self.trouble()
        return [vm(name) for name in self.names]


async def raises():
    raise OSError("no route")


async def repeats():
    return [vm("twin"), vm("twin")]


async def fails_halfway():
    async def records():
        for n in range(600):
            yield vm(f"n{n}")
        raise OSError("page two is missing")

    return records()


async def hangs():
    await asyncio.Event().wait()


async def swallows_the_timeout():
    with contextlib.suppress(asyncio.CancelledError):
        await hangs()
    return []


async def leaks_a_cancellation():
    raise asyncio.CancelledError


async def fails_in_a_task_group():
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(raises())


async def test_the_file_follows_the_source(path):
    cloud = Cloud("a", "b")
    async with PollingCollector("cloud", cloud.fetch, path, interval=0.01) as collector:
        await collector.wait_for_parity(timeout=30)
        assert await ids(collector.db) == ["a", "b"]
        cloud.names = ()

        async def emptied():
            return await ids(collector.db) == []

        await eventually(emptied)
    assert not collector.has_parity


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        (raises, "OSError: no route"),
        (repeats, "vm twin twice"),
        (fails_halfway, "page two"),
        (hangs, "more than 0.5 s"),
        (swallows_the_timeout, "more than 0.5 s"),
        (leaks_a_cancellation, "CancelledError"),
        (fails_in_a_task_group, "ExceptionGroup"),
    ],
)
async def test_a_bad_poll_deletes_no_rows_and_costs_parity_until_a_good_one(path, trouble, reason):
    cloud = Cloud("a", "b")
    async with PollingCollector("cloud", cloud.fetch, path, 0.01, timeout=0.5) as collector:
        await collector.wait_for_parity(30)
        cloud.trouble = trouble
        await eventually(lambda: reason in collector.reason)
        assert not collector.has_parity
        assert await ids(collector.db) == ["a", "b"]
        cloud.trouble, cloud.names = None, ["c"]
        await collector.wait_for_parity(30)
        assert await ids(collector.db) == ["c"]


async def test_a_fetch_that_swallows_the_shutdown_deletes_no_rows(path):
    cloud, fetching = Cloud("a"), asyncio.Event()

    async def trouble():
        fetching.set()
        return await swallows_the_timeout()

    async with PollingCollector("cloud", cloud.fetch, path, 0.01) as collector:
        await collector.wait_for_parity(30)
        cloud.trouble = trouble
        await fetching.wait()
    assert sql(path, "SELECT name FROM objects") == [("a",)]


async def test_waiting_for_parity_says_what_is_in_the_way(path):
    async with PollingCollector("cloud", raises, path) as collector:
        await eventually(lambda: collector.error)
        with pytest.raises(WaitTimeout, match=r"cloud has no parity after 0\.01 s: .*no route"):
            await collector.wait_for_parity(timeout=0.01)


async def test_test_checks_the_source_and_creates_nothing(path):
    await PollingCollector("cloud", Cloud("a").fetch, path).test()
    with pytest.raises(Unreachable):
        await PollingCollector("cloud", hangs, path, timeout=0.01).test()
    with pytest.raises(DecodeError):
        await PollingCollector("cloud", Cloud("").fetch, path).test()
    assert list(path.parent.iterdir()) == []


async def test_reset_drops_parity_and_polls_at_once(path):
    cloud, heard = Cloud("a"), []
    collector = PollingCollector("cloud", cloud.fetch, path, interval=3600)
    collector.subscribe(lambda _: 1 / 0)
    unsubscribe = collector.subscribe(lambda changed: heard.append(changed.has_parity))
    async with collector:
        await collector.wait_for_parity(30)
        cloud.names = ["b"]
        await collector.reset()
        await collector.wait_for_parity(30)
        assert await ids(collector.db) == ["b"]
        unsubscribe()
    assert heard == [False, True, False, True]


async def test_a_generator_is_never_held_in_memory(path):
    async def fetch():
        for n in range(5000):
            yield vm(f"n{n}", padding="x" * 4000)

    tracemalloc.start()
    try:
        async with PollingCollector("cloud", fetch, path) as collector:
            await collector.wait_for_parity(60)
            assert await collector.db.count("vm") == 5000
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["interval", "timeout"])
@pytest.mark.parametrize("wrong", [0, "5", None, float("inf")])
def test_a_duration_that_cannot_work_is_named(path, name, wrong):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be a positive number"):
        PollingCollector("cloud", raises, path, **{name: wrong})
