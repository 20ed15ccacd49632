"""A field that the code wrote and the server does not know is an error. No other field is."""

import uuid

import pytest

import controllerkit as ck
from controllerkit.testing import install
from tests.support import eventually

POLICIES = "networking.k8s.io/v1/NetworkPolicy"


def policy(**rule):
    start = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
    return start | {"metadata": {"name": "a"}, "spec": {"podSelector": {}, "ingress": [rule]}}


@pytest.mark.parametrize("how", ["create", "update", "apply", "merge", "strategic", "json"])
async def test_misspelt_field_is_named_and_nothing_is_written(kube_client, how):
    wrong = policy(form=[{"podSelector": {}}])
    before = None if how == "create" else await kube_client.create(policy(ports=[{"port": 80}]))
    if how in ("create", "apply"):
        write = getattr(kube_client, how)(wrong)
    elif how == "update":
        write = kube_client.update(before | {"spec": wrong["spec"]})
    else:
        steps = [{"op": "add", "path": "/spec", "value": wrong["spec"]}]
        write = kube_client.patch(POLICIES, "a", steps if how == "json" else wrong, how)
    with pytest.raises(ck.Invalid, match=r'unknown field "spec\.ingress\[0\]\.form"'):
        await write
    assert await kube_client.get(POLICIES, "a") == before


class Port(ck.Struct):
    name: str
    protocol: str = "TCP"


class Spec(ck.Struct):
    ports: list[Port] = []
    size: int = 1
    mode: str = "fast"


@pytest.fixture
def newer():
    """A class, and a CRD from before it had `mode` and `protocol`."""

    class Shop(ck.Resource, api_version=f"g{uuid.uuid4().hex[:8]}.example.com/v1"):
        spec: Spec

    older = ck.crd(Shop)
    schema = older["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    fields = schema["properties"]["spec"]["properties"]
    del fields["mode"], fields["ports"]["items"]["properties"]["protocol"]
    fields["ports"].pop("default", None)
    return Shop, older


async def test_defaults_of_a_class_are_no_error_but_its_other_values_are(kube_client, newer):
    shop, older = newer
    await install(kube_client, older)
    for verb in ("create", "apply"):
        write = getattr(kube_client, verb)
        obj = shop(metadata=ck.ObjectMeta(name=verb), spec=Spec(ports=[Port(name="a")], size=2))
        obj.spec.mode = "slow"
        with pytest.raises(ck.Invalid, match=r'unknown field "spec\.mode" \(not'):
            await write(obj)
        obj.spec.mode = "fast"
        made = await write(obj)
        made.spec.ports.append(Port(name="b"))
        made = await kube_client.update(made)
        assert (made.spec.size, len(made.spec.ports)) == (2, 2)
        made.spec.ports[1].protocol = "UDP"
        with pytest.raises(ck.Invalid, match=r'unknown field "spec\.ports\[1\]\.protocol"'):
            await kube_client.update(made)


async def test_field_that_left_the_schema_since_it_was_read_is_no_error(kube_client, newer):
    shop, older = newer
    await install(kube_client, shop)
    await kube_client.create(shop(metadata=ck.ObjectMeta(name="a"), spec=Spec(mode="slow")))
    kind = f"{shop.api_version}/Shop"
    read = await kube_client.get(kind, "a")
    del read["metadata"]["managedFields"]  # As in a cache.
    await install(kube_client, older)

    async def is_pruned():
        return "mode" not in (await kube_client.get(kind, "a"))["spec"]

    await eventually(is_pruned)
    read["spec"]["size"] = 3
    assert (await kube_client.update(read))["spec"]["size"] == 3
