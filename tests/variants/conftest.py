import pytest

from controllerkit.testing import Kubelet
from controllerkit.variants import Provisioner
from tests.variants.support import DEPLOYMENT, deployment, file


@pytest.fixture
async def source(kube_client):
    """The checkout Deployment. The test fails if anything but its controller changes it."""
    created = await kube_client.create(deployment())
    yield created
    now = await kube_client.get(DEPLOYMENT, "checkout")
    assert now["spec"] == created["spec"]
    for field in ("uid", "labels", "deletionTimestamp"):
        assert now["metadata"].get(field) == created["metadata"].get(field)
    managers = {entry["manager"] for entry in now["metadata"]["managedFields"]}
    assert managers <= {"controllerkit", "kube-controller-manager"}


@pytest.fixture
def variant(kube_client):
    """Makes a Provisioner that knows nothing but a file."""
    return lambda *args, **top: Provisioner.from_yaml(file(*args, **top), kube_client)


@pytest.fixture
async def proxied(proxy):
    async with proxy.client() as client:
        yield client


@pytest.fixture
async def kubelet(kube_client, kube_namespace):
    async with Kubelet(kube_client, kube_namespace, node="stand-in") as running:
        yield running
