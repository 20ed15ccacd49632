import pytest

import controllerkit as ck
from controllerkit.testing import install

CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"


async def test_a_manager_stands_for_the_kinds_that_it_defines(kube_client):
    group = f"{kube_client.namespace}.example.com"

    class Ours(ck.Resource, api_version=f"{group}/v1", plural="ours"):
        pass

    class Theirs(ck.Resource, api_version=f"{group}/v1", plural="theirs"):
        pass

    controller = ck.Controller(Theirs, print, reads=[Ours])
    with pytest.raises(ValueError, match="give it crds="):
        await install(kube_client, ck.Manager(controller))
    await install(kube_client, ck.Manager(controller, crds=[Ours]))
    assert await kube_client.get(CRD, f"theirs.{group}") is None
    assert await kube_client.delete(CRD, f"ours.{group}")
