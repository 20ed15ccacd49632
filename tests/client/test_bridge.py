"""kubernetes_asyncio's models, generated APIs and configured clients."""

import asyncio
import json
import subprocess
import sys

import aiohttp
import pytest
from aiohttp import web
from kubernetes_asyncio import client as k8s
from kubernetes_asyncio import config as k8s_config
from kubernetes_asyncio import watch as k8s_watch

from controllerkit.client import Client
from controllerkit.errors import LeadershipLost, Unreachable
from controllerkit.objects import Key, ListOptions
from tests.client.servers import TOKEN, Hooks, config_map


def model(name, **data):
    return k8s.V1ConfigMap(metadata=k8s.V1ObjectMeta(name=name), data=data)


async def test_models_work_as_kinds_and_as_objects(kube_client, kube_namespace):
    made = await kube_client.create(model("a", k="1"))
    made.data["k"] = "2"
    updated = await kube_client.update(made)
    assert (type(updated), updated.data) == (k8s.V1ConfigMap, {"k": "2"})
    options = ListOptions(kube_namespace, fields="metadata.name=a")
    assert await kube_client.list(k8s.V1ConfigMap, options) == [updated]


async def test_generated_api_runs_on_our_connection(client, proxy):
    core, namespace = client.api(k8s.CoreV1Api), client.namespace
    with proxy.answer(429, headers={"Retry-After": "0"}, times=1):
        await core.create_namespaced_config_map(namespace, model("a", k="1"))
    assert (await core.read_namespaced_config_map("a", namespace)).data == {"k": "1"}
    applied = await core.patch_namespaced_config_map(
        "b",
        namespace,
        config_map("b", k="😀\x85"),
        field_manager="me",
        _content_type="application/apply-patch+yaml",
    )
    assert applied.data == {"k": "😀\x85"}
    with pytest.raises(k8s.ApiException) as caught:
        await core.read_namespaced_config_map("gone", namespace)
    assert (caught.value.status, json.loads(caught.value.body)["reason"]) == (404, "NotFound")
    assert (await client.api(k8s.VersionApi).get_code()).major == "1"
    with proxy.lose_reply(), pytest.raises(Unreachable):
        await core.delete_namespaced_config_map("a", namespace)
    assert len(proxy.sent(verb="delete")) == 1


async def test_generated_api_streams(client):
    core = client.api(k8s.CoreV1Api)
    before = await core.create_namespaced_config_map(client.namespace, model("before"))
    await client.create(config_map("a"))
    # A write to another kind puts etcd ahead of the server's cache of ConfigMaps. On an old etcd,
    # a watch without a version then times out.
    await core.create_namespaced_secret(client.namespace, {"metadata": {"name": "other"}})
    lister, version = core.list_namespaced_config_map, before.metadata.resource_version
    async with k8s_watch.Watch() as watch:
        events = watch.stream(
            lister, client.namespace, field_selector="metadata.name=a", resource_version=version
        )
        assert (await anext(events))["object"].metadata.name == "a"


async def test_generated_writes_pass_the_hooks(client, proxy):
    hooks, namespace = Hooks(), client.namespace
    core = client.view(hooks=hooks).api(k8s.CoreV1Api)
    await core.create_namespaced_config_map(namespace, model("a"))
    await core.patch_namespace_status(namespace, {}, dry_run="All")
    await core.patch_namespace(namespace, {})
    assert [(w.verb, w.resource.gvk.kind, w.key, w.subresource) for w in hooks.before] == [
        ("create", "ConfigMap", Key(namespace, "a"), None),
        ("patch", "Namespace", Key("", namespace), "status"),
        ("patch", "Namespace", Key("", namespace), None),
    ]
    assert [reply["kind"] for _, reply in hooks.after] == ["ConfigMap", "Namespace"]

    hooks.fence = LeadershipLost("lost")
    proxy.requests.clear()
    for call in (
        core.delete_namespaced_config_map("a", namespace),
        core.delete_collection_namespaced_config_map(namespace),
        core.create_namespaced_pod_eviction("p", namespace, k8s.V1Eviction()),
        core.connect_get_namespaced_pod_exec("p", namespace, command=["true"]),
    ):
        with pytest.raises(LeadershipLost):
            await call
    assert not proxy.requests
    assert await core.read_namespaced_config_map("a", namespace)


@pytest.mark.parametrize("name", ["", "..", "a/status"])
async def test_name_cannot_lead_a_generated_api_to_another_path(client, proxy, name):
    with pytest.raises(ValueError, match="empty, only dots, or has a slash"):
        await client.api(k8s.CoreV1Api).delete_namespaced_config_map(name, client.namespace)
    assert not proxy.requests


