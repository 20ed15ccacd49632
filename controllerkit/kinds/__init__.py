"""Classes for Kubernetes' stable built-in kinds: `from controllerkit.kinds.apps.v1 import ...`.

Each group is a generated module, and is imported only when it is used.
"""

# The layers above use `built_in_class`. It is not public.
from controllerkit.kinds._lookup import built_in_class as built_in_class
from controllerkit.kinds._lookup import lookup

__all__ = ["lookup"]
