"""Every write that variants make. Each is a create, or names the UID of an object that is ours.

Server-side apply is not used: it creates or overwrites without asking, and it rejects sources that
the server stores happily, such as one that lists a variable or a port twice.
"""

import asyncio
import secrets
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from controllerkit._json import Json
from controllerkit._tasks import finish
from controllerkit.client import Client
from controllerkit.errors import AlreadyExists, Conflict, Invalid, NotFound
from controllerkit.objects import Key, ListOptions, json_pointer
from controllerkit.variants._plan import Action
from controllerkit.variants._removal import check_still_ours, remove
from controllerkit.variants._survey import DEPLOYMENTS
from controllerkit.variants._variant_errors import VariantError
from controllerkit.variants._variant_marks import (
    ATTEMPT_ANNOTATION,
    FIELD_MANAGER,
    ID_LABEL,
    LABELS_ANNOTATION,
    TARGET_ANNOTATION,
    Identity,
    annotations_of,
    labels_of,
)

Changes = dict[tuple[str, ...], Any]


async def dry_run_write(client: Client, identity: Identity, body: Json) -> tuple[Action, Json]:
    """Dry-run a variant: say what writing it would do, and what the server would store."""
    live = await _get_if_ours(client, identity, body)
    if live is None:
        try:
            return "create", await client.create(body, dry_run=True, field_manager=FIELD_MANAGER)
        except AlreadyExists:
            return await dry_run_write(client, identity, body)
    stored = await patch(client, live, _changes_to_match(live, body), dry_run=True)
    return "unchanged" if _settings(stored) == _settings(live) else "update", stored


async def patch(client: Client, deployment: Json, changes: Changes, dry_run: bool = False) -> Json:
    """Set fields, given by their paths, of this very Deployment and not of a successor.

    `None` removes a label or an annotation.
    """
    operations = [{"op": "test", "path": "/metadata/uid", "value": deployment["metadata"]["uid"]}]
    for steps, value in changes.items():
        operations.append({"op": "add", "path": json_pointer(steps), "value": value})
        if value is None:  # "remove" alone would fail if it is gone already.
            operations.append({"op": "remove", "path": json_pointer(steps)})
    key = Key.of(deployment)
    return await client.patch(
        DEPLOYMENTS, key, operations, type="json", dry_run=dry_run, field_manager=FIELD_MANAGER
    )


class Stage(Enum):
    """How far an attempt has come. Readiness ends an attempt only once it is `WRITTEN`."""

    WRITING = auto()
    WRITTEN = auto()
    CANCELLED = auto()


