import asyncio
import json

import aiohttp
import pytest
from structlog.testing import capture_logs

from controllerkit.errors import ConfigError
from controllerkit.inventory import Container, PollingCollector, Record, Server
from tests.inventory.support import Manual, vm
from tests.support import eventually

OWNER = {
    "apiVersion": "example.com/v1",
    "kind": "Provider",
    "metadata": {"namespace": "fleet", "name": "eu", "uid": "u1"},
}
EU = "/collectors/fleet%2Feu"


@pytest.fixture
async def container():
    async with Container() as entered:
        yield entered


@pytest.fixture
async def cloud(container, path):
    await container.add(collector := Manual(OWNER, path))
    records = [vm(name, "eu", {"odd": str(n % 2)}, size=n) for n, name in enumerate("abcde")]
    await collector.writer.replace(records, version="7")
    return collector


@pytest.fixture
async def http(container, cloud):
    server = Server(container, "0")
    async with server, aiohttp.ClientSession(server.url, headers=bearer(server)) as session:
        assert server.url.startswith("http://127.0.0.1:")
        yield session


async def get(http, path, headers=None, **query):
    async with http.get(path, params=query, headers=headers) as reply:
        return reply.status, await reply.json()


def bearer(server):
    return {"Authorization": f"Bearer {server.token}"}


async def lines(reply, count):
    async with asyncio.timeout(30):
        read = [json.loads(await reply.content.readline()) for _ in range(count)]
    return [(line["type"], line.get("name", line.get("parity"))) for line in read]


async def test_collectors_and_their_parity_are_listed(http):
    summary = {
        "name": "fleet/eu",
        "owner": {"kind": "Provider.example.com", "uid": "u1"},
        "parity": True,
        "reason": "",
    }
    assert await get(http, "/collectors") == (200, {"items": [summary]})
    assert await get(http, f"{EU}/parity") == (200, summary)
    assert await get(http, "/collectors/u1") == (200, {**summary, "kinds": ["vm"]})


async def test_objects_are_got_counted_and_listed_in_pages(http, cloud):
    assert await get(http, f"{EU}/objects/vm/b", namespace="eu") == (200, {"id": "b", "size": 1})
    await cloud.writer.update([Record("a/b", "arn:x/{y} z?", {"n": 1})], version="8")
    assert await get(http, f"{EU}/objects/a%2Fb/arn:x%2F%7By%7D%20z%3F") == (200, {"n": 1})
    where = json.dumps(["or", ["in", "id", ["a"]], ["and", [">", "size", 1], ["!=", "id", "z"]]])
    query = {"labelSelector": "odd=0", "where": where}
    assert await get(http, f"{EU}/count/vm", **query) == (200, {"count": 3})
    query |= {"orderBy": "-size", "limit": 2}
    _, first = await get(http, f"{EU}/objects/vm", **query)
    _, rest = await get(http, f"{EU}/objects/vm", **query, **{"continue": first["continue"]})
    assert [item["id"] for item in first["items"] + rest["items"]] == ["e", "c", "a"]
    assert (rest["version"], rest["continue"]) == ("8", None)


async def test_no_rows_are_served_without_parity(http, cloud):
    cloud.set_parity(False, "the cable is cut")
    for path in ("parity", "objects/vm", "objects/vm/a", "count/vm", "changes/vm"):
        assert await get(http, f"{EU}/{path}") == (
            503,
            {"error": "fleet/eu has no parity: the cable is cut"},
        )
    assert (await get(http, EU))[1]["parity"] is False


async def test_a_bad_request_is_told_why(http, container, tmp_path):
    for path in ("/", "/collectors/other", f"{EU}/objects/vm/missing"):
        assert (await get(http, path))[0] == 404
    for query in (
        *({"limit": bad} for bad in ("0", "5001", "x", "²")),
        *({"where": bad} for bad in ("{", "[]", '["=","a",[1]]', '["<","a",null]', "[" * 2000)),
        {"where": '["and",' * 30 + '["=","a",1]' + "]" * 30},
        {"where": r'["=","a","\ud800"]'},
        {"labelSelector": "a in"},
        {"fieldSelector": "a"},
        {"namespace": "No Such"},
        {"orderBy": ""},
        {"continue": "x"},
        {"labels": "a=b"},
    ):
        status, body = await get(http, f"{EU}/objects/vm", **query)
        assert (status, list(body)) == (400, ["error"]), query
    async with http.delete(f"{EU}/objects/vm/a") as reply:
        assert reply.status == 405
    twin = {**OWNER, "metadata": {**OWNER["metadata"], "uid": "u2"}}
    await container.add(Manual(twin, tmp_path / "twin.db"))
    assert (await get(http, EU))[0] == 409


