"""The real API server behind what real networks put in front of it."""

import asyncio
import contextlib
import json
import time
from functools import partial

import pytest
import yaml

import controllerkit as ck
from controllerkit.client.http import fast_path, http2, http2_pool, sockets
from tests.client.servers import CONFIG_MAPS, Tunnel, config_map, tcp_server
from tests.replicas.support import Operator
from tests.support import eventually

MAPS = "v1/ConfigMap"


class Balancer:
    """Passes TCP on. It can hold up new connections, cut idle ones and silence the open ones."""

    def __init__(self, control_plane, namespace):
        self.config = yaml.safe_load(control_plane.kubeconfig.read_text())
        self.config["contexts"][0]["context"]["namespace"] = namespace
        self.backend = int(control_plane.server.rpartition(":")[2])
        self.delay, self.idle_limit, self.idle_cuts, self.most = 0, None, 0, 0
        self.open, self.silent, self.dials, self.swallow = set(), set(), 0, False

    def client(self, cluster=None, **options):
        self.config["clusters"][0]["cluster"] |= {"server": self.server, **(cluster or {})}
        return ck.Client.from_kubeconfig(json.dumps(self.config), trusted=True, **options)

    def go_silent(self):
        self.silent |= self.open

    async def __call__(self, reader, writer):
        self.dials += 1
        self.open.add(writer)
        self.most = max(self.most, len(self.open))
        if self.swallow:
            self.silent.add(writer)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.backend)

        async def pipe(source, sink, idle):
            while data := await source.read(2**16):
                if self.idle_limit:
                    idle.reschedule(asyncio.get_running_loop().time() + self.idle_limit)
                if writer not in self.silent:
                    sink.write(data)
            if source is reader or writer not in self.silent:
                raise ConnectionError

        try:
            await asyncio.sleep(self.delay)
            async with asyncio.timeout(None) as idle, asyncio.TaskGroup() as pipes:
                pipes.create_task(pipe(reader, far_writer, idle))
                pipes.create_task(pipe(far_reader, writer, idle))
        except* TimeoutError:
            self.idle_cuts += 1
        except* OSError:
            pass
        finally:
            self.open.discard(writer)
            far_writer.transport.abort()


@pytest.fixture
async def balancer(control_plane, kube_namespace):
    made = Balancer(control_plane, kube_namespace)
    async with tcp_server(made) as port:
        made.server = f"https://127.0.0.1:{port}"
        yield made


@pytest.fixture
def either(each_protocol, monkeypatch):
    if not each_protocol:
        monkeypatch.setenv("DISABLE_HTTP2", "1")


async def from_now(client):
    options = ck.ListOptions(client.namespace, fields="metadata.name=a")
    return options.replace(resource_version=(await client.list_page(MAPS, options))[1])


async def open_watches(stack, client, count):
    options = await from_now(client)
    watches = [client.raw.watch(CONFIG_MAPS, options, timeout_seconds=600) for _ in range(count)]
    return await asyncio.gather(*map(stack.enter_async_context, watches))


