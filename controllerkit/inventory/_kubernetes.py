"""A collector for any kinds of one cluster, with one reflector for each kind.

Objects go to the file as bytes, one piece of a list or one batch of events at a time, so memory
does not grow with the number of rows. There is parity only while every kind is stored and watched.
"""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from typing import Any

import msgspec

from controllerkit._masking import may_hold_a_copy
from controllerkit._tasks import Supervisor, finish
from controllerkit.client import ApiResource, Client, Members, RawEvent, split_members
from controllerkit.errors import Error, Forbidden, KindNotServed
from controllerkit.inventory._catalog import spelling
from controllerkit.inventory._collector import Collector
from controllerkit.inventory._records import Writer
from controllerkit.inventory._sqlite_file import KUBERNETES
from controllerkit.inventory._writer import Listing, Row, Store, as_json
from controllerkit.objects import GVK, Key, Kind, ListOptions, gvk_of
from controllerkit.watch import Reflector, ServerSource, State, cut_managed_fields, header_of

_NAMESPACES = ApiResource(GVK("", "v1", "Namespace"), "namespaces", namespaced=False)
_SECRET = "v1/Secret"
_BYTES_TO_A_STATEMENT = 2**19  # Small pieces of a list are gathered into one INSERT.
_encode = msgspec.json.Encoder().encode


class KubernetesCollector(Collector):
    """Mirrors `kinds`, narrowed by `options`, and removes any other kind from the file.

    It keeps `client` open while it runs, whether or not the caller has entered it. Objects are
    stored without `managedFields`, and Secrets without their values unless `secret_values` is set.
    That also leaves out a Secret's annotations that can hold a copy: any JSON object, such as
    kubectl's last applied configuration, and the known ones of kapp, Rancher and OpenShift.

    Another cluster's file is refused, unless `adopt` allows emptying it. A cluster is recognised by
    the UID of its `kube-system` namespace. Without `get` on that namespace it is recognised by its
    URL, and every start lists again. So does a start with other `options`.
    """

    def __init__(
        self,
        owner: Any,
        client: Client,
        kinds: Iterable[Kind],
        path: str | os.PathLike[str],
        options: ListOptions | None = None,
        *,
        secret_values: bool = False,
        name: str | None = None,
        adopt: bool = False,
    ) -> None:
        if isinstance(kinds, str | GVK | type):
            raise TypeError("kinds is a list of kinds, also for one")
        if not isinstance(options, ListOptions | None):
            raise TypeError(f"options is a ListOptions, not {type(options).__name__}")
        self._kinds = list(dict.fromkeys(gvk_of(kind) or spelling(kind) for kind in kinds))
        if not self._kinds:
            raise ValueError("a KubernetesCollector needs at least one kind")
        super().__init__(owner, path, name=name, adopt=adopt)
        self.db._expected = [spelling(kind) for kind in self._kinds]
        self._source = KUBERNETES
        self._client = client
        self._options = (options or ListOptions()).replace(
            limit=None, continue_token=None, resource_version=None
        )
        self._secret_values = secret_values
        self._cluster = ""
        self._mirrors: list[_Mirror] = []

    @property
    def progress(self) -> dict[str, tuple[int, bool]]:
        """For each kind: the objects that its latest listing has read, and its parity."""
        return {
            each.spelled: (
                each.listing.count if each.listing else 0,
                each.reflector.state is State.RUNNING,
            )
            for each in self._mirrors
        }

    async def test(self) -> None:
        """Raise unless every kind is served, and may be listed and watched."""
        async with self._open_client():
            for kind in self._kinds:
                source = ServerSource(self._client, kind, self._options, metadata_only=True)
                await source.resolve(refresh=True)
                async with source.watch(await source.probe(), 1):
                    pass

    async def collect(self, writer: Writer) -> None:
        store = writer._store
        await self._claim(store)
        failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

        def fail(_: str, error: BaseException) -> None:
            if not failure.done():
                failure.set_result(error)

        tasks: Supervisor[str] = Supervisor(fail)
        self._mirrors = [_Mirror(self, store, kind) for kind in self._kinds]
        try:
            for mirror in self._mirrors:
                tasks.spawn(mirror.spelled, mirror.run())
            raise await failure
        finally:
            await finish(tasks.close())

    async def _open_source(self, stack: AsyncExitStack) -> None:
        await stack.enter_async_context(self._open_client())

    def _open_client(self) -> AbstractAsyncContextManager[object]:
        """A manager's view of a client opens at its first use, and is the manager's to close."""
        return self._client if self._client.raw.hooks is None else nullcontext()

    async def _identity(self) -> str:
        """The cluster's ID, which is the UID of `kube-system`; empty if that cannot be read."""
        try:
            found = await self._client.raw.get(_NAMESPACES, Key("", "kube-system"))
        except (Forbidden, KindNotServed):
            return ""
        return header_of(split_members(found)).uid if found else ""

    def _is_ours(self, meta: dict[str, str]) -> bool:
        if self._cluster and "cluster" in meta:
            return meta["cluster"] == self._cluster
        known = "server" in meta
        return super()._is_ours(meta) and (not known or meta["server"] == self._client.server)

    async def _claim(self, store: Store) -> None:
        self._cluster = await self._identity()
        meta = await store.meta()
        ours = {
            "source": KUBERNETES,
            "server": self._client.server,
            "namespace": self._options.namespace or self._client.namespace,
        }
        if self._cluster:
            ours["cluster"] = self._cluster
        known_by = "cluster" if "cluster" in ours and "cluster" in meta else "server"
        foreign = not self._is_ours(meta)
        if foreign:
            self._refuse_unless_adopting(*(_describe(each) for each in (meta, ours)))
        # An address alone does not prove that the versions are from this cluster.
        if known_by == "server" and not foreign:
            await store.forget_versions()
        # Drop the stored cluster ID if we cannot read ours, since new rows may be another
        # cluster's.
        await store.claim({"cluster": None, **ours}, clear=foreign)

    def _update_parity(self) -> None:
        if self._halting:
            return
        behind = [each for each in self._mirrors if each.reflector.state is not State.RUNNING]
        for mirror in behind:
            if error := mirror.reflector.error:
                self._report(f"{mirror.spelled}: {error}", error)
                return
        self.set_parity(not behind, f"collecting {', '.join(each.spelled for each in behind)}")


