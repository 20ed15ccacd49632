"""HTTP/1.1 beside HTTP/2, for a busy client: a request costs it less than half the CPU.

HTTP/1.1 has no GOAWAY. A server that shuts down or reloads just closes its idle connections, and
a request that crosses that close cannot be told from one that was carried out. So this path takes
only requests that can still move to HTTP/2 at that point:

- A read, which may be repeated.
- A write that means nothing without its body. The body is withheld until the server has answered
  `Expect: 100-continue`, and from then on a graceful shutdown waits for the request.

No request waits for a connection here. If none is idle, it goes over HTTP/2, and when many have
done so, one is dialled in the background. A quiet client therefore opens none.
"""

import asyncio
import contextvars
import math
import re
import threading
import time
from functools import partial
from weakref import WeakSet

from controllerkit._backoff import Backoff
from controllerkit._tasks import Supervisor
from controllerkit.client.config import Config, Headers, Identity, Tls
from controllerkit.client.http import http2_pool
from controllerkit.client.http.http1 import Http1Connection, Http1Response
from controllerkit.client.http.http1_pool import Heads, Pool
from controllerkit.client.http.messages import Attempt, NotOffered, Request

# So many requests in a second save more than a handshake costs.
BUSY_REQUESTS = 16
# In the whole process, so that a fleet does not multiply it.
MOST_CONNECTIONS = 16
# Lists start hundreds at a time, just when their watches need sockets too.
_MOST_FOR_LISTS = 4
IDLE_SECONDS = 5
# The wait for `100 Continue` is a round trip, so writes come here only if the server is near.
NEAR_SECONDS = 0.01
CONTINUE_SECONDS = 1.0
SUSPECT_SECONDS = 5.0
# The server stops reading a body at its limit, 3 MiB by default, answers 413 and resets the
# connection. The reset can overtake the answer, which HTTP/2 would have delivered.
_LONGEST_BODY = 2**20
_REST_SECONDS = 60
_WRITES_REST = Backoff(1, _REST_SECONDS)
# An object or its collection. Other subresources, such as `proxy`, may act on the head alone.
_OBJECT = re.compile(
    r"/(?:api|apis/[^/?]+)/[^/?]+(?:/namespaces/[^/?]+)?/[^/?]+(?:/[^/?]+(?:/status|/scale)?)?"
    r"(?:\?|$)"
)
# These are about the connection or the protocol, and not about the request.
_NOT_AN_ANSWER = (408, 426, 505)

_everywhere: WeakSet["FastPath"] = WeakSet()
_counting = threading.Lock()  # Clients may run on loops in several threads.


