"""Detects that a server's versions went back, for all its clients in one event loop.

After etcd is restored from a backup, versions start again from the backup's. A cache can notice
that only until the server passes the cache's version again, so the first to notice tells the rest.
"""

import asyncio
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import msgspec

from controllerkit._log import log
from controllerkit.client.api_resource import ApiResource

# An aggregated API whose versions are not ordered raises false alarms. After this many in so
# many seconds, its alarms reach only the caches of its own resource.
_ALARMS, _ALARM_SECONDS = 3, 600

_Resource = tuple[str, str]


class _Metadata(msgspec.Struct, rename="camel"):
    resource_version: str = ""


class _Object(msgspec.Struct):
    metadata: _Metadata


_decode_object = msgspec.json.Decoder(_Object).decode


def version_number(version: str | None) -> int:
    """A resourceVersion as a number, or 0 where an aggregated API uses other text."""
    return int(version) if version and version.isdecimal() else 0


def _name(resource: ApiResource | None) -> _Resource:
    return (resource.gvk.group, resource.plural) if resource else ("", "")


class History:
    """Versions are kept by resource, since Events and aggregated APIs may have their own etcd."""

    def __init__(self) -> None:
        # When a reflector last asked for the server's version, and the answer.
        self.last_probe: tuple[float, float] = (0, 0)
        self._reached: dict[_Resource, int] = {}
        self._listeners: dict[Callable[[], None], _Resource] = {}
        self._alarms: dict[_Resource, list[float]] = {}

    @property
    def watches(self) -> int:
        """How many watches follow this server."""
        return len(self._listeners)

    def listen(self, resource: ApiResource | None, on_rewind: Callable[[], None]) -> None:
        self._listeners[on_rewind] = _name(resource)

    def forget(self, on_rewind: Callable[[], None]) -> None:
        name = self._listeners.pop(on_rewind, None)
        if name is not None and name not in self._listeners.values():
            self._reached.pop(name, None)
            self._alarms.pop(name, None)

    def witness(self, resource: ApiResource | None, version: int) -> None:
        if version > self._reached.get(name := _name(resource), 0):
            self._reached[name] = version

    def reached(self, resource: ApiResource) -> int:
        """The highest version that any cache of `resource` has seen."""
        return self._reached.get(_name(resource), 0)

    def check_created(self, resource: ApiResource, reply: bytes, reached: int) -> None:
        """Raise the alarm if a created object's version is not above what was `reached` before."""
        try:
            version = version_number(_decode_object(reply).metadata.resource_version)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return
        # If `self.reached` has fallen, the alarm was already raised during the request.
        if 0 < version <= reached <= self.reached(resource):
            self.went_back(resource)

    def went_back(self, resource: ApiResource | None) -> None:
        """Tell the caches that the server is behind a version that it had for `resource`."""
        name, now = _name(resource), asyncio.get_running_loop().time()
        log.warning("the server went back in time; listing again", resource=str(resource or ""))
        recent = [at for at in self._alarms.get(name, ()) if now - at < _ALARM_SECONDS]
        self._alarms[name] = [*recent, now][-_ALARMS:]
        if everyone := len(recent) < _ALARMS:
            self._reached.clear()
        self._reached.pop(name, None)
        for on_rewind, followed in list(self._listeners.items()):
            if everyone or followed == name:
                on_rewind()


_histories: WeakValueDictionary[tuple[int, Hashable], History] = WeakValueDictionary()


def history_of(route: Hashable) -> History:
    """The history of the cluster that `route` reaches. It lasts for as long as someone holds it."""
    key = (id(asyncio.get_running_loop()), route)
    if (history := _histories.get(key)) is None:
        history = _histories[key] = History()
    return history
