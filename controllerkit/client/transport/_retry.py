"""Decides which failures are tried again. A write of unknown outcome is not, unless repeatable."""

import random
import time
from typing import TYPE_CHECKING

from controllerkit.client.transport._body import Reply
from controllerkit.client.transport._connection import Connection, NotSent
from controllerkit.client.transport._request import Request
from controllerkit.errors import Unreachable

if TYPE_CHECKING:
    from tenacity import RetryCallState

_ATTEMPTS = 4
_ATTEMPTS_WHEN_ASKED = 10
# A server that cannot be connected to is reported within seconds, whatever the timeout.
_CONNECT_PATIENCE = 3.0

Outcome = Reply | Unreachable


async def send(connection: Connection, request: Request) -> Reply:
    """Return the last reply, whatever its status, or raise if there was none."""
    started = time.monotonic()
    try:
        if (reply := await connection.send(request)).status < 429:
            return reply
        outcome: Outcome = reply
    except Unreachable as error:
        outcome = error
    if request.retry and not connection.closed and _may_retry(request, outcome):
        outcome = await _retry(connection, request, outcome, started)
    if isinstance(outcome, Reply):
        return outcome
    if (request.method == "GET" and not request.upgrade) or isinstance(outcome, NotSent):
        raise Unreachable(str(outcome))
    raise Unreachable(f"{outcome}; the write may or may not have happened")


def _may_retry(request: Request, outcome: Outcome) -> bool:
    if not isinstance(outcome, Reply):
        return request.repeatable or isinstance(outcome, NotSent)
    # A 429, and a 503 with Retry-After, mean that the server did not act on the request. A bare
    # 503 may come from a gateway that had already passed it on.
    if outcome.status == 429 or (outcome.status == 503 and outcome.retry_after is not None):
        return True
    if not request.repeatable:
        return False
    if outcome.status == 504:
        # After etcd is restored, the caller needs this answer, not a wait for the version.
        return b"Too large resource version" not in outcome.body
    return outcome.status in (502, 503) or (
        outcome.status == 500 and outcome.retry_after is not None
    )


async def _retry(
    connection: Connection, request: Request, first: Outcome, started: float
) -> Outcome:
    import tenacity

    outcomes: list[Outcome] = []

    async def attempt() -> Outcome:
        try:
            outcomes.append(await connection.send(request) if outcomes else first)
        except Unreachable as error:
            outcomes.append(error)
        return outcomes[-1]

    def asked() -> float | None:
        return outcomes[-1].retry_after if isinstance(outcomes[-1], Reply) else None

    def wait(state: "RetryCallState") -> float:
        backoff: float = min(0.05 * 2**state.attempt_number, 2.0)
        return max(asked() or 0.0, backoff) * random.uniform(1, 1.25)

    def stop(state: "RetryCallState") -> bool:
        patience = request.timeout or connection.timeout
        if isinstance(outcomes[-1], NotSent):
            patience = min(patience, _CONNECT_PATIENCE)
        return (
            connection.closed
            or state.attempt_number >= (_ATTEMPTS if asked() is None else _ATTEMPTS_WHEN_ASKED)
            or time.monotonic() - started + state.upcoming_sleep >= patience
        )

    await tenacity.AsyncRetrying(
        retry=tenacity.retry_if_result(lambda outcome: _may_retry(request, outcome)),
        wait=wait,
        stop=stop,
        retry_error_callback=lambda _: None,
    )(attempt)
    if isinstance(outcomes[-1], NotSent):
        # If an earlier attempt went out, the caller must not hear that none did.
        sent = (one for one in outcomes if type(one) is Unreachable)
        return next(sent, outcomes[-1])
    return outcomes[-1]
