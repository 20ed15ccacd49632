import asyncio
import json
import math

import aiohttp
import pytest

from controllerkit.testing import FaultProxy
from tests.support import eventually


class ConfigMaps:
    def __init__(self, session, namespace):
        self.session = session
        self.path = f"/api/v1/namespaces/{namespace}/configmaps"

    async def call(self, method, suffix="", **options):
        async with self.session.request(method, self.path + suffix, **options) as response:
            return response.status, await response.read()

    async def create(self, name, **data):
        status, _ = await self.call("POST", json={"metadata": {"name": name}, "data": data})
        return status

    async def exists(self, name):
        return (await self.call("GET", f"/{name}"))[0] == 200

    def watch(self):
        params = {"watch": "true", "resourceVersion": "0"}
        return self.session.get(self.path, params=params, read_bufsize=1 << 23)


async def next_name(watch):
    return json.loads(await watch.content.readline())["object"]["metadata"]["name"]


@pytest.fixture
async def through(proxy, connect, kube_namespace):
    return ConfigMaps(connect(proxy.kubeconfig), kube_namespace)


@pytest.fixture
async def direct(control_plane, connect, kube_namespace):
    return ConfigMaps(connect(control_plane.kubeconfig), kube_namespace)


async def test_requests_are_recorded_as_kubernetes_sees_them(proxy, through, kube_namespace):
    await through.create("a", colour="red")
    await through.call("GET", "/missing")
    await through.call("GET", params={"labelSelector": "a in (b)"})
    merge = {"Content-Type": "application/merge-patch+json"}
    await through.call("PATCH", "/a", data="{}", headers=merge)
    async with through.watch():
        assert proxy.open_watches() == proxy.requests[-1:]
    await through.call("DELETE", "/a")
    await through.call("DELETE")

    assert [(r.verb, r.name, r.status) for r in proxy.requests] == [
        ("create", "a", 201),
        ("get", "missing", 404),
        ("list", "", 200),
        ("patch", "a", 200),
        ("watch", "", 200),
        ("delete", "a", 200),
        ("deletecollection", "", 200),
    ]
    assert proxy.sent(resource="configmaps", namespace=kube_namespace) == proxy.requests
    assert proxy.sent(verb="create")[0].body["data"] == {"colour": "red"}
    assert proxy.sent(verb="list")[0].query == {"labelSelector": "a in (b)"}
    assert len(proxy.sent(verb=["get", "list"], where=lambda r: r.status == 404)) == 1
    await eventually(lambda: not proxy.open_watches())


async def test_groups_subresources_and_discovery_are_told_apart(proxy, through):
    expected = {
        "/apis/apps/v1/namespaces/x/deployments/d/scale": (
            "apps",
            "deployments",
            "scale",
            "x",
            "d",
        ),
        "/api/v1/namespaces/default/status": ("", "namespaces", "status", "", "default"),
        "/api/v1/nodes/n": ("", "nodes", "", "", "n"),
        "/apis/apps/v1": ("", "", "", "", ""),
        "/version": ("", "", "", "", ""),
    }
    for path in expected:
        async with through.session.get(path) as response:
            await response.read()
    seen = proxy.sent(verb="get")
    assert {r.path: (r.group, r.resource, r.subresource, r.namespace, r.name) for r in seen} == (
        expected
    )


async def test_records_hold_no_credentials_and_show_no_body(proxy, through):
    await through.create("a", password="hunter2")
    token = through.session.headers["Authorization"].split()[1]
    assert token not in str(vars(proxy.requests[0]))
    assert "hunter2" not in repr(proxy.requests)


async def test_large_compressed_and_chunked_bodies_pass_unchanged(through, direct):
    async def pieces():
        yield b'{"metadata": {"name": "big"}, '
        yield b'"data": {"text": "%b"}}' % (b"<" * 500_000)

    async with through.watch() as watch:
        as_json = {"Content-Type": "application/json"}
        assert (await through.call("POST", data=pieces(), headers=as_json))[0] == 201
        assert json.loads(await watch.content.readline())["object"]["data"]["text"] == "<" * 500_000
    assert await through.call("GET", "/big") == await direct.call("GET", "/big")


async def test_kubectl_works_through_the_proxy(proxy, control_plane, direct):
    kubectl = await asyncio.create_subprocess_exec(
        control_plane.kubectl, "--kubeconfig", proxy.kubeconfig, "create", "configmap", "made"
    )
    assert await kubectl.wait() == 0
    assert await direct.exists("made")
    assert [r.resource for r in proxy.sent(verb="create")] == ["configmaps"]


