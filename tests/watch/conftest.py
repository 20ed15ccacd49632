import pytest
import structlog.testing

from controllerkit.testing import install
from tests.watch.support import Widgets


@pytest.fixture
async def client(proxy):
    """A client that goes through the proxy. `kube_client` goes around it."""
    async with proxy.client() as entered:
        yield entered


@pytest.fixture
async def widgets(kube_client):
    kind = Widgets()
    await install(kube_client, kind.crd())
    return kind


@pytest.fixture
def small_pages(timings):
    """Lists come in pages of three."""
    timings(page_size=3, largest_page=3)


@pytest.fixture
def logs():
    with structlog.testing.capture_logs() as lines:
        yield lines
