import asyncio
import runpy
import subprocess
import sys

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.manifests import generate
from controllerkit.testing import settle

OPERATOR = """
import controllerkit as ck

async def cleanup(obj, ctx):
    pass

def manager(region="eu", **settings):
    finalizer = ck.Finalizer("HERE.example.com/cleanup", cleanup)
    options = ck.ListOptions(labels={"region": region})
    maps = ck.Controller("v1/ConfigMap", lambda key: None, options=options, finalizer=finalizer)
    return ck.Manager(maps, name="op", namespaces=["HERE"], lease=ck.Lease(region), **settings)
"""


@pytest.fixture
def operator(tmp_path, kube_namespace):
    (tmp_path / "main.py").write_text(OPERATOR.replace("HERE", kube_namespace))
    return runpy.run_path(tmp_path / "main.py")["manager"]


@pytest.fixture
def uninstall(tmp_path, control_plane, kube_namespace):
    async def run(*more, answer=""):
        command = [sys.executable, "-m", "controllerkit", "uninstall", tmp_path / "main.py"]
        command += ["-n", kube_namespace, "--kubeconfig", control_plane.kubeconfig, *more]
        return await asyncio.to_thread(
            subprocess.run, command, input=answer, capture_output=True, text=True
        )

    return run


async def create(client, name, region, finalizers=None):
    metadata = ck.ObjectMeta(name=name, labels={"region": region}, finalizers=finalizers)
    await client.create(ConfigMap(metadata=metadata))


async def finalizers(client):
    found = await client.list(ConfigMap, ck.ListOptions(client.namespace, labels="region"))
    return {each.metadata.name: each.metadata.finalizers or [] for each in found}


async def test_only_this_installations_objects_are_released_and_only_when_confirmed(
    kube_client, operator, uninstall
):
    ours, theirs = f"{kube_client.namespace}.example.com/cleanup", "example.com/theirs"
    for name in ("kept", "deleted", "relabelled"):
        await create(kube_client, name, "eu", [theirs] if name == "kept" else None)
    await create(kube_client, "american", "us")
    async with operator(client=kube_client) as eu, operator("us", client=kube_client) as us:
        await settle(eu)
        await settle(us)
        running = await uninstall("--yes")
    assert running.returncode == 1
    assert f"holds the Lease {kube_client.namespace}/eu" in running.stderr
    await kube_client.delete(ConfigMap, "deleted")
    await kube_client.patch(ConfigMap, "relabelled", {"metadata": {"labels": {"region": "none"}}})
    await create(kube_client, "unclaimed", "eu", [ours])
    await create(kube_client, "unclaimed-elsewhere", "us", [ours])
    before = await finalizers(kube_client)
    assert all(ours in each for each in before.values())

    for answer in ("", "n\n"):
        asked = await uninstall(answer=answer)
        assert asked.returncode == 1
        assert f"/deleted: {ours} (being deleted" in asked.stdout
        assert "2 more belong to another installation" in asked.stdout
        assert await finalizers(kube_client) == before

    done = await uninstall(answer="y\n")
    assert (done.returncode, done.stdout.endswith("Released 4 objects.\n")) == (0, True)
    assert await finalizers(kube_client) == {
        "kept": [theirs],
        "relabelled": [],
        "unclaimed": [],
        "american": [ours],
        "unclaimed-elsewhere": [ours],
    }


async def test_it_refuses_while_the_deployment_stands(kube_client, operator, uninstall):
    await create(kube_client, "a", "eu", [f"{kube_client.namespace}.example.com/cleanup"])
    made = await generate(operator(), image="x", namespace=kube_client.namespace, name="other")
    await kube_client.create(made.objects[-1])
    refused = await uninstall("--yes", "--name", "other")
    assert refused.returncode == 1
    assert "/other wants replicas; nothing was changed" in refused.stderr
    assert (await finalizers(kube_client))["a"]
    await kube_client.delete("deploy", "other")
    assert (await uninstall("--yes", "--name", "other")).stdout.endswith("Released 1 object.\n")
    assert await finalizers(kube_client) == {"a": []}


async def test_the_installers_namespaces_replace_a_selector_as_they_did_in_the_pod(
    tmp_path, kube_client, kube_namespace, uninstall, monkeypatch
):
    selected = OPERATOR.replace('["HERE"]', 'ck.ListOptions(labels={"team": "HERE"})')
    (tmp_path / "main.py").write_text(selected.replace("HERE", kube_namespace))
    await create(kube_client, "a", "eu")
    with monkeypatch.context() as pod:
        pod.setenv("CONTROLLERKIT_NAMESPACES", kube_namespace)
        manager = runpy.run_path(tmp_path / "main.py")["manager"](client=kube_client)
    async with manager:
        await settle(manager)
    missed = await uninstall("--yes")
    assert "1 more belong to another installation" in missed.stdout
    assert "--watch-namespace" in missed.stdout
    done = await uninstall("--yes", "--watch-namespace", kube_namespace)
    assert done.stdout.endswith("Released 1 object.\n")
    assert await finalizers(kube_client) == {"a": []}


@pytest.mark.parametrize(
    "wrong", [["-n", ""], ["-n", "Not/Valid"], ["--name", "a b"], ["--watch-namespace", "a,"]]
)
async def test_a_wrong_argument_is_a_usage_error(operator, uninstall, wrong):
    result = await uninstall(*wrong)
    assert (result.returncode, result.stdout, "Traceback" in result.stderr) == (2, "", False)