async def test_each_client_keeps_its_own_identity(control_plane, connect, kube_namespace):
    async with FaultProxy(control_plane, user="ada") as proxy:
        for kubeconfig, user in ((proxy.kubeconfig, "ada"), (proxy.kubeconfig_for("bob"), "bob")):
            status, body = await ConfigMaps(connect(kubeconfig), kube_namespace).call("GET")
            assert status == 403
            assert f'User "{user}"' in json.loads(body)["message"]
        anonymous = ConfigMaps(connect(proxy.kubeconfig_for()), kube_namespace)
        assert await anonymous.create("a") == 201
        del anonymous.session.headers["Authorization"]
        assert await anonymous.create("b") == 403


async def test_answer_replaces_only_the_matching_requests_so_many_times(proxy, through, direct):
    fault = proxy.answer(429, "slow down", headers={"Retry-After": "3"}, verb="create", times=2)
    assert (await through.call("GET"))[0] == 200
    async with through.session.post(through.path, json={}) as response:
        assert (response.status, await response.text()) == (429, "slow down")
        assert (response.content_type, response.headers["Retry-After"]) == ("text/plain", "3")
    assert await through.create("a") == 429
    assert not await direct.exists("a")
    assert await through.create("a") == 201
    assert fault.hits == 2


async def test_fault_ends_with_its_block_and_the_oldest_wins(proxy, through):
    with proxy.answer(503), proxy.answer(500):
        status, body = await through.call("GET")
    assert (status, json.loads(body)["reason"]) == (503, "ServiceUnavailable")
    assert (await through.call("GET"))[0] == 200


async def test_write_whose_reply_is_lost_has_happened(proxy, through, direct):
    proxy.lose_reply(times=1)
    assert (await through.call("GET"))[0] == 200
    with pytest.raises(aiohttp.ServerDisconnectedError):
        await through.create("a")
    assert await direct.exists("a")
    assert await through.create("a") == 409


@pytest.mark.parametrize("size", [10, 50_000], ids=["sized", "chunked"])
async def test_reply_is_cut_at_exactly_the_byte_asked_for(proxy, through, direct, size):
    await direct.create("a", text="x" * size)
    _, whole = await direct.call("GET", "/a")
    for offset in (0, 1, len(whole) // 2, len(whole) - 1):
        proxy.cut_replies(offset, times=1)
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", int(proxy.server.rpartition(":")[2]), ssl=through.session.connector._ssl
        )
        login = through.session.headers["Authorization"]
        writer.write(
            f"GET {through.path}/a HTTP/1.1\r\nHost: x\r\nAuthorization: {login}\r\n\r\n".encode()
        )
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()
        if b"chunked" in head:
            body = b"".join(body.split(b"\r\n")[1::2])
        assert body == whole[:offset]


async def test_open_watch_is_cut_inside_its_next_event(proxy, through, direct):
    async with through.watch() as watch:
        await direct.create("a")
        assert await next_name(watch) == "a"
        before = watch.content.total_bytes
        proxy.cut_replies(20, verb="watch", times=1)
        await direct.create("b")
        with pytest.raises(aiohttp.ClientPayloadError):
            await watch.content.readline()
        assert watch.content.total_bytes == before + 20


async def test_cutting_connections_spares_those_that_do_not_match(proxy, through, direct):
    secrets = through.path.replace("configmaps", "secrets") + "?watch=1&resourceVersion=0"
    async with through.watch() as spared, through.session.get(secrets) as cut:
        assert proxy.cut_connections(resource="secrets") == 1
        with pytest.raises(aiohttp.ClientPayloadError):
            await cut.read()
        await direct.create("a")
        assert await next_name(spared) == "a"


async def test_refusing_cuts_open_connections_until_the_last_block_ends(proxy, through):
    async with through.watch() as watch:
        with proxy.refuse_connections():
            with proxy.refuse_connections(), pytest.raises(aiohttp.ClientPayloadError):
                await watch.read()
            with pytest.raises(aiohttp.ClientConnectorError) as refused:
                await through.call("GET")
    assert isinstance(refused.value.os_error, ConnectionRefusedError)
    assert await through.create("a") == 201


async def test_silent_watch_stays_open_and_empty_while_a_new_one_works(proxy, through, direct):
    async with through.watch() as silent:
        proxy.go_silent(verb="watch", times=1)
        await direct.create("a")
        async with through.watch() as fresh:
            assert await next_name(fresh) == "a"
            assert len(proxy.open_watches()) == 2
        assert silent.content.total_bytes == 0
        assert not silent.content.at_eof()


async def test_silenced_write_never_reaches_the_server(proxy, through, direct):
    with proxy.go_silent() as fault:
        write = asyncio.create_task(through.create("a"))
        await eventually(lambda: fault.hits)
    assert await through.create("b") == 201
    assert not write.done()
    assert not await direct.exists("a")
    write.cancel()


