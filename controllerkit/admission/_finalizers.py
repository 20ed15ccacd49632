"""Recognises the update in which a manager removes its own finalizer, so that hooks can skip it.

A validator that is newer than an object may refuse every update of it. If it refused this one too,
the object could never be deleted, although its clean-up is done.
"""

import msgspec

from controllerkit._json import Json
from controllerkit._log import log
from controllerkit._text import describe
from controllerkit.controller import Controller
from controllerkit.errors import Error
from controllerkit.manager import Manager, snapshot_of, user_of


class OwnRemovals:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._user: str | None = None

    async def include(self, user: str, field_manager: str, old: bytes, new: bytes) -> bool:
        """Whether this update is ours, and only takes our finalizers off a terminating object."""
        name = self._manager.name
        if field_manager != name and not field_manager.startswith(f"{name}/"):
            return False
        if b'"deletionTimestamp"' not in old:
            return False
        before, after = msgspec.json.decode(old), msgspec.json.decode(new)
        had, has = _take_finalizers(before), _take_finalizers(after)
        if before != after or not has < had or "deletionTimestamp" not in before["metadata"]:
            return False
        # Anybody can claim a field manager, so the user must be ours too.
        return had - has <= self._finalizers() and user == await self._own_user()

    def _finalizers(self) -> set[str]:
        running = [each.runner.reconciler for each in snapshot_of(self._manager).controllers]
        return {
            name
            for each in running
            if isinstance(each, Controller) and each.finalizer is not None
            for name in (each.finalizer.name, *each.finalizer.replaces)
        }

    async def _own_user(self) -> str | None:
        if self._user is None:
            try:
                self._user = await user_of(self._manager.client) or None
            except Error as error:
                log.warning("cannot learn this manager's user name", error=describe(error))
        return self._user


def _take_finalizers(obj: Json) -> set[str]:
    """Take the finalizers out of the object, and the server's record of who set them."""
    metadata = obj.setdefault("metadata", {})
    metadata.pop("managedFields", None)
    return set(metadata.pop("finalizers", None) or ())
