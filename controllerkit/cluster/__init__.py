"""One cluster as controllers see it: a client, caches, cached reads and Events.

This package is internal. `__all__` lists what the layers above it use, and is no promise to users.
"""

from controllerkit.cluster.cluster import RELIST_PATIENCE, Cluster, scoped_key
from controllerkit.cluster.clusters import Clusters
from controllerkit.cluster.decoding import decode_all
from controllerkit.cluster.identity import CLUSTER_HEADER, ClusterId
from controllerkit.cluster.scope import Caller, OutsideScope

__all__ = [
    "CLUSTER_HEADER",
    "RELIST_PATIENCE",
    "Caller",
    "Cluster",
    "ClusterId",
    "Clusters",
    "OutsideScope",
    "decode_all",
    "scoped_key",
]
