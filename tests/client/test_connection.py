import asyncio
import contextlib
import datetime
import gc
import ipaddress
import os
import random
import socket
import ssl
import time

import psutil
import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from structlog.testing import capture_logs
from yarl import URL

from controllerkit._rate import RateLimit
from controllerkit.client import Client
from controllerkit.client.config.proxy import choose_proxy
from controllerkit.client.http import connection as connection_module
from controllerkit.client.http.timeouts import Timeouts
from controllerkit.errors import ApiError, ConfigError, DecodeError, Unreachable
from controllerkit.manager import Manager
from controllerkit.objects import ListOptions
from tests.client.servers import (
    CONFIG_MAPS,
    TOKEN,
    Authority,
    Recorder,
    Tunnel,
    b64,
    kubeconfig,
    save,
    tcp_server,
    with_locals,
)
from tests.support import eventually, virtual_time


async def test_closed_port_is_reported_within_seconds(server):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"https://127.0.0.1:{reserved.getsockname()[1]}"
        started = time.monotonic()
        async with server.client(cluster={"server": url}) as client:
            with pytest.raises(Unreachable) as caught:
                await client.get("v1/Pod", "x")
    assert str(caught.value) == f"cannot connect to {url}: connection refused"
    assert time.monotonic() - started < 10
    assert TOKEN not in with_locals(caught.value)


async def test_server_that_never_shakes_hands_times_out(server, timings):
    timings(handshake=0.05)
    async with (
        tcp_server(lambda reader, _: reader.read()) as port,
        server.client(cluster={"server": f"https://127.0.0.1:{port}"}) as client,
    ):
        with pytest.raises(Unreachable, match=r"cannot connect to .*: timed out"):
            await client.raw.request("POST", "/", retry=False)


@pytest.mark.parametrize("wrong", ["authority", "name"])
async def test_bad_certificate_is_a_config_error_and_nothing_is_sent(server, wrong):
    cluster = {"tls-server-name": "other.test"}
    if wrong == "authority":
        cluster = {"certificate-authority-data": b64(Authority().pem)}
    async with server.client(cluster=cluster) as client:
        with pytest.raises(ConfigError, match=f"certificate of {server.url} is not trusted") as e:
            await client.get("pods", "x")
        assert sum(client.metrics.requests.values()) == 1
    assert not server.seen
    assert TOKEN not in with_locals(e.value)


