"""A misspelt path is an error wherever a local copy answers, as it is on the server."""

from typing import Any

import pytest
from kubernetes_asyncio.client import V1Pod

import controllerkit as ck
from controllerkit.inventory import Field, KubernetesCollector
from controllerkit.kinds.core.v1 import Pod, Secret
from controllerkit.testing import rehearse


class Git(ck.Struct, tag="git"):
    url: str = ""


class Bucket(ck.Struct, tag="bucket"):
    region: str = ""


class SiteSpec(ck.Struct):
    source: Git | Bucket | None = None
    values: dict[str, Any] = {}


class Site(ck.Resource, api_version="paths.example.com/v1"):
    spec: SiteSpec | None = None


async def select(kind, path):
    async def reconcile(key, ctx):
        await ctx.list(kind, ck.ListOptions(key.namespace, fields={path: "x"}))

    await rehearse(ck.Controller(Site, reconcile), Site(metadata=ck.ObjectMeta(name="a")))


@pytest.mark.parametrize("kind", [Pod, V1Pod, "v1/Pod", "pods"])
async def test_a_path_that_the_kind_lacks_is_refused_with_the_nearest(kind):
    for path in ("spec.nodeName", "spec.host", "metadata.labels.app", "kind", "spec.priority"):
        await select(kind, path)
    for path, cause in [
        ("spec.node_name", 'no field "spec.node_name"; did you mean "nodeName"'),
        ("stauts.phase", 'did you mean "status"'),
        ("spec.containers.name", "through a list"),
        ("spec.nodeName.more", "no field"),
        ("spec.containers", "no single value"),
    ]:
        with pytest.raises(ValueError, match=cause):
            await select(kind, path)


async def test_any_variant_and_any_open_part_of_a_class_may_be_selected():
    for path in ("source.type", "source.url", "source.region", "values.any.thing"):
        await select(Site, f"spec.{path}")
    with pytest.raises(ValueError, match="declare it in the class"):
        await select(Site, "spec.source.zone")


async def test_an_informer_a_manager_and_an_inventory_refuse_it_too(kube_client, tmp_path):
    here = ck.ListOptions(kube_client.namespace)
    misspelt = here.replace(fields="tpye!=Opaque")
    await kube_client.create(Secret(metadata=ck.ObjectMeta(name="a")))
    async with ck.Informer(kube_client, Secret, here) as secrets:
        with pytest.raises(ValueError, match='did you mean "type"'):
            secrets.list(misspelt)
    async with ck.Manager(client=kube_client, namespaces=[here.namespace]) as manager:
        with pytest.raises(ValueError, match='did you mean "type"'):
            await manager.list(Secret, misspelt)
    async with KubernetesCollector("a", kube_client, [Secret], tmp_path / "db", here) as collector:
        await collector.wait_for_parity(timeout=30)
        typo = (Field("type") == "Opaque") & (Field("tpye") != "x")
        for query in ({"options": misspelt}, {"where": typo}, {"order_by": "-tpye"}):
            with pytest.raises(ValueError, match='did you mean "type"'):
                await collector.db.list(Secret, **query)
        owned = Field("metadata.ownerReferences[*].name") != "x"
        assert len(await collector.db.list(Secret, where=owned)) == 1
        assert len(await collector.db.list("secrets", where=typo)) == 1
