"""Finds the namespace in which the operator runs.

Finalizers and sets record it. A plan that took the kubeconfig's namespace for it would be that of
a second installation.
"""

from collections.abc import Collection
from contextlib import suppress

from controllerkit.client import Client
from controllerkit.errors import ApiError
from controllerkit.manager import GROUP_LABEL, InstalledNames, Manager
from controllerkit.objects import ALL_NAMESPACES, GVK, ListOptions

_LEASE = GVK("coordination.k8s.io", "v1", "Lease")
_DEPLOYMENT = GVK("apps", "v1", "Deployment")


def _signs_of(manager: Manager) -> list[tuple[GVK, ListOptions]]:
    """The objects that lie in the operator's namespace: its Deployment, and its Leases."""
    labels = InstalledNames.of_this_process(manager.name, "").labels
    signs = [(_DEPLOYMENT, ListOptions(ALL_NAMESPACES, labels=labels))]
    if manager.lease is not None and manager.lease.namespace is None:
        signs.append(
            (_LEASE, ListOptions(ALL_NAMESPACES, fields={"metadata.name": manager.lease.name}))
        )
    if manager.shards is not None and manager.shards.namespace is None:
        signs.append(
            (_LEASE, ListOptions(ALL_NAMESPACES, labels={GROUP_LABEL: manager.shards.name}))
        )
    return signs


async def find_home(client: Client, manager: Manager, likely: Collection[str]) -> str:
    """Of several installations, one in the client's namespace counts, and then one in `likely`."""
    found: set[str] = set()
    for kind, options in _signs_of(manager):
        with suppress(ApiError):
            found |= {obj["metadata"]["namespace"] for obj in await client.list(kind, options)}
    found = found & {client.namespace} or found & set(likely) or found
    return found.pop() if len(found) == 1 else client.namespace
