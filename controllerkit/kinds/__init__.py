"""Classes for Kubernetes' stable built-in kinds: `from controllerkit.kinds.apps.v1 import ...`.

Each group is a generated module, and is imported only when it is used.
"""

from controllerkit.kinds._lookup import lookup

__all__ = ["lookup"]
