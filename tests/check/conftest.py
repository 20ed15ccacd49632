import pytest

from controllerkit.testing import ControlPlane


@pytest.fixture(scope="session")
def plane():
    """One control plane for all checks, each of which leaves it empty."""
    with ControlPlane() as started:
        yield started
