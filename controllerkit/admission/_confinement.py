"""Keeps hooks inside their manager's namespaces, whatever their configuration lets through."""

import asyncio

from controllerkit._log import log
from controllerkit.manager import Manager, scope_of
from controllerkit.objects import GVK, ListOptions

_NAMESPACE = GVK("", "v1", "Namespace")
_SECONDS_BETWEEN_LOOKS = 0.1


class Scope:
    def __init__(self, manager: Manager, path: str) -> None:
        self._manager = manager
        self._path = path
        self._logged = False

    async def includes(self, namespace: str) -> bool:
        """Whether the hook judges a request in this namespace, or about a cluster-scoped object."""
        while namespace and (names := self._manager.namespaces) is not None:
            if namespace in names:
                break
            if not await self._is_selected(namespace):
                if not self._logged:
                    self._logged = True
                    log.info(
                        "a hook lets requests outside the manager's namespaces pass",
                        path=self._path,
                        namespace=namespace,
                    )
                return False
            # The hook may read from this namespace, so it waits for the caches to cover it.
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        return True

    async def _is_selected(self, namespace: str) -> bool:
        """Ask the server. A Namespace that was just labelled must not go unchecked for our lag."""
        if not isinstance(selector := scope_of(self._manager), ListOptions):
            return False
        only = selector.merge(ListOptions(fields={"metadata.name": namespace}))
        return bool(await self._manager.client.list(_NAMESPACE, only))
