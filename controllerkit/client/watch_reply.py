"""Turns the body of an open watch into events."""

import msgspec

from controllerkit.client.http import Stream
from controllerkit.client.raw_json import Framer, RawEvent
from controllerkit.client.refusals import api_error, parse_status
from controllerkit.errors import DecodeError, Error, Unreachable


class Batches:
    """The events of one watch, a list for each read. A fault comes after the events before it."""

    def __init__(self, stream: Stream, doing: str) -> None:
        self._stream, self._doing = stream, doing
        self._framer = Framer()
        self._error: Error | None = None

    def __aiter__(self) -> "Batches":
        return self

    async def __anext__(self) -> list[RawEvent]:
        while self._error is None:
            try:
                chunk = await self._stream.read()
            except Unreachable as error:
                self._error = Unreachable(f"cannot {self._doing}: {error}")
                break
            if not chunk:
                if not self._framer.mid_event:
                    raise StopAsyncIteration
                self._error = Unreachable(f"cannot {self._doing}: the stream ended in mid-event")
                break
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
