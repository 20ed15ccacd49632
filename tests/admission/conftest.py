import base64
import contextlib
import ssl

import aiohttp
import pytest
import trustme

from controllerkit.admission import Webhooks
from tests.operations.conftest import visitor  # noqa: F401


class Authority:
    """A CA that writes serving certificates into a folder."""

    def __init__(self, folder):
        self.folder = folder
        self._ca = trustme.CA()
        self.bundle = base64.b64encode(self._ca.cert_pem.bytes()).decode()
        self.trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._ca.configure_trust(self.trust)

    def issue(self):
        leaf = self._ca.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(self.folder / "tls.crt")
        leaf.private_key_pem.write_to_path(self.folder / "tls.key")
        return ssl.PEM_cert_to_DER_cert(leaf.cert_chain_pems[0].bytes().decode())


@pytest.fixture
def authority(tmp_path):
    authority = Authority(tmp_path)
    authority.issue()
    return authority


@pytest.fixture
def webhooks(authority):
    return lambda *hooks, port=0: Webhooks(
        *hooks, host="127.0.0.1", port=port, cert_dir=authority.folder
    )


@pytest.fixture
async def serve(webhooks, authority):
    """Starts a server for hooks, and gives an HTTP session that leads to it."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(*hooks):
            server = await stack.enter_async_context(webhooks(*hooks))
            connector = aiohttp.TCPConnector(ssl=authority.trust)
            session = aiohttp.ClientSession(f"https://127.0.0.1:{server.port}", connector=connector)
            return await stack.enter_async_context(session)

        yield start