class FastPath:
    """`quickest` is the shortest time in which the server has answered any request."""

    def __init__(self, config: Config) -> None:
        self.quickest = float("inf")
        self._heads = Heads(config)
        self._pool = Pool(config, IDLE_SECONDS)
        self._dials: Supervisor[str] = Supervisor(self._dial_failed)
        self._missed = self._rests = 0
        self._missed_since = self._no_dials_until = self._no_writes_until = float("-inf")
        # The requests that can still move, and when each has waited long enough.
        self._movable: dict[Http1Response, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def take(self, request: Request, timeout: float, identity: Identity) -> Http1Connection | None:
        """Return an idle connection if the request suits this path. Call `open` at once."""
        pings = http2_pool.PINGS
        # There are no pings here, so the timeout must find a dead connection as soon as they would.
        if request.priority or request.long_running or timeout > pings.after + pings.timeout:
            return None
        is_read = request.method == "GET" and request.repeatable and not request.body
        if not (is_read or self._may_withhold(request)):
            return None
        if (connection := self._pool.take(identity.tls)) is None:
            self._note_miss(request, identity)
        return connection

    async def open(
        self, connection: Http1Connection, request: Request, headers: Headers, attempt: Attempt
    ) -> Http1Response | None:
        """Return `None` if the request is to go over HTTP/2 after all."""
        is_write = request.method != "GET"
        try:
            data = self._heads.encode(request, headers, expect=is_write)
            attempt.begin()
        except BaseException:
            self._pool.put_back(connection)
            raise
        response = connection.send(data, streamed=request.stream, bodiless=False)
        if request.body:
            context = contextvars.copy_context()
            response.withheld = request.body, partial(self._commit, response, attempt, context)
        self._movable[response] = time.monotonic() + (CONTINUE_SECONDS if is_write else math.inf)
        if self._timer is None:
            self._move_overdue()
        try:
            await response.wait_for_head()
        except BaseException as error:
            response.close()
            if not (isinstance(error, OSError) and response in self._movable):
                raise
        else:
            if self._is_answer(response, is_write):
                return response
            response.close()
        finally:
            self._movable.pop(response, None)
        attempt.sent = False
        return None

    def suspect(self) -> None:
        self._dials.cancel("dial")
        self._pool.retire()
        due = time.monotonic() + SUSPECT_SECONDS
        for response, before in self._movable.items():
            self._movable[response] = min(before, due)

    async def close(self) -> None:
        self._pool.abort()
        if self._timer is not None:
            self._timer.cancel()
        await self._dials.close()

    def _may_withhold(self, request: Request) -> bool:
        return bool(
            request.body
            and len(request.body) <= _LONGEST_BODY
            and request.method in ("PATCH", "POST", "PUT")
            and self.quickest < NEAR_SECONDS
            and time.monotonic() >= self._no_writes_until
            and _OBJECT.match(request.target)
        )

    def _is_answer(self, response: Http1Response, is_write: bool) -> bool:
        status = response.status
        if not is_write:
            if status in _NOT_AN_ANSWER:
                self._no_dials_until = time.monotonic() + _REST_SECONDS
            return status not in _NOT_AN_ANSWER
        if response.withheld is None or status < 300 or status == 429:
            return True
        # Some gateways refuse `Expect`, each with a status of its own. HTTP/2 tells whether the
        # refusal was meant for the write.
        self._rest_writes()
        return False

    def _rest_writes(self) -> None:
        """A passing overload or refusal costs a second, and a gateway's habit up to a minute."""
        if (now := time.monotonic()) >= self._no_writes_until:
            self._no_writes_until = now + _WRITES_REST.delay(self._rests)
            self._rests += 1

    def _note_miss(self, request: Request, identity: Identity) -> None:
        if (now := time.monotonic()) - self._missed_since > 1:
            self._missed, self._missed_since = 0, now
        # A long list saves as much with each page, and spares the server too.
        self._missed += BUSY_REQUESTS if "continue=" in request.target else 1
        if self._missed >= BUSY_REQUESTS and now >= self._no_dials_until and not self._dials:
            self._missed = 0
            with _counting:
                _everywhere.add(self)
                in_all = sum(each._size() for each in _everywhere)
            has_enough = request.stream and self._size() >= _MOST_FOR_LISTS
            if in_all < MOST_CONNECTIONS and not has_enough:
                self._dials.spawn("dial", self._dial(identity.tls))

    async def _dial(self, tls: Tls | None) -> None:
        connection = await self._pool.dial(tls, must_be_named=True)
        self._pool.put_back(connection)

    def _size(self) -> int:
        return len(self._pool.connections) + len(self._dials)

    def _dial_failed(self, key: str, error: BaseException) -> None:
        """No request depends on it, and those over HTTP/2 report whatever is wrong."""
        self._no_dials_until = time.monotonic() + (
            _REST_SECONDS if isinstance(error, NotOffered) else 1
        )

    def _commit(
        self, response: Http1Response, attempt: Attempt, context: contextvars.Context
    ) -> None:
        """The body is about to go. The fence is checked again, as the writer's task sees it."""
        context.run(attempt.begin)
        del self._movable[response]
        self._rests = 0

    def _move_overdue(self) -> None:
        """One timer for all requests costs less than one for each."""
        now = time.monotonic()
        for response, due in self._movable.items():
            if due <= now and not response.status:
                if response.withheld is not None:  # A gateway may ignore `Expect`.
                    self._rest_writes()
                response.close()
        later = asyncio.get_running_loop().call_later
        self._timer = later(CONTINUE_SECONDS / 2, self._move_overdue) if self._movable else None
