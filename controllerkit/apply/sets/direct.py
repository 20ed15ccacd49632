"""Sets without a manager: every read asks the server."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from controllerkit._backoff import Backoff
from controllerkit._calls import must_await
from controllerkit._checks import check_positive
from controllerkit._tasks import deadline, for_each
from controllerkit.apply.desired import Desired
from controllerkit.apply.engine import Applied, Check, apply
from controllerkit.apply.ownership import SET_LABEL
from controllerkit.apply.sets.marks import SetName
from controllerkit.apply.sets.members import Member
from controllerkit.apply.sets.recovery import Caller
from controllerkit.apply.sets.search import Found, labelled
from controllerkit.apply.sets.set import ObjectSet
from controllerkit.apply.sets.set_result import SetResult
from controllerkit.apply.target import read
from controllerkit.client import ApiResource, Client
from controllerkit.errors import ApiError, KindNotServed, WaitTimeout
from controllerkit.objects import Key
from controllerkit.watch import Entry

_POLLING = Backoff(0.05, 2.0)


class _Direct:
    patience = 5.0

    def __init__(self, client: Client) -> None:
        self._client = client

    async def get(self, resource: ApiResource, key: Key, *, expected: bool) -> Entry | None:
        return await read(self._client, resource, key) if expected else None

    async def peek(self, resource: ApiResource, key: Key) -> Entry | None:
        return None

    def cached(self) -> Iterable[tuple[ApiResource, Entry]]:
        return ()

    async def members_like(self, new: list[Member], name: SetName, is_empty: bool) -> list[Found]:
        found: list[Found] = []

        async def search(resource: ApiResource) -> None:
            # If this fails, a member is still noticed when it is applied.
            with suppress(ApiError, KindNotServed):
                found.extend(await labelled(self._client, resource, None, f"{SET_LABEL}={name.id}"))

        await for_each({member.resource for member in new} if is_empty else (), search, 32)
        return [each for each in found if each.field_manager == name.field_manager]

    async def get_record(self, resource: ApiResource, key: Key) -> Entry | None:
        return await read(self._client, resource, key)

    async def apply(
        self, desired: Desired, live: Entry | None, check: Check, dry_run: bool
    ) -> Applied:
        return await apply(self._client, desired, live, check=check, dry_run=dry_run)


def _open(client: Client, name: str, record_namespace: str | None) -> ObjectSet:
    if record_namespace is None:
        record_namespace = client.namespace
    set_name = SetName(client.raw.field_manager, record_namespace, name)
    return ObjectSet(client, _Direct(client), set_name, record_namespace, Caller())


@must_await
async def apply_set(
    client: Client,
    name: str,
    objects: Iterable[Any],
    namespace: str | None = None,
    adopt: bool = False,
    take_over: Iterable[str] = (),
    dry_run: bool = False,
    *,
    record_namespace: str | None = None,
) -> SetResult:
    """Make the named set equal to `objects`: apply them in order, and prune those that left it.

    `namespace` is for objects that name none, and the record is kept in `record_namespace`; both
    default to the client's. A set remembers its `namespace`, and refuses another before any write.

    An existing object needs `adopt`. A controller's child is refused even then, and so is another
    set's object, except for a Namespace or a CRD that needs no change. If any is refused, the
    others are still applied, nothing is pruned, and one error names them all.

    That error has the narrowest class that the failures share. A malformed or repeated object
    raises `DecodeError` before any write. Another set's object can be taken only if that set has
    another field manager, with `adopt` and that name in `take_over`. A dry run cannot judge objects
    whose Namespace or CRD is new, and reports them as they were given.

    The set belongs to the client's field manager and to `record_namespace`, so give `delete_set`
    the same. A change of API version prunes nothing.
    """
    return await _open(client, name, record_namespace).apply(
        objects, namespace, client.namespace, adopt=adopt, take_over=take_over, dry_run=dry_run
    )


@must_await
async def delete_set(
    client: Client, name: str, *, record_namespace: str | None = None, timeout: float | None = None
) -> SetResult:
    """Delete the set's objects, phase by phase, and return when they and the record are gone.

    It also searches the cluster for objects that the record has lost. A set that does not exist is
    no error, unless a kind that could hold its objects cannot be listed. After `timeout` seconds
    this raises `WaitTimeout`, and a later call goes on from there.

    The search lists by label each kind that the roles allow patching: in the whole cluster, or else
    in the set's namespaces. It cannot see a kind whose CRD serves no version.
    """
    check_positive("timeout", timeout, optional=True)
    object_set, pauses = _open(client, name, record_namespace), iter(_POLLING)
    waiting: str | None = "the server has not answered"
    async with deadline(timeout, lambda: WaitTimeout(f"timed out after {timeout:g} s: {waiting}")):
        while (waiting := await object_set.delete()) is not None:
            await asyncio.sleep(next(pauses))
    return object_set.result
