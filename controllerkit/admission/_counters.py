"""The counters of a webhook server, under controller-runtime's names."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from time import monotonic

from aiohttp import web

from controllerkit._measurements import Histogram
from controllerkit.manager import Sample

_PREFIX = "controller_runtime_webhook"


class Traffic:
    """The calls of one path."""

    def __init__(self, path: str) -> None:
        self._labels = {"webhook": path}
        self._codes = Counter({200: 0, 500: 0})
        self._latency = Histogram()
        self._in_flight = 0

    async def measure(
        self, handle: Callable[[web.Request], Awaitable[web.Response]], request: web.Request
    ) -> web.Response:
        began, code = monotonic(), 504  # If it is cancelled, the caller has given up waiting.
        self._in_flight += 1
        try:
            response = await handle(request)
            code = response.status
            return response
        except Exception as error:
            code = error.status if isinstance(error, web.HTTPException) else 500
            raise
        finally:
            self._in_flight -= 1
            self._codes[code] += 1
            self._latency.observe(monotonic() - began)

    def samples(self) -> Iterator[Sample]:
        for code, count in self._codes.items():
            yield f"{_PREFIX}_requests_total", self._labels | {"code": str(code)}, count
        yield f"{_PREFIX}_requests_in_flight", self._labels, self._in_flight
        yield f"{_PREFIX}_latency_seconds", self._labels, self._latency
