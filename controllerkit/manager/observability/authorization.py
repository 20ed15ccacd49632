"""Who may read the metrics: the cluster decides, by a TokenReview and a SubjectAccessReview.

Anyone who reaches the port can present tokens, so verdicts are remembered and new tokens are
rationed. A caller who was let in is outside the ration, so a flood cannot shut Prometheus out.
"""

import asyncio
import hashlib
import re
from http import HTTPStatus
from typing import NamedTuple

from controllerkit._bounded import BoundedDict
from controllerkit._json import Json
from controllerkit._log import log
from controllerkit._rate import RateLimit
from controllerkit._tasks import Supervisor
from controllerkit._text import describe
from controllerkit.client import Client, review
from controllerkit.errors import Error

_BEARER = re.compile(r"bearer +([!-~]{1,16384})", re.IGNORECASE)
_ALLOWED_SECONDS, _REFUSED_SECONDS = 60.0, 10.0
# The metrics matter most while the API server is down, so a known caller is let in for this long.
_OUTAGE_SECONDS = 3600.0
_REVIEW_SECONDS = 4.0
_REMEMBERED = 1024
# New tokens a second, and at once.
_FROM_ONE_PEER, _FROM_ALL = (1, 10), (5, 20)


class _Verdict(NamedTuple):
    status: HTTPStatus
    reviewed: float
    expires: float


class Access:
    """Belongs to the event loop of `client`. It keeps digests of tokens, and never a token."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._allowed: BoundedDict[bytes, _Verdict] = BoundedDict(_REMEMBERED)
        self._refused: BoundedDict[bytes, _Verdict] = BoundedDict(_REMEMBERED)
        self._peers: BoundedDict[str, RateLimit] = BoundedDict(_REMEMBERED)
        self._everyone = RateLimit(*_FROM_ALL)
        self._warnings = RateLimit(1 / 60, 1)
        self._reviews: Supervisor[bytes] = Supervisor()

    async def check(self, authorization: str, peer: str) -> HTTPStatus:
        """The status that a caller with this `Authorization` header gets."""
        if (found := _BEARER.fullmatch(authorization)) is None:
            return HTTPStatus.UNAUTHORIZED
        digest = hashlib.sha256(found[1].encode()).digest()
        known = self._allowed.get(digest) or self._refused.get(digest)
        if known is not None and asyncio.get_running_loop().time() < known.expires:
            return known.status
        if digest not in self._reviews:
            if digest not in self._allowed and not self._take_ration(peer):
                return HTTPStatus.TOO_MANY_REQUESTS
            self._reviews.spawn(digest, self._renew(digest, found[1]))
        await self._reviews.wait(digest)
        known = self._allowed.get(digest) or self._refused.get(digest)
        return HTTPStatus.SERVICE_UNAVAILABLE if known is None else known.status

    async def close(self) -> None:
        await self._reviews.close()

    def _take_ration(self, peer: str) -> bool:
        self._peers[peer] = own = self._peers.get(peer) or RateLimit(*_FROM_ONE_PEER)
        return own.take() and self._everyone.take()

    async def _renew(self, digest: bytes, token: str) -> None:
        now = asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(_REVIEW_SECONDS):
                status = await self._review(token)
        except (Error, TimeoutError) as error:
            if self._warnings.take():
                cause = describe(error).replace(token, "(hidden)")
                log.warning("cannot ask the cluster who may read the metrics", error=cause)
            before = self._allowed.get(digest)
            if before is not None and now() < before.reviewed + _OUTAGE_SECONDS:
                self._allowed[digest] = before._replace(expires=now() + _REFUSED_SECONDS)
                return
            status = HTTPStatus.SERVICE_UNAVAILABLE
        if status is HTTPStatus.OK:
            self._allowed[digest] = _Verdict(status, now(), now() + _ALLOWED_SECONDS)
        else:
            self._allowed.pop(digest, None)
            self._refused[digest] = _Verdict(status, now(), now() + _REFUSED_SECONDS)

    async def _review(self, token: str) -> HTTPStatus:
        identity = await review(
            self._client, "authentication", "TokenReview", {"token": token}, Json
        )
        if identity.get("authenticated") is not True:
            return HTTPStatus.UNAUTHORIZED
        user = identity.get("user", {})
        question = {name: user[name] for name in ("uid", "groups", "extra") if name in user}
        question["user"] = user.get("username")
        question["nonResourceAttributes"] = {"path": "/metrics", "verb": "get"}
        decision = await review(
            self._client, "authorization", "SubjectAccessReview", question, Json
        )
        return HTTPStatus.OK if decision.get("allowed") is True else HTTPStatus.FORBIDDEN
