"""The objects of a check's control plane: reading them, writing them, and removing them all."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from controllerkit._json import Json
from controllerkit._tasks import together
from controllerkit.client import ApiResource, Client
from controllerkit.errors import AlreadyExists, Conflict, Forbidden, KindNotServed, NotFound
from controllerkit.objects import Key, ListOptions, kind_of

# Kubernetes writes these by itself, or they only tell what has happened.
_NO_STATE = ("events", "leases", "ipaddresses")
_ATTEMPTS = 600
_RESTORED = ("labels", "annotations", "finalizers")


class Ref(NamedTuple):
    """Names one object, in any version of its kind."""

    group: str
    kind: str
    namespace: str
    name: str

    @classmethod
    def of(cls, obj: Json) -> "Ref":
        metadata, group = obj["metadata"], obj["apiVersion"].rpartition("/")[0]
        return cls(group, obj["kind"], metadata.get("namespace", ""), metadata.get("name", ""))

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.name)

    def __str__(self) -> str:
        return f"{self.kind} {self.name if self.namespace == 'default' else self.key}".rstrip()


# The user's probe, among the objects.
OUTSIDE = Ref("", "The outside state", "", "")
Snapshot = dict[Ref, Json]


def uid_of(obj: Json) -> str:
    return str(obj["metadata"].get("uid", ""))


def wishes_of(obj: Json) -> Json:
    """Its `spec`, or what a kind has in place of one."""
    return {k: v for k, v in obj.items() if k not in ("apiVersion", "kind", "metadata", "status")}


def owners_of(obj: Json) -> list[Json]:
    return obj["metadata"].get("ownerReferences") or []


def is_terminating(obj: Json) -> bool:
    return "deletionTimestamp" in obj["metadata"]


class World:
    """A copy of every object of the kinds that anybody has used, as of the last `refresh`.

    No webhook judges the writes of the client `janitor`.
    """

    def __init__(self, client: Client, janitor: Client) -> None:
        self.client = client
        self.objects: Snapshot = {}
        # Those that were there before the check, as they were.
        self.fixtures: Snapshot = {}
        self.by_uid: dict[str, Ref] = {}
        # The server's version when each kind was last listed.
        self.listed_at: dict[tuple[str, str], int] = {}
        # Whether objects change that nobody has touched, as by another library's client.
        self.has_unseen_writers = False
        self._janitor = janitor
        self._kinds: dict[tuple[str, str], ApiResource] = {}
        self._touched: set[tuple[str, str]] = set()
        self._listing = asyncio.Lock()

    async def follow(self, resource: ApiResource) -> bool:
        """Include this kind from now on, unless it holds no state. Call it before a first write."""
        if "list" not in resource.verbs or resource.plural in _NO_STATE:
            return False
        if (name := resource.gvk[::2]) not in self._kinds:
            async with self._listing:
                if name not in self._kinds:
                    self.fixtures |= await self._list(resource)
                    self._kinds[name] = resource
        return True

    def touch(self, resource: ApiResource) -> None:
        """Note that an object of this kind may have changed."""
        self._touched.add(resource.gvk[::2])

    async def refresh(self, *, everything: bool = False) -> bool:
        """List the kinds that were touched, or all. Return whether anything has changed."""
        async with self._listing:
            names = [name for name in self._kinds if everything or name in self._touched]
            self._touched.clear()
            before = self.objects

            async def list_again(name: tuple[str, str]) -> None:
                await self._list(self._kinds[name])

            await together(map(list_again, names))
            return self.objects != before

    def of_kind(self, group: str, kind: str) -> list[Json]:
        return [obj for ref, obj in sorted(self.objects.items()) if ref[:2] == (group, kind)]

    async def add_fixture(self, obj: Json) -> None:
        """Make sure of an object that every trial needs, and that `reset` leaves."""
        await self.follow(resource := await self.client.resolve(kind_of(obj)))
        with suppress(AlreadyExists):
            self.fixtures[Ref.of(obj)] = await self._janitor.create(obj)
        self.touch(resource)

    async def apply(self, obj: Json) -> None:
        """Apply an input, as a person with `kubectl apply --server-side` would."""
        await self.follow(resource := await self.client.resolve(kind_of(obj)))
        for attempt in reversed(range(_ATTEMPTS)):
            try:
                await self.client.apply(obj, force=True)
                break
            except Forbidden as error:
                # For a moment, admission may know only the Namespace that the last trial had.
                if not (attempt and error.has_cause("NamespaceTerminating")):
                    raise
                await self.refresh()
                home = self.objects.get(Ref("", "Namespace", "", Ref.of(obj).namespace))
                if home is None or is_terminating(home):
                    raise
                await asyncio.sleep(0.05)
        self.touch(resource)

    async def create(self, obj: Json) -> Json:
        await self.follow(resource := await self.client.resolve(kind_of(obj)))
        created = await self.client.create(obj)
        self.touch(resource)
        return created

    async def update(self, obj: Json, subresource: str | None = None) -> None:
        """Store the edit of an object. If that has changed meanwhile, the next turn sees it."""
        with suppress(Conflict, NotFound):
            await self.client.update(obj, subresource=subresource)
        self._touched.add(Ref.of(obj)[:2])

    async def delete(self, obj: Json) -> None:
        with suppress(Conflict):
            await self.client.delete(
                kind_of(obj), Key.of(obj), uid=uid_of(obj), propagation="Background", grace_period=0
            )
        self._touched.add(Ref.of(obj)[:2])

    async def finalize(self, namespace: Json) -> None:
        """Let a terminating Namespace go, as its controller does once it is empty."""
        path = f"/api/v1/namespaces/{namespace['metadata']['name']}/finalize"
        with suppress(Conflict, NotFound):
            await self._janitor.raw.request("PUT", path, body=namespace | {"spec": {}})
        self._touched.add(("", "Namespace"))

    async def reset(self) -> None:
        """Remove all but the fixtures. Deleting their namespace would take seconds."""
        await self.refresh(everything=True)
        while extra := [obj for ref, obj in self.objects.items() if ref not in self.fixtures]:
            await together(map(self._remove, extra))
            await self.refresh()
        await self._restore(self.fixtures.items())

    async def _remove(self, obj: Json) -> None:
        kind, key, ref = kind_of(obj), Key.of(obj), Ref.of(obj)
        self._touched.add(ref[:2])
        with suppress(NotFound, KindNotServed):
            if obj["metadata"].get("finalizers"):
                await self._janitor.patch(kind, key, {"metadata": {"finalizers": None}})
            if ref[:2] == ("", "Namespace") and is_terminating(obj):
                await self.finalize(obj)
            else:
                await self._janitor.delete(kind, key, propagation="Background", grace_period=0)

    async def _restore(self, fixtures: Iterable[tuple[Ref, Json]]) -> None:
        for ref, was in fixtures:
            if (now := self.objects.get(ref)) is None:
                continue
            parts = {name: was["metadata"].get(name) for name in _RESTORED}
            if parts != {name: now["metadata"].get(name) for name in _RESTORED}:
                metadata = {k: v for k, v in (now["metadata"] | parts).items() if v is not None}
                await self._janitor.update(now | {"metadata": metadata})
                self._touched.add(ref[:2])
        await self.refresh()

    async def _list(self, resource: ApiResource) -> Snapshot:
        name, found = resource.gvk[::2], {}
        with suppress(KindNotServed):  # The operator may have made the CRD, which is gone now.
            page = await self.client.list_page(resource.gvk, ListOptions())
            found = {Ref.of(obj): obj for obj in page.items}
            self.listed_at[name] = int(page.resource_version)
        self.objects = {ref: obj for ref, obj in self.objects.items() if ref[:2] != name} | found
        self.by_uid |= {uid_of(obj): ref for ref, obj in found.items()}
        return found
