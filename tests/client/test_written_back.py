"""An object that was read and is written back changes only what the code changed."""

import copy
import itertools
import json

import msgspec
import pytest
from kubernetes_asyncio.client import CoreV1Api, V1ConfigMap

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.kinds.coordination.v1 import Lease
from controllerkit.kinds.core.v1 import ConfigMap
from tests.support import eventually

MAPS = "v1/ConfigMap"
DATA = {"shown": "1", "hidden": "2"}
BINARY = {"blob": "AAEC"}
VERBS = pytest.mark.parametrize("verb", ["update", "apply"])


class Narrow(ck.Resource, api_version="v1", kind="ConfigMap"):
    data: dict[str, str] | None = None
    immutable: bool = False


def hide(obj):
    (obj["data"] if isinstance(obj, dict) else obj.data).pop("hidden")
    return obj


def label(obj):
    if isinstance(obj, dict):
        obj["metadata"]["labels"] = {"new": "yes"}
    else:
        obj.metadata.labels = {"new": "yes"}
    return obj


def replaced(obj):
    return msgspec.structs.replace(obj) if isinstance(obj, msgspec.Struct) else copy.copy(obj)


async def stored_map(client, name="a"):
    """Applied, so that an apply which leaves something out would remove it."""
    fields = {"metadata": {"name": name}, "data": DATA, "binaryData": BINARY}
    return await client.apply({"apiVersion": "v1", "kind": "ConfigMap", **fields})


async def cached(client, kind, name="a", **how):
    async with ck.Informer(client, kind, ck.ListOptions(client.namespace), **how) as informer:
        return informer.get(name)


@VERBS
@pytest.mark.parametrize("kind", [ConfigMap, Narrow, V1ConfigMap, MAPS])
@pytest.mark.parametrize("how", [{}, {"metadata_only": True}, {"transform": hide}], ids=" ".join)
async def test_only_the_label_changes(control_plane, kube_client, verb, kind, how):
    copies = [copy.deepcopy, replaced, ck.to_dict, lambda o: ck.from_dict(ConfigMap, ck.to_dict(o))]
    async with ck.Client(control_plane.kubeconfig) as other:
        for name, copied in zip("abcd", copies, strict=True):
            await stored_map(kube_client, name)
            obj = await cached(kube_client, kind, name, **how)
            await getattr(other, verb)(label(copied(obj)))
            now = await kube_client.get(MAPS, name)
            metadata = now.pop("metadata")
            assert (metadata["labels"], metadata.get("selfLink")) == ({"new": "yes"}, None)
            assert now == {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "data": DATA,
                "binaryData": BINARY,
            }


@VERBS
async def test_edits_of_what_a_transform_kept_are_written(kube_client, verb):
    counter = itertools.count()

    def stamp(obj):
        obj.data["seen"] = str(next(counter))
        return hide(obj)

    await stored_map(kube_client)
    options = ck.ListOptions(kube_client.namespace, fields="metadata.name=a")
    async with ck.Informer(kube_client, ConfigMap, options, transform=stamp) as informer:
        obj = informer.get("a")
        del obj.data["shown"]
        obj.data["added"] = "3"
        assert (await getattr(kube_client, verb)(obj)).data == {"hidden": "2", "added": "3"}


@VERBS
async def test_removal_from_a_whole_object_works_beside_a_narrow_copy(kube_client, verb):
    await stored_map(kube_client)
    narrow, whole = ck.to_dict(await kube_client.get(Narrow, "a")), await kube_client.get(MAPS, "a")
    assert narrow["metadata"]["resourceVersion"] == whole["metadata"]["resourceVersion"]
    del whole["binaryData"], whole["data"]["hidden"]
    now = await getattr(kube_client, verb)(whole)
    assert (now["data"], now.get("binaryData")) == ({"shown": "1"}, None)


@VERBS
@pytest.mark.parametrize("form", [dict, lambda data: ck.from_dict(ConfigMap, data)], ids="ab")
async def test_a_narrow_dict_that_was_serialized_erases_nothing(kube_client, verb, form):
    await stored_map(kube_client)
    parsed = json.loads(json.dumps(ck.to_dict(await kube_client.get(Narrow, "a"))))
    del parsed["data"]["hidden"]
    now = ck.to_dict(await getattr(kube_client, verb)(form(parsed)))
    assert (now["data"], now.get("binaryData")) == ({"shown": "1"}, BINARY)


