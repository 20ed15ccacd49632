"""Reads that see your writes: each acknowledged write reaches the cache before its caller goes on.

The reply to most writes is the new state, with its version. Where it is not, or the cache cannot
tell whether the object is in its scope, a list by name gives the true state and a true version.
So it does, before the next read, for a write that failed but may have been stored.
"""

import itertools
from contextlib import suppress

from controllerkit.client import Members, Write, split_members, version_number
from controllerkit.errors import Error
from controllerkit.objects import Key
from controllerkit.watch.cache.cache import Cache
from controllerkit.watch.cache.entry import Header, header_of
from controllerkit.watch.cache.relisting import distrust
from controllerkit.watch.source import ServerSource

# Past this many, one list is cheaper. It also bounds the keys of a cache that nobody reads.
_MOST_UNSURE = 256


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
    """Brings the writes of one manager into one cache."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.unsure: dict[Key, int] = {}
        self._marks = itertools.count()

    def take(self, reply: Reply) -> None:
        """Store the reply, or mark its key as `unsure`."""
        cache, key, header = self.cache, reply.key, reply.header
        informer = cache.informer_for(key)
        if informer is None or not informer.needs_writes or cache.resource is None:
            return
        if cache.narrowed and not self._may_hold(key):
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

    def doubt(self, write: Write, may_have_landed: bool) -> None:
        """Mark the key of a failed write as `unsure`.

        One that was refused for a conflict proves that the object exists, so only a miss is wrong.
        """
        if may_have_landed or self.cache.get(write.key) is None:
            self.take(Reply(write, None))
        if len(self.unsure) > _MOST_UNSURE:
            distrust(self.cache)
            self.unsure.clear()

    async def refresh(self, key: Key) -> None:
        """Fetch the present state of `key`. Older events that the watch brings are dropped."""
        informer = self.cache.informer_for(key)
        if informer is not None and isinstance(informer.source, ServerSource):
            self.unsure[key] = next(self._marks)
            await self._confirm(key)

    async def try_confirm(self, key: Key) -> None:
        """Fetch an `unsure` key. A failure must not fail the write, so the next read retries."""
        if not self.cache.closed:  # Otherwise its client may be closed too.
            with suppress(Error):
                await self._confirm(key)

    async def confirm_all(self, namespace: str | None = None) -> None:
        for key in [key for key in self.unsure if not namespace or key.namespace == namespace]:
            await self._confirm(key)

    async def _confirm(self, key: Key) -> None:
        informer = self.cache.informer_for(key)
        if (mark := self.unsure.get(key)) is None or informer is None:
            self.unsure.pop(key, None)
            return
        assert isinstance(informer.source, ServerSource)
        page = await informer.source.page_of(key)
        in_scope = self.cache.informer_for(key) is informer
        if in_scope and informer.gets_ahead(key, version_number(page.resource_version)):
            informer.put(key, self.cache.maker.make(page.items[0]) if page.items else None)
        if self.unsure.get(key) == mark:
            del self.unsure[key]

    def _may_hold(self, key: Key) -> bool:
        return all(
            (key.name == value) == equal
            for path, equal, value in self.cache.options.field_selector.requirements
            if path == "metadata.name"
        )
