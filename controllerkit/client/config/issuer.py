"""Trades a refresh token for new tokens at an OpenID Connect issuer, as kubectl does. It blocks."""

import base64
import http.client
import os
import re
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote_plus, urlencode, urljoin

import msgspec
from yarl import URL

from controllerkit._opaque import Opaque
from controllerkit.client.config.proxy import choose_proxy
from controllerkit.client.config.tls import Tls, Trust
from controllerkit.errors import ConfigError
from controllerkit.objects import read_at_most

_MAX_REPLY_BYTES = 2**20
_MAX_REDIRECTS = 10
_HEADERS = {"User-Agent": "controllerkit"}


@dataclass(frozen=True, repr=False)
class Tokens:
    id: str
    refresh: str


class Issuer(Opaque):
    """An issuer, and who we are to it."""

    url: str
    client_id: str
    client_secret: str
    trust: Trust
    timeout: float

    def refresh(self, token: str) -> Tokens:
        """Raises `ConfigError`. An issuer that rotates refresh tokens accepts each only once."""
        endpoint = self._token_endpoint()
        form = {"grant_type": "refresh_token", "refresh_token": token}
        login = f"{quote_plus(self.client_id)}:{quote_plus(self.client_secret)}".encode()
        basic = {"Authorization": f"Basic {base64.b64encode(login).decode()}"}
        status, reply = self._ask(endpoint, form, basic)
        if status != 200 or "error" in reply:
            # Some issuers want the client named in the form instead.
            secret = {"client_secret": self.client_secret} if self.client_secret else {}
            status, reply = self._ask(endpoint, form | {"client_id": self.client_id} | secret)
        if status != 200 or "error" in reply:
            # Only a code such as `invalid_grant` is shown. A description may quote the token.
            code = str(reply.get("error"))
            shown = f" ({code})" if re.fullmatch("[a-z]+(_[a-z]+)+", code) else ""
            fix = "; log in again" if status < 500 else ""
            raise ConfigError(f"it answered {status}{shown}{fix}")
        found = (reply.get("id_token"), reply.get("refresh_token"))
        id_token, successor = (each if isinstance(each, str) else "" for each in found)
        return Tokens(id_token, successor or token)

    def _token_endpoint(self) -> str:
        url = f"{self.url.removesuffix('/')}/.well-known/openid-configuration"
        for _ in range(_MAX_REDIRECTS):
            status, reply = self._ask(url)
            if not 300 <= status < 400:
                break
            url = urljoin(url, reply["location"])
        if status != 200:
            raise ConfigError(f"it answered {status} when asked for its configuration")
        if not isinstance(endpoint := reply.get("token_endpoint"), str):
            raise ConfigError("its configuration has no token_endpoint")
        return endpoint

    def _ask(
        self, url: str, form: dict[str, str] | None = None, headers: dict[str, str] | None = None
    ) -> tuple[int, dict[str, Any]]:
        """The status, and the reply's members or a redirect's `location`."""
        try:
            data = None if form is None else urlencode(form).encode()
            request = urllib.request.Request(url, data, _HEADERS | (headers or {}))
            with self._opener(URL(url)).open(request, timeout=self.timeout) as response:
                if 300 <= response.status < 400:
                    return response.status, {"location": response.headers.get("Location", "")}
                return response.status, _members(read_at_most(response, _MAX_REPLY_BYTES))
        except OSError as error:
            cause = str(getattr(error, "reason", None) or error)
        except (ValueError, http.client.HTTPException):
            cause = "its address or its reply is not valid"
        raise ConfigError(f"no answer: {cause}")

    def _opener(self, url: URL) -> urllib.request.OpenerDirector:
        """Unlike urllib's default, this opens no file and follows no redirect."""
        if url.scheme not in ("http", "https"):
            raise ConfigError("its address is not an http:// or https:// URL")
        opener = urllib.request.OpenerDirector()
        if proxy := choose_proxy(url, "", os.environ):
            if not proxy.scheme.startswith("http"):
                raise ConfigError("it cannot be reached through a SOCKS proxy; add it to NO_PROXY")
            opener.add_handler(urllib.request.ProxyHandler({url.scheme: str(proxy)}))
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(
            urllib.request.HTTPSHandler(context=Tls(self.trust).context(http2=False))
        )
        return opener


def _members(body: bytes) -> dict[str, Any]:
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        return msgspec.json.decode(body, type=dict[str, Any])
    return dict(parse_qsl(body.decode(errors="replace")))
