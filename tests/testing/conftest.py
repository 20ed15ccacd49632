"""A bare HTTP client, so that the test kit is judged without controllerkit's own retries."""

import base64
import contextlib
import json
import ssl

import aiohttp
import pytest


@pytest.fixture
async def connect(tmp_path):
    """`connect(kubeconfig)` gives an aiohttp session for that file's server and user."""

    def session(kubeconfig):
        config = json.loads(kubeconfig.read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
        tls = ssl.create_default_context(cadata=authority)
        tls.verify_flags |= ssl.VERIFY_X509_STRICT
        headers = {}
        if "token" in user:
            headers["Authorization"] = f"Bearer {user['token']}"
        else:
            pem = tmp_path / "user.pem"
            pem.write_bytes(b"".join(base64.b64decode(part) for part in user.values()))
            tls.load_cert_chain(pem)
        connector = aiohttp.TCPConnector(ssl=tls)
        opened = aiohttp.ClientSession(cluster["server"], connector=connector, headers=headers)
        stack.push_async_callback(opened.close)
        return opened

    async with contextlib.AsyncExitStack() as stack:
        yield session
