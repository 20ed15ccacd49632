from tests.support.operators import gadgets, in_run, operator, owner, running, serving  # noqa: F401
