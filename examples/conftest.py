import contextlib

import pytest


@pytest.fixture
def running(control_plane, kube_namespace):
    """`async with running(manager) as operator` runs an example with only its generated RBAC.

    `via` may be a FaultProxy. The other keywords go to the example's `manager`.
    """

    @contextlib.asynccontextmanager
    async def run(factory, via=control_plane, **overrides):
        settings = {"namespaces": [kube_namespace], "http": None} | overrides
        user = await control_plane.grant(factory(**settings), namespace=kube_namespace)
        client = via.client(user=user, namespace=kube_namespace)
        async with factory(client=client, **settings) as operator:
            yield operator

    return run
