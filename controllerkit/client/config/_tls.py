"""TLS contexts that trust what kubectl trusts, and leave no key on disk."""

import os
import re
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from controllerkit._opaque import Opaque
from controllerkit.errors import ConfigError

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")


def as_text(content: bytes) -> str:
    """Decode a small text file, whichever editor saved it."""
    utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    return content.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")


class Trust(Opaque):
    """Which servers to believe: those signed by `authority`, or without one by the system's."""

    authority: bytes | None
    verify: bool = True

    def context(self, certificate: bytes = b"", key: bytes = b"") -> ssl.SSLContext:
        """Make a context that presents this PEM certificate, if there is one."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # Strict checking, Python's default since 3.13, rejects many real clusters' authorities.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        # kubectl also trusts an intermediate, or the server's own certificate.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if not self.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif self.authority is None:
            context.load_default_certs()
        else:
            try:
                blocks = _CERTIFICATE.findall(as_text(self.authority))
                context.load_verify_locations(cadata="\n".join(blocks))
            except (ssl.SSLError, ValueError, TypeError):
                raise ConfigError("the certificate-authority is not a PEM certificate") from None
        if certificate:
            _present(context, f"{as_text(certificate)}\n{as_text(key)}\n".encode())
        return context


def _present(context: ssl.SSLContext, pem: bytes) -> None:
    try:
        with _private_file(pem) as path:
            # Without a password, OpenSSL would prompt for one.
            context.load_cert_chain(path, password=b"")
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError("the client key does not belong to the client certificate") from None
        raise ConfigError("the client certificate and key are not unencrypted PEM") from None
    except OSError as error:
        raise ConfigError(f"cannot load the client certificate: {error.strerror}") from None


@contextmanager
def _private_file(content: bytes) -> Iterator[str]:
    """The ssl module takes keys only from a path. On Linux that path can be in memory."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        with open(os.memfd_create("client-key"), "wb") as memory:
            memory.write(content)
            memory.flush()
            yield f"/proc/self/fd/{memory.fileno()}"
    else:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "client.pem")
            with open(path, "wb") as file:
                file.write(content)
            yield path
