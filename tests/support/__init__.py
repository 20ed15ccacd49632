"""What the tests of all layers share."""

from tests.support.clock import virtual_time
from tests.support.waiting import eventually

__all__ = ["eventually", "virtual_time"]
