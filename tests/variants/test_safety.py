"""A variant writes to none of its source's data, and no call is silently without effect."""

import pytest

from controllerkit.objects import Key
from controllerkit.variants import Provisioner, VariantError
from tests.variants.support import DEPLOYMENT, deployment, file, names

CLAIM = {"persistentVolumeClaim": {"claimName": "orders"}}
MOUNT = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
READER = {"volumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": True}]}
DEVICE = {"volumeDevices": [{"name": "data", "devicePath": "/dev/data"}]}
OWN_CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}


def database(volume, use=MOUNT, init=None):
    pod = {"volumes": [{"name": "data", **volume}]}
    pod["containers"] = [{"name": "web", "image": "db", **use}]
    if init:
        pod["initContainers"] = [{"name": "migrate", "image": "db", **init}]
    return deployment(pod=pod)


async def volumes_of(client, made):
    stored = await client.get(DEPLOYMENT, Key.of(made))
    return stored["spec"]["template"]["spec"]["volumes"]


@pytest.mark.parametrize(
    "source",
    [
        database(CLAIM),
        database(CLAIM, READER, init=MOUNT),
        database({"nfs": {"server": "files.example.com", "path": "/orders"}}),
        database({"hostPath": {"path": "/var/lib/orders"}}),
        database({"csi": {"driver": "files.example.com"}}),
    ],
    ids=["claim", "init container", "nfs", "hostPath", "csi"],
)
async def test_a_writable_volume_needs_a_choice(kube_client, variant, proxy, proxied, source):
    stored = await kube_client.create(source)
    with proxy.no_writes(), pytest.raises(VariantError, match=r"volumes: empty.*volumes: shared"):
        await Provisioner.from_yaml(file(), proxied).apply()
    [made] = await variant(replicas=0, volumes="empty").apply()
    assert await volumes_of(kube_client, made) == [{"name": "data", "emptyDir": {}}]
    [made] = await variant(replicas=0, volumes="shared").apply()
    assert await volumes_of(kube_client, made) == await volumes_of(kube_client, stored)
    assert await variant().teardown(30) == [Key.of(made)]


@pytest.mark.parametrize(
    "source",
    [
        database({"persistentVolumeClaim": {"claimName": "orders", "readOnly": True}}),
        database(CLAIM, READER),
        database({"ephemeral": {"volumeClaimTemplate": {"spec": OWN_CLAIM}}}),
        database({"hostPath": {"path": "/run/agent.sock", "type": "Socket"}}),
    ],
    ids=["read-only claim", "read-only mount", "ephemeral", "socket"],
)
async def test_other_volumes_need_none_and_are_kept(kube_client, variant, source):
    stored = await kube_client.create(source)
    for choice in ({}, {"volumes": "empty"}):
        [made] = await variant(replicas=0, **choice).apply()
        assert await volumes_of(kube_client, made) == await volumes_of(kube_client, stored)


async def test_a_block_device_cannot_be_made_empty(kube_client, variant):
    await kube_client.create(database(CLAIM, DEVICE))
    with pytest.raises(VariantError, match="PersistentVolumeClaim orders, and two writers"):
        await variant().plan()
    with pytest.raises(VariantError, match="as a device"):
        await variant(volumes="empty").plan()


@pytest.mark.parametrize("step", ["read", "clone"])
async def test_an_edit_of_what_a_step_returned_is_refused(source, proxy, proxied, step):
    provisioner = Provisioner.from_yaml(file(replicas=0), proxied)
    [shown] = await getattr(provisioner, step)()
    shown.spec.template.spec.containers[0].image = "x:2"
    with proxy.no_writes(), pytest.raises(VariantError, match=rf"{step}\(\) returned was edited"):
        await provisioner.apply()
    await getattr(provisioner, step)()
    assert await provisioner.apply()


async def test_cancel_on_another_provisioner_says_why_it_cannot(source, variant, kube_client):
    assert await variant().cancel() == []
    [made] = await variant(replicas=0).apply()
    with pytest.raises(VariantError, match=r"has applied nothing.*teardown"):
        await variant().cancel()
    assert made.metadata.name in await names(kube_client)


async def test_a_variant_that_is_protected_or_taken_is_left_alone(source, variant, kube_client):
    provisioner = variant(replicas=0)
    [made] = await provisioner.apply()

    async def mark(**metadata):
        await kube_client.patch(DEPLOYMENT, Key.of(made), {"metadata": metadata})

    await mark(annotations={"controllerkit.dev/prune": "disabled"})
    for step in (provisioner.teardown, provisioner.cancel):
        with pytest.raises(VariantError, match="annotated controllerkit"):
            await step()
    owner = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "checkout", "controller": True}
    await mark(
        annotations={"controllerkit.dev/prune": None},
        ownerReferences=[owner | {"uid": source["metadata"]["uid"]}],
    )
    for step in (variant(replicas=2).apply, provisioner.stop, provisioner.teardown):
        with pytest.raises(VariantError, match='belongs to Deployment "checkout"'):
            await step()
    await mark(ownerReferences=None)
    assert await provisioner.teardown(30) == [Key.of(made)]
