"""Following the Namespaces that match a selector.

All Namespaces are watched, and matched here. With a selector on the server, a Namespace that lost
its label would look like a deleted one. One that is terminating stays in scope until it is gone.
"""

from collections.abc import Callable, Collection

from controllerkit.client import Client
from controllerkit.objects import GVK, ListOptions
from controllerkit.watch.cache.cache import Cache
from controllerkit.watch.cache.cache_options import CacheOptions
from controllerkit.watch.cache.entry import Entry

_NAMESPACE = GVK("", "v1", "Namespace")


class NamespaceSelector:
    """Calls `on_change(names, gone)`, where `gone` are those that left by being deleted."""

    def __init__(
        self,
        client: Client,
        options: ListOptions,
        on_change: Callable[[Collection[str], Collection[str]], None],
    ) -> None:
        spec = CacheOptions(_NAMESPACE, metadata_only=not options.field_selector)
        self.options = options
        self.cache = Cache(client, spec)
        self._query = self.cache.query(options, None)
        self._on_change = on_change
        self._names: dict[str, None] | None = None

    async def wait_synced(self, timeout: float) -> None:
        """Once this has returned, `on_change` has been called."""
        if self._names is None:
            await self.cache.wait_synced(timeout)
        if self._names is None:
            self._names = {entry.key.name: None for entry in self.cache.select(self._query)}
            self.cache.subscribe(self._changed)
            self._on_change(self._names, ())

    def _changed(self, old: Entry | None, new: Entry | None) -> None:
        entry, names = new or old, self._names
        assert entry is not None and names is not None
        name = entry.key.name
        if new is not None and self.cache.store.matches(self._query, new):
            if name not in names:
                names[name] = None
                self._on_change(names, ())
        elif name in names and not (new is not None and new.terminating):
            del names[name]
            self._on_change(names, (name,) if new is None else ())
