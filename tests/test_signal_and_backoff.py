import asyncio
from itertools import islice

import pytest

from controllerkit._backoff import Backoff
from controllerkit._signal import Signal


def test_pauses_double_up_to_the_longest():
    assert list(islice(Backoff(0.5, 3), 5)) == [0.5, 1, 2, 3, 3]
    assert Backoff(0.5, 3).delay(10**9) == 3


def test_jitter_only_shortens_a_pause():
    pauses = {Backoff(1, 4, jitter=0.5).delay(7) for _ in range(50)}
    assert len(pauses) > 1
    assert all(2 <= pause <= 4 for pause in pauses)


async def test_each_waiter_returns_once_its_own_condition_holds():
    signal, state = Signal(), []
    one, two, cancelled = (
        asyncio.create_task(signal.until(lambda n=n: len(state) >= n)) for n in (1, 2, 1)
    )
    await asyncio.sleep(0)
    cancelled.cancel()
    state.append(1)
    signal.notify()
    signal.notify()
    assert await one
    assert not two.done()
    state.append(2)
    signal.notify()
    assert await two


async def test_a_wait_that_times_out_tests_its_condition_a_last_time():
    state = []
    assert not await Signal().until(lambda: state, timeout=0)
    asyncio.get_running_loop().call_soon(state.append, 1)
    assert await Signal().until(lambda: state, timeout=0.001)


async def test_an_error_of_the_condition_is_not_taken_for_the_timeout():
    def condition():
        raise TimeoutError("of the condition")

    with pytest.raises(TimeoutError, match="of the condition"):
        await Signal().until(condition, timeout=1)