class Attempt:
    """One try at provisioning, which can be undone even if a reply never came.

    A write is noted before it is sent, and stamps the object with the attempt's token. Undoing
    touches only what still bears the token, so it spares what another process has written since.
    """

    def __init__(self, client: Client, identity: Identity) -> None:
        self.stage = Stage.WRITING
        self._client = client
        self._identity = identity
        self._token = secrets.token_hex(8)
        self._before: dict[Key, Json | None] = {}

    async def write(self, body: Json) -> Json:
        """Create or update one variant. A request that has begun is seen to its end."""
        key = Key.of(body)
        live = await _get_if_ours(self._client, self._identity, body)
        # `finish` sees each request through. A cancelled one could arrive after the undo had looked
        # for it.
        if live is not None:
            if not self._stamped(live):
                self._before[key] = live
            return await finish(
                patch(self._client, live, _changes_to_match(live, body, self._token))
            )
        self._before[key] = None
        annotations = annotations_of(body) | {ATTEMPT_ANNOTATION: self._token}
        stamped = body | {"metadata": body["metadata"] | {"annotations": annotations}}
        try:
            return await finish(self._client.create(stamped, field_manager=FIELD_MANAGER))
        except AlreadyExists:
            # `finish` raises the request's error in place of a cancellation that came meanwhile.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            return await self.write(body)

    async def undo(self) -> list[Key]:
        """Delete what was created and restore what was updated. If it fails, call it again."""
        undone, created = [], []
        for key, before in self._before.items():
            if (live := await self._revert(key, before)) is not None:
                if before is None:
                    created.append(live)
                undone.append(key)
        if created:
            ids = ",".join(labels_of(each)[ID_LABEL] for each in created)
            scope = ListOptions(Key.of(created[0]).namespace, labels=f"{ID_LABEL} in ({ids})")
            await remove(self._client, self._identity, created, scope)
        self._before.clear()
        return undone

    def keep(self) -> None:
        """Let all that was written stay. Later writes are another attempt."""
        self._before.clear()
        self._token = secrets.token_hex(8)

    async def _revert(self, key: Key, before: Json | None) -> Json | None:
        """Restore, or begin to delete, the very version that was seen to bear the token."""
        client = self._client
        while (live := await client.get(DEPLOYMENTS, key)) is not None and self._stamped(live):
            uid, version = live["metadata"]["uid"], live["metadata"]["resourceVersion"]
            check_still_ours(live, deleting=before is None)
            with suppress(Conflict):
                if before is None:
                    await client.delete(
                        DEPLOYMENTS,
                        key,
                        uid=uid,
                        resource_version=version,
                        propagation="Foreground",
                    )
                else:
                    token = annotations_of(before).get(ATTEMPT_ANNOTATION, "")
                    changes = _changes_to_match(live, before, token)
                    changes["metadata", "resourceVersion"] = version
                    await patch_if_there(client, live, changes)
                return live
        return None

    def _stamped(self, deployment: Json) -> bool:
        token = annotations_of(deployment).get(ATTEMPT_ANNOTATION)
        return token == self._token and self._identity.made(deployment)


async def patch_if_there(client: Client, deployment: Json, changes: Changes) -> Json | None:
    """As `patch`, but a Deployment that has gone meanwhile is no error."""
    try:
        return await patch(client, deployment, changes)
    except (NotFound, Invalid):
        now = await client.get(DEPLOYMENTS, Key.of(deployment))
        if now is not None and now["metadata"]["uid"] == deployment["metadata"]["uid"]:
            raise
        return None


async def _get_if_ours(client: Client, identity: Identity, body: Json) -> Json | None:
    key = Key.of(body)
    live = await client.get(DEPLOYMENTS, key)
    if live is not None and not identity.made(live):
        raise VariantError(
            f"Deployment {key} exists and was not made by this variant, so it is left alone; "
            "give the variant another name"
        )
    if live is not None and live["metadata"].get("deletionTimestamp"):
        raise VariantError(f"Deployment {key} is being deleted; apply again once it is gone")
    if live is not None:
        check_still_ours(live)
    return live


def _file_labels(deployment: Json) -> list[str]:
    """The keys of the labels that the file sets or removes."""
    return [key for key in annotations_of(deployment).get(LABELS_ANNOTATION, "").split(",") if key]


def _settings(deployment: Json) -> tuple[Json, str, dict[str, str | None]]:
    labels = {key: labels_of(deployment).get(key) for key in _file_labels(deployment)}
    return deployment["spec"], annotations_of(deployment).get(TARGET_ANNOTATION, ""), labels


def _changes_to_match(live: Json, wanted: Json, token: str | None = None) -> Changes:
    """The changes that make `live` match `wanted`.

    A label of the Deployment itself is changed only if the old or the new file names it.
    """
    spec, target, _ = _settings(wanted)
    changes: Changes = {
        ("spec",): spec,
        ("metadata", "annotations", TARGET_ANNOTATION): target,
    }
    if keys := [*_file_labels(live), *_file_labels(wanted)]:
        changes |= {("metadata", "labels", key): labels_of(wanted).get(key) for key in keys}
        record = annotations_of(wanted).get(LABELS_ANNOTATION)
        changes["metadata", "annotations", LABELS_ANNOTATION] = record
    if token is not None:
        changes["metadata", "annotations", ATTEMPT_ANNOTATION] = token
    return changes
