import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import Namespace, ResourceQuota, Secret
from controllerkit.manifests import generate
from controllerkit.testing import ControlPlane, FaultProxy, eventually, install
from examples.fleet.main import Policy, PolicySpec, manager


@pytest.fixture(scope="module")
def edge():
    with ControlPlane() as plane:
        yield plane


async def test_a_policy_holds_through_drift_an_outage_and_its_deletion(
    kube_client, kube_namespace, running, edge
):
    async def join(name, kubeconfig):
        metadata = ck.ObjectMeta(name=name, labels={"example.com/cluster": ""})
        await kube_client.create(Secret(metadata=metadata, data={"kubeconfig": kubeconfig}))

    async def reported(**states):
        def matches(policy):
            return policy and policy.status and policy.status.clusters == states

        found = await ck.until(kube_client, Policy, "limits", matches, timeout=60)
        return found.status.conditions[0].status

    async def limit_is(pods):
        quota = await there.get(ResourceQuota, "limits")
        return (quota and quota.spec.hard["pods"]) == pods

    await install(kube_client, Policy)
    policy = Policy(metadata=ck.ObjectMeta(name="limits"), spec=PolicySpec(hard={"pods": "5"}))
    async with edge.client(namespace=kube_namespace) as there, FaultProxy(edge) as proxy:
        # The operator gets only what `controllerkit manifests --fleet` prints.
        await there.create(Namespace(metadata=ck.ObjectMeta(name=kube_namespace)))
        roles = await generate(manager(), image="op", namespace=kube_namespace, fleet=True)
        for each in roles.objects:
            await there.apply(each)
        account = f"system:serviceaccount:{kube_namespace}:policy-operator"
        await join("edge", proxy.kubeconfig_for(account, namespace=kube_namespace).read_bytes())
        async with running(manager, home=kube_namespace):
            policy = await kube_client.create(policy)
            assert await reported(edge="Placed") == "True"
            await there.patch(ResourceQuota, "limits", {"spec": {"hard": {"pods": "50"}}})
            await eventually(lambda: limit_is("5"))

            await join("broken", b"not a kubeconfig")
            assert await reported(broken="Unreachable", edge="Placed") == "False"
            await kube_client.delete(Secret, "broken")

            with proxy.refuse_connections():
                await kube_client.patch(Policy, "limits", {"spec": {"hard": {"pods": "7"}}})
                assert await reported(edge="Unreachable") == "False"
            assert await reported(edge="Placed") == "True"
            assert await limit_is("7")

            await ck.delete_and_wait(kube_client, policy, timeout=60)
            assert await limit_is(None)
