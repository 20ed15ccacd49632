"""The Secrets of the hub that each stand for a cluster.

The right to write such a Secret must not give control of the operator's Pod, so its kubeconfig may
neither run a program nor name a local file. A bad one fails only its own cluster.
"""

from collections.abc import Callable, Container
from typing import Any

import msgspec

from controllerkit._log import log
from controllerkit.client import Client
from controllerkit.cluster import Cluster
from controllerkit.errors import ConfigError
from controllerkit.objects import GVK, Key, ListOptions
from controllerkit.watch import Cache, CacheOptions, Entry

_SECRET = GVK("", "v1", "Secret")
_FIELDS = ("kubeconfig", "value")


class _Secret(msgspec.Struct):
    data: dict[str, bytes | None] | None = None


class ClusterSecrets:
    """Calls `join(name, client)` for each change.

    In place of the client it passes the reason if the Secret is refused, and `None` if it is gone.
    """

    def __init__(
        self,
        hub: Cluster,
        options: ListOptions,
        allow_proxy: bool,
        by_hand: Container[str],
        join: Callable[[str, Client | str | None], None],
    ) -> None:
        self._hub = hub
        self._allow_proxy = allow_proxy
        self._by_hand = by_hand
        self._join = join
        # The manager's `caches` may drop the data of Secrets, so this cache is not shared.
        self._cache = Cache(hub.unfenced, CacheOptions(_SECRET, options=options))
        self._secrets: dict[str, dict[Key, Entry]] = {}
        # What each cluster was last made from.
        self._in_use: dict[str, tuple[bytes | None, ...]] = {}
        self.stop: Callable[[], None] = lambda: None

    async def start(self) -> None:
        cache = self._hub.caches.adopt(self._cache)
        await cache.wait_synced(self._hub.sync_timeout)
        self.stop = cache.subscribe(self._changed)
        for entry in cache.entries():
            self._secrets.setdefault(entry.key.name, {})[entry.key] = entry
        for name in list(self._secrets):
            self._update(name)

    def name_freed(self, name: str) -> None:
        """A cluster that was put by hand has left, so a Secret of its name can be used."""
        if name in self._secrets:
            self._update(name)

    def _changed(self, old: Entry | None, new: Entry | None) -> None:
        entry = new or old
        assert entry is not None
        secrets = self._secrets.setdefault(entry.key.name, {})
        secrets.pop(entry.key, None)
        if new is not None:
            secrets[new.key] = new
        self._update(entry.key.name)

    def _update(self, name: str) -> None:
        if not (secrets := list(self._secrets[name].values())):
            del self._secrets[name]
            if self._in_use.pop(name, None) is not None:
                self._join(name, None)
        elif name in self._by_hand:
            self._report(secrets, "the fleet has a cluster of this name that was put by hand")
        else:
            contents = tuple(map(_kubeconfig, secrets))
            if self._in_use.get(name) != contents:
                self._in_use[name] = contents
                try:
                    self._join(name, _client(contents, self._allow_proxy))
                except ConfigError as error:
                    self._join(name, str(error))
                    self._report(secrets, str(error))

    def _report(self, secrets: list[Entry], cause: str) -> None:
        for entry in secrets:
            log.warning("a cluster's Secret is refused", secret=str(entry.key), reason=cause)
            metadata = {**entry.key._asdict(), "uid": entry.uid}
            about: dict[str, Any] = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}
            self._hub.events.record("fleet", about, "InvalidKubeconfig", cause, True)


def _kubeconfig(secret: Entry) -> bytes | None:
    data = msgspec.json.decode(secret.data, type=_Secret).data or {}
    return next((data[field] for field in _FIELDS if data.get(field)), None)


def _client(contents: tuple[bytes | None, ...], allow_proxy: bool) -> Client:
    if len(contents) > 1:
        raise ConfigError("Secrets in several namespaces have this name, so none of them is used")
    if contents[0] is None:
        raise ConfigError('the Secret has no kubeconfig under "kubeconfig" or "value"')
    return Client.from_kubeconfig(contents[0], allow_proxy=allow_proxy)
