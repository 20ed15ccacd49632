"""The timer, the daemon and the field handler of `docs/from-kopf.md` do what the page says."""

import re
import sys
import types
from datetime import timedelta
from pathlib import Path

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.manager import snapshot_of
from controllerkit.testing import install, settle

PAGE = Path(__file__).parents[2] / "docs" / "from-kopf.md"


@pytest.fixture
async def page(kube_client, monkeypatch):
    """All of its code as one module, with an object of its kind."""
    module = types.ModuleType("caches")
    monkeypatch.setitem(sys.modules, "caches", module)
    for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL):
        exec(block, vars(module))
    await install(kube_client, module.Cache)
    spec = module.CacheSpec(host="cache.example.com")
    await kube_client.create(module.Cache(metadata=ck.ObjectMeta(name="a"), spec=spec))
    return module


async def test_the_timer_fires_by_the_clock_and_not_for_changes(page, kube_client, running):
    async def flushed_at():
        await settle(manager)
        return (await kube_client.get(page.Cache, "a")).status.flushed_at

    async with running(ck.Controller(page.Cache, page.flush_hourly)) as manager:
        first = await flushed_at()
        await kube_client.patch(page.Cache, "a", {"spec": {"size": 2}})
        assert await flushed_at() == first
        snapshot_of(manager).clock.advance(3600)
        await kube_client.patch(page.Cache, "a", {"spec": {"size": 3}})
        assert timedelta(minutes=59) < await flushed_at() - first < timedelta(minutes=62)


async def test_the_daemon_follows_the_spec_and_ends_with_the_object(page, kube_client, running):
    def connect(address, timeout):
        if address[0] != "up.example.com":
            raise ConnectionRefusedError
        return types.SimpleNamespace(close=lambda: None)

    async def until_reachable(is_):
        await ck.until(
            kube_client, page.Cache, "a", lambda x: x.status and x.status.reachable is is_
        )

    page.socket = types.SimpleNamespace(create_connection=connect)
    async with running(ck.Controller(page.Cache, page.keep_monitoring)) as manager:
        await until_reachable(False)
        await kube_client.patch(page.Cache, "a", {"spec": {"host": "up.example.com"}})
        await until_reachable(True)
        await kube_client.delete(page.Cache, "a")
        await settle(manager)
        assert manager.explain("cache", ck.Key(kube_client.namespace, "a")).tasks == ()


async def test_the_field_handler_sees_a_change_made_while_it_was_down(page, kube_client, running):
    with capture_logs() as logs:
        for size in (1, 5):
            await kube_client.patch(page.Cache, "a", {"spec": {"size": size}})
            async with running(page.controller) as manager:
                await settle(manager)
    assert [(line["old"], line["new"]) for line in logs if "old" in line] == [(None, 1), (1, 5)]
