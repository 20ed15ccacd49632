"""Classes for Kubernetes' stable built-in kinds: `from controllerkit.kinds.apps.v1 import ...`.

Each group is a generated module, and is imported only when it is used.
"""

from controllerkit.kinds._lookup import built_in_class, lookup

__all__ = ["built_in_class", "lookup"]
