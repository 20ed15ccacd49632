"""The `oidc` auth-provider: an ID token that is refreshed at its issuer shortly before it expires.

An issuer may accept each refresh token only once. So a refresh holds a lock, starts from what the
kubeconfig has now, and stores its result there for kubectl and for other processes. It runs in a
thread, which no cancellation can stop between the issuer's answer and the file.
"""

import asyncio
import base64
import math
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from controllerkit._bounded import BoundedDict
from controllerkit._log import log
from controllerkit._text import describe, printable
from controllerkit.client.config.credentials import Credentials, Identity, header_text
from controllerkit.client.config.issuer import Issuer, Tokens
from controllerkit.client.config.kubeconfig import UserOrigin, merge
from controllerkit.client.config.rewrite import one_process_at_a_time, store
from controllerkit.client.config.tls import Trust
from controllerkit.errors import ConfigError

_EARLY_SECONDS = 10  # As in client-go, for clocks that differ.
_locks: dict[str, threading.Lock] = {}
# What has succeeded the tokens of a kubeconfig that could not be written, by issuer.
_unstored: BoundedDict[tuple[str, Tokens], Tokens] = BoundedDict(1024)


class OidcCredentials(Credentials):
    """Adds the ID token to `base`, which gives the TLS settings."""

    def __init__(
        self, base: Credentials, settings: Mapping[str, str], origin: UserOrigin, timeout: float
    ) -> None:
        super().__init__()
        self._base, self._settings, self._origin, self._timeout = base, settings, origin, timeout
        self._given = _tokens(settings)
        if not (self._given.id or self._given.refresh):
            raise ConfigError("the oidc auth-provider has no id-token or refresh-token; log in")
        self._use(self._given.id)

    async def current(self) -> Identity:
        if time.time() >= self._expires - _EARLY_SECONDS:
            await self._flights.join("oidc", self._refresh)
        return Identity(self._authorization, (await self._base.current()).tls)

    async def renew(self, refused: Identity) -> bool:
        """Somebody may have logged in again. A refresh would only give the same rights."""
        await self._base.renew(Identity(tls=refused.tls))
        if self._authorization == refused.authorization:
            self._use((await asyncio.to_thread(self._latest)).id)
        return await self.current() != refused

    def _use(self, token: str) -> None:
        self._authorization = f"Bearer {header_text(token, 'the id-token')}"
        self._expires = _expiry(token)

    async def _refresh(self) -> None:
        try:
            return self._use(await asyncio.to_thread(self._valid_token))
        except ConfigError as error:
            cause = str(error)
        # Raised outside the `except`, the error has no context whose frames hold tokens.
        who = f'the user "{self._origin.name}"'
        raise ConfigError(printable(f"cannot refresh the expired id-token of {who}: {cause}"))

    def _valid_token(self) -> str:
        if not self._origin.trusted:
            return self._refreshed(self._given)
        lock = _locks.setdefault(self._issuer_url, threading.Lock())
        with lock, one_process_at_a_time(self._origin.path, 4 * self._timeout):
            tokens = self._latest()
            try:
                return self._refreshed(tokens)
            except ConfigError:
                # kubectl takes no lock for a refresh, and may have used this token first.
                if (newer := self._latest()).refresh == tokens.refresh or not newer.id:
                    raise
                return self._refreshed(newer)

    @property
    def _issuer_url(self) -> str:
        return self._settings.get("idp-issuer-url", "")

    def _latest(self) -> Tokens:
        path, name, _ = self._origin
        with suppress(ConfigError):
            user = merge([path]).users.get(name) if path else None
            now = user.auth_provider.config if user and user.auth_provider else {}
            same = all(now.get(n) == self._settings.get(n) for n in ("idp-issuer-url", "client-id"))
            if now and same:
                self._given = _tokens(now)
        if not self._origin.trusted:
            return self._given
        return _unstored.get((self._issuer_url, self._given), self._given)

    def _refreshed(self, tokens: Tokens) -> str:
        can_refresh = bool(tokens.refresh) and self._origin.trusted
        if _expiry(tokens.id) > time.time() + (_EARLY_SECONDS if can_refresh else 0):
            return tokens.id
        if not self._origin.trusted:
            raise ConfigError("a kubeconfig that is not trusted may not send us to its issuer")
        if not tokens.refresh:
            raise ConfigError("there is no refresh-token; log in again")
        issuer = self._issuer()
        try:
            new = issuer.refresh(tokens.refresh)
        except ConfigError as error:
            raise ConfigError(f"the issuer {issuer.url}: {error}") from None
        self._keep(Tokens(new.id or tokens.id, new.refresh))
        if not new.id:
            raise ConfigError(f'the issuer {issuer.url} gave none; log in with the scope "openid"')
        return new.id

    def _keep(self, new: Tokens) -> None:
        path, name, _ = self._origin
        given = self._given
        try:
            if path:
                store(path, name, _as_settings(given), _as_settings(new))
                self._given = new
                return
        except (OSError, ConfigError) as error:
            log.warning("cannot store the refreshed tokens", kubeconfig=path, error=describe(error))
        _unstored[self._issuer_url, given] = new

    def _issuer(self) -> Issuer:
        settings = self._settings
        for name in ("idp-issuer-url", "client-id"):
            if not settings.get(name):
                raise ConfigError(f"the oidc auth-provider has no {name}")
        trust = Trust(None)
        if data := settings.get("idp-certificate-authority-data"):
            try:
                trust = Trust(base64.b64decode(data))
            except ValueError:
                raise ConfigError("idp-certificate-authority-data is not base64") from None
        elif path := settings.get("idp-certificate-authority"):
            trust = Trust.from_file(path, "the idp-certificate-authority")
        secret = settings.get("client-secret", "")
        return Issuer(self._issuer_url, settings["client-id"], secret, trust, self._timeout)


def _tokens(settings: Mapping[str, str]) -> Tokens:
    return Tokens(settings.get("id-token", ""), settings.get("refresh-token", ""))


def _as_settings(tokens: Tokens) -> dict[str, str]:
    return {"id-token": tokens.id, "refresh-token": tokens.refresh}


def _expiry(token: str) -> float:
    """When a token expires. One that does not say is left for the server to judge."""
    with suppress(
        msgspec.DecodeError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError
    ):
        claims = base64.urlsafe_b64decode(token.split(".")[1] + "==")
        return float(msgspec.json.decode(claims)["exp"])
    return math.inf if token else 0
