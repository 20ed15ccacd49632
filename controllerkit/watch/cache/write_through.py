"""Reads that see your writes: each acknowledged write reaches the cache before its caller goes on.

The reply to most writes is the new state, with its version. Where it is not, or the cache cannot
tell whether the object is in its scope, a list by name gives the true state and a true version.
A write that failed may have been stored too, so a run asks in the same way before it reads that.
"""

import asyncio
import itertools
from contextlib import suppress

from controllerkit._bounded import BoundedDict
from controllerkit.client import Members, Write, split_members, version_number
from controllerkit.errors import Error
from controllerkit.objects import Key
from controllerkit.watch.cache.cache import Cache
from controllerkit.watch.cache.entry import Header, header_of
from controllerkit.watch.cache.namespace_informer import NamespaceInformer
from controllerkit.watch.source import ServerSource

# A doubt lasts until it is read, so this bounds those of a cache that no run reads.
_MOST_DOUBTS = 20_000
# The server would refuse to be asked for a much longer name.
_LONGEST_NAME = 4096


class Reply:
    """The answer to a write. `header` is `None` unless it is the object, as it is now stored."""

    def __init__(self, write: Write, data: bytes | None) -> None:
        self.write = write
        self.key = write.key
        self.header: Header | None = None
        self.members: Members = {}
        if data is None or write.verb == "delete" or write.subresource not in (None, "status"):
            return
        self.members = split_members(data)
        header = header_of(self.members)
        self.key = Key(header.namespace, header.name)
        # Removing the last finalizer deletes the object, and returns it with its old version.
        if header.deletion_timestamp is None or header.finalizers:
            self.header = header


class WriteThrough:
    """Brings the writes of one manager into one cache.

    A key is `unsure` if its write was stored and the cache has yet to show that, and `doubted` if
    its write failed but may have been stored. Each has the number of its latest mark.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.unsure: dict[Key, int] = {}
        self.doubted: BoundedDict[Key, int] = BoundedDict(_MOST_DOUBTS)
        self._marks = itertools.count()
        self._asking: dict[Key, asyncio.Event] = {}

    def take(self, reply: Reply) -> None:
        """Store the reply, or mark its key as `unsure`."""
        cache, key, header = self.cache, reply.key, reply.header
        if (informer := self._informer_needing(key)) is None or cache.resource is None:
            return
        version = version_number(header.resource_version) if header else 0
        if (
            header is None
            or not version
            or cache.resource.gvk != reply.write.resource.gvk
            or (cache.narrowed and (cache.options.field_selector or cache.options.raw))
        ):
            self.unsure[key] = next(self._marks)
        elif informer.gets_ahead(key, version):
            entry, members = None, reply.members
            if not cache.narrowed or cache.options.label_selector.matches(header.labels or {}):
                kept = {"metadata": members["metadata"]} if cache.spec.metadata_only else members
                entry = cache.maker.make(dict(kept), header)
            informer.put(key, entry)

    def doubt(self, key: Key, may_have_landed: bool) -> None:
        """Note a failed write. A mere conflict shows that the object exists, so a miss is wrong."""
        in_doubt = may_have_landed or self.cache.get(key) is None
        if in_doubt and 0 < len(key.name) <= _LONGEST_NAME and self._informer_needing(key):
            self.doubted[key] = next(self._marks)

    async def refresh(self, key: Key) -> None:
        """Fetch the present state of `key`. Older events that the watch brings are dropped."""
        informer = self.cache.informer_for(key)
        if informer is not None and isinstance(informer.source, ServerSource):
            self.unsure[key] = next(self._marks)
            await self._confirm(key)

    async def try_confirm(self, key: Key) -> None:
        """Fetch an `unsure` key. A failure must not fail the write, so the next read retries."""
        # The client of a closed cache may be closed too.
        if key in self.unsure and not self.cache.closed:
            with suppress(Error):
                await self._confirm(key)

    async def confirm(self, namespace: str | None, name: str | None, *, doubts: bool) -> None:
        """Fetch the `unsure` keys that a read covers, and with `doubts` the `doubted` ones too."""
        for marks in (self.unsure, self.doubted) if doubts else (self.unsure,):
            covered = marks if name is None else (Key(namespace or "", name),)
            for key in [key for key in covered if not namespace or key.namespace == namespace]:
                if key in marks and (asking := self._asking.get(key)) is not None:
                    await asking.wait()  # One answer serves all who read at the same time.
                if key in marks:
                    await self._confirm(key)

    async def _confirm(self, key: Key) -> None:
        before = [(marks, marks.get(key)) for marks in (self.unsure, self.doubted)]
        if (informer := self.cache.informer_for(key)) is not None:
            assert isinstance(informer.source, ServerSource)
            self._asking[key] = asking = asyncio.Event()
            try:
                page = await informer.source.page_of(key)
            finally:
                asking.set()
                if self._asking.get(key) is asking:
                    del self._asking[key]
            in_scope = self.cache.informer_for(key) is informer
            if in_scope and informer.gets_ahead(key, version_number(page.resource_version)):
                informer.put(key, self.cache.maker.make(page.items[0]) if page.items else None)
        for marks, mark in before:
            if marks.get(key) == mark:
                marks.pop(key, None)

    def _informer_needing(self, key: Key) -> NamespaceInformer | None:
        informer = self.cache.informer_for(key)
        if informer is None or not informer.needs_writes:
            return None
        return informer if not self.cache.narrowed or self._may_hold(key) else None

    def _may_hold(self, key: Key) -> bool:
        return all(
            (key.name == value) == equal
            for path, equal, value in self.cache.options.field_selector.requirements
            if path == "metadata.name"
        )
