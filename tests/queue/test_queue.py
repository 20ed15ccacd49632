import asyncio
import random

import pytest

from controllerkit.queue import (
    ExponentialBackoff,
    MaxOf,
    QueueShutDown,
    TokenBucket,
    WorkersQueue,
    WorkQueue,
)
from tests.support import virtual_time


def now():
    return asyncio.get_running_loop().time()


async def take_all(queue):
    taken = []
    while len(queue):
        taken.append(await queue.get())
        queue.done(taken[-1])
    return taken


@virtual_time
async def test_key_waits_at_most_once():
    queue = WorkQueue()
    for key in "abab":
        queue.add(key)
    assert await take_all(queue) == ["a", "b"]


@virtual_time
async def test_key_added_while_held_runs_again():
    queue = WorkQueue()
    queue.add("a")
    await queue.get()
    queue.add("a")
    queue.add("a")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(queue.get(), 1000)
    queue.done("a")
    assert await take_all(queue) == ["a"]


@virtual_time
async def test_earliest_delay_wins():
    queue, start = WorkQueue(), now()
    for seconds in (30, 10, 20):
        queue.add_after("a", seconds)
    assert await queue.get() == "a"
    assert now() - start == pytest.approx(10)
    queue.done("a")
    await asyncio.sleep(100)
    assert len(queue) == 0


@virtual_time
async def test_add_overtakes_a_delay():
    queue = WorkQueue()
    queue.add_after("a", 30)
    queue.add("a")
    assert await take_all(queue) == ["a"]
    await asyncio.sleep(100)
    assert len(queue) == 0


@virtual_time
async def test_fresh_change_runs_next_behind_20000_keys_and_the_backlog_still_advances():
    queue = WorkQueue()
    for number in range(20_000):
        queue.add(number, low_priority=True)
    queue.add(19_999)
    assert await queue.get() == 19_999
    queue.done(19_999)
    for number in range(800):
        queue.add(f"fresh {number}")
    order = await take_all(queue)
    assert sum(isinstance(key, int) for key in order[:800]) == 100
    assert len(order) == len(set(order)) == 20_799


@virtual_time
async def test_cancelled_worker_loses_no_key():
    queue = WorkQueue()
    first, second = (asyncio.create_task(queue.get()) for _ in range(2))
    await asyncio.sleep(0)
    queue.add("a")
    first.cancel()
    assert await asyncio.wait_for(second, 1) == "a"


@virtual_time
async def test_shutdown_ends_every_get_and_drain_waits_for_held_keys():
    queue = WorkQueue()
    queue.add("a")
    await queue.get()
    waiting = asyncio.create_task(queue.get())
    await asyncio.sleep(0)
    queue.shutdown()
    for get in (waiting, queue.get()):
        with pytest.raises(QueueShutDown):
            await get
    drained = asyncio.create_task(queue.drain())
    await asyncio.sleep(100)
    assert not drained.done()
    queue.done("a")
    await asyncio.wait_for(drained, 1)


@virtual_time
async def test_default_backoff_doubles_from_5_ms_to_5_minutes():
    queue = WorkQueue()
    for retry in range(20):
        start, full = now(), min(0.005 * 2**retry, 300)
        queue.add_rate_limited("a")
        queue.done(await queue.get())
        assert full * 0.8 - 1e-6 <= now() - start <= full + 1e-6
    assert queue.retries("a") == 20
    queue.forget("a")
    assert queue.retries("a") == 0


@virtual_time
async def test_10000_keys_that_fail_together_each_retry_on_their_own_backoff():
    queue = WorkQueue()
    for number in range(10_000):
        queue.add_rate_limited(number)
    await asyncio.sleep(0.0051)
    assert len(queue) == 10_000


@virtual_time
async def test_token_bucket_allows_a_burst_and_then_its_rate():
    bucket = TokenBucket(rate=2, burst=3)
    assert [bucket.delay(n, 0) for n in range(5)] == pytest.approx([0, 0, 0, 0.5, 1], abs=1e-6)
    await asyncio.sleep(100)
    slowest = MaxOf(bucket, ExponentialBackoff(0.2, 1, jitter=0))
    assert [slowest.delay(n, 0) for n in range(4)] == pytest.approx([0.2, 0.2, 0.2, 0.5])


