"""One control plane's certificate authority, users and kubeconfigs.

Keys are elliptic, since RSA keys take long to make and slow every handshake.
"""

import base64
import datetime
import ipaddress
import itertools
import json
import secrets
import ssl
import warnings
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_Key = ec.EllipticCurvePrivateKey
_PEM = serialization.Encoding.PEM


class Credentials:
    """Writes the files that the servers need into a private folder, and makes users."""

    def __init__(self, folder: Path) -> None:
        self.ca_file = folder / "ca.crt"
        self.serving_file = folder / "serving.pem"
        self.signing_file = folder / "service-accounts.key"
        self.token_file = folder / "tokens.csv"
        self.admin_token = secrets.token_hex(16)
        self._folder = folder
        self._numbers = itertools.count(1)
        self._ca_key, self._ca_name = _new_key(), _name("controllerkit")

        signs = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        authority = self._sign(self._ca_name, self._ca_key, x509.BasicConstraints(True, 0), signs)
        _write(self.ca_file, authority.public_bytes(_PEM))
        key = _new_key()
        hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        serving = self._sign(_name("api"), key, x509.SubjectAlternativeName(hosts), serves)
        _write(self.serving_file, serving.public_bytes(_PEM) + _pem(key))
        _write(self.signing_file, _pem(_new_key()))
        _write(self.token_file, f"{self.admin_token},admin,admin,system:masters\n".encode())

    def kubeconfig(
        self,
        server: str,
        user: str | None = None,
        groups: Sequence[str] = (),
        namespace: str | None = None,
    ) -> Path:
        """Write a new kubeconfig that needs no other file. No user means the administrator."""
        if user is not None and not (isinstance(user, str) and user):
            raise ValueError(f"user must be a name, not {user!r}")
        if isinstance(groups, str):
            raise TypeError(f"groups must be a list of names, such as [{groups!r}]")
        if groups and user is None:
            raise ValueError("groups need a user")
        name = "controllerkit"
        cluster = {"server": server, "certificate-authority-data": _text(self.ca_file.read_bytes())}
        login = {"token": self.admin_token} if user is None else self._login(user, groups)
        context = {"cluster": name, "user": name} | ({"namespace": namespace} if namespace else {})
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": login}],
            "contexts": [{"name": name, "context": context}],
        }
        number = next(self._numbers)
        path = self._folder / ("kubeconfig" if number == 1 else f"kubeconfig-{number}")
        _write(path, json.dumps(config, indent=2).encode())
        return path

    def client_tls(self, serial: int | None = None) -> ssl.SSLContext:
        """A context that trusts only this control plane, as the user with this certificate."""
        context = ssl.create_default_context(cafile=self.ca_file)
        if serial is not None:
            context.load_cert_chain(self._folder / f"user-{serial}.pem")
        return context

    def server_tls(self) -> ssl.SSLContext:
        """A context that answers as the API server does."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.ca_file)
        context.load_cert_chain(self.serving_file)
        context.verify_mode = ssl.CERT_OPTIONAL
        return context

    def _login(self, user: str, groups: Sequence[str]) -> dict[str, str]:
        key = _new_key()
        logs_in = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        signed = self._sign(_name(user, groups), key, logs_in)
        certificate = signed.public_bytes(_PEM)
        _write(self._folder / f"user-{signed.serial_number}.pem", certificate + _pem(key))
        return {"client-certificate-data": _text(certificate), "client-key-data": _text(_pem(key))}

    def _sign(self, name: x509.Name, key: _Key, *more: x509.ExtensionType) -> x509.Certificate:
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._ca_name,
            subject_name=name,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=1),
            not_valid_after=now + datetime.timedelta(days=365),
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._ca_key.public_key()),
            *more,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._ca_key, hashes.SHA256())


def _name(user: str, groups: Sequence[str] = ()) -> x509.Name:
    # X.509 stops a common name at 64 bytes. Kubernetes does not, and service accounts need more.
    with warnings.catch_warnings(action="ignore"):
        common = x509.NameAttribute(NameOID.COMMON_NAME, user, _validate=False)
    return x509.Name([*(x509.NameAttribute(NameOID.ORGANIZATION_NAME, g) for g in groups), common])


def _new_key() -> _Key:
    return ec.generate_private_key(ec.SECP256R1())


def _pem(key: _Key) -> bytes:
    form = serialization.PrivateFormat.TraditionalOpenSSL
    return key.private_bytes(_PEM, form, serialization.NoEncryption())


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _write(path: Path, data: bytes) -> None:
    path.touch(0o600)
    path.write_bytes(data)
