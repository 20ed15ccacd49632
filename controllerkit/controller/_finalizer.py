"""Finalizers, and adding one to an object or removing it.

Each patch names the resourceVersion from which it was computed, so that another controller's
finalizer is never dropped or brought back.
"""

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Literal, overload

from controllerkit.client import ApiResource, Client
from controllerkit.controller._callbacks import check_arguments, is_async
from controllerkit.controller._run import Requeue
from controllerkit.controller.context._context import Context
from controllerkit.controller.context._guarded import Stored, patch_guarded
from controllerkit.controller.context._sync import SyncContext
from controllerkit.watch import Entry

_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}/[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


class Finalizer:
    """Holds each object of a controller until `await cleanup(obj, ctx)` has returned `None`.

    `replaces` names the finalizers of an earlier operator, which are swapped for this one. With
    `blocking`, `cleanup` is a plain function that runs in a thread and gets a `SyncContext`.
    Without it, a plain function runs on the event loop, and fails if it leaves a call unawaited.
    """

    @overload
    def __init__(
        self,
        name: str,
        cleanup: Callable[[Any, Context], Awaitable[Requeue | None]],
        replaces: Iterable[str] = (),
        *,
        blocking: Literal[False] = False,
    ) -> None: ...

    @overload
    def __init__(
        self,
        name: str,
        cleanup: Callable[[Any, SyncContext], Requeue | None],
        replaces: Iterable[str] = (),
        *,
        blocking: Literal[True],
    ) -> None: ...

    def __init__(
        self,
        name: str,
        cleanup: Callable[[Any, Any], Any],
        replaces: Iterable[str] = (),
        *,
        blocking: bool = False,
    ) -> None:
        if not _NAME.fullmatch(name):
            raise ValueError(f'a finalizer is named like "example.com/cleanup", got {name!r}')
        check_arguments(cleanup, "cleanup", "obj", "ctx")
        if blocking and is_async(cleanup):
            raise TypeError("blocking=True is for a plain `def` cleanup, and this one is async")
        self.name = name
        self.blocking = blocking
        self.cleanup = cleanup
        self.replaces = frozenset([replaces] if isinstance(replaces, str) else replaces) - {name}


def holds(finalizer: Finalizer, entry: Entry, selected: bool) -> bool:
    """Whether the object waits for this finalizer or, if `selected`, for one that it replaces.

    An object outside the selector that never had ours may still be the earlier operator's.
    """
    present = entry.finalizers
    return finalizer.name in present or (selected and not finalizer.replaces.isdisjoint(present))


def is_in_place(finalizer: Finalizer, entry: Entry) -> bool:
    """Whether the object has this finalizer, and none of those that it replaces."""
    return finalizer.name in entry.finalizers and finalizer.replaces.isdisjoint(entry.finalizers)


async def set_finalizer(
    client: Client, resource: ApiResource, finalizer: Finalizer, entry: Entry, *, present: bool
) -> bool:
    """Add or remove the finalizer. Return whether the object now is as wanted."""
    too_late = False

    def compute(stored: Stored) -> Stored | None:
        nonlocal too_late
        too_late = present and "deletionTimestamp" in stored["metadata"]
        old = stored["metadata"].get("finalizers") or []
        new = [n for n in old if n not in finalizer.replaces and (present or n != finalizer.name)]
        if present and finalizer.name not in new:
            new.append(finalizer.name)
        return None if new == old or too_late else {"metadata": {"finalizers": new}}

    stored = {
        "metadata": {
            "namespace": entry.key.namespace,
            "name": entry.key.name,
            "uid": entry.uid,
            "resourceVersion": entry.version,
            "finalizers": list(entry.finalizers),
        }
    }
    return await patch_guarded(client, resource, stored, compute) is not None and not too_late
