import json

import pytest

from controllerkit.errors import Invalid, WaitTimeout
from controllerkit.objects import ObjectMeta, Resource, Struct, crd
from controllerkit.testing import install

CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"


class Spec(Struct):
    size: int = 1


@pytest.fixture
def group(kube_namespace):
    return f"{kube_namespace}.example.com"


@pytest.fixture
def widget(group):
    class Widget(Resource, api_version=f"{group}/v1"):
        spec: Spec

    return Widget


async def test_kinds_can_be_used_at_once_and_installed_again(kube_client, widget, group):
    class Gadget(Resource, api_version=f"{group}/v1", scope="Cluster"):
        spec: Spec

    await install(kube_client, widget, crd(Gadget), widget)
    for kind in (widget, Gadget):
        await kube_client.create(kind(metadata=ObjectMeta(name="a"), spec=Spec(size=2)))
    await install(kube_client, widget)
    assert (await kube_client.get(widget, "a")).spec.size == 2


async def test_a_path_gives_the_definitions_in_its_files(kube_client, widget, tmp_path):
    other = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "other"}}
    (tmp_path / "other.json").write_text(json.dumps(other))
    with pytest.raises(ValueError, match="no CustomResourceDefinition in"):
        await install(kube_client, tmp_path)
    (tmp_path / "widget.json").write_text(json.dumps(crd(widget)))
    await install(kube_client, tmp_path)
    assert await kube_client.list(widget) == []
    assert await kube_client.get("v1/ConfigMap", "other") is None


async def test_server_has_no_reason_to_hold_the_first_create(kube_client, widget, group):
    await install(kube_client, widget)
    stored = await kube_client.get(CRD, f"widgets.{group}")
    [established] = [c for c in stored["status"]["conditions"] if c["type"] == "Established"]
    assert established["lastTransitionTime"] < stored["metadata"]["creationTimestamp"]


async def test_crd_that_is_being_deleted_is_waited_for_and_made_anew(kube_client, widget, group):
    await install(kube_client, widget)
    name = f"widgets.{group}"
    await kube_client.patch(CRD, name, {"metadata": {"finalizers": ["example.com/hold"]}})
    await kube_client.delete(CRD, name)
    with pytest.raises(WaitTimeout, match="still being deleted"):
        await install(kube_client, widget, timeout=0.05)

    release = [
        {"op": "test", "path": "/metadata/finalizers/0", "value": "example.com/hold"},
        {"op": "remove", "path": "/metadata/finalizers/0"},
    ]
    await kube_client.patch(CRD, name, release, type="json")
    await install(kube_client, widget)
    made = await kube_client.create(widget(metadata=ObjectMeta(name="a"), spec=Spec()))
    assert made.metadata.uid


async def test_name_that_is_taken_is_reported(kube_client, widget, group):
    class Rival(Resource, api_version=f"{group}/v1", kind="Widget", plural="rivals"):
        spec: Spec

    await install(kube_client, widget)
    with pytest.raises(Invalid, match=r"rivals\..* already in use"):
        await install(kube_client, Rival)


async def test_wrong_input_installs_nothing(proxy, widget, group):
    class Second(Resource, api_version=f"{group}/v2", kind="Widget"):
        pass

    class Rival(Resource, api_version=f"{group}/v1", kind="Widget"):
        pass

    async with proxy.client() as client:
        with pytest.raises(TypeError, match="not this str"):
            await install(client, widget, "pods")
        with pytest.raises(ValueError, match="two different definitions"):
            await install(client, widget, Rival)
        with pytest.raises(TypeError, match=r"schemas of Widget and Second differ.*register_web"):
            await install(client, widget, Second)
    assert proxy.requests == []
