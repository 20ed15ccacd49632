from kubernetes_asyncio.client import V1ConfigMap, V1ObjectMeta

import controllerkit as ck


async def test_informers_streams_and_waits_give_models_for_a_model_class(kube_client):
    made = await kube_client.create(V1ConfigMap(metadata=V1ObjectMeta(name="a"), data={"a": "b"}))
    only = ck.ListOptions.single(made)
    async with ck.Informer(kube_client, V1ConfigMap, only) as informer:
        seen = [informer.get("a"), *informer.list()]
    async with ck.changes(kube_client, V1ConfigMap, only) as stream:
        change = await anext(stream)
    seen += [change.object, await ck.until(kube_client, V1ConfigMap, "a", bool, timeout=30)]
    seen.append(await ck.delete_and_wait(kube_client, made, timeout=30))
    assert [(type(obj), obj.data) for obj in seen] == [(V1ConfigMap, {"a": "b"})] * 5
    assert change.gvk == ck.GVK("", "v1", "ConfigMap")
