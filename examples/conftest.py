import contextlib

import pytest


@pytest.fixture
def running(control_plane, kube_namespace):
    """`async with running(manager) as operator` runs an example with only its generated RBAC.

    `via` may be a FaultProxy. The other keywords go to the example's `manager`.
    """

    @contextlib.asynccontextmanager
    async def run(factory, via=control_plane, **overrides):
        settings = {"namespaces": [kube_namespace], "http": None, "metrics": None}
        operator = factory(**settings | overrides)
        async with via.client_for(operator), operator:
            yield operator

    return run
