"""A change stream as lines of JSON. Parity is announced only after the changes that led to it."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from controllerkit._tasks import finish
from controllerkit.inventory._changes import TAKE, Changes
from controllerkit.inventory._collector import Collector
from controllerkit.inventory._sqlite_file import InventoryError

HEARTBEAT_SECONDS = 15.0
STALL_SECONDS = 60.0


async def send_changes(collector: Collector, stream: Changes, response: web.StreamResponse) -> None:
    """Write the stream. A PARITY line follows the snapshot, and each change of parity.

    It is also repeated as a heartbeat.
    """

    async def send(line: dict[str, Any]) -> None:
        async with asyncio.timeout(STALL_SECONDS):
            await response.write(msgspec.json.encode(line) + b"\n")

    snapshot, announced = stream._snapshot_size, None
    now = asyncio.get_running_loop().time
    due = now()
    unsubscribe = collector.subscribe(lambda _: stream._changed.set())
    try:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(None if snapshot else due):
                    await stream._changed.wait()
            # Read first: parity may be announced only after every change that led up to it.
            reason = collector.reason
            await finish(stream._take())
            drained = len(stream._taken) < TAKE
            while stream._taken:
                change = stream._taken.popleft()
                head = {"type": change.type, "initial": change.initial, **change.key._asdict()}
                await send({**head, "object": change.object})
                snapshot -= change.initial
            if not snapshot and (reason != announced or now() >= due) and (drained or reason):
                await send({"type": "PARITY", "parity": not reason, "reason": reason})
                announced, due = reason, now() + HEARTBEAT_SECONDS
            if collector.reason != announced:
                stream._changed.set()
    except InventoryError as error:
        await send({"type": "ERROR", "error": str(error)})
    finally:
        unsubscribe()
