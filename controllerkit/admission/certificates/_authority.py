"""Certificate authorities as PEM, and when one takes over from another.

A successor is made once a third of the lifetime is left, and signs once a sixth is. So the API
server trusts it long before it is used, and trusts its predecessor long after.
"""

import ipaddress
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = timedelta(days=365)

_CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM
_PAIR = re.compile(rb"-----BEGIN CERTIFICATE-----.+?-----END PRIVATE KEY-----\n?", re.DOTALL)


class Authority(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def create(cls) -> "Authority":
        key = ec.generate_private_key(ec.SECP256R1())
        name = _name(f"controllerkit {x509.random_serial_number():x}")
        signs = x509.KeyUsage(True, False, False, False, False, True, False, False, False)
        builder = _builder(name, name, key, datetime.now(UTC) + LIFETIME)
        builder = builder.add_extension(x509.BasicConstraints(True, 0), True)
        return cls(builder.add_extension(signs, True).sign(key, hashes.SHA256()), key)

    @property
    def left(self) -> timedelta:
        return self.certificate.not_valid_after_utc - datetime.now(UTC)

    def issue(self, hosts: Iterable[str]) -> tuple[bytes, bytes]:
        """A serving certificate that lasts as long as this authority, and its key."""
        key, own = ec.generate_private_key(ec.SECP256R1()), self.certificate
        builder = _builder(_name("webhooks"), own.subject, key, own.not_valid_after_utc)
        for extension in (
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()),
            x509.SubjectAlternativeName(map(_host, hosts)),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        ):
            builder = builder.add_extension(extension, False)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(_PEM), _key_pem(key)


def decode(text: bytes) -> list[Authority]:
    """The authorities that `encode` wrote. One that is damaged is left out, and so replaced."""
    found = []
    for pair in _PAIR.findall(text):
        try:
            certificate = x509.load_pem_x509_certificate(pair)
            key = serialization.load_pem_private_key(pair, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            continue
        if (
            isinstance(key, ec.EllipticCurvePrivateKey)
            and key.public_key() == certificate.public_key()
        ):
            found.append(Authority(certificate, key))
    return found


def encode(authorities: Iterable[Authority]) -> bytes:
    return b"".join(bundle([each]) + _key_pem(each.key) for each in authorities)


def bundle(authorities: Iterable[Authority]) -> bytes:
    return b"".join(each.certificate.public_bytes(_PEM) for each in authorities)


def renewed(authorities: Iterable[Authority]) -> list[Authority]:
    """Those that have not expired, oldest first, with a successor if one is due."""
    valid = [each for each in authorities if each.left > timedelta()]
    return valid if valid and valid[-1].left > LIFETIME / 3 else [*valid, Authority.create()]


def signer(authorities: Sequence[Authority]) -> Authority:
    return next((each for each in authorities if each.left > LIFETIME / 6), authorities[-1])


def seconds_between_checks() -> float:
    return min(LIFETIME / 24, timedelta(hours=1)).total_seconds()


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, until: datetime
) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.now(UTC) - _CLOCK_SKEW,
        not_valid_after=until,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
