import pytest

from tests.replicas.support import Processes


@pytest.fixture
async def processes(tmp_path):
    started = Processes(tmp_path)
    yield started
    await started.close()


@pytest.fixture
def kubeconfig(control_plane, kube_namespace):
    return control_plane.kubeconfig_for(namespace=kube_namespace)