async def test_exec_runs_over_a_websocket(server):
    async def shell(request):
        if "/gone/" in request.path:
            return web.Response(status=404)
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        if "/cut/" in request.path:
            request.transport.abort()
            return socket
        words = "|".join(request.query.getall("command")).encode()
        for frame in (b"\x01" + words[:-1], b"\x01" + words[-1:], b'\x03{"status":"Success"}'):
            await socket.send_bytes(frame)
        await socket.close()
        return socket

    server.handler = shell
    async with server.client() as client:
        run = client.api(k8s.CoreV1Api).connect_get_namespaced_pod_exec
        assert await run("p", "shop", command=["echo", "a&b é"], stdout=True) == "echo|a&b é"
        async with await run("p", "shop", command=["ls"], _preload_content=False) as socket:
            assert await socket.receive_bytes() == b"\x01l"
        with pytest.raises(k8s.ApiException, match="404"):
            await run("gone", "shop", command=["ls"])
        with pytest.raises(Unreachable):
            await run("cut", "shop", command=["ls"])
    assert {seen.authorization for seen in server.seen} == {f"Bearer {TOKEN}"}


async def test_exec_offers_the_subprotocol_that_was_asked_for(server):
    async def shell(request):
        offered.append(request.headers["Sec-WebSocket-Protocol"])
        socket = web.WebSocketResponse(protocols=offered[-1:])
        await socket.prepare(request)
        await socket.close()
        return socket

    server.handler, offered = shell, []
    async with server.client() as client:
        run = client.api(k8s.CoreV1Api).connect_get_namespaced_pod_exec
        await run("p", "shop")
        await run("p", "shop", _headers={"sec-websocket-protocol": "v5.channel.k8s.io"})
        core = client.api(k8s.CoreV1Api)
        core.api_client.set_default_header("Sec-WebSocket-Protocol", "v5.channel.k8s.io")
        await core.connect_get_namespaced_pod_exec("p", "shop")
    assert offered == ["v4.channel.k8s.io", "v5.channel.k8s.io", "v5.channel.k8s.io"]


@pytest.mark.parametrize(
    "timeout", [1, (30, 1), aiohttp.ClientTimeout(sock_read=1)], ids=["total", "pair", "object"]
)
async def test_stalled_log_follow_ends_at_its_request_timeout(server, timeout):
    async def stall(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"first\n")
        await asyncio.Event().wait()

    server.handler = stall
    async with server.client() as client:
        response = await client.api(k8s.CoreV1Api).read_namespaced_pod_log(
            "p", "shop", follow=True, _preload_content=False, _request_timeout=timeout
        )
        assert await response.content.readline() == b"first\n"
        reading = asyncio.create_task(response.content.readline())
        assert (await asyncio.wait([reading], timeout=30))[0]
        assert isinstance(reading.exception(), TimeoutError)
        response.close()


async def test_client_from_the_librarys_own_loader_reaches_the_cluster(control_plane):
    async with (
        await k8s_config.new_client_from_config(str(control_plane.kubeconfig)) as theirs,
        Client.from_api_client(theirs, field_manager="me") as client,
    ):
        assert client.server == control_plane.server
        assert await client.get("namespaces", "default")


async def test_adopted_client_keeps_its_certificate_headers_and_token_hook(server, tmp_path):
    (tmp_path / "ca").write_bytes(server.authority.pem)
    (tmp_path / "me").write_bytes(b"".join(server.authority.user("ada")))
    tokens = iter(["first", "second"])

    async def refresh(configuration):
        await asyncio.sleep(0)
        configuration.api_key["BearerToken"] = next(tokens)

    settings = k8s.Configuration(server.url, ssl_ca_cert=str(tmp_path / "ca"))
    settings.cert_file, settings.refresh_api_key_hook = str(tmp_path / "me"), refresh
    settings.api_key_prefix["BearerToken"] = "Bearer"
    async with k8s.ApiClient(settings, "Impersonate-User", "bob") as theirs:
        async with Client.from_api_client(theirs) as client:
            await client.raw.request("GET", "/")
            await client.raw.request("GET", "/")
        assert not theirs.rest_client.pool_manager.closed
    assert [seen.authorization for seen in server.seen] == ["Bearer first", "Bearer second"]
    assert server.seen[0].certificate == "ada"
    assert server.seen[0].impersonation == [("impersonate-user", "bob")]
    with pytest.raises(TypeError, match="ApiClient"):
        Client.from_api_client(settings)


def test_requests_that_succeed_import_no_heavy_library(control_plane):
    program = f"""
import asyncio, sys
from controllerkit.client import Client
async def main():
    async with Client({str(control_plane.kubeconfig)!r}) as client:
        await client.list("namespaces")
asyncio.run(main())
print(*{{"kubernetes_asyncio", "yaml", "tenacity", "structlog", "rich"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
