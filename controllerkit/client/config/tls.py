"""TLS contexts that trust what kubectl trusts, and leave no key on disk."""

import errno
import json
import os
import re
import ssl
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self, TypeVar

from controllerkit.client.config.kubeconfig import file_stamp, read_file
from controllerkit.errors import ConfigError

_T = TypeVar("_T")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")


def decode_text(content: bytes) -> str:
    """Decode UTF-8 or UTF-16, with or without a byte-order mark. Bad bytes are replaced."""
    return content.decode(json.detect_encoding(content), errors="replace")


class Trust:
    """The certificate authorities to trust: the PEM bundle `authority`, or else the system's."""

    def __init__(self, authority: bytes | None, verify: bool = True) -> None:
        self.authority = authority
        self.verify = verify
        self._path = ""
        self._stamp: object = None

    @classmethod
    def from_file(cls, path: str, what: str, verify: bool = True) -> Self:
        stamp = file_stamp(path)
        trust = cls(read_file(path, what), verify)
        trust._path, trust._stamp = path, stamp
        return trust

    def refresh(self) -> None:
        """Read a file that has changed. While it is missing or invalid, the last good one stays."""
        if self._path and (stamp := file_stamp(self._path)) != self._stamp:
            self._stamp = stamp
            with suppress(ConfigError):
                authority = read_file(self._path, "the certificate-authority")
                _new_context(authority, verify=True)
                self.authority = authority


class Tls:
    """Makes the TLS contexts for one `Trust` and an optional PEM client certificate."""

    def __init__(self, trust: Trust, certificate: bytes = b"", key: bytes = b"") -> None:
        self._trust, self._certificate, self._key = trust, certificate, key
        self._reset()
        self.context(http2=True)  # Reports a bad certificate now.

    def _reset(self) -> None:
        # The pool compares generations, and retires connections that were made under an older one.
        self.generation = object()
        self._authority = self._working = self._trust.authority
        self._same_name_authorities: list[bytes] | None = None
        self._contexts: dict[tuple[bytes | None, bool], ssl.SSLContext] = {}

    def refresh(self) -> None:
        """Follow a certificate authority's file that was replaced."""
        self._trust.refresh()
        if self._trust.authority != self._authority:
            self._reset()

    def context(self, *, http2: bool) -> ssl.SSLContext:
        """The context that worked last. With `http2` it offers the server both protocols."""
        return self._context(self._working, http2)

    async def handshake(
        self, connect: Callable[[ssl.SSLContext], Awaitable[_T]], *, http2: bool
    ) -> _T:
        """Call `connect` with a context, and with others while the certificate is refused.

        Of two authorities with one name, OpenSSL tries only the first, unless the certificate has
        a key ID. Go tries both, and bundles hold such pairs while an authority is rotated.
        """
        first, generation = self._working, self.generation
        try:
            return await connect(self._context(first, http2))
        except ssl.SSLCertVerificationError:
            if self._same_name_authorities is None:
                self._same_name_authorities = _same_name_authorities(self._authority or b"")
            for authority in [self._authority, *self._same_name_authorities]:
                if authority != first:
                    with suppress(ssl.SSLCertVerificationError):
                        connected = await connect(self._context(authority, http2))
                        if generation is self.generation:
                            self._working = authority
                        return connected
            raise

    def _context(self, authority: bytes | None, http2: bool) -> ssl.SSLContext:
        if (context := self._contexts.get((authority, http2))) is None:
            context = _new_context(authority, self._trust.verify)
            context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
            if self._certificate:
                self._load_certificate(context)
            self._contexts[authority, http2] = context
        return context

    def _load_certificate(self, context: ssl.SSLContext) -> None:
        try:
            with (
                _private_file(decode_text(self._certificate).encode()) as certificate,
                _private_file(decode_text(self._key).encode()) as key,
            ):
                # Without a password, OpenSSL would prompt for one.
                context.load_cert_chain(certificate, key, password=b"")
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                message = "the client key does not belong to the client certificate"
                raise ConfigError(message) from None
            raise ConfigError("the client certificate and key are not unencrypted PEM") from None
        except OSError as error:
            if error.errno == errno.ESPIPE:
                # OpenSSL tried to seek in the pipe, and Python then reports that and not the cause.
                raise ConfigError(
                    "the client key does not belong to the client certificate, "
                    "or they are not unencrypted PEM"
                ) from None
            raise ConfigError(f"cannot load the client certificate: {error.strerror}") from None


def _new_context(authority: bytes | None, verify: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Strict checking, Python's default since 3.13, rejects many real clusters' authorities.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # kubectl also trusts an intermediate, or the server's own certificate.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif authority is None:
        context.load_default_certs()
    else:
        for block in _CERTIFICATE.findall(decode_text(authority)):
            with suppress(ssl.SSLError, ValueError, TypeError):  # kubectl skips a bad one too.
                context.load_verify_locations(cadata=block)
        if not context.cert_store_stats()["x509"]:
            raise ConfigError("the certificate-authority is not a PEM certificate")
    return context


def _same_name_authorities(bundle: bytes) -> list[bytes]:
    """The authorities of a bundle that share their name with another."""
    by_name: dict[str, list[bytes]] = {}
    for block in dict.fromkeys(_CERTIFICATE.findall(decode_text(bundle))):
        with suppress(ConfigError):
            for parsed in _new_context(block.encode(), verify=True).get_ca_certs():
                by_name.setdefault(str(parsed["subject"]), []).append(block.encode())
    return [block for blocks in by_name.values() if len(blocks) > 1 for block in blocks]


@contextmanager
def _private_file(content: bytes) -> Iterator[str]:
    """The ssl module takes keys only from a path. Except on Windows, that can be in memory."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        with open(os.memfd_create("client-key"), "wb") as memory:
            memory.write(content)
            memory.flush()
            yield f"/proc/self/fd/{memory.fileno()}"
    elif os.path.isdir("/dev/fd"):
        reading, writing = os.pipe()
        with open(reading, "rb"):
            with open(writing, "wb") as pipe:
                os.set_blocking(writing, False)  # What does not fit raises, and does not hang.
                pipe.write(content)
            yield f"/dev/fd/{reading}"
    else:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "client.pem")
            with open(path, "wb") as file:
                file.write(content)
            yield path
