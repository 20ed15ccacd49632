"""Decides which failures are tried again. A write of unknown outcome is not, unless repeatable."""

import random
import time

from controllerkit._backoff import Backoff
from controllerkit.client.http.body import Reply
from controllerkit.client.http.messages import Request
from controllerkit.errors import Unreachable

_ATTEMPTS = 4
_ATTEMPTS_WHEN_ASKED = 10
_BACKOFF = Backoff(0.1, 2.0)
# A server that cannot be connected to is reported within seconds, whatever the timeout.
_CONNECT_PATIENCE = 3.0

Outcome = Reply | Unreachable


class NotSent(Unreachable):
    """No byte of the request left this process."""


class Retries:
    """The failed attempts at one request, which may go on for `patience` seconds."""

    def __init__(self, request: Request, patience: float) -> None:
        self._request, self._patience = request, patience
        self._started = time.monotonic()
        self._outcomes: list[Outcome] = []

    def pause_after(self, outcome: Outcome) -> float | None:
        """Note a failed attempt. Return the seconds until the next, or `None` to give up."""
        self._outcomes.append(outcome)
        if not (self._request.retry and _may_retry(self._request, outcome)):
            return None
        asked = outcome.retry_after if isinstance(outcome, Reply) else None
        attempts = len(self._outcomes)
        if attempts >= (_ATTEMPTS if asked is None else _ATTEMPTS_WHEN_ASKED):
            return None
        # The jitter only lengthens a pause, which must be no shorter than the server asked.
        pause = max(asked or 0.0, _BACKOFF.delay(attempts - 1)) * random.uniform(1, 1.25)
        patience = self._patience
        if isinstance(outcome, NotSent):
            patience = min(patience, _CONNECT_PATIENCE)
        return pause if time.monotonic() - self._started + pause < patience else None

    def give_up(self) -> Reply:
        """Return the last reply, whatever its status, or raise if the last attempt got none."""
        request, last = self._request, self._outcomes[-1]
        if isinstance(last, Reply):
            return last
        if isinstance(last, NotSent):
            # If an earlier attempt went out, the caller must not hear that none did.
            last = next((each for each in self._outcomes if type(each) is Unreachable), last)
        if (request.method == "GET" and not request.upgrade) or isinstance(last, NotSent):
            raise Unreachable(str(last))
        raise Unreachable(f"{last}; the write may or may not have happened")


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
