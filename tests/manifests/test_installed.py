"""The generated objects on a cluster, while the operator is not running."""

import asyncio
import subprocess

import pytest

import controllerkit as ck
from controllerkit.admission import Mutator, Validator, Webhooks
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.manifests import generate
from controllerkit.testing import eventually, install

CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"
KINDS = "secrets configmaps pods services serviceaccounts deploy rs leases roles rolebindings pdb"


def hook(old, new, request):
    return None


async def test_hooks_that_are_down_do_not_block_their_operators_start(kube_client):
    home = kube_client.namespace
    everything = {"operations": ["CREATE", "UPDATE", "DELETE"]}
    hooks = [Validator(kind, hook, **everything) for kind in (*KINDS.split(), "endpointslices")]
    hooks += [Mutator("secrets", hook), Mutator("pods", hook, subresources=["binding", "status"])]
    manager = ck.Manager(Webhooks(*hooks), name="op", namespaces=[home], lease=ck.Lease("lock"))
    made = await generate(manager, image="x", namespace=home, replicas=2, env_from=["secret/env"])
    configurations = made.objects[-2:]

    def body(kind, rest=(), **metadata):
        version = "coordination.k8s.io/v1" if kind == "Lease" else "v1"
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **dict(rest)}

    async def is_blocked(obj):
        try:
            await kube_client.create(obj, dry_run=True)
        except ck.ApiError as error:
            assert "failed calling webhook" in str(error)
            return True
        return False

    async def listed(kind):
        return await kube_client.list(kind, ck.ListOptions(home))

    await kube_client.create(body("ConfigMap", name="tenant"))
    try:
        for each in configurations:
            await kube_client.create(each)
        await eventually(lambda: is_blocked(body("ConfigMap", name="op")))
        for each in made.objects[:-2]:
            if each["apiVersion"] != "cert-manager.io/v1":
                await kube_client.create(each)
        pod, *_ = await eventually(lambda: listed("pods"))
        await eventually(lambda: listed("endpointslices"))
        target = {"target": {"kind": "Node", "name": "a"}}
        await kube_client.raw.request(
            "POST",
            f"/api/v1/namespaces/{home}/pods/{pod['metadata']['name']}/binding",
            body=body("Binding", target, name=pod["metadata"]["name"]),
        )
        assert await kube_client.delete("pods", ck.Key.of(pod), grace_period=0)
        await kube_client.patch("deploy", "op", {"spec": {"replicas": 0}})

        pulls = {"type": "kubernetes.io/dockercfg", "stringData": {".dockercfg": "{}"}}
        for obj in (
            body("Secret", name="op-webhooks"),
            body("Secret", generateName="op-webhooks-"),
            body("Secret", name="env"),
            body("Secret", pulls, name="registry"),
            body("Lease", name="lock"),
        ):
            assert not await is_blocked(obj)
        for obj in (
            body("Secret", name="op-password"),
            body("Secret", generateName="op-"),
            body("Lease", name="other"),
            body("Pod", {"spec": pod["spec"]}, name="op-web"),
        ):
            assert await is_blocked(obj)
    finally:
        for each in configurations:
            await kube_client.delete(
                f"{each['apiVersion']}/{each['kind']}", each["metadata"]["name"]
            )


async def test_hooks_on_the_whole_cluster_leave_it_able_to_start_pods(kube_client):
    hooks = [Validator(kind, hook) for kind in ("pods", "leases", "namespaces", "clusterroles")]
    made = await generate(ck.Manager(Webhooks(*hooks), name="op"), image="x", namespace="home")
    stored = await kube_client.create(made.objects[-1], dry_run=True)
    pods, leases, namespaces = (each.get("matchConditions") for each in stored["webhooks"][:3])
    assert 'in ["kube-system"]' in pods[0]["expression"]
    assert 'in ["kube-system", "kube-node-lease"]' in leases[0]["expression"]
    assert '== "home"' in namespaces[0]["expression"]
    assert sum("skips kube-system" in note for note in made.notes) == 2


async def test_hooks_that_are_down_let_the_cluster_and_the_roles_be_repaired(own_control_plane):
    hooks = [Validator(kind, hook) for kind in ("leases", "namespaces", "clusterroles")]
    manager = ck.Manager(Webhooks(*hooks), name="op", metrics=":8443")  # That takes a ClusterRole.
    made = await generate(manager, image="x", namespace="home")
    lease, role = "coordination.k8s.io/v1/Lease", "rbac.authorization.k8s.io/v1/ClusterRole"

    async def is_blocked(kind, name, **metadata):
        version, _, kind = kind.rpartition("/")
        obj = {"apiVersion": version, "kind": kind, "metadata": {"name": name, **metadata}}
        try:
            await client.create(obj, dry_run=True)
        except ck.ApiError as error:
            assert "failed calling webhook" in str(error)
            return True
        return False

    async with own_control_plane.client() as client:
        await client.create(made.objects[-1])
        try:
            await eventually(lambda: is_blocked(lease, "a", namespace="default"))
            assert await is_blocked("v1/Namespace", "other") and await is_blocked(role, "other")
            assert not await is_blocked(lease, "a", namespace="kube-system")
            assert not await is_blocked("v1/Namespace", "home")
            assert not await is_blocked(role, "home:op")
        finally:
            await client.delete("validatingwebhookconfigurations", "op.home")

        async def is_open():
            return not await is_blocked("v1/Namespace", "other")

        await eventually(is_open)


async def test_a_hook_needs_room_for_the_condition_that_lets_its_operator_start():
    hooks = Webhooks(Validator("secrets", hook, match_conditions=["true"] * 64))
    with pytest.raises(ck.ConfigError, match="may have 63 match conditions"):
        await generate(ck.Manager(hooks, name="op"), image="x", namespace="home")


async def test_deleting_the_folder_removes_the_operator_and_no_data(
    control_plane, kube_client, tmp_path
):
    home = kube_client.namespace

    class Shop(ck.Resource, api_version=f"{home}.example.com/v1"):
        pass

    async def kubectl(*arguments):
        command = [control_plane.kubectl, "--kubeconfig", control_plane.kubeconfig, *arguments]
        await asyncio.to_thread(subprocess.run, command, check=True, timeout=60)

    controller = ck.Controller(Shop, print, owns=[ConfigMap])
    manager = ck.Manager(controller, name="op", crds=[Shop], namespaces=[home])
    for folder in (await generate(manager, image="x", namespace=home)).write(tmp_path):
        await kubectl("apply", "-k", folder)
    definition = await kube_client.get(CRD, ck.crd(Shop)["metadata"]["name"])
    assert definition is not None
    await install(kube_client, Shop)
    await kube_client.create(Shop(metadata=ck.ObjectMeta(name="a")))
    await kubectl("delete", "-k", tmp_path)
    assert await kube_client.get("deploy", "op") is None
    assert (await kube_client.get(Shop, "a")).metadata.deletion_timestamp is None
    await kube_client.delete(CRD, definition["metadata"]["name"])
