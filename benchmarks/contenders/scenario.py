"""Runs a manager under `ck.run` for the length of a coroutine."""

import contextlib

import controllerkit as ck


def play(manager, scenario):
    @contextlib.asynccontextmanager
    async def program():
        async with manager:
            await scenario()
            manager.request_stop()
            yield manager

    ck.run(program())
