"""The examples as a user starts them: by `controllerkit manifests` and `controllerkit run`."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import controllerkit as ck
from controllerkit.testing import ControlPlane, install
from examples.webapp.main import WebApp, WebAppSpec

HERE = Path(__file__).parent
COMMAND = [sys.executable, "-m", "controllerkit"]


def manifests_of(example, namespace):
    arguments = ["manifests", HERE / example / "main.py", "--image", example, "-n", namespace]
    result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return list(yaml.safe_load_all(result.stdout))


@pytest.mark.parametrize(
    "example",
    [
        "labeler",
        "database",
        "backup",
        "replicator",
        "gitops",
        "sync",
        "portal",
        "providers",
    ],
)
async def test_the_server_accepts_the_manifests(example, kube_client, kube_namespace):
    manifests = manifests_of(example, kube_namespace)
    stored = [await kube_client.apply(each, force=True, dry_run=True) for each in manifests]
    assert {"ServiceAccount", "ClusterRole", "Deployment"} <= {each["kind"] for each in stored}


async def test_webapp_runs_as_its_service_account():
    # It watches every namespace, so it must not meet the objects of other tests.
    async with ControlPlane() as plane, plane.client() as client:
        for manifest in manifests_of("webapp", "default"):
            await client.apply(manifest)
        await install(client, WebApp)
        spec = WebAppSpec(image="shop:1", secret_name="keys")
        await client.create(WebApp(metadata=ck.ObjectMeta(name="shop"), spec=spec))
        kubeconfig = plane.kubeconfig_for("system:serviceaccount:default:webapp-operator")
        process = await asyncio.create_subprocess_exec(
            *COMMAND,
            *["run", HERE / "webapp" / "main.py", "--kubeconfig", kubeconfig],
            env=os.environ | {"HTTP_ADDRESS": "127.0.0.1:0", "METRICS_ADDRESS": "127.0.0.1:0"},
        )
        try:
            app = await ck.until(client, WebApp, "shop", lambda app: app.status, timeout=60)
        finally:
            process.terminate()
            await process.wait()
    assert (app.status.conditions[0].reason, process.returncode) == ("SecretMissing", 0)