def bare_authority(folder):
    """An authority called "ca" and its server's context, with no key identifiers or key usage."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)

    def issue(name, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={one}") for one in ("ca", name))
        day = datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), 1, now - day, now + day
        )
        signed = builder.add_extension(extension, critical=False).sign(key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM)

    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "server.pem").write_bytes(issue("server", names) + private)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server.pem")
    return issue("ca", x509.BasicConstraints(True, None)), tls


async def test_either_of_two_authorities_of_one_name_is_trusted(authority, like_kubectl, tmp_path):
    *trusted, (_, stranger) = (bare_authority(tmp_path) for _ in range(3))
    cluster = {"certificate-authority-data": b64(b"".join(ca for ca, _ in trusted))}
    for _, tls in trusted:
        async with Recorder(authority, tmp_path, tls) as server:
            config = kubeconfig(cluster | {"server": server.url})
            assert await like_kubectl(save(tmp_path / "config", config), to=server)
    async with Recorder(authority, tmp_path, stranger) as server, server.client(None, cluster) as c:
        with pytest.raises(ConfigError, match="not trusted"):
            await c.raw.request("GET", "/")
    assert not server.seen


async def test_authority_that_fails_strict_checks_is_trusted(authority, like_kubectl, tmp_path):
    ca, tls = bare_authority(tmp_path)
    async with Recorder(authority, tmp_path, tls) as old:
        strict = ssl.create_default_context(cadata=ca.decode())
        strict.verify_flags |= ssl.VERIFY_X509_STRICT
        with pytest.raises(ssl.SSLCertVerificationError):
            await asyncio.open_connection("127.0.0.1", old.port, ssl=strict)
        config = kubeconfig({"server": old.url, "certificate-authority-data": b64(ca)})
        assert await like_kubectl(save(tmp_path / "config", config), to=old)


@pytest.mark.parametrize(("scheme", "cause"), [("https", "TLS failed"), ("http", "is not HTTP")])
async def test_server_of_another_protocol_is_named(server, scheme, cause):
    async def greet(reader, writer):
        await reader.read(1)
        writer.write(b"SSH-2.0-something\r\n\r\n")
        await reader.read()

    async with (
        tcp_server(greet) as port,
        server.client(cluster={"server": f"{scheme}://127.0.0.1:{port}"}) as client,
    ):
        with pytest.raises(Unreachable, match=cause):
            await client.raw.request("GET", "/", retry=False)


async def test_web_page_is_not_taken_for_kubernetes(server):
    server.stream(lambda: [b"<html>Sign in</html>"])
    async with server.client() as client:
        with pytest.raises(DecodeError, match="does not answer as Kubernetes does"):
            await client.list("v1/Pod")


async def test_redirect_is_not_followed_and_an_echoed_token_is_hidden(server):
    async def redirect(request):
        text = f"\x1b[2J{request.headers['Authorization']}"
        return web.Response(status=302, text=text, headers={"Location": "/login"})

    server.handler = redirect
    async with server.client() as client:
        with pytest.raises(ApiError, match=r"302 \\x1b\[2JBearer \(hidden\)") as caught:
            await client.raw.request("GET", "/")
        assert TOKEN not in with_locals(caught.value) + repr(client.raw.session.config)
    assert len(server.seen) == 1


async def test_each_warning_is_logged_once(server):
    async def warn(request):
        texts = ['299 - "v1 \\"x\\" is old, very old"', '299 - "second"', '199 - "not ours"']
        return web.Response(headers=[("Warning", text) for text in texts])

    server.handler = warn
    async with server.client() as client:
        with capture_logs() as logs:
            await client.raw.request("GET", "/")
            await client.view().raw.request("GET", "/")
    assert [line["warning"] for line in logs] == ['v1 "x" is old, very old', "second"]


@pytest.mark.parametrize("bridged", [False, True])
async def test_connections_use_tcp_keepalive(server, bridged):
    async def hold(request):
        await web.StreamResponse().prepare(request)
        await asyncio.Event().wait()

    server.handler = hold
    async with server.client() as client:
        request = connection_module.Request("GET", "/", stream=True, bridged=bridged)
        reply = await client.raw.send(request)
        [ours] = [c for c in psutil.Process().net_connections() if c.raddr[1:] == (server.port,)]
        with socket.socket(fileno=os.dup(ours.fd)) as opened:
            assert opened.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        reply.close()


async def test_timeout_frees_the_socket_of_a_peer_that_reads_nothing(server):
    async def freeze(reader, writer):
        writer.transport.pause_reading()
        await asyncio.Event().wait()

    async with (
        tcp_server(freeze, server.tls) as port,
        server.client(cluster={"server": f"https://127.0.0.1:{port}"}) as client,
    ):
        with pytest.raises(Unreachable, match="timed out"):
            await client.raw.request("GET", "/", timeout=0.5)

        def ours():
            return [c for c in psutil.Process().net_connections() if c.raddr[1:] == (port,)]

        await eventually(lambda: not ours(), timeout=5)


@virtual_time
async def test_timeouts_that_share_a_timer_each_expire_on_time():
    timeouts, now = Timeouts(), asyncio.get_running_loop().time
    start = now()

    async def request(begin, limit, lasts):
        await asyncio.sleep(begin)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as scope:
                timeouts.start(scope, limit)
                await asyncio.sleep(lasts)
        timeouts.stop(scope)
        return now() - start

    rng = random.Random(0)
    plans = [(rng.uniform(0, 99), rng.choice([2, 30]), rng.choice([1, 9, 99])) for _ in range(200)]
    ends = await asyncio.gather(*(request(*plan) for plan in plans))
    assert ends == pytest.approx([begin + min(limit, lasts) for begin, limit, lasts in plans])


async def test_client_that_was_never_entered_opens_at_first_use_until_closed(server):
    client = server.client()
    assert await client.view().raw.request("GET", "/")
    await client.close()
    await client.close()
    with pytest.raises(RuntimeError, match="closed"):
        await client.get("pods", "x")


async def test_closing_ends_requests_and_the_client_can_open_again(server):
    server.handler = lambda request: asyncio.Event().wait()
    client = server.client()
    view = client.view()
    async with client:
        async with view:
            pass
        calls = [view.resolve("pods"), view.raw.list(CONFIG_MAPS, ListOptions())]
        waiting = asyncio.gather(*calls, return_exceptions=True)
        await eventually(lambda: len(server.seen) == 2)
    assert [(type(e), str(e)) for e in await waiting] == [
        (Unreachable, "the client was closed")
    ] * 2
    server.handler = server.accept
    async with client:
        assert await view.raw.request("GET", "/")


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"timeout": 0}, ValueError),
        ({"watch_silence": float("nan")}, ValueError),
        ({"rate": -1}, ValueError),
        ({"timeout": "30"}, TypeError),
        ({"field_manager": ""}, ValueError),
        ({"field_manager": "a" * 129}, ValueError),
        ({"context": 1}, TypeError),
        ({"kubeconfig": f"users:\n- user: {{token: {TOKEN}}}"}, ValueError),
    ],
)
def test_wrong_setting_is_named_at_once(settings, error):
    with pytest.raises(error, match=next(iter(settings))) as caught:
        Client(**settings)
    assert TOKEN not in str(caught.value)


@virtual_time
async def test_rate_limit_allows_a_burst_and_charges_nothing_for_giving_up():
    limit, loop = RateLimit(10, burst=10), asyncio.get_running_loop()
    await asyncio.gather(*(limit.wait() for _ in range(10)))
    assert loop.time() == 0
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(limit.wait() for _ in range(1000))), 0.05)
    await asyncio.gather(*(limit.wait() for _ in range(20)))
    assert loop.time() == pytest.approx(2)


@pytest.mark.parametrize("how", ["http", "https", "socks5", "environment"])
async def test_proxy_is_used_as_by_kubectl(server, like_kubectl, tmp_path, monkeypatch, how):
    tunnel = Tunnel(server.port)
    async with tcp_server(tunnel, server.tls if how == "https" else None) as port:
        address = f"127.0.0.1:{port}" if how == "socks5" else f"me:p%40ss@127.0.0.1:{port}"
        # Only the proxy ever sees this name.
        cluster = server.cluster | {"server": "https://cluster.test:6443"}
        if how == "environment":
            monkeypatch.setenv("HTTPS_PROXY", address)
        else:
            cluster["proxy-url"] = f"{how}://{address}"
        seen = await like_kubectl(save(tmp_path / "config", kubeconfig(cluster)))
    assert seen.authorization == f"Bearer {TOKEN}"
    password = None if how == "socks5" else "Basic " + b64(b"me:p@ss")
    assert set(tunnel.asked) == {("cluster.test:6443", password)}


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_refusing_proxy_is_named_without_its_password(server, scheme):
    async def refuse(reader, writer):
        await reader.read(1)
        writer.write(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
        await reader.read()

    async with (
        tcp_server(refuse) as port,
        server.client(cluster={"proxy-url": f"{scheme}://me:{TOKEN}@127.0.0.1:{port}"}) as client,
    ):
        with pytest.raises(Unreachable, match=f"the proxy {scheme}://127.0.0.1:{port}") as caught:
            await client.raw.request("GET", "/", retry=False)
    assert TOKEN not in with_locals(caught.value)


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        ("api.corp.test", "", False),
        ("localhost", "", True),
        ("[::1]", "", True),
        ("api.corp.test", "*", True),
        ("api.corp.test", "other, CORP.test", True),
        ("corp.test", ".corp.test", False),
        ("api.corp.test", "*.corp.test", True),
        ("mycorp.test", "corp.test", False),
        ("corp.test:6443", "corp.test:443", False),
        ("corp.test", "corp.test:443", True),
        ("192.0.2.1", "bad/mask,192.0.2.0/24", True),
        ("192.0.2.1", "198.51.100.0/24,2.1", False),
        ("[2001:db8::1]", "2001:db8::1", True),
        ("[2001:db8::1]:6443", "[2001:db8::1]:6443", True),
    ],
)
def test_no_proxy_exempts_hosts_domains_and_networks(host, no_proxy, direct):
    environ = {"https_proxy": "proxy.test:3128", "HTTP_PROXY": "other.test", "no_proxy": no_proxy}
    chosen = choose_proxy(URL(f"https://{host}"), "", environ)
    assert chosen == (None if direct else URL("http://proxy.test:3128"))


async def test_client_of_a_manager_that_has_ended_is_closed_when_it_is_left(server, monkeypatch):
    config = save(server.folder / "config", kubeconfig(server.cluster))
    monkeypatch.setenv("KUBECONFIG", str(config))
    async with Manager() as manager:
        async with manager.client:
            pass
        await manager.client.raw.request("GET", "/")
    async with manager.client as client:
        connection = client.raw.session.connection
    assert connection.closed


async def test_client_says_why_it_cannot_serve_a_second_event_loop(server):
    async with server.client() as client:
        await client.raw.request("GET", "/")
        with pytest.raises(RuntimeError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, client.get("v1/ConfigMap", "a"))
        await client.raw.request("GET", "/")


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # The first loop's connection stays behind.
def test_client_connects_again_once_its_event_loop_has_ended(control_plane):
    client = control_plane.client()
    for _ in range(2):
        assert asyncio.run(client.get("v1/Namespace", "default"))
    asyncio.run(client.close())
    gc.collect()
