"""A call that would do something else than it says is refused."""

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import Namespace, Secret, Service


@pytest.mark.parametrize("unset", [None, ""])
async def test_a_blank_namespace_does_not_stand_for_all(kube_client, unset):
    options = ck.ListOptions(unset)
    with pytest.raises(ValueError, match=r"name or ck\.ALL_NAMESPACES"):
        await kube_client.list(Secret, options)
    with pytest.raises(ValueError, match=r"name or ck\.ALL_NAMESPACES"):
        await anext(kube_client.watch(Secret, options.replace(resource_version="5")))
    for follow in (ck.Informer, ck.changes):
        with pytest.raises(ValueError, match=r"name or ck\.ALL_NAMESPACES"):
            async with follow(kube_client, Secret, options):
                pass
    assert await kube_client.list(Namespace, options)


async def test_a_patch_of_the_status_must_go_to_its_subresource(kube_client):
    with pytest.raises(ValueError, match='subresource="status"'):
        await kube_client.patch(Service, "a", {"status": {"conditions": []}})
    with pytest.raises(ValueError, match='subresource="status"'):
        await kube_client.patch(Service, "a", [{"op": "remove", "path": "/status/x"}], "json")


def test_an_async_index_or_transform_is_refused():
    async def of(obj):
        return obj

    for given in ({"indexes": {"a": of}}, {"transform": of}):
        with pytest.raises(TypeError, match="not async"):
            ck.CacheOptions(Secret, **given)
