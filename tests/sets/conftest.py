import pytest

from tests.support.operators import gadgets, operator, running  # noqa: F401


@pytest.fixture
async def client(proxy):
    async with proxy.client() as entered:
        yield entered


@pytest.fixture
async def staging(kube_client):
    """A second namespace."""
    name = f"{kube_client.namespace}-staging"
    await kube_client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    return name
