"""The certificate of the metrics server, which each process makes for itself at its start.

As with controller-runtime's default, it encrypts the scrape but does not prove who answers.
"""

import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from controllerkit.errors import ConfigError


def self_signed_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        # The ssl module loads keys only from files.
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "tls.pem")).write_bytes(_certificate_and_key())
            context.load_cert_chain(file)
    except OSError as error:
        raise ConfigError(f"metrics= needs a writable temporary folder: {error}") from None
    return context


def _certificate_and_key() -> bytes:
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ImportError:
        raise ConfigError(
            'metrics= needs cryptography; depend on "controllerkit[certificates]"'
        ) from None
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=controllerkit metrics")
    valid = now - timedelta(hours=1), now + timedelta(days=3650)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), *valid
    )
    pem = serialization.Encoding.PEM
    return builder.sign(key, hashes.SHA256()).public_bytes(pem) + key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
