import pytest

from controllerkit.manager import NAMESPACES_VARIABLE
from controllerkit.testing import Kubelet, install
from tests.plan.support import Bench
from tests.support.operators import Gadget, gadget, serving  # noqa: F401


@pytest.fixture
async def bench(control_plane, kube_client, tmp_path, monkeypatch):
    """A namespace with the Gadget "a", to which every operator is confined."""
    monkeypatch.setenv(NAMESPACES_VARIABLE, kube_client.namespace)
    await install(kube_client, Gadget)
    await kube_client.create(gadget("a", 1))
    return Bench(control_plane, kube_client, tmp_path)


@pytest.fixture
async def kubelet(kube_client):
    async with Kubelet(kube_client, kube_client.namespace) as running:
        yield running