@virtual_time
async def test_delays_that_were_overtaken_do_not_pile_up():
    queue = WorkQueue()
    for _ in range(10_000):
        queue.add_after("a", 3600)
        queue.add("a")
        queue.done(await queue.get())
    assert len(queue._delays._heap) < 100


@virtual_time
async def test_sampled_waits_count_nearly_every_key():
    queue = WorkersQueue()
    waits = queue.time_waits()
    for number in range(1000):
        queue.add(number)
    await take_all(queue)
    assert 1000 - 64 < sum(waits.counts) <= 1000


@virtual_time
async def test_the_waits_of_bursts_are_recorded_as_they_were(monkeypatch):
    monkeypatch.setattr(
        "controllerkit.queue._work_queue.monotonic", asyncio.get_running_loop().time
    )
    queue = WorkersQueue()
    waits = queue.time_waits()
    for _ in range(2):
        for number in range(20):
            queue.add(number)
        while len(queue):
            key = await queue.get()
            await asyncio.sleep(0.25)
            queue.done(key)
    assert sum(waits.counts) == 40
    assert waits.total / 40 == pytest.approx(0.25 * 19 / 2)


@pytest.mark.parametrize("seed", range(20))
@virtual_time
async def test_waits_count_every_add_whatever_its_priority(seed):
    chance, queue = random.Random(seed), WorkersQueue()
    waits = queue.time_waits()
    queue.add("handed over")
    queue.take_pending()
    for _ in range(3000):
        if chance.random() < 0.6 or not len(queue):
            queue.add(f"key-{chance.randrange(200)}", low_priority=chance.random() < 0.5)
            continue
        key = await queue.get() if chance.random() < 0.5 else queue.take()
        if chance.random() < 0.3:
            queue.add(key)
        queue.done(key)
    await take_all(queue)
    assert sum(waits.counts) == queue.adds - 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ExponentialBackoff(0, 1), "base"),
        (lambda: ExponentialBackoff(2, 1), "cap"),
        (lambda: TokenBucket(0, 1), "rate"),
        (lambda: MaxOf(), "at least one"),
        (lambda: WorkQueue().done("a"), "not held"),
        (lambda: WorkQueue().add_after("a", float("nan")), "finite"),
    ],
)
def test_bad_arguments_name_their_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("seed", range(40))
@virtual_time
async def test_queue_agrees_with_a_simple_model(seed):
    chance = random.Random(seed)
    queue = WorkersQueue(ExponentialBackoff(1, 8, jitter=0))
    waiting, held, due, retries = {}, set(), {}, {}
    lows_in_a_row = 0

    def add(key, low):
        waiting[key] = low and waiting.get(key, True)
        due.pop(key, None)

    def delay(key, seconds):
        if key not in waiting:
            due[key] = min(due.get(key, float("inf")), now() + seconds)

    for _ in range(600):
        key, ready = chance.randrange(8), waiting.keys() - held
        match chance.choice(
            ["add", "add", "after", "fail", "forget", "get", "get", "done", "time"]
        ):
            case "add":
                low = chance.random() < 0.5
                queue.add(key, low)
                add(key, low)
            case "after":
                seconds = chance.randrange(1, 9)
                queue.add_after(key, seconds)
                delay(key, seconds)
            case "fail":
                queue.add_rate_limited(key)
                delay(key, min(2 ** retries.get(key, 0), 8))
                retries[key] = retries.get(key, 0) + 1
            case "forget":
                queue.forget(key)
                retries.pop(key, None)
            case "get" if ready:
                got = await asyncio.wait_for(queue.get(), 0.001)
                assert got in ready
                fresh_waited = any(not waiting[each] for each in ready)
                lows_in_a_row = lows_in_a_row + 1 if waiting.pop(got) and fresh_waited else 0
                assert lows_in_a_row <= 1
                held.add(got)
            case "done" if held:
                key = chance.choice(sorted(held))
                held.remove(key)
                queue.done(key)
            case "time":
                await asyncio.sleep(chance.randrange(3) + 0.0137)
                for each in [each for each, when in due.items() if when <= now()]:
                    add(each, False)
        assert len(queue) == len(waiting.keys() - held)
        assert queue.retries(key) == retries.get(key, 0)
        assert {pending.key for pending in queue.all_pending()} == {*waiting, *due}
