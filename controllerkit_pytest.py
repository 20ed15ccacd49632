"""controllerkit's pytest plugin: the fixtures `control_plane`, `kube_namespace` and `kube_client`.

pytest loads this module in every run of every project that has controllerkit installed, so it
imports nothing of controllerkit until a fixture is used. Each xdist worker has its own control
plane.
"""

import contextlib
import re
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from controllerkit.client import Client
    from controllerkit.testing import ControlPlane


@pytest.fixture(scope="session")
def control_plane(pytestconfig: pytest.Config) -> Iterator["ControlPlane"]:
    """A control plane with kube-controller-manager, shared by all tests of the run."""
    from controllerkit.errors import Error
    from controllerkit.testing import ControlPlane

    capture = pytestconfig.pluginmanager.getplugin("capturemanager")
    with contextlib.ExitStack() as stack:
        try:
            # A first run downloads the programs, and should not look as if it hangs.
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                plane = stack.enter_context(ControlPlane(controllers=True))
        except Error as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        yield plane


@pytest.fixture
def kube_namespace(control_plane: "ControlPlane", request: pytest.FixtureRequest) -> str:
    """The name of a new namespace. It stays until the control plane ends."""
    words = re.sub("[^a-z0-9]+", "-", request.node.name.lower())[:24].strip("-")
    return control_plane._servers.create_namespace(f"{words or 'test'}-")


try:
    import pytest_asyncio
except ImportError:

    @pytest.fixture(name="kube_client")
    def _missing_kube_client() -> None:
        """Needs controllerkit's `testing` extra."""
        pytest.fail(
            "kube_client needs pytest-asyncio; add controllerkit's `testing` extra: "
            'pip install "controllerkit[testing]"',
            pytrace=False,
        )

else:

    @pytest_asyncio.fixture(loop_scope="function")
    async def kube_client(
        control_plane: "ControlPlane", kube_namespace: str
    ) -> AsyncIterator["Client"]:
        """An entered administrator's client, whose default namespace is `kube_namespace`."""
        async with control_plane.client(namespace=kube_namespace) as client:
            yield client