@pytest.mark.parametrize("watches", [5, 250])
async def test_watches_share_connections_and_the_others_close_when_idle(
    balancer, kube_client, timings, watches
):
    timings(idle_connection=0.5)
    async with balancer.client() as client:
        async with contextlib.AsyncExitStack() as stack:
            opened = await open_watches(stack, client, watches)
            await eventually(lambda: len(balancer.open) == 1 + watches // 100)
            await kube_client.create(config_map("a"))
            assert all([await anext(batches) for batches in opened])
        await eventually(lambda: not balancer.open)
    assert balancer.dials <= 3 + watches // 100


async def test_500_namespaces_need_under_40_sockets(balancer, busy):
    async def reconcile(key, ctx):
        pass

    controllers = [ck.Controller(kind, reconcile) for kind in (MAPS, "v1/Secret", "v1/Service")]
    namespaces = [f"absent-{number}" for number in range(500)]
    manager = ck.Manager(*controllers, client=balancer.client(), namespaces=namespaces)
    async with manager:
        await eventually(lambda: len(balancer.open) > 15)
    assert balancer.most < 30  # A process has a few more files than its connections.


async def test_idle_cluster_of_a_fleet_keeps_at_most_two_sockets(
    balancer, kube_client, busy, monkeypatch
):
    async def reconcile(key, ctx):
        gets = (ctx.client.get(MAPS, key) for _ in range(8))
        await asyncio.gather(*gets)

    monkeypatch.setattr(fast_path, "IDLE_SECONDS", 1)
    fleet, controller = ck.Fleet(), ck.Controller(MAPS, reconcile, per_cluster=True)
    for number in range(20):
        await kube_client.create(config_map(f"m{number}"))
    async with ck.Manager(
        controller, client=kube_client, fleet=fleet, namespaces=[kube_client.namespace]
    ):
        await fleet.put("east", balancer.client())
        await eventually(lambda: balancer.most > 2 >= len(balancer.open), timeout=14)


async def test_pings_keep_a_balancer_from_cutting_a_quiet_watch(balancer, kube_client, timings):
    assert http2_pool.PINGS.after < 35
    timings(pings=http2.Pings(after=0.2, timeout=15))
    balancer.idle_limit = 6  # A loaded server may take seconds to answer one ping.
    async with balancer.client() as client, contextlib.AsyncExitStack() as stack:
        [batches] = await open_watches(stack, client, 1)
        # A connection that says one byte and then nothing shows when the limit has passed.
        _, idler = await asyncio.open_connection("127.0.0.1", balancer.server.rpartition(":")[2])
        idler.write(b"\x16")
        await eventually(lambda: balancer.idle_cuts)
        idler.close()
        await kube_client.create(config_map("a"))
        assert await anext(batches)
    assert balancer.idle_cuts == 1


async def test_quiet_watch_stays_open_past_the_silence_limit(balancer, kube_client, either):
    async with balancer.client(watch_silence=0.5) as client:
        options = await from_now(client)
        async with contextlib.aclosing(client.watch(MAPS, options)) as events:
            first = asyncio.ensure_future(anext(events))
            await asyncio.wait([first], timeout=1.5)  # The quiet is the input under test.
            await kube_client.create(config_map("a"))
            assert (await first).type == "ADDED"


async def test_unanswered_ping_ends_a_quiet_watch(balancer, kube_client):
    async with balancer.client(watch_silence=2) as client:
        events = client.watch(MAPS, await from_now(client))
        await kube_client.create(config_map("a"))
        await anext(events)
        balancer.go_silent()
        with pytest.raises(ck.Unreachable, match="a ping got no answer"):
            await anext(events)


async def test_blocked_loop_is_not_taken_for_a_dead_server(
    kube_client, control_plane, monkeypatch, timings
):
    def ping_and_block(connection, timeout):
        ping(connection, timeout)
        if not blocked.is_set():
            blocked.set()
            time.sleep(timeout * 1.1)

    ping, blocked = http2.Http2Connection._ping, asyncio.Event()
    monkeypatch.setattr(http2.Http2Connection, "_ping", ping_and_block)
    timings(pings=http2.Pings(after=0.1, timeout=1))
    async with control_plane.client(namespace=kube_client.namespace) as client:
        events = client.watch(MAPS, await from_now(client))
        async with contextlib.aclosing(events):
            first = asyncio.ensure_future(anext(events))
            await blocked.wait()
            await kube_client.create(config_map("a"))
            assert await first


@pytest.mark.parametrize("how", ["timeout", "cancellation"])
async def test_one_unanswered_request_takes_every_pooled_connection_out_of_use(
    balancer, either, how
):
    async with balancer.client() as client:
        views = [client, client.view(priority=True)]
        await asyncio.gather(*(view.raw.request("GET", "/version") for view in views * 4))
        balancer.go_silent()
        with pytest.raises((ck.Unreachable, TimeoutError)):
            if how == "timeout":
                await client.raw.request("GET", "/version", timeout=0.3)
            else:
                await asyncio.wait_for(client.raw.request("GET", "/version"), 0.3)
        for view in views * 4:
            assert await view.raw.request("GET", "/version", retry=False, timeout=10)


async def test_unanswered_request_also_finds_the_dead_watches(balancer, timings):
    timings(suspect_connection=0.3)
    async with balancer.client() as client, contextlib.AsyncExitStack() as stack:
        [batches] = await open_watches(stack, client, 1)
        balancer.go_silent()
        with pytest.raises(ck.Unreachable):
            await client.raw.request("GET", "/version", timeout=0.3)
        with pytest.raises(ck.Unreachable, match="a ping got no answer"):
            await asyncio.wait_for(anext(batches), 20)


async def test_request_does_not_wait_for_a_dial_that_has_already_cost_a_timeout(balancer):
    async with balancer.client() as client:
        balancer.swallow = True
        with pytest.raises(ck.Unreachable, match="cannot connect"):
            await client.raw.request("GET", "/version", timeout=0.3)
        await eventually(lambda: balancer.silent)
        balancer.swallow = False
        assert await client.raw.request("GET", "/version", retry=False, timeout=8)


async def test_shards_are_kept_when_a_balancers_open_connections_fall_silent(
    balancer, kube_client, either
):
    shards = ck.Shards("op", 8, duration=6, renew_deadline=5, retry_period=1)

    async def last_renewal():
        leases = await kube_client.list("leases", ck.ListOptions(kube_client.namespace))
        return max(lease["spec"]["renewTime"] for lease in leases)

    async def renewed_since(before):
        return await last_renewal() > before

    async with Operator(balancer.client(), shards=shards) as replica:
        await eventually(lambda: len(replica.held) == 8)
        balancer.go_silent()
        for _ in range(2):
            await eventually(partial(renewed_since, await last_renewal()))
        assert len(replica.held) == 8
        assert balancer.open - balancer.silent


async def test_silent_server_does_not_delay_closing(balancer, either):
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(balancer.client())
        [batches] = await open_watches(stack, client, 1)
        balancer.go_silent()
        balancer.swallow, dials = True, balancer.dials
        views = [client, client.view(priority=True)]
        calls = [anext(batches), *(view.raw.request("GET", "/version") for view in views)]
        waiting = asyncio.gather(*calls, return_exceptions=True)
        await eventually(lambda: balancer.dials > dials)
        # Any wait for the server would last at least five seconds.
        async with asyncio.timeout(4):
            await client.close()
            assert [type(error) for error in await waiting] == [ck.Unreachable] * 3
    await eventually(lambda: not balancer.open)


async def test_handshake_may_take_longer_than_connecting(balancer, either, timings):
    assert sockets.HANDSHAKE_SECONDS > 6
    timings(connect=0.5)
    balancer.delay = 0.7
    async with balancer.client() as client:
        assert await client.raw.request("GET", "/version", retry=False)


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
async def test_watches_share_a_tunnel_through_a_proxy(balancer, control_plane, kube_client, scheme):
    tunnel = Tunnel(balancer.backend)
    tls = control_plane._servers.credentials.server_tls() if scheme == "https" else None
    async with tcp_server(tunnel, tls) as port, contextlib.AsyncExitStack() as stack:
        cluster = {"server": "https://localhost:1", "proxy-url": f"{scheme}://127.0.0.1:{port}"}
        client = await stack.enter_async_context(balancer.client(cluster))
        opened = await open_watches(stack, client, 10)
        await kube_client.create(config_map("a"))
        assert all([await anext(batches) for batches in opened])
    assert tunnel.asked == [("localhost:1", None)] * 2


@pytest.mark.parametrize("each_protocol", ["http2", "http1"], indirect=True)
async def test_proxy_shares_a_connection_only_if_it_offers_http2(proxy, each_protocol):
    async with proxy.client() as client, contextlib.AsyncExitStack() as stack:
        await open_watches(stack, client, 5)
        assert len(proxy.open_watches()) == 5
        assert proxy.cut_connections() == (2 if each_protocol else 5)


async def test_fault_in_one_watch_spares_those_beside_it(proxy, kube_client, each_protocol):
    async with proxy.client(watch_silence=2) as client, contextlib.AsyncExitStack() as stack:
        [cut], [silent], [spared] = [await open_watches(stack, client, 1) for _ in range(3)]
        first, second, _ = proxy.open_watches()
        assert proxy.cut_connections(where=lambda request: request is first) == 1
        proxy.go_silent(where=lambda request: request is second)
        for batches, cause in ((cut, "was cut"), (silent, "timed out")):
            with pytest.raises(ck.Unreachable, match=cause):
                await anext(batches)
        await kube_client.create(config_map("a"))
        assert await anext(spared)