async def test_delayed_write_arrives_after_its_client_gave_up(proxy, through, direct):
    with proxy.delay_requests(math.inf, verb="create") as fault:
        write = asyncio.create_task(through.create("late"))
        await eventually(lambda: fault.hits)
        write.cancel()
        await through.session.close()
        assert not await direct.exists("late")
    await eventually(lambda: direct.exists("late"))


async def test_event_can_overtake_a_delayed_reply(proxy, through):
    async with through.watch() as watch:
        with proxy.delay_replies(math.inf, verb="create"):
            write = asyncio.create_task(through.create("a"))
            assert await next_name(watch) == "a"
            assert not write.done()
        assert await write == 201


async def test_delayed_event_is_late_and_keeps_its_place(proxy, through, direct):
    clock = asyncio.get_running_loop().time
    async with through.watch() as watch:
        proxy.delay_events(0.3, times=1)
        started = clock()
        await direct.create("a")
        await direct.create("b")
        assert await next_name(watch) == "a"
        assert clock() - started >= 0.3
        assert await next_name(watch) == "b"


async def test_held_events_come_when_the_fault_ends(proxy, through, direct):
    async with through.watch() as watch:
        with proxy.delay_events(math.inf) as fault:
            await direct.create("a")
            await eventually(lambda: fault.hits)
            assert watch.content.total_bytes == 0
        assert await next_name(watch) == "a"


async def test_dropped_events_never_come(proxy, through, direct):
    async with through.watch() as watch:
        await direct.create("a")
        assert await next_name(watch) == "a"
        proxy.drop_events(times=2)
        for name in "bcd":
            await direct.create(name)
        assert await next_name(watch) == "d"


async def test_open_and_new_watches_end_cleanly(proxy, through):
    async with through.watch() as first:
        fault = proxy.end_watches()
        assert await first.read() == b""
    async with through.watch() as second:
        assert await second.read() == b""
    assert fault.hits == 2
    assert await through.create("a") == 201


async def test_watch_fails_with_an_error_event_under_status_200(proxy, through):
    async with through.watch() as watch:
        proxy.fail_watches(410, times=1)
        event = json.loads(await watch.read())
    assert (watch.status, event["type"]) == (200, "ERROR")
    assert (event["object"]["code"], event["object"]["reason"]) == (410, "Expired")


async def test_server_that_ends_a_watch_ends_it_for_the_client(through):
    assert await through.call("GET", "?watch=1&resourceVersion=0&timeoutSeconds=1") == (200, b"")


async def test_no_writes_allows_reads_and_names_each_write(proxy, through):
    await through.create("before")
    with proxy.no_writes():
        await through.call("GET")
    with proxy.no_writes(resource="secrets"):
        await through.create("other")
    with pytest.raises(AssertionError, match=r"1:\n  delete .*/before"), proxy.no_writes():
        await through.call("DELETE", "/before")
        proxy.requests.clear()


async def test_leaving_ends_open_silent_and_half_made_connections(control_plane, connect):
    async with FaultProxy(control_plane) as proxy:
        watch = await ConfigMaps(connect(proxy.kubeconfig), "default").watch()
        proxy.go_silent()
        port = int(proxy.server.rpartition(":")[2])
        _, no_handshake = await asyncio.open_connection("127.0.0.1", port)
    with pytest.raises(aiohttp.ClientPayloadError):
        await watch.read()
    no_handshake.close()


async def test_error_in_a_matcher_is_raised_on_leaving(control_plane, connect):
    with pytest.raises(ZeroDivisionError):
        async with FaultProxy(control_plane) as proxy:
            proxy.answer(500, where=lambda request: 1 / 0)
            with pytest.raises(aiohttp.ClientError):
                await connect(proxy.kubeconfig).get("/version")


async def test_fault_that_could_never_work_is_refused(proxy, control_plane):
    for error, words, make in (
        (TypeError, 'did you mean "resource"', lambda: proxy.answer(500, resources="pods")),
        (ValueError, "patch", lambda: proxy.answer(500, verb="apply")),
        (ValueError, "one of watch", lambda: proxy.drop_events(verb="list")),
        (ValueError, "plural", lambda: proxy.sent(resource="v1/Pod")),
        (TypeError, "name or a list", lambda: proxy.sent(resource=dict)),
        (ValueError, "times", lambda: proxy.go_silent(times=0)),
        (ValueError, "seconds", lambda: proxy.delay_events(math.nan)),
        (ValueError, "after_bytes", lambda: proxy.cut_replies(-1)),
        (ValueError, "status", lambda: proxy.answer(42)),
        (ValueError, "one line", lambda: proxy.answer(500, headers={"A": "b\r\nC: d"})),
        (RuntimeError, "async with", lambda: FaultProxy(control_plane).go_silent()),
    ):
        with pytest.raises(error, match=words):
            make()
