from tests.support.operators import gadgets, running  # noqa: F401
