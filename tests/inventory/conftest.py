import threading

import pytest

from tests.inventory.support import Manual


@pytest.fixture(autouse=True)
def _no_connection_is_left_open():
    """Each has a thread, which would keep the interpreter from exiting."""
    before = set(threading.enumerate())
    yield
    left = [each for each in set(threading.enumerate()) - before if "_connection_" in each.name]
    for thread in left:
        thread.join(5)
    assert not [thread for thread in left if thread.is_alive()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "inventory.db"


@pytest.fixture
async def source(path):
    async with Manual("cloud", path) as collector:
        yield collector
