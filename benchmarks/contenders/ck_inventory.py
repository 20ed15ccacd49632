"""The inventory: mirroring Pods, and querying a large file by label."""

import time

import controllerkit as ck
from benchmarks.contenders import probe
from benchmarks.contenders.scenario import play
from controllerkit.inventory import Database, KubernetesCollector, PollingCollector, Record

MATCHES = 20


def mirror(path):
    collector = KubernetesCollector("benchmark", ck.Client(), ["v1/Pod"], path)

    async def scenario():
        async with collector:
            await collector.wait_for_parity()
            probe.report("parity")
        probe.report("done")

    play(ck.Manager(), scenario)


def fill(path, count):
    rare = {number * count // MATCHES for number in range(MATCHES)}

    async def fetch():
        for number in range(count):
            labels = {"app": f"web-{number % 200}", "tier": "front"}
            if number in rare:
                labels["track"] = "canary"
            yield Record("item", f"item-{number}", {"number": number}, labels=labels)

    async def scenario():
        async with PollingCollector("benchmark", fetch, path, 3600, timeout=900) as collector:
            await collector.wait_for_parity(timeout=900)
        probe.report("done")

    play(ck.Manager(), scenario)


def query(path):
    # One term matches every row, so the query must start from the other.
    options = ck.ListOptions(labels="tier=front,track=canary")

    async def scenario():
        times, sizes = [], set()
        async with Database(path) as db:
            for _ in range(200):
                started = time.perf_counter()
                sizes.add(len(await db.list("item", options)))
                times.append(time.perf_counter() - started)
            rows = await db.count("item")
        median = probe.percentile(times, 0.5)
        probe.report("done", median=median, rows=rows, right=sizes == {MATCHES})

    play(ck.Manager(), scenario)


if __name__ == "__main__":
    given = probe.settings()
    globals()[given.pop("workload")](**given)