async def test_removal_from_a_serialized_whole_object_works_beside_a_narrow_copy(kube_client):
    parsed = json.loads(json.dumps(await stored_map(kube_client)))
    ck.to_dict(await kube_client.get(Narrow, "a"))
    parsed["binaryData"] = {"other": "AA=="}
    assert (await kube_client.update(parsed))["binaryData"] == {"other": "AA=="}


async def test_list_items_that_a_transform_dropped_or_emptied_stay(kube_client):
    def slim(obj):
        pod = obj.spec.template.spec
        pod.containers = pod.containers[1:]
        pod.containers[0].env = None
        return obj

    env, labels = [{"name": "A", "value": "1"}], {"app": "a"}
    containers = [{"name": name, "image": "old", "env": env} for name in ("proxy", "app")]
    template = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
    spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
    start = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "a"}}
    await kube_client.create(start | {"spec": spec})

    async def edit():
        obj = await cached(kube_client, Deployment, transform=slim)
        obj.spec.template.spec.containers[0].image = "new"
        try:
            return await kube_client.update(obj)
        except ck.Conflict:  # Its controller wrote the status.
            return None

    now = (await eventually(edit)).spec.template.spec.containers
    assert [(c.name, c.image, len(c.env)) for c in now] == [("proxy", "old", 1), ("app", "new", 1)]


@VERBS
@pytest.mark.parametrize("kind", [Lease, "coordination.k8s.io/v1/Lease"])
@pytest.mark.parametrize(
    "how", [{}, {"metadata_only": True}, {"transform": lambda obj: {"metadata": {"name": "a"}}}]
)
async def test_nothing_newer_is_overwritten_and_nothing_is_revived(kube_client, verb, kind, how):
    """An update creates a Lease that does not exist."""
    await kube_client.create(Lease(metadata=ck.ObjectMeta(name="a")))
    obj = ck.to_dict(label(await cached(kube_client, kind, **how)))
    obj |= {"apiVersion": Lease.api_version, "kind": "Lease"}
    await kube_client.patch(Lease, "a", {"spec": {"holderIdentity": "them"}})
    with pytest.raises(ck.Conflict):
        await getattr(kube_client, verb)(obj)
    await kube_client.delete(Lease, "a")
    with pytest.raises((ck.NotFound, ck.Conflict)):
        await getattr(kube_client, verb)(obj)
    assert await kube_client.get(Lease, "a") is None


@VERBS
async def test_clearing_the_guards_erases_nothing(kube_client, verb):
    await stored_map(kube_client)
    obj = label(await cached(kube_client, ConfigMap, metadata_only=True))
    obj.metadata.uid = obj.metadata.resource_version = None
    assert (await getattr(kube_client, verb)(obj)).data == DATA


async def test_copy_under_another_name_is_written_as_it_is(kube_client):
    await stored_map(kube_client)
    obj = await cached(kube_client, ConfigMap, transform=hide)
    obj.metadata.name, obj.metadata.uid, obj.metadata.resource_version = "b", None, None
    assert (await kube_client.apply(obj)).data == {"shown": "1"}
    obj.data = {"other": "1"}
    assert (await kube_client.apply(obj)).data == {"other": "1"}


@VERBS
async def test_object_of_another_process_s_transform_is_refused(kube_client, verb):
    before = await stored_map(kube_client)
    obj = json.loads(json.dumps(await cached(kube_client, MAPS, transform=hide)))
    mark, _, tag = obj["metadata"]["selfLink"].split(":")
    obj["metadata"]["selfLink"] = f"{mark}:0123456789ab:{tag}"
    with pytest.raises(ck.PermanentError, match=r'ConfigMap ".*/a".*read it again with client.get'):
        await getattr(kube_client, verb)(obj)
    assert await kube_client.get(MAPS, "a") == before


async def test_generated_api_refuses_to_replace_with_a_partial_object(kube_client):
    before = await stored_map(kube_client)
    obj = label(await cached(kube_client, V1ConfigMap, metadata_only=True))
    replace = kube_client.api(CoreV1Api).replace_namespaced_config_map
    with pytest.raises(ck.PermanentError, match=r"write it with client\.update"):
        await replace("a", kube_client.namespace, obj)
    assert await kube_client.get(MAPS, "a") == before
