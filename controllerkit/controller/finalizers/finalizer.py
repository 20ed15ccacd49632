"""Finalizers, and adding one to an object or removing it.

Each patch names the resourceVersion from which it was computed, so that another controller's
finalizer is never dropped or brought back.
"""

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, Never

from controllerkit._typing import Obj, Obj_contra
from controllerkit.client import ApiResource, Client
from controllerkit.controller.argument_checks import check_arguments
from controllerkit.controller.blocking.sync_context import SyncContext
from controllerkit.controller.context.context import Context
from controllerkit.controller.context.guarded_patch import Stored, patch_guarded
from controllerkit.controller.finalizers.installation import Installation
from controllerkit.controller.loop.run import Requeue
from controllerkit.watch import Entry

# The server takes a name without a domain for a custom resource, with a warning.
_NAME = re.compile(r"([a-z0-9][-a-z0-9.]{0,252}/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_OF_KUBERNETES = ("foregroundDeletion", "orphan", "kubernetes")

Cleanup = (
    Callable[[Obj, Context], Awaitable[Requeue | None]]
    | Callable[[Obj, SyncContext], Requeue | None]
)


class Finalizer(Generic[Obj_contra]):
    """Holds each object of a controller until `cleanup(obj, ctx)` has returned `None`.

    A plain function runs in a thread, and gets a `SyncContext`. `replaces` names the finalizers of
    an earlier operator, which are swapped for this one.
    """

    def __init__(
        self,
        name: str,
        cleanup: Cleanup[Obj_contra],
        replaces: Iterable[str] = (),
        **unknown: Never,
    ) -> None:
        if unknown:
            raise TypeError(
                f"a Finalizer takes no {', '.join(unknown)}=, so leave that out; "
                "a plain `def` cleanup always runs in a thread"
            )
        if not _NAME.fullmatch(name) or name in _OF_KUBERNETES:
            raise ValueError(f'a finalizer is named like "example.com/cleanup", got {name!r}')
        check_arguments(cleanup, "cleanup", "obj", "ctx")
        self.name = name
        self.cleanup: Callable[..., Any] = cleanup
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
    client: Client,
    resource: ApiResource,
    finalizer: Finalizer,
    entry: Entry,
    claimant: Installation | None,
) -> bool:
    """Add the finalizer for `claimant`, or else remove it. Return whether that has been done."""
    too_late, present = False, claimant is not None

    def compute(stored: Stored) -> Stored | None:
        nonlocal too_late
        too_late = present and "deletionTimestamp" in stored["metadata"]
        old = stored["metadata"].get("finalizers") or []
        new = [n for n in old if n not in finalizer.replaces and (present or n != finalizer.name)]
        if present and finalizer.name not in new:
            new.append(finalizer.name)
        changes: Stored = {} if new == old else {"finalizers": new}
        if claimant is not None:
            changes["annotations"] = {claimant.annotation: claimant.value}
        return {"metadata": changes} if changes and not too_late else None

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
