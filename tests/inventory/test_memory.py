import asyncio
import gc
import tracemalloc

from controllerkit.inventory import KubernetesCollector
from controllerkit.objects import ListOptions
from tests.inventory.support import config_map
from tests.support import eventually

FEW, MANY, SIZE = 40, 400, 8000


async def test_a_mirrors_memory_does_not_grow_with_its_rows(kube_client, tmp_path, timings):
    timings(page_size=10)
    timings(largest_page=10)
    # What is in flight is scaled down with the pages, or it would hide the rows.
    timings(statement_bytes=10 * SIZE)

    async def create(numbers, label):
        for start in numbers[::10]:
            maps = (config_map(f"m{start + n}", {label: ""}, x="x" * SIZE) for n in range(10))
            await asyncio.gather(*map(kube_client.create, maps))

    def mirror(name, labels):
        options = ListOptions(kube_client.namespace, labels=labels)
        return KubernetesCollector(name, kube_client, ["cm"], tmp_path / name, options)

    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    async def peak_of_listing(name, labels, rows):
        before = held()
        tracemalloc.reset_peak()
        async with mirror(name, labels) as collector:
            await collector.wait_for_parity(30)
            assert await collector.db.count("cm") == rows
            return tracemalloc.get_traced_memory()[1] - before

    async def caught_up():
        return await watching.db.count("cm") == MANY

    added = (MANY - FEW) * SIZE
    await create(range(FEW), "few")
    async with mirror("watching", "mirrored") as watching:
        await watching.wait_for_parity(30)
        tracemalloc.start()
        try:
            # Nor does an unread stream's backlog count.
            async with watching.db.changes("cm"):
                await create(range(FEW, MANY), "more")
                await eventually(caught_up)
                # The writes above opened connections, whose buffers go once they are idle.
                await eventually(lambda: held() < added / 3)
            small = await peak_of_listing("small", "few", FEW)
            large = await peak_of_listing("large", "mirrored", MANY)
        finally:
            tracemalloc.stop()
    assert large - small < added / 6
