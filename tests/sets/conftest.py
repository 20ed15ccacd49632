import pytest

from tests.support.operators import gadgets, running  # noqa: F401


@pytest.fixture
async def client(proxy):
    async with proxy.client() as entered:
        yield entered
