"""What is sent, and the counts of what was sent."""

from collections import Counter
from collections.abc import Callable

from controllerkit._metrics import Histogram
from controllerkit._opaque import Opaque
from controllerkit.client.config import Headers


class Request(Opaque):
    """One request. `target` is the encoded path and query."""

    method: str
    target: str
    headers: Headers = ()
    body: bytes | None = None
    timeout: float | None = None
    retry: bool = True
    # Sending it twice does no harm.
    repeatable: bool = False
    # Uses the connections that are kept for Lease renewals.
    priority: bool = False
    # Waits for the rate limit and, unless it is long-running, for a slot.
    queued: bool = True
    # A successful body is left unread, in `Reply.stream`.
    stream: bool = False
    # A stream that stays open, such as a watch. It is not compressed.
    long_running: bool = False
    # Seconds without a byte after which a stream counts as cut. By default a long-running one has
    # no limit, and any other has its timeout.
    silence: float | None = None
    # Its caller needs `Reply.native`.
    bridged: bool = False
    # Seconds after which a bridged stream fails, however lively it is.
    lifetime: float | None = None
    # Asks for a WebSocket, which comes in `Reply.socket`. Despite its GET, it counts as a write.
    upgrade: bool = False
    # Called with a connection in hand, before the first byte.
    before: Callable[[], None] | None = None


class Metrics:
    """Attempts by `(code, method, host)`, and their durations by `(verb, host)`."""

    def __init__(self) -> None:
        self.requests: Counter[tuple[str, str, str]] = Counter()
        self.durations: dict[tuple[str, str], Histogram] = {}

    def record(self, code: str, method: str, host: str, seconds: float) -> None:
        self.requests[code, method, host] += 1
        histogram = self.durations.get((method, host))
        if histogram is None:
            histogram = self.durations[method, host] = Histogram()
        histogram.observe(seconds)