async def test_a_stream_gives_the_snapshot_changes_and_parity(http, cloud, container):
    async with http.get(f"{EU}/changes/vm") as reply:
        assert await lines(reply, 6) == [*(("ADD", name) for name in "abcde"), ("PARITY", True)]
        cloud.set_parity(False)
        assert await lines(reply, 1) == [("PARITY", False)]
        await cloud.writer.update(vm("a", "eu", n=n) for n in range(450))
        cloud.set_parity(True)
        assert await lines(reply, 451) == [("UPDATE", "a")] * 450 + [("PARITY", True)]
        await container.delete(OWNER)
        assert json.loads((await reply.read()).splitlines()[-1])["type"] == "ERROR"


async def test_a_quiet_stream_has_a_heartbeat_and_ends_with_its_client(http, cloud, timings):
    timings(heartbeat=0.01)
    async with http.get(f"{EU}/changes/nothing") as reply:
        assert await lines(reply, 3) == [("PARITY", True)] * 3
    await eventually(lambda: not cloud.db._store.listeners)


async def test_a_client_that_stops_reading_is_dropped(http, cloud, timings):
    timings(stalled_reader=0.1)
    async with http.get(f"{EU}/changes/vm") as reply:
        await cloud.writer.update(vm("a", n=n, padding="x" * 500_000) for n in range(30))
        await eventually(lambda: not cloud.db._store.listeners)
        with pytest.raises(aiohttp.ClientError):
            await reply.read()


async def test_leaving_ends_open_streams(container, cloud):
    async with aiohttp.ClientSession() as http:
        async with Server(container, "0") as server:
            reply = await http.get(f"{server.url}{EU}/changes/vm", headers=bearer(server))
        assert not cloud.db._store.listeners
        with pytest.raises(aiohttp.ClientError):
            await reply.read()


async def test_with_a_token_every_request_needs_it(container):
    server = Server(container, "127.0.0.1:0", token="s3cret")
    async with server, aiohttp.ClientSession(server.url) as http:
        for given in ("", "Bearer", "Bearer wrong", "Basic s3cret", "Bearer sécret"):
            assert (await get(http, "/collectors", {"Authorization": given}))[0] == 401
        assert (await get(http, "/collectors", {"Authorization": "Bearer s3cret"}))[0] == 200


async def test_by_default_it_makes_a_token_and_keeps_it_in_a_private_file(container):
    with capture_logs() as lines:
        async with Server(container, "0") as server, aiohttp.ClientSession(server.url) as http:
            status, refusal = await get(http, "/collectors")
            file = server.token_file
            assert [each.stat().st_mode & 0o077 for each in (file, file.parent)] == [0, 0]
            header = {"Authorization": f"Bearer {file.read_text()}"}
            assert (status, (await get(http, "/collectors", header))[0]) == (401, 200)
    assert str(file) in str(lines) and server.token not in f"{lines} {refusal}"
    assert not file.parent.exists()
    assert Server(container).token != server.token


async def test_a_source_that_was_never_read_is_not_served_as_empty(container, http, tmp_path):
    await container.add(PollingCollector("new", asyncio.Event().wait, tmp_path / "new.db"))
    for path in ("objects/vm", "objects/vm/a", "count/vm"):
        for stale in ("true", "false"):
            assert (await get(http, f"/collectors/new/{path}", stale=stale))[0] == 503


async def test_an_address_that_cannot_be_served_is_refused(container):
    for address in ("", "localhost", "70000", "http://localhost:80"):
        with pytest.raises(ConfigError, match="PORT or HOST:PORT"):
            Server(container, address)
    with pytest.raises(TypeError, match="an address is text"):
        Server(container, 8080)
    with pytest.raises(ConfigError, match="not empty"):
        Server(container, "0", token="")
    async with Server(container, ":0") as server:
        with pytest.raises(ConfigError, match="in use"):
            await Server(container, server.url.removeprefix("http://")).__aenter__()


async def test_stored_rows_are_served_without_parity_only_on_request_and_marked(http, cloud):
    async def ask(path, **query):
        async with http.get(EU + path, params={"namespace": "eu", **query}) as reply:
            return reply.status, reply.headers.get("Inventory-Parity"), await reply.json()

    current = {"count": 5, "parity": True, "reason": ""}
    assert await ask("/count/vm", stale="true") == (200, "true", current)
    cloud.set_parity(False, "down")
    mark = {"parity": False, "reason": "down"}
    assert (await ask("/count/vm"))[0] == (await ask("/count/vm", stale="false"))[0] == 503
    assert (await ask("/count/vm", stale="yes"))[0] == 400
    assert await ask("/count/vm", stale="true") == (200, "false", {"count": 5, **mark})
    page = {"items": [{"id": "c", "size": 2}], "version": "7", "continue": None, **mark}
    assert await ask("/objects/vm", stale="true", where='["=","size",2]') == (200, "false", page)
    assert await ask("/objects/vm/a", stale="true") == (200, "false", {"id": "a", "size": 0})
    assert (await ask("/objects/vm/z", stale="true"))[:2] == (404, "false")
    async with http.get(f"{EU}/changes/vm?stale=true") as reply:
        assert (await lines(reply, 6))[-2:] == [("ADD", "e"), ("PARITY", False)]
