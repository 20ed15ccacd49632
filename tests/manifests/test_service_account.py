"""An operator under its generated roles, as its own service account."""

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, ResourceQuota, ResourceQuotaSpec, Secret
from controllerkit.manager import Roles, wait_until_granted
from controllerkit.manifests import generate
from controllerkit.testing import eventually, settle


async def reconcile(key, ctx):
    if (source := await ctx.get(ConfigMap, key)) is None:
        return
    for name, value in (source.data or {}).items():
        child = Secret(
            metadata=ck.ObjectMeta(name=name), immutable=True, data={"v": value.encode()}
        )
        await ctx.apply(child, owner=source, recreate="Background")
    await ctx.prune(source)
    if not source.data:
        raise ck.NotReady("Empty", "it has no data")


async def test_roles_in_one_namespace_suffice_for_an_objects_life(proxy, kube_client):
    here, cleaned = kube_client.namespace, []

    async def cleanup(obj, ctx):
        cleaned.append(obj.metadata.name)

    async def value_is(wanted):
        async def check():
            child = await kube_client.get(Secret, "child")
            return (child and child.data["v"]) == wanted

        await eventually(check)

    async def told_of_the_wait():
        events = await kube_client.list("events.k8s.io/v1/Event", ck.ListOptions(here))
        return any(each.get("reason") == "Empty" for each in events)

    controller = ck.Controller(
        ConfigMap,
        reconcile,
        options=ck.ListOptions(here, labels="source"),
        owns=[Secret],
        finalizer=ck.Finalizer("example.com/cleanup", cleanup),
    )
    user = f"system:serviceaccount:{here}:op"
    client = proxy.client(user=user, namespace=here)
    manager = ck.Manager(controller, client=client, name="op", lease=ck.Lease("op"))
    *objects, _deployment = (await generate(manager, image="x", namespace=here)).objects
    assert [each["kind"] for each in objects] == ["ServiceAccount", "Role", "RoleBinding"]
    for each in objects:
        await kube_client.create(each)
    quota = ResourceQuotaSpec(hard={"count/secrets": "1"})
    await kube_client.create(ResourceQuota(metadata=ck.ObjectMeta(name="one"), spec=quota))
    await ck.until(kube_client, ResourceQuota, "one", lambda each: each.status and each.status.used)

    async with client:
        await wait_until_granted(client, list((await Roles.of(manager, here)).permissions), user)
        async with manager:
            metadata = ck.ObjectMeta(name="a", labels={"source": ""})
            await kube_client.create(ConfigMap(metadata=metadata, data={"child": "1"}))
            await value_is(b"1")
            await kube_client.patch(ConfigMap, "a", {"data": {"child": "2"}})
            await value_is(b"2")
            await kube_client.patch(ConfigMap, "a", {"data": None})
            await value_is(None)
            await eventually(told_of_the_wait)
            await ck.delete_and_wait(kube_client, await kube_client.get(ConfigMap, "a"))
            await settle(manager)
        assert cleaned == ["a"]
        assert proxy.sent(resource="resourcequotas")
        # The quota's refusals of a second Secret have this code too.
        assert [x for x in proxy.requests if x.status == 403 and x.resource != "secrets"] == []
        with pytest.raises(ck.Forbidden):
            await client.delete(Secret, ck.Key("default", "any"))
