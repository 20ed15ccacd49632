import pytest

import controllerkit as ck
from controllerkit.admission import Webhooks
from controllerkit.kinds.apiextensions.v1 import CustomResourceDefinition
from controllerkit.testing import register_webhooks
from tests.operations.conftest import visitor  # noqa: F401
from tests.versions.kinds import backup_kind


@pytest.fixture
async def kind(kube_client, kube_namespace):
    """A kind of its own. Its CRD must not outlive its webhook in the shared control plane."""
    made = backup_kind(f"{kube_namespace}.example.com")
    yield made
    if await kube_client.get(CustomResourceDefinition, made.name) is not None:
        patch = {"spec": {"conversion": {"strategy": "None", "webhook": None}}}
        stored = await kube_client.patch(CustomResourceDefinition, made.name, patch)
        await ck.delete_and_wait(kube_client, stored)


@pytest.fixture
async def converting(kube_client, kind):
    webhooks = Webhooks(kind.converter)
    async with register_webhooks(kube_client, webhooks), webhooks:
        yield webhooks
