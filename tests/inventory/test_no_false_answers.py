"""An inventory's answer is complete, its parity is earned, and its reasons show no Secret."""

import pytest

import controllerkit as ck
from controllerkit.inventory import (
    Collector,
    Container,
    InventoryError,
    KubernetesCollector,
    PollingCollector,
    Record,
)
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.testing import eventually, rehearse
from tests.support.operators import config_map


async def test_a_query_for_what_is_not_mirrored_raises(kube_client, path):
    here = kube_client.namespace
    await kube_client.create(config_map("a", labels={"app": "web"}))
    mirrored = ck.ListOptions(here, labels="app=web")
    collector = KubernetesCollector("a", kube_client, [ConfigMap], path, mirrored)
    async with Container() as container:
        await container.add(collector)
        await collector.wait_for_parity(timeout=30)
        for within in (None, mirrored, ck.ListOptions(here, labels="!tier")):
            assert await collector.db.count(ConfigMap, within) == 1
        for beyond in (
            {"namespace": "default"},
            {"namespace": ck.ALL_NAMESPACES},
            {"labels": "app"},
        ):
            options = ck.ListOptions(**beyond)
            with pytest.raises(InventoryError, match="could be incomplete"):
                await collector.db.list(ConfigMap, options)
            with pytest.raises(InventoryError, match="partial=True"):
                await container.query(ConfigMap, options)
            assert await container.query(ConfigMap, options, partial=True) == []
        with pytest.raises(InventoryError, match="could be incomplete"):
            await collector.db.get(ConfigMap, ck.Key("default", "a"))
        with pytest.raises(ValueError, match="ALL_NAMESPACES"):
            await collector.db.list(ConfigMap, ck.ListOptions(None))


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_write_that_was_never_awaited_earns_no_parity(path):
    class Forgetful(Collector):
        async def test(self):
            pass

        async def collect(self, writer):
            writer.replace([Record("disk", "/", {})])
            self.set_parity(True)

    seen = []
    collector = Forgetful("a", path)
    collector.subscribe(lambda each: seen.append(each.has_parity))
    async with collector:
        await eventually(lambda: collector.error)
        assert "writer.replace(...)" in collector.reason and not any(seen)


async def test_a_collector_masks_the_secrets_of_the_run_that_made_it(path):
    made = []

    async def reconcile(key, ctx):
        password = (await ctx.get(Secret, key)).data["password"].decode()

        async def fetch():
            raise OSError(f"cannot reach https://me:{password}@cloud.example.com")

        made.append(PollingCollector("a", fetch, path))

    secret = Secret(metadata=ck.ObjectMeta(name="a"), data={"password": b"correct-horse"})
    await rehearse(ck.Controller(Secret, reconcile), secret)
    async with made[0] as collector:
        await eventually(lambda: collector.error)
        assert "me:(hidden)@" in collector.reason
        assert "correct-horse" not in f"{collector.error} {await collector.db.parity()}"
