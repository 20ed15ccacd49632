"""The hub is the session's control plane. `east` and `west` are two more, each behind a proxy."""

import contextlib

import pytest

from controllerkit.testing import ControlPlane, FaultProxy
from tests.operations.conftest import visitor  # noqa: F401
from tests.support.operators import running  # noqa: F401


class Member:
    """`admin` goes straight to the cluster, and `client()` through `proxy`."""

    def __init__(self, plane, admin, proxy):
        self.plane, self.admin, self.proxy = plane, admin, proxy
        self.client = proxy.client

    def kubeconfig(self):
        return self.proxy.kubeconfig_for(namespace=self.admin.namespace).read_bytes()


@pytest.fixture(scope="package")
def third_control_plane():
    with ControlPlane() as plane:
        yield plane


@contextlib.asynccontextmanager
async def member(plane, namespace):
    async with (
        plane.client(namespace=namespace) as admin,
        FaultProxy(plane, namespace=namespace) as proxy,
    ):
        await admin.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}
        )
        yield Member(plane, admin, proxy)


@pytest.fixture
async def east(own_control_plane, kube_namespace):
    async with member(own_control_plane, kube_namespace) as entered:
        yield entered


@pytest.fixture
async def west(third_control_plane, kube_namespace):
    async with member(third_control_plane, kube_namespace) as entered:
        yield entered
