"""Reading an open watch. One that is silent for too long while we wait for it counts as cut."""

import asyncio

import aiohttp
import msgspec

from controllerkit.client._json import Framer, RawEvent
from controllerkit.client._status import api_error, parse_status
from controllerkit.client.transport import explain
from controllerkit.errors import DecodeError, Error, Unreachable


class Batches:
    """The events of one watch, a list for each read. A fault comes after the events before it."""

    def __init__(self, content: aiohttp.StreamReader, doing: str, silence: float) -> None:
        self._content, self._doing, self._silence = content, doing, silence
        self._framer = Framer()
        self._error: Error | None = None
        self._backlog = False
        self._loop = asyncio.get_running_loop()
        self._waiting: tuple[float, int] | None = None  # Since when, and after how many bytes.
        self._timer = self._loop.call_later(silence, self._check_silence)

    def close(self) -> None:
        self._timer.cancel()

    def __aiter__(self) -> "Batches":
        return self

    async def __anext__(self) -> list[RawEvent]:
        while self._error is None:
            if self._backlog:
                # Reading what is already buffered would not let other tasks run.
                await asyncio.sleep(0)
            self._waiting = (self._loop.time(), self._content.total_bytes)
            try:
                chunk = await self._content.readany()
            except (aiohttp.ClientError, OSError) as error:
                self._error = Unreachable(f"cannot {self._doing}: {explain(error, self._silence)}")
                break
            finally:
                self._waiting = None
            if not chunk:
                if not self._framer.mid_event:
                    raise StopAsyncIteration
                self._error = Unreachable(f"cannot {self._doing}: the stream ended in mid-event")
                break
            self._backlog = len(chunk) >= 2**16
            events = self._framer.feed(chunk)
            if self._framer.error is not None:
                self._error = DecodeError(f"cannot {self._doing}: {self._framer.error}")
            for index, event in enumerate(events):
                if event.type == "ERROR":
                    status = parse_status(msgspec.json.encode(event.object))
                    self._error = api_error(self._doing, status)
                    del events[index:]
                    break
            if events:
                return events
        raise self._error

    def _check_silence(self) -> None:
        """One timer that moves on when it is due costs less than a new one for each read."""
        left = self._silence
        if self._waiting is not None and self._waiting[1] == self._content.total_bytes:
            left -= self._loop.time() - self._waiting[0]
        if left > 0:
            self._timer = self._loop.call_later(max(left, 0.001), self._check_silence)
        else:
            self._content.set_exception(TimeoutError())
