"""A TLS context whose every handshake uses the newest certificate that loads."""

import ssl
from pathlib import Path

from controllerkit._log import log
from controllerkit.errors import ConfigError


class Certificate:
    """`tls.crt` and `tls.key` of a folder, as a Secret of type kubernetes.io/tls is mounted."""

    def __init__(self, folder: Path) -> None:
        self._files = (folder / "tls.crt", folder / "tls.key")
        self._seen = self._contents()
        self._current = self._load()
        self.context = self._current
        # OpenSSL calls this in every handshake, also when the client names no server.
        self.context.sni_callback = self._choose

    def _choose(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        if (contents := self._contents()) != self._seen:
            self._seen = contents
            try:
                self._current = self._load()
            except ConfigError as error:
                log.warning("keeping the previous webhook certificate", reason=str(error))
        connection.context = self._current

    def _contents(self) -> int | None:
        # Two small reads cost less than the handshake, and unlike timestamps they miss no change.
        try:
            return hash(tuple(file.read_bytes() for file in self._files))
        except OSError:
            return None

    def _load(self) -> ssl.SSLContext:
        certificate, key = self._files
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            for file in self._files:
                file.open("rb").close()
            # With no password at all, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(certificate, key, password="")
        except ssl.SSLError as error:
            raise ConfigError(
                f"{certificate} and {key} are not a PEM certificate and its unencrypted key"
                + (f" ({error.reason})" if error.reason else "")
            ) from None
        except OSError as error:
            raise ConfigError(
                f"cannot read the webhook certificate's {error.filename or certificate}: "
                f"{error.strerror}; mount a TLS Secret there, or set cert_dir "
                'or certificates="self"'
            ) from None
        return context
