"""The same keys through `asyncio.Queue`, a `WorkQueue` and a whole `Reconciler`.

Each carries the load twice: once for throughput, with no clock on the path of a key, and once
more for the time from a key's first add until a worker has it for good.
"""

import asyncio
import contextlib
import random
import socket
import time

import controllerkit as ck
from benchmarks.contenders import probe
from benchmarks.contenders.scenario import play
from controllerkit.queue import ExponentialBackoff, MaxOf, TokenBucket, WorkersQueue, WorkQueue

GROUPS = 10_000
LIMITERS = {
    "exponential": ExponentialBackoff,
    "bucket": lambda: TokenBucket(100_000, 1000),
    "both": lambda: MaxOf(ExponentialBackoff(), TokenBucket(100_000, 1000)),
}


class Load:
    """`duplicates` is the share of keys that are added twice, `failures` that which fail once."""

    def __init__(self, keys, workers, burst, duplicates, failures, limiter):
        chance = random.Random(0)
        twice = set(chance.sample(range(keys), round(keys * duplicates)))
        feed = [each for key in range(keys) for each in (key,) * (1 + (key in twice))]
        burst = burst or len(feed)
        self.bursts = [feed[start : start + burst] for start in range(0, len(feed), burst)]
        self.failing = set(chance.sample(range(keys), round(keys * failures)))
        self.keys, self.workers, self.limiter = keys, workers, LIMITERS[limiter]()


@contextlib.asynccontextmanager
async def working(worker, count):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(worker()) for _ in range(count)]
        yield
        for task in tasks:
            task.cancel()


@contextlib.asynccontextmanager
async def bare_queue(load, record):
    queue, failing = asyncio.Queue(), load.failing
    call_later = asyncio.get_running_loop().call_later

    async def worker():
        while True:
            key = await queue.get()
            if key in failing:
                failing.remove(key)
                call_later(load.limiter.delay(key, 0), queue.put_nowait, key)
            else:
                record(key)
            queue.task_done()

    async with working(worker, load.workers):
        yield queue.put_nowait


@contextlib.asynccontextmanager
async def work_queue(load, record, timed=False):
    queue, failing = (WorkersQueue if timed else WorkQueue)(load.limiter), load.failing
    waits = queue.time_waits() if timed else None

    async def worker():
        while True:
            key = await queue.get()
            if key in failing:
                failing.remove(key)
                queue.add_rate_limited(key)
            else:
                record(key)
            queue.done(key)

    async with working(worker, load.workers):
        yield queue.add
    if waits is not None and not sum(waits.counts):
        raise RuntimeError("the queue recorded no waits")


@contextlib.asynccontextmanager
async def reconciler(manager, load, record, group_by=None):
    failing = load.failing

    async def reconcile(key):
        if key in failing:
            failing.remove(key)
            raise RuntimeError("a planned failure")
        record(key)

    runnable = ck.Reconciler(
        "keys", reconcile, workers=load.workers, rate_limiter=load.limiter, group_by=group_by
    )
    await manager.start(runnable)
    yield runnable.enqueue
    await manager.stop(runnable)


async def carry(load, add, seen):
    """Return the seconds until every key was seen, and the longest wait for a timer and a read."""
    loop, longest = asyncio.get_running_loop(), 0.0
    near, far = socket.socketpair()
    with near, far:
        near.setblocking(False)
        started = time.perf_counter()
        for number, burst in enumerate(load.bursts):
            if number:
                await asyncio.sleep(0)
            for key in burst:
                add(key)
        while True:
            now = time.perf_counter()
            if len(seen) >= load.keys and len(set(seen)) == load.keys:
                return now - started, longest
            loop.call_later(0.001, far.send, b"x")
            await loop.sock_recv(near, 1)
            longest = max(longest, time.perf_counter() - now)


async def measure(queue, settings):
    load, seen = Load(**settings), []
    async with queue(load, seen.append) as add:
        seconds, turn = await carry(load, add, seen)
    probe.report("carried", seconds=seconds, turn=turn, total=sum(set(seen)))

    load, seen = Load(**settings), []
    added, taken = [0.0] * load.keys, [0.0] * load.keys

    def timed_record(key):
        taken[key] = taken[key] or time.perf_counter()
        seen.append(key)

    def timed_add(key):
        added[key] = added[key] or time.perf_counter()
        add(key)

    async with queue(load, timed_record) as add:
        await carry(load, timed_add, seen)
    waits = sorted(end - start for start, end in zip(added, taken, strict=True))
    probe.report("done", waits=[probe.percentile(waits, share) for share in (0.5, 0.9, 0.99)])


def main(workload, **settings):
    manager = ck.Manager()
    queue = {
        "bare": bare_queue,
        "plain": work_queue,
        "metrics": lambda load, record: work_queue(load, record, timed=True),
        "reconciler": lambda load, record: reconciler(manager, load, record),
        "groups": lambda load, record: reconciler(manager, load, record, lambda key: key % GROUPS),
    }[workload]
    # All run under `ck.run`, so that they have the same loop and collector settings.
    play(manager, lambda: measure(queue, settings))


if __name__ == "__main__":
    main(**probe.settings())