def _describe(meta: dict[str, str]) -> str:
    return " ".join(filter(None, ["cluster", meta.get("cluster"), "at", meta["server"]]))


class _AlreadyMirrored(Exception):
    """Two of the kinds, such as "pods" and "po", have turned out to be one."""


class _Mirror(ServerSource):
    """One kind's mirror. It is both the reflector's source and its sink."""

    def __init__(self, collector: KubernetesCollector, store: Store, kind: Kind) -> None:
        super().__init__(collector._client, kind, collector._options)
        self.spelled = spelling(kind)
        self.kind = ""
        self.listing: Listing | None = None
        self.reflector = Reflector(self, self, self.spelled)
        self._collector = collector
        self._store = store
        self._names = {self.spelled}
        self._reconnecting = False
        self._rows: list[Row] = []
        self._bytes = 0
        self._row: Callable[[Members], Row]

    async def run(self) -> None:
        try:
            self._collector._update_parity()
            await self.reflector.run()
        except _AlreadyMirrored:
            self._collector._update_parity()
        except Exception:
            self.reflector.state = State.DISCONNECTED
            self._collector._update_parity()
            raise
        finally:
            self.reflector.state = State.DISCONNECTED
            if self.listing is not None:
                await finish(self.listing.discard())

    async def resolve(self, *, refresh: bool) -> ApiResource:
        """The reflector calls this at its start, and again after each failure."""
        collector = self._collector
        reconnecting, self._reconnecting = self._reconnecting, True
        resource = await super().resolve(refresh=refresh)
        if reconnecting and await collector._identity() != collector._cluster:
            raise Error(f"another cluster now answers at {collector._client.server}")
        if (kind := str(resource.gvk)) == self.kind:
            return resource
        # Before any await, so that of two spellings of one kind exactly one goes on.
        same_kind = next((each for each in collector._mirrors if each.kind == kind), None)
        if same_kind is not None:
            collector._mirrors.remove(self)
            same_kind._names |= self._names
        self.kind = kind
        version = await (same_kind or self)._declare(resource)
        if all(each.kind for each in collector._mirrors):
            await self._store.retain([each.kind for each in collector._mirrors])
        if same_kind is not None:
            raise _AlreadyMirrored
        # A kind that was missing has been installed anew, and its old version means nothing.
        self.reflector.version = None if refresh else version or None
        self._row = _row_maker(resource.gvk, collector._secret_values)
        return resource

    async def _declare(self, resource: ApiResource) -> str | None:
        options = self._collector._options
        selection: dict[str, object] = {**options.to_query()}
        if resource.namespaced and options.namespace:
            selection["namespace"] = options.namespace
        if self.kind == _SECRET:
            selection["secretValues"] = self._collector._secret_values
        self._names |= {resource.plural, str(resource), resource.gvk.kind.lower()}
        return await self._store.declare(
            self.kind, self._names, resource.namespaced, as_json(selection)
        )

    async def begin_list(self, resource: ApiResource | None, *, rewound: bool) -> None:
        if self.reflector.state is State.RUNNING:
            self.reflector.state = State.STARTING
            self._collector._update_parity()
        # Clear the stored version first, so that a process that dies halfway lists again.
        await self._store.apply(self.kind, [], None)
        if self.listing is not None:
            await self.listing.discard()
        self.listing = Listing(self._store, self.kind)
        await self.restart_list()

    async def restart_list(self) -> None:
        assert self.listing is not None
        self._rows, self._bytes = [], 0
        await self.listing.begin()

    async def add_page(self, items: list[Members]) -> None:
        rows = [self._row(item) for item in items]
        self._rows += rows
        self._bytes += sum(len(row.body or b"") for row in rows)
        if self._bytes >= _BYTES_TO_A_STATEMENT:
            await self._flush()

    async def _flush(self) -> None:
        assert self.listing is not None
        rows, self._rows, self._bytes = self._rows, [], 0
        await self.listing.add(rows)

    async def end_list(self, version: str) -> None:
        assert self.listing is not None
        await self._flush()
        await self.listing.commit(version or None)
        await self.listing.discard()

    async def add_events(self, events: list[RawEvent], version: str) -> None:
        rows = [
            self._row(event.object)._replace(body=None)
            if event.type == "DELETED"
            else self._row(event.object)
            for event in events
        ]
        await self._store.apply(self.kind, rows, version or None)

    def state_changed(self, state: State, error: Error | None) -> None:
        self._collector._update_parity()

    def went_back(self) -> None:
        """A restored etcd needs no handling here, because a listing compares whole rows."""


def _row_maker(gvk: GVK, secret_values: bool) -> Callable[[Members], Row]:
    kind = str(gvk)
    redact = kind == _SECRET and not secret_values
    # Events name their type and the items of a list may not. Equal objects must be equal bytes.
    typed: dict[str, Any] = {"apiVersion": gvk.api_version, "kind": gvk.kind}

    def row(members: Members) -> Row:
        header = header_of(members)
        cut_managed_fields(members)
        if redact:
            _cut_secret_values(members)
        body = _encode({**typed, **members})
        return Row(kind, header.namespace, header.name, header.uid, header.labels or {}, body)

    return row


def _cut_secret_values(members: Members) -> None:
    """Remove a Secret's data, and annotations that may hold a copy, as `kubectl apply` writes."""
    members.pop("data", None)
    metadata = msgspec.json.decode(members["metadata"])
    annotations = metadata.get("annotations") or {}
    for name, value in list(annotations.items()):
        if may_hold_a_copy(name, value):
            del annotations[name]
    members["metadata"] = msgspec.Raw(_encode(metadata))
