import json

import pytest

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.testing import Kubelet, install, settle
from examples.gitops.main import Bundle, BundleSpec, manager

SETTINGS = "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {theme: dark}}"
WEB = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: web, image: "web:1"}]}
"""


@pytest.fixture
async def folder(kube_client, tmp_path):
    """The folder of the Bundle `shop`."""
    await install(kube_client, Bundle)
    (folder := tmp_path / "shop").mkdir()
    (folder / "settings.yaml").write_text(SETTINGS)
    (folder / "web.yaml").write_text(WEB)
    spec = BundleSpec(folder="shop")
    await kube_client.create(Bundle(metadata=ck.ObjectMeta(name="shop"), spec=spec))
    return folder


async def test_a_bundle_through_its_whole_life(running, folder, kube_client, kube_namespace):
    async with running(manager, root=folder.parent, lease=None) as operator:
        await settle(operator)
        status = (await kube_client.get(Bundle, "shop")).status
        assert [line.split(":")[0] for line in status.unready] == [
            f"Deployment {kube_namespace}/web"
        ]
        assert status.conditions[0].status == "False"
        async with Kubelet(kube_client, kube_namespace):
            bundle = await ck.until(kube_client, Bundle, "shop", ck.readiness, timeout=60)
        assert bundle.status.unready == []

        await kube_client.patch(ConfigMap, "settings", {"data": {"theme": "edited"}})
        await settle(operator)
        assert (await kube_client.get(ConfigMap, "settings")).data == {"theme": "dark"}

        (folder / "web.yaml").unlink()
        operator.runnables[0].enqueue_all()  # As the resync does.
        await settle(operator)
        assert await kube_client.get(Deployment, "web") is None
        assert "apps/v1/Deployment" not in operator.health().kinds

        await kube_client.delete(Bundle, "shop")
        await ck.until_deleted(kube_client, bundle, timeout=60)
    assert await kube_client.list(ConfigMap, ck.ListOptions(kube_namespace)) == []


async def test_a_broken_or_missing_folder_is_reported_and_prunes_nothing(
    running, folder, kube_client
):
    async def reports(text):
        operator.runnables[0].enqueue_all()
        await ck.until(kube_client, Bundle, "shop", lambda b: text in str(b.status.conditions), 60)
        assert await kube_client.get(Deployment, "web")

    async with running(manager, root=folder.parent, lease=None) as operator:
        await settle(operator)
        (folder / "web.yaml").write_text("\n" + json.dumps({"apiVersion": "v1"}))
        await reports("web.yaml:2: ")
        folder.rename(folder.with_name("moved"))
        await reports("No such file")


async def test_a_folder_outside_the_root_is_refused(folder, kube_client):
    for outside in ("..", "/etc", "shop/../.."):
        with pytest.raises(ck.Invalid):
            await kube_client.patch(Bundle, "shop", {"spec": {"folder": outside}})
