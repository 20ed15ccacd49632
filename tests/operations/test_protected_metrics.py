"""`Manager(metrics=)`: TLS, and only for callers that the cluster lets read `/metrics`."""

import asyncio
import sys
from contextlib import asynccontextmanager

import aiohttp
import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.manager.observability import authorization
from controllerkit.testing import eventually
from tests.support.accounts import metrics_reader, token_of

REVIEWS = ("tokenreviews", "subjectaccessreviews")


@pytest.fixture
def protected(control_plane, proxy, kube_namespace):
    """A standby or leader with only its generated roles, and a function that scrapes it."""

    @asynccontextmanager
    async def start(*runnables, **options):
        addresses = {"http": "127.0.0.1:0", "metrics": "127.0.0.1:0"}
        manager = ck.Manager(*runnables, namespaces=[kube_namespace], **addresses, **options)
        async with proxy.client_for(manager), manager, aiohttp.ClientSession() as session:

            async def scrape(token=None):
                headers = {"Authorization": f"Bearer {token}"} if token else {}
                url = f"https://{manager.metrics}/metrics"
                async with session.get(url, headers=headers, ssl=False) as reply:
                    has_metrics = "controllerkit_event_loop" in await reply.text()
                    assert has_metrics == (reply.status == 200)
                    return reply.status

            yield manager, scrape

    return start


def reviews(proxy):
    return [len(proxy.sent(resource=each)) for each in REVIEWS]


async def test_only_an_authorized_caller_reads_the_metrics(protected, proxy, kube_client, visitor):
    reader = await metrics_reader(kube_client)
    stranger = await token_of(kube_client, "stranger")
    async with protected() as (manager, scrape):
        before = reviews(proxy)
        assert await scrape() == 401
        assert reviews(proxy) == before
        for token, status in (("made-up", 401), (stranger, 403), (reader, 200)):
            assert set(await asyncio.gather(*(scrape(token) for _ in range(10)))) == {status}
        assert reviews(proxy) == [before[0] + 3, before[1] + 2]
        assert (await visitor.get(manager, "/metrics"))[0] == 404
        assert await visitor.get(manager, "/readyz") == (200, "ok\n")
        with pytest.raises(aiohttp.ClientError):
            async with aiohttp.request("GET", f"http://{manager.metrics}/metrics"):
                pass


async def test_a_flood_of_tokens_costs_few_reviews_and_keeps_no_reader_out(
    protected, proxy, kube_client, monkeypatch
):
    monkeypatch.setattr(authorization, "_ALLOWED_SECONDS", 0)
    reader, now = await metrics_reader(kube_client), asyncio.get_running_loop().time
    async with protected() as (_, scrape):
        began = now()
        assert await scrape(reader) == 200
        assert {await scrape(f"junk-{n}") for n in range(200)} == {401, 429}
        assert reviews(proxy)[0] <= 10 + (now() - began)
        assert await scrape(reader) == 200


async def test_a_reader_outlasts_an_outage_but_not_the_loss_of_its_right(
    protected, proxy, kube_client, monkeypatch
):
    monkeypatch.setattr(authorization, "_ALLOWED_SECONDS", 0)
    monkeypatch.setattr(authorization, "_REFUSED_SECONDS", 0)
    reader = await metrics_reader(kube_client)
    async with protected() as (_, scrape):
        assert await scrape(reader) == 200
        with capture_logs() as lines, proxy.answer(500, resource="tokenreviews", times=None):
            assert (await scrape(reader), await scrape("unknown")) == (200, 503)
        assert len(lines) == 1 and reader not in str(lines)
        await kube_client.delete("clusterrolebindings", f"{kube_client.namespace}:reader")

        async def is_refused():
            return await scrape(reader) == 403

        await eventually(is_refused)


async def test_only_localhost_is_told_why_a_probe_fails(protected, visitor):
    async def fail(manager):
        raise RuntimeError("tenant/secret-name")

    elsewhere = {"headers": {"X-Forwarded-For": "203.0.113.1"}}
    async with protected() as (manager, _):
        await manager.start(fail)
        with pytest.raises(RuntimeError):
            await manager.wait()
        assert "tenant" in (await visitor.get(manager, "/healthz"))[1]
        for path in ("/healthz", "/readyz", "/explain?controller=fail"):
            status, text = await visitor.get(manager, path, **elsewhere)
            assert status in (403, 503) and "only localhost" in text and "tenant" not in text


async def test_a_missing_extra_and_a_bad_address_are_named(kube_client, monkeypatch):
    with pytest.raises(ValueError, match="an HTTP address is like"):
        ck.Manager(metrics="8443")
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(ck.ConfigError, match=r"controllerkit\[certificates\]"):
        async with ck.Manager(client=kube_client, metrics="127.0.0.1:0"):
            pass
