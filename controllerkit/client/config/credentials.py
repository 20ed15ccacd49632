"""The client's credentials. Each request fetches them, so a rotated one is used at once."""

import copy
import re
from typing import Self

from controllerkit._opaque import Opaque
from controllerkit._text import printable
from controllerkit.client.config.kubeconfig import file_stamp, read_file
from controllerkit.client.config.tls import Tls, Trust, decode_text
from controllerkit.client.singleflight import SingleFlight
from controllerkit.errors import ConfigError

Headers = tuple[tuple[str, str], ...]

_CONTROL = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


def header_text(text: str, what: str) -> str:
    """Return `text` as a header's value. The error for a bad one does not quote it."""
    if _CONTROL.search(text := text.strip()):
        raise ConfigError(f"{what} contains a line break or another control character")
    return text


class Identity(Opaque):
    """The credentials of one request. `tls` is `None` on plain http."""

    authorization: str = ""
    tls: Tls | None = None


class Credentials:
    """No credentials at all, and the base of the other sources."""

    def __init__(self) -> None:
        self._flights = SingleFlight()

    async def current(self) -> Identity:
        return Identity()

    async def renew(self, refused: Identity) -> bool:
        """Refresh after a 401, and return whether the credentials now differ from `refused`."""
        return await self.current() != refused

    async def close(self) -> None:
        """Stop whatever is fetching credentials."""
        await self._flights.close()

    def for_another_loop(self) -> Self:
        """A copy that shares no task with these credentials, since tasks belong to one loop."""
        other = copy.copy(self)
        other._flights = SingleFlight()
        return other


class FileCredentials(Credentials):
    """Fixed credentials, and those in files, which are read again when they change.

    `certificate` and `key` are PEM bytes or a path. While a file is missing or half written,
    the last good credentials stay in use.
    """

    def __init__(
        self,
        trust: Trust,
        *,
        authorization: str = "",
        token_file: str = "",
        certificate: bytes | str = "",
        key: bytes | str = "",
    ) -> None:
        super().__init__()
        self._trust = trust
        self._authorization = authorization
        self._token_file = token_file
        self._sources = (certificate, key) if certificate else (b"", b"")
        self._paths = [one for one in (token_file, *self._sources) if one and isinstance(one, str)]
        self._stamps = self._stat()
        self._pair = self._read_pair()
        self._identity = Identity(self._read_authorization(), Tls(trust, *self._pair))

    async def current(self) -> Identity:
        if self._paths and self._stat() != self._stamps:
            self._reload()
        return self._identity

    async def renew(self, refused: Identity) -> bool:
        if self._identity == refused:
            self._reload()
        return self._identity != refused

    def _stat(self) -> list[object]:
        return [file_stamp(path) for path in self._paths]

    def _reload(self) -> None:
        self._stamps = self._stat()
        try:
            pair = self._read_pair()
            # A new `Tls` also retires the connections that presented the old certificate.
            tls = self._identity.tls if pair == self._pair else Tls(self._trust, *pair)
            self._identity, self._pair = Identity(self._read_authorization(), tls), pair
        except ConfigError:
            pass

    def _read_pair(self) -> tuple[bytes, bytes]:
        certificate, key = self._sources
        if isinstance(certificate, str):
            path, certificate = certificate, read_file(certificate, "the client-certificate")
            if not certificate:
                raise ConfigError(f"the client-certificate {printable(path)} is empty")
        return certificate, read_file(key, "the client-key") if isinstance(key, str) else key

    def _read_authorization(self) -> str:
        if self._token_file:
            what = f"the token file {printable(self._token_file)}"
            try:
                token = header_text(
                    decode_text(read_file(self._token_file, "the token file")), what
                )
                if not token:
                    raise ConfigError(f"{what} is empty")
            except ConfigError:
                # An inline token stands in for a file that cannot be read.
                if not self._authorization:
                    raise
            else:
                self._authorization = f"Bearer {token}"
        return self._authorization
