"""What the tests of all layers share."""

from controllerkit.testing import eventually
from tests.support.clock import virtual_time

__all__ = ["eventually", "virtual_time"]
